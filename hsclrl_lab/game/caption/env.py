"""The caption agent's view of the game: its observer, and its hsclrl.VectorEnv."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hsclrl import State
from hsclrl_lab.game.caption.bonus import Bonus
from hsclrl_lab.game.caption.games import CaptionBatch
from hsclrl_lab.game.engine.env import CrafterEnv


@dataclass
class CaptionObserver:
    """It has the methods of experience.Observer, but the state is in `games`."""

    games: CaptionBatch
    device: torch.device

    def get_state(self, frames: np.ndarray) -> State:
        return self.games.get_state(self.device)

    def record_step(self, actions: np.ndarray, frames: np.ndarray) -> None:
        pass

    def select_envs(self, mask: np.ndarray) -> None:
        pass


class CaptionEnv:
    """The reward is game_weight * the game's + the bonus."""

    def __init__(
        self, env: CrafterEnv, observer: CaptionObserver, bonus: Bonus, game_weight: float
    ) -> None:
        self.env = env
        self.observer = observer
        self.games = observer.games
        self.bonus = bonus
        self.game_weight = game_weight
        bonus.start_episodes(self.games, slice(None))

    def reset(self) -> State:
        finished = np.flatnonzero(self.games.is_done()).tolist()
        frames = self.env.reset()
        for env_index in finished:
            self.bonus.end_episode(env_index)
            self.bonus.start_episodes(self.games, slice(env_index, env_index + 1))
        return self.observer.get_state(frames)

    def step(self, actions: Tensor) -> tuple[State, Tensor, np.ndarray, np.ndarray]:
        frames, game_rewards, terminated, truncated = self.env.step(actions.cpu().numpy())
        total = self.game_weight * game_rewards + self.bonus.compute_rewards(self.games)
        rewards = torch.from_numpy(total).float().to(self.observer.device, non_blocking=True)
        return self.observer.get_state(frames), rewards, terminated, truncated

    def load_rates(self, state_dict: dict[str, Any]) -> None:
        self.bonus.rates[:] = state_dict["rates"].numpy()

    def state_dict(self) -> dict[str, Any]:
        bonus = {"rates": self.bonus.rates, "held": self.bonus.seen_mask}
        return self.env.state_dict() | {name: torch.tensor(x) for name, x in bonus.items()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        episodes_continue = self.env.load_state_dict(state_dict)
        self.load_rates(state_dict)
        self.bonus.start_episodes(self.games, slice(None))
        if episodes_continue:
            self.bonus.seen_mask[:] = state_dict["held"].numpy()
