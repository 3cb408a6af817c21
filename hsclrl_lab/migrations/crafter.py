"""The parts that stored Crafter runs were trained with, and that new runs no longer have."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import hsclrl
from hsclrl_lab.actor_critic import ActorCriticOutput, ActorCriticUpdater, compute_class_weights
from hsclrl_lab.game.encoders import CaptionEncoder, FrameEncoder
from hsclrl_lab.game.engine import captions
from hsclrl_lab.game.engine import world as w
from hsclrl_lab.game.engine.drawing import VIEW_RADIUS_X, VIEW_RADIUS_Y
from hsclrl_lab.game.factory import ACTION_COUNT, Factory
from hsclrl_lab.game.games import GameBatch
from hsclrl_lab.game.settings import Settings
from hsclrl_lab.parallel import ThreadPool


def get_factory(
    settings: Settings, device: torch.device, pool: ThreadPool | None = None
) -> Factory:
    factory_type = LegacyFactory if settings.legacy else Factory
    return factory_type(settings, device, pool or ThreadPool())


class LegacyFactory(Factory):
    def build_pixel_parts(self) -> dict[str, Any]:
        """Up to format 4, the pixel agent is the default one with a blank caption and no cues."""
        settings = self.settings
        if not settings.legacy.get("blank_caption"):
            return super().build_pixel_parts()
        factory = replace(self, settings=replace(settings, move_cues=False, claim_cues=False))
        caption_encoder = BlankCaptionEncoder(
            len(self.statements), settings.width, settings.statement_embeddings
        )
        return factory.build_caption_parts() | {"caption_encoder": caption_encoder}

    def build_encoders(self) -> tuple[nn.Module, nn.Module]:
        settings = self.settings
        if not settings.legacy.get("format_1_encoders"):
            return super().build_encoders()
        texts = hsclrl.list_texts(self.statements, captions.CLAIMS, ACTION_COUNT)
        visual_encoder = FrameEncoder(settings.channels, settings.width, max_pixel=64)
        return visual_encoder, Format1LanguageModel(texts, settings.width)

    def build_updater(self, updater_type: Any = None) -> Any:
        return super().build_updater(partial(LegacyUpdater, self.settings.legacy))

    def get_batch_type(self) -> type[GameBatch]:
        batch_type = super().get_batch_type()
        if not self.settings.legacy.get("plant_memory"):
            return batch_type
        return type("PlantMemoryBatch", (PlantMemory, batch_type), {})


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


class LegacyUpdater(ActorCriticUpdater):
    def __init__(self, legacy: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.pull_weight = legacy.get("pull", 0)
        self.focal_weight = legacy.get("focus", 0)

    def compute_label_weights(self, truth: Tensor, losses: Tensor) -> Tensor:
        """Formats 3 and 4 give a true claim more weight if its loss is large."""
        focal_weights = 1 + self.focal_weight * losses.detach().clamp(max=5)
        return super().compute_label_weights(truth, losses) * focal_weights

    def compute_auxiliary_loss(
        self, output: ActorCriticOutput, log_probs: Tensor, rollout_size: int
    ) -> Tensor:
        """Formats 1 and 2 add a cross-entropy toward the believed claims, weighted by rarity."""
        believed = output.action_losses[:rollout_size] < math.log(2)
        all_log_probs = output.logits[:rollout_size].log_softmax(-1)
        pull = -(believed * compute_class_weights(believed) * all_log_probs).sum(-1).mean()
        imitation = super().compute_auxiliary_loss(output, log_probs, rollout_size)
        return imitation + self.pull_weight * pull


class PlantMemory(GameBatch):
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

    def step_worlds(self, actions: np.ndarray, envs: slice) -> np.ndarray:
        rewards = super().step_worlds(actions, envs)
        for env_index in range(len(self))[envs]:
            self.locate_plants(env_index)
        return rewards

    def copy_stock_game(self, env_index: int, *args: Any) -> None:
        super().copy_stock_game(env_index, *args)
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
