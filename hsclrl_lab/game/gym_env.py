"""The compiled Crafter as a Gymnasium vector environment. It needs the extra "gymnasium"."""

from typing import Any

import numpy as np
from crafter import constants
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from hsclrl_lab.game import scores
from hsclrl_lab.game.engine.env import MAX_SEED, CrafterEnv, list_world_seeds
from hsclrl_lab.game.engine.games import GameBatch

MAX_ENVS = 4096


class CrafterVectorEnv(VectorEnv):
    """`num_envs` games. One that finishes is reset on the same step, so no step is wasted.

    `episodes` holds a row for each episode finished since `reset`, as crafter.Recorder writes it.
    """

    def __init__(self, num_envs: int) -> None:
        if not 1 <= num_envs <= MAX_ENVS:
            raise ValueError(f"num_envs must be from 1 to {MAX_ENVS}, got {num_envs}")
        self.num_envs = num_envs
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space = spaces.Box(0, 255, (64, 64, 3), np.uint8)
        self.single_action_space = spaces.Discrete(len(constants.actions))
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.episodes: list[dict[str, Any]] = []
        self.env: CrafterEnv | None = None

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        """Start every game again. A `seed` gives the worlds of train_crafter.py --seed."""
        if options:
            raise ValueError(f"reset takes no options, got {list(options)}")
        super().reset(seed=seed)
        if seed is None:
            seed = int(self.np_random.integers(MAX_SEED + 1))
        games = GameBatch(list_world_seeds(seed, range(self.num_envs), evaluation=False))
        self.episodes = []
        self.env = CrafterEnv(games, seed, lambda episode: self.episodes.append(episode["stats"]))
        return games.frames.copy(), self.build_info(games)

    def step(self, actions: Any) -> tuple:
        if self.env is None:
            raise ResetNeeded("call reset before step")
        actions = np.asarray(actions)
        if actions not in self.action_space:  # the compiled game has no bounds checks
            raise ValueError(f"actions must be {self.num_envs} integers from 0 to 16: {actions}")
        frames, rewards, terminated, truncated = self.env.step(actions.astype(np.int64))
        done = terminated | truncated
        info = {}
        if done.any():
            final_frames = np.full(self.num_envs, None)
            for env_index in np.flatnonzero(done):
                final_frames[env_index] = frames[env_index].copy()
            final_info = self.build_info(self.env.games, done)
            info = {"final_obs": final_frames, "_final_obs": done}
            info |= {"final_info": final_info, "_final_info": done}
            frames = self.env.reset()
        return frames.copy(), rewards, terminated, truncated, info | self.build_info(self.env.games)

    def build_info(self, games: GameBatch, mask: Any = None) -> dict[str, Any]:
        """In Gymnasium's layout: "_key" says which environments have "key"."""
        if mask is None:
            mask = np.ones(self.num_envs, bool)
        counts = games.worlds["achievements"].T.copy()
        achievements = dict(zip(constants.achievements, counts, strict=True))
        achievements |= {f"_{name}": mask for name in constants.achievements}
        return {"achievements": achievements, "_achievements": mask}

    def compute_score(self) -> float:
        """Crafter's official score: that of the episodes that finished within 1M steps."""
        return scores.compute_official_score(self.episodes)
