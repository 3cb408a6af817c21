"""Build the parts of a caption run from its settings. An ablation is a different part."""

from collections.abc import Sequence
from typing import Any

from torch import nn

import hsclrl
from hsclrl_lab.actor_critic import ActorCriticConfig
from hsclrl_lab.game.caption.agent import CaptionAgent
from hsclrl_lab.game.caption.bonus import Bonus, BonusConfig
from hsclrl_lab.game.caption.encoders import CaptionEncoder, FrameEncoder, TextEncoder
from hsclrl_lab.game.caption.env import CaptionEnv, CaptionObserver
from hsclrl_lab.game.caption.games import CaptionBatch, StockCaptionBatch
from hsclrl_lab.game.caption.play import CaptionPlayer
from hsclrl_lab.game.caption.policy import CaptionPolicyHead
from hsclrl_lab.game.caption.rotation import CaptionRotation
from hsclrl_lab.game.caption.statements import CLAIMS, ROUTE, STATEMENTS
from hsclrl_lab.game.caption.updater import CaptionUpdater
from hsclrl_lab.game.engine.env import CrafterEnv
from hsclrl_lab.game.factory import Factory
from hsclrl_lab.muon import Muon

ACTION_COUNT = CaptionPolicyHead.action_count


class CaptionFactory(Factory):
    @property
    def statements(self) -> list[str]:
        return STATEMENTS if self.settings.routes else STATEMENTS[:ROUTE]

    def build_agent(self) -> Any:
        settings = self.settings
        return CaptionAgent(
            **self.build_agent_parts(),
            claims=CLAIMS,
            width=settings.width,
            tau=settings.tau,
            center_texts=settings.center_texts,
            project_state=settings.project_state,
            oracle_losses=settings.mask == "true",
            compute_dtype=settings.get_dtype(),
        ).to(self.device)

    def build_agent_parts(self) -> dict[str, Any]:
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

    def get_policy_options(self) -> dict[str, Any]:
        return {
            "gain": self.settings.policy_gain,
            "soft_mask": self.settings.mask != "none",
            "move_features": self.settings.move_features,
            "claim_features": self.settings.claim_features,
        }

    def build_encoders(self) -> tuple[nn.Module, nn.Module]:
        """Return V and L."""
        width = self.settings.width
        texts = hsclrl.list_texts(self.statements, CLAIMS, ACTION_COUNT)
        return FrameEncoder(self.settings.channels, width), TextEncoder(texts, width)

    def build_optimizer(self, agent: Any) -> Any:
        settings = self.settings
        hidden = [agent.feature_extractor, agent.visual_encoder, agent.language_model, agent.block]
        modules = hidden if settings.muon else []
        arguments = agent, modules, settings.lr, settings.weight_decay, self.pool.parallel_map
        return Muon(*arguments, dtype=settings.get_dtype())

    def build_updater(self) -> Any:
        config = self.settings.extract_config(ActorCriticConfig)
        return CaptionUpdater(config, self.pool, self.settings.negatives == "random")

    def build_batch(self, seeds: Sequence[int]) -> CaptionBatch:
        batch_type = StockCaptionBatch if self.settings.stock_game else CaptionBatch
        return batch_type(seeds, self.pool, len(self.statements))

    def build_observer(self, games: Any) -> Any:
        return CaptionObserver(games, self.device)

    def build_env(self, env: CrafterEnv) -> Any:
        bonus = Bonus(self.settings.extract_config(BonusConfig), len(env.games))
        return CaptionEnv(env, self.build_observer(env.games), bonus, self.settings.game_weight)

    def build_player(self, agent: Any) -> CaptionPlayer:
        return CaptionPlayer(agent, self)
