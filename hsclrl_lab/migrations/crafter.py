"""Crafter runs of formats 1 to 6: the caption agent, with the parts that it no longer has."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

import hsclrl
from hsclrl import Losses, Rollout, State
from hsclrl_lab.actor_critic import ActorCriticConfig
from hsclrl_lab.game.caption import settings as caption_settings
from hsclrl_lab.game.caption import statements as captions
from hsclrl_lab.game.caption.encoders import CaptionEncoder, FrameEncoder
from hsclrl_lab.game.caption.factory import ACTION_COUNT, CaptionFactory
from hsclrl_lab.game.caption.games import CaptionBatch, StockCaptionBatch
from hsclrl_lab.game.caption.play import CaptionPlayer
from hsclrl_lab.game.caption.updater import CaptionUpdater, compute_class_weights
from hsclrl_lab.game.engine import world as w
from hsclrl_lab.game.engine.drawing import TILE, VIEW_RADIUS_X, VIEW_RADIUS_Y
from hsclrl_lab.game.play import Player
from hsclrl_lab.migrations.pixels import CraftHistory, build_pixel_parts
from hsclrl_lab.runs.settings import Presets, option

AS_PRINTED = caption_settings.LONG_ROLLOUTS | caption_settings.NO_BONUS
AS_PRINTED |= {"plain": True, "game_weight": 0.0, "beta": 1.0, "lr": 3e-4}
PIXELS = {"sight_bonus": 0.15, "vital_bonus": 0.1, "repeat_bonus": 0.0, "death_penalty": 0.0}
PIXELS |= {"useless_events": True, "gamma": 0.99, "lam": 0.7, "weight_decay": 0.0}
PIXELS |= {"caption": False, "channels": 32}
REMOVED_PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "as-printed": AS_PRINTED,
    "no-caption": PIXELS,
    "no-caption-no-hscl": PIXELS | caption_settings.NO_HSCL,
}


@dataclass(kw_only=True)
class LegacySettings(caption_settings.CaptionSettings):
    EXPERIMENT = "crafter"
    BASE_PRESET: ClassVar = "default"
    FACTORY = "hsclrl_lab.migrations.crafter:LegacyFactory"
    PRESETS: ClassVar[Presets] = caption_settings.CaptionSettings.PRESETS | {
        name: ("for stored runs only", values) for name, values in REMOVED_PRESETS.items()
    }

    use_paper_agent: bool = option(False, "", key="plain")  # hsclrl.Agent on the caption
    caption: bool = True  # if not, the agent acts on pixels alone
    blank_caption: bool = False  # up to format 4, that agent is the caption's, with no caption
    format_1_encoders: bool = False
    plant_memory: bool = False
    pull: float = 0.0
    focus: float = 0.0

    def list_inputs(self) -> list[str]:
        return [name for name in super().list_inputs() if self.caption or "caption" not in name]


class LegacyFactory(CaptionFactory):
    def build_agent(self) -> Any:
        settings = self.settings
        if not settings.use_paper_agent:
            return super().build_agent()
        sizes = ACTION_COUNT, 64, TILE, settings.channels, settings.width
        return hsclrl.Agent(self.statements, captions.CLAIMS, *sizes, settings.tau).to(self.device)

    def build_agent_parts(self) -> dict[str, Any]:
        settings = self.settings
        if settings.caption:
            return super().build_agent_parts()
        if not settings.blank_caption:
            return build_pixel_parts(settings.channels, settings.width, self.get_policy_options())
        changes = {"caption": True, "move_features": False, "claim_features": False}
        parts = replace(self, settings=replace(settings, **changes)).build_agent_parts()
        caption_encoder = BlankCaptionEncoder(
            len(self.statements), settings.width, settings.statement_embeddings
        )
        return parts | {"caption_encoder": caption_encoder}

    def build_encoders(self) -> tuple[nn.Module, nn.Module]:
        settings = self.settings
        if not settings.format_1_encoders:
            return super().build_encoders()
        texts = hsclrl.list_texts(self.statements, captions.CLAIMS, ACTION_COUNT)
        visual_encoder = FrameEncoder(settings.channels, settings.width, max_pixel=64)
        return visual_encoder, Format1LanguageModel(texts, settings.width)

    def build_optimizer(self, agent: Any) -> Any:
        if self.settings.use_paper_agent:
            return torch.optim.Adam(agent.parameters(), self.settings.lr)
        return super().build_optimizer(agent)

    def build_updater(self) -> Any:
        return None if self.settings.use_paper_agent else LegacyUpdater(self.settings, self.pool)

    def build_batch(self, seeds: Sequence[int]) -> CaptionBatch:
        bases: list[type] = [PlantMemory] if self.settings.plant_memory else []
        bases += [CraftHistory, StockCaptionBatch if self.settings.stock_game else CaptionBatch]
        return type("LegacyBatch", tuple(bases), {})(seeds, self.pool, len(self.statements))

    def build_player(self, agent: Any) -> CaptionPlayer:
        return (
            PlainPlayer(agent, self)
            if self.settings.use_paper_agent
            else super().build_player(agent)
        )


class PlainPlayer(CaptionPlayer):
    def predict(self, state: State) -> tuple[Tensor, Tensor]:
        return Player.predict(self, state)


class BlankCaptionEncoder(CaptionEncoder):
    def forward(self, caption: Tensor, statements: Tensor) -> Tensor:
        return statements.new_zeros(len(caption), statements.shape[1])


class Format1LanguageModel(nn.Module):
    """Format 1's L: an MLP with separate weights for each position."""

    def __init__(self, texts: Sequence[str], width: int) -> None:
        super().__init__()
        self.tokenize = hsclrl.LanguageModel(texts, width=1).tokenize
        tokens = self.tokenize(texts)
        self.layers = nn.Sequential(
            nn.Embedding(int(tokens.max()) + 1, 32, padding_idx=0),
            nn.Flatten(),
            nn.Linear(tokens.shape[1] * 32, width),
            nn.ReLU(),
            nn.Linear(width, width),
        )

    def forward(self, tokens: Tensor) -> Tensor:
        return self.layers(tokens)


