"""The compiled Crafter for Stable-Baselines3, which does not take Gymnasium's vector API."""

from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from hsclrl_lab.game.gym_env import CrafterVectorEnv


class CrafterVecEnv(VecEnv):
    """`envs` as a VecEnv. Its games are one object, so an attribute is the same for each index."""

    def __init__(self, envs: CrafterVectorEnv) -> None:
        self.envs = envs
        super().__init__(envs.num_envs, envs.single_observation_space, envs.single_action_space)

    def reset(self) -> np.ndarray:
        frames, _ = self.envs.reset(seed=self._seeds[0])
        self._reset_seeds()
        return frames

    def step_async(self, actions: np.ndarray) -> None:
        self.actions = actions

    def step_wait(self) -> tuple:
        frames, rewards, terminated, truncated, info = self.envs.step(self.actions)
        done = terminated | truncated
        infos: list[dict[str, Any]] = [
            {"TimeLimit.truncated": is_truncated} for is_truncated in truncated.tolist()
        ]
        for env_index in np.flatnonzero(done):
            infos[env_index]["terminal_observation"] = info["final_obs"][env_index]
        return frames, rewards.astype(np.float32), done, infos

    def close(self) -> None:
        self.envs.close()

    def get_attr(self, attr_name: str, indices: Any = None) -> list:
        return [getattr(self.envs, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        setattr(self.envs, attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: Any = None, **kwargs: Any) -> list:
        result = getattr(self.envs, method_name)(*args, **kwargs)
        return [result for _ in self._get_indices(indices)]

    def env_is_wrapped(self, wrapper_class: Any, indices: Any = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]
