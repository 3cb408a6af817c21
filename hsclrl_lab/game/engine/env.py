"""Crafter as an endless series of episodes, and the seeds of training and evaluation worlds."""

from collections.abc import Callable, Iterable
from itertools import count
from typing import Any

import numpy as np

from hsclrl_lab.game.engine.games import Episode, GameBatch, StockGameBatch

MAX_SEED = 999_999  # of a run
PREFETCH_COUNT = 32  # training worlds that are generated before they are needed


def get_world_seed(seed: int, episode_index: int, evaluation: bool) -> int:
    """Return a seed for crafter.Env, which hashes it. Training gets even hashes, evaluation odd."""
    candidates = count((seed << 40) + (episode_index << 8))
    return next(c for c in candidates if hash((c, 1)) % (2**31 - 1) % 2 == evaluation)


def list_world_seeds(seed: int, episode_indices: Iterable[int], evaluation: bool) -> list[int]:
    return [get_world_seed(seed, index, evaluation) for index in episode_indices]


class CrafterEnv:
    """Episode n runs in training world n of `seed`, in the first environment to finish.

    `games` starts with worlds 0 to B - 1. Each call overwrites the frames that the last returned.
    """

    def __init__(self, games: GameBatch, seed: int, on_episode: Callable[[Episode], Any]) -> None:
        self.games = games
        self.seed = seed
        self.on_episode = on_episode
        self.episode_indices = list(range(len(games)))
        self.episode_actions: list[list[int]] = [[] for _ in range(len(games))]
        self.prefetch_index = 0  # of the first episode whose world is not prefetched

    def reset(self) -> np.ndarray:
        """Start an episode wherever one has finished. Return all the frames, [B, 64, 64, 3]."""
        for env_index in np.flatnonzero(self.games.is_done()).tolist():
            self.on_episode(self.games.get_episode(env_index))
            self.start_episode(env_index, max(self.episode_indices) + 1, [])
        next_index = max(self.episode_indices) + 1
        for index in range(max(self.prefetch_index, next_index), next_index + PREFETCH_COUNT):
            self.games.prefetch_world(get_world_seed(self.seed, index, evaluation=False))
        self.prefetch_index = next_index + PREFETCH_COUNT
        return self.games.frames

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Return the frames, the game's rewards, `terminated` and `truncated`."""
        for history, action in zip(self.episode_actions, actions.tolist(), strict=True):
            history.append(action)
        rewards = self.games.step(actions)
        terminated = self.games.is_terminated()
        return self.games.frames, rewards, terminated, self.games.is_done() & ~terminated

    def start_episode(self, env_index: int, episode_index: int, actions: list[int]) -> None:
        """Start an episode, and replay `actions` in it."""
        self.episode_indices[env_index] = episode_index
        self.episode_actions[env_index] = actions
        self.games.start_episode(env_index, get_world_seed(self.seed, episode_index, False))
        for action in actions:
            self.games.step(np.array([action]), slice(env_index, env_index + 1))

    def state_dict(self) -> dict[str, Any]:
        """No world is saved: its seed and the actions so far reproduce it."""
        return {"playing": dict(enumerate(self.episode_indices)), "actions": self.episode_actions}

    def load_state_dict(self, state_dict: dict[str, Any]) -> bool:
        """Return whether the episodes continue. Those of the stock game must start again."""
        deterministic = not isinstance(self.games, StockGameBatch)
        for env_index, actions in enumerate(state_dict["actions"]):
            episode_index = state_dict["playing"][env_index]
            self.start_episode(env_index, episode_index, actions if deterministic else [])
        return deterministic