class LegacyUpdater(CaptionUpdater):
    def __init__(self, settings: LegacySettings, pool: Any) -> None:
        config = settings.extract_config(ActorCriticConfig)
        super().__init__(config, pool, settings.negatives == "random")
        self.loss_weights["pull_loss"] = settings.pull
        self.focal_weight = settings.focus

    def average_losses(self, losses: Tensor, truth: Tensor) -> Tensor:
        """Formats 3 and 4 give a true claim more weight if its loss is large."""
        focal_weights = 1 + self.focal_weight * truth * losses.detach().clamp(max=5)
        return super().average_losses(focal_weights * losses, truth)

    def compute_losses(self, agent: Any, rollout: Rollout, output: Any) -> Losses:
        """Formats 1 and 2 add a cross-entropy toward the believed claims, weighted by rarity."""
        rows = slice(rollout.actions.numel())
        believed = output.action_losses[rows] < math.log(2)
        all_log_probs = output.logits[rows].log_softmax(-1)
        pull = -(believed * compute_class_weights(believed) * all_log_probs).sum(-1).mean()
        return super().compute_losses(agent, rollout, output) | {"pull_loss": pull}


class PlantMemory(CaptionBatch):
    """In some runs of format 3, the caption also locates plants that are no longer in view."""

    def __init__(self, seeds: Sequence[int], *args: Any) -> None:
        # For each environment, the step on which the plant last seen at (x, y) was placed.
        self.plants: list[dict[tuple[int, int], int]] = [{} for _ in seeds]
        super().__init__(seeds, *args)

    def clear_memory(self, env_index: int) -> None:
        super().clear_memory(env_index)
        self.plants[env_index] = {}

    def select_envs(self, mask: np.ndarray) -> None:
        super().select_envs(mask)
        self.plants = [self.plants[env_index] for env_index in np.flatnonzero(mask)]

    def describe_worlds(self, envs: slice) -> None:
        super().describe_worlds(envs)
        for env_index in range(len(self))[envs]:
            self.locate_plants(env_index)

    def locate_plants(self, env_index: int) -> None:
        world = self.worlds[env_index]
        x, y, step = (int(world[name]) for name in ("x", "y", "step"))

        def is_in_view(i: int, j: int) -> bool:
            return abs(i - x) <= VIEW_RADIUS_X and abs(j - y) <= VIEW_RADIUS_Y

        plants = {tile: at for tile, at in self.plants[env_index].items() if not is_in_view(*tile)}
        is_plant = (world["sprite"] == w.PLANT) | (world["sprite"] == w.RIPE_PLANT)
        for i, j in np.argwhere(is_plant).tolist():
            if is_in_view(i, j):
                plants[i, j] = step - int(world["timer"][i, j])
        self.plants[env_index] = plants

        caption = self.captions[env_index]
        for kind, is_ripe in (("plant", False), ("ripe plant", True)):
            tiles = [tile for tile, at in plants.items() if (step - at > w.RIPE_AGE) == is_ripe]
            if tiles:
                index = captions.LOCATED.index(kind)
                start = captions.WHERE + 2 * captions.BIN_COUNT * index
                caption[start : start + 2 * captions.BIN_COUNT] = False
                i, j = min(tiles, key=lambda tile: captions.pack_position(x, y, *tile))
                captions.write_offset(caption, index, i - x, j - y)
