"""A batch of Crafter games: their frames, their rewards and their episode statistics."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import crafter
import numpy as np
from crafter import constants

from hsclrl_lab.game.engine import kernels
from hsclrl_lab.game.engine.drawing import load_assets, render_frame
from hsclrl_lab.game.engine.rules import FIRST_CRAFT
from hsclrl_lab.game.engine.terrain import generate_world
from hsclrl_lab.game.engine.threads import ThreadPool
from hsclrl_lab.game.engine.world import HEALTH, MAX_STEPS, WORLD, World, copy_stock_state

Episode = dict[str, Any]  # "stats", as crafter.Recorder writes them, and "counts"
ALL = slice(None)


class GameBatch:
    """One episode of crafter.Env(seed=seed) for each of `seeds`, on the compiled engine."""

    FIRST_CLAIM = FIRST_CRAFT  # the report counts the actions from here on as claims

    def __init__(self, seeds: Sequence[int], pool: ThreadPool | None = None) -> None:
        self.pool = pool or ThreadPool()
        self.prefetched: dict[int, Callable[[], World]] = {}  # by seed
        self.worlds = np.zeros(len(seeds), WORLD)
        self.frames = np.zeros((len(seeds), 64, 64, 3), np.uint8)  # each step overwrites them
        self.returns = np.zeros(len(seeds))  # of the game's own reward
        self.counts = np.zeros((len(seeds), 3), np.int64)  # actions awake, claims, false claims
        self.pool.parallel_map(self.start_episode, range(len(seeds)), seeds)

    def __len__(self) -> int:
        return len(self.worlds)

    def prefetch_world(self, seed: int) -> None:
        """Generate this world in the background, for a later `start_episode`."""
        self.prefetched[seed] = self.pool.submit_job(generate_world, seed)

    def start_episode(self, env_index: int, seed: int) -> None:
        self.returns[env_index] = 0
        self.counts[env_index] = 0
        self.reset_world(env_index, seed)

    def step(self, actions: np.ndarray, envs: slice = ALL) -> np.ndarray:
        """Step `envs`, and return the game's own rewards."""
        kernels.count_claims(self.worlds[envs], actions, self.FIRST_CLAIM, self.counts[envs])
        rewards = self.step_worlds(actions, envs)
        self.returns[envs] += rewards
        return rewards

    def reset_world(self, env_index: int, seed: int) -> None:
        job = self.prefetched.pop(seed, None)
        self.worlds[env_index] = job() if job else generate_world(seed)
        render_frame(self.worlds[env_index], self.frames[env_index], load_assets())

    def step_worlds(self, actions: np.ndarray, envs: slice) -> np.ndarray:
        step_chunk = partial(kernels.step_worlds, assets=load_assets())
        arrays = self.worlds[envs], self.frames[envs], actions
        return np.concatenate(self.pool.map_chunks(step_chunk, *arrays))

    def compute_truth(self) -> np.ndarray:
        """Return which claims the rules make true: [B, K]."""
        truth = np.empty((len(self), len(constants.actions) - self.FIRST_CLAIM), bool)
        kernels.write_truth(self.worlds, self.FIRST_CLAIM, truth)
        return truth

    def is_terminated(self) -> np.ndarray:
        return self.worlds["inventory"][:, HEALTH] == 0

    def is_done(self) -> np.ndarray:
        return self.is_terminated() | (self.worlds["step"] >= MAX_STEPS)

    def get_episode(self, env_index: int) -> Episode:
        world = self.worlds[env_index]
        stats = {"length": int(world["step"]), "reward": round(self.returns.item(env_index), 1)}
        for name, count in zip(constants.achievements, world["achievements"].tolist(), strict=True):
            stats[f"achievement_{name}"] = count
        return {"stats": stats, "counts": self.counts[env_index].tolist()}

    def select_envs(self, mask: np.ndarray) -> None:
        """Drop the environments where `mask` is false."""
        self.worlds = self.worlds[mask]
        self.frames = self.frames[mask]
        self.returns = self.returns[mask]
        self.counts = self.counts[mask]


class StockGameBatch(GameBatch):
    """The same, on the unmodified crafter.Env. `worlds` holds copies of its state."""

    def __init__(self, seeds: Sequence[int], pool: ThreadPool | None = None) -> None:
        self.envs = [crafter.Env() for _ in seeds]
        super().__init__(seeds, pool)

    def prefetch_world(self, seed: int) -> None:
        """The stock game generates its own worlds."""

    def reset_world(self, env_index: int, seed: int) -> None:
        env = self.envs[env_index]
        env._seed = seed
        env._episode = 0
        self.frames[env_index] = env.reset()
        copy_stock_state(env, self.worlds[env_index])

    def step_worlds(self, actions: np.ndarray, envs: slice) -> np.ndarray:
        rewards = []
        for env_index, action in zip(range(len(self))[envs], actions, strict=True):
            self.frames[env_index], reward, _, _ = self.envs[env_index].step(action)
            copy_stock_state(self.envs[env_index], self.worlds[env_index])
            rewards.append(reward)
        return np.array(rewards)

    def select_envs(self, mask: np.ndarray) -> None:
        super().select_envs(mask)
        self.envs = list(compress(self.envs, mask))
