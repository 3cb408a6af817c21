"""Build the parts of a Crafter run from its settings. An ablation is a different part."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

import hsclrl
from hsclrl_lab import hardware
from hsclrl_lab.actor_critic import (
    ActorCriticAgent,
    ActorCriticConfig,
    ActorCriticUpdater,
    CaptionSum,
)
from hsclrl_lab.game.actor import AnyAgent
from hsclrl_lab.game.bonus import Bonus, BonusConfig
from hsclrl_lab.game.encoders import CaptionEncoder, FrameEncoder, TextEncoder
from hsclrl_lab.game.engine.captions import CLAIMS, ROUTE, STATEMENTS
from hsclrl_lab.game.engine.drawing import TILE
from hsclrl_lab.game.env import CrafterVectorEnv, get_world_seed
from hsclrl_lab.game.games import Episode, GameBatch, StockGameBatch
from hsclrl_lab.game.pixels import CRAFT_STATEMENTS, PixelPolicyHead, TileFeatureExtractor
from hsclrl_lab.game.policy import CaptionPolicyHead, CuePolicyHead
from hsclrl_lab.game.rotation import CaptionRotation
from hsclrl_lab.game.settings import Settings
from hsclrl_lab.muon import Muon
from hsclrl_lab.parallel import ThreadPool

ACTION_COUNT = CuePolicyHead.action_count


@dataclass
class Factory:
    settings: Settings
    device: torch.device
    pool: ThreadPool = field(default_factory=ThreadPool)

    @property
    def statements(self) -> list[str]:
        return STATEMENTS if self.settings.routes else STATEMENTS[:ROUTE]

    def build_agent(self) -> AnyAgent:
        settings = self.settings
        width = settings.width
        if settings.plain:
            sizes = ACTION_COUNT, 64, TILE, settings.channels, width
            return hsclrl.Agent(self.statements, CLAIMS, *sizes, settings.tau).to(self.device)
        return ActorCriticAgent(
            **(self.build_caption_parts() if settings.caption else self.build_pixel_parts()),
            claims=CLAIMS,
            width=width,
            tau=settings.tau,
            center_texts=settings.center_texts,
            project_state=settings.project_state,
            oracle_losses=settings.mask == "true",
            compute_dtype=hardware.get_compute_dtype(self.device),
        ).to(self.device)

    def build_caption_parts(self) -> dict[str, Any]:
        width = self.settings.width
        statements = self.statements
        policy_head = CaptionPolicyHead(statements, width, **self.get_policy_options())
        visual_encoder, language_model = self.build_encoders()
        return {
            "statements": statements,
            "feature_extractor": CaptionRotation(statements) if self.settings.egocentric else None,
            "visual_encoder": visual_encoder,
            "language_model": language_model,
            "caption_encoder": CaptionEncoder(
                len(statements), width, self.settings.statement_embeddings
            ),
            "policy_head": policy_head,
        }

    def build_pixel_parts(self) -> dict[str, Any]:
        width = self.settings.width
        extractor = TileFeatureExtractor(self.settings.channels)
        output_layer = hsclrl.layer_init(nn.Linear(extractor.output_size, width))
        texts = hsclrl.list_texts(CRAFT_STATEMENTS, CLAIMS, ACTION_COUNT)
        return {
            "statements": CRAFT_STATEMENTS,
            "feature_extractor": extractor,
            "visual_encoder": nn.Sequential(output_layer, nn.LayerNorm(width)),
            "language_model": TextEncoder(texts, width),
            "caption_encoder": CaptionSum(),
            "policy_head": PixelPolicyHead(
                extractor.side_width, width, **self.get_policy_options()
            ),
        }

    def get_policy_options(self) -> dict[str, Any]:
        return {
            "gain": self.settings.policy_gain,
            "soft_mask": self.settings.mask != "none",
            "move_cues": self.settings.move_cues,
            "claim_cues": self.settings.claim_cues,
        }

    def build_encoders(self) -> tuple[nn.Module, nn.Module]:
        """Return V and L."""
        width = self.settings.width
        texts = hsclrl.list_texts(self.statements, CLAIMS, ACTION_COUNT)
        return FrameEncoder(self.settings.channels, width), TextEncoder(texts, width)

    def build_optimizer(self, agent: AnyAgent) -> torch.optim.Optimizer:
        if isinstance(agent, hsclrl.Agent):
            return torch.optim.Adam(agent.parameters(), self.settings.lr)
        encoders = agent.feature_extractor, agent.visual_encoder, agent.language_model
        hidden = nn.ModuleList([*encoders, agent.block])
        matrices = [layer.weight for layer in hidden.modules() if isinstance(layer, nn.Linear)]
        return Muon(
            agent,
            matrices if self.settings.muon else [],
            self.settings.lr,
            self.settings.weight_decay,
            self.pool,
        )

    def build_updater(self, updater_type: Callable = ActorCriticUpdater) -> Any:
        """Return None for a plain run, which uses hsclrl.update."""
        if self.settings.plain:
            return None
        config = self.settings.extract_config(ActorCriticConfig)
        return updater_type(config, self.pool)

    def get_batch_type(self) -> type[GameBatch]:
        return StockGameBatch if self.settings.stock_game else GameBatch

    def build_games(self, episode_indices: Iterable[int], evaluation: bool) -> GameBatch:
        seeds = [get_world_seed(self.settings.seed, index, evaluation) for index in episode_indices]
        return self.get_batch_type()(seeds, self.pool, len(self.statements))

    def build_env(self, on_episode: Callable[[Episode], Any]) -> CrafterVectorEnv:
        settings = self.settings
        return CrafterVectorEnv(
            self.build_games(range(settings.num_envs), evaluation=False),
            Bonus(settings.extract_config(BonusConfig), settings.num_envs),
            settings.game_weight,
            settings.seed,
            self.device,
            on_episode,
        )
