"""Build the parts of a Crafter run from its settings."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

import hsclrl
from hsclrl_lab.actor_critic import ActorCriticConfig, ActorCriticUpdater
from hsclrl_lab.game.agent import build_agent
from hsclrl_lab.game.bonus import Bonus, BonusConfig
from hsclrl_lab.game.engine.env import CrafterEnv, list_world_seeds
from hsclrl_lab.game.engine.games import GameBatch, StockGameBatch
from hsclrl_lab.game.engine.threads import ThreadPool
from hsclrl_lab.game.experience import ExperienceEnv, Observer
from hsclrl_lab.game.play import Player
from hsclrl_lab.muon import Muon

MUON_SCALE = 5.0  # the same for every matrix, or V's small first layers learn too slowly


@dataclass
class Factory:
    settings: Any
    device: torch.device
    worker_count: int = 0

    def __post_init__(self) -> None:
        self.pool = ThreadPool(self.worker_count)

    def build_agent(self) -> hsclrl.Agent:
        return build_agent(self.settings).to(self.device)

    def build_optimizer(self, agent: hsclrl.Agent) -> torch.optim.Optimizer:
        settings = self.settings
        if not settings.muon:
            return torch.optim.Adam(agent.parameters(), settings.lr)
        hidden: list[Any] = [agent.visual_encoder, agent.policy_head.hidden_layers]
        arguments = agent, hidden, settings.lr, settings.weight_decay
        return Muon(*arguments, self.pool.parallel_map, MUON_SCALE, settings.get_dtype())

    def build_updater(self) -> ActorCriticUpdater | None:
        """Return None if the update is hsclrl.update with no part replaced."""
        if not self.settings.actor_critic:
            return None
        return ActorCriticUpdater(self.settings.extract_config(ActorCriticConfig))

    def build_games(self, episode_indices: Iterable[int], evaluation: bool) -> GameBatch:
        return self.build_batch(list_world_seeds(self.settings.seed, episode_indices, evaluation))

    def build_batch(self, seeds: Sequence[int]) -> GameBatch:
        batch_type = StockGameBatch if self.settings.stock_game else GameBatch
        return batch_type(seeds, self.pool)

    def build_observer(self, games: GameBatch) -> Observer:
        return Observer(games.frames, self.device)

    def build_env(self, env: CrafterEnv) -> ExperienceEnv:
        bonus = Bonus(self.settings.extract_config(BonusConfig), len(env.reset()))
        return ExperienceEnv(env, bonus, self.settings.game_weight, self.device)

    def build_player(self, agent: hsclrl.Agent) -> Player:
        return Player(agent, self)
