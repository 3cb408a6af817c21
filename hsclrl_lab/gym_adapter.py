"""A Gymnasium vector environment as an hsclrl.VectorEnv. It needs the extra "gymnasium"."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Discrete
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers.vector import DictInfoToList
from torch import Tensor

from hsclrl import State

FlagFunction = Callable[[np.ndarray, dict[str, Any]], Sequence[bool]]


class GymnasiumAdapter:
    """`envs` has discrete actions and RGB observations [height, width, 3].

    It needs the autoreset mode SAME_STEP, unless it is a SyncVectorEnv, or an AsyncVectorEnv with
    shared memory, and has no vector wrapper. Only those reset a part of the batch correctly.

    From one environment's image and info, `label_fn` returns which claims are true, and
    `caption_fn` which statements hold. By default there is one statement, which always holds.
    """

    def __init__(
        self,
        envs: VectorEnv,
        label_fn: FlagFunction,
        caption_fn: FlagFunction = lambda image, info: [True],
        device: str | torch.device = "cpu",
        seed: int | None = None,
    ) -> None:
        shape = envs.single_observation_space.shape
        if shape is None or len(shape) != 3 or shape[2] != 3:
            raise ValueError(f"observations must be [height, width, 3], got {shape}")
        if not isinstance(envs.single_action_space, Discrete):
            raise ValueError(f"actions must be Discrete, got {envs.single_action_space}")
        resets_by_mask = isinstance(envs, SyncVectorEnv) or (
            isinstance(envs, AsyncVectorEnv) and envs.shared_memory
        )
        if envs.metadata.get("autoreset_mode") != AutoresetMode.SAME_STEP and not resets_by_mask:
            raise ValueError(f'{envs} must be made with autoreset_mode="SameStep"')
        self.envs = DictInfoToList(envs)
        self.first_action = envs.single_action_space.start
        self.label_fn = label_fn
        self.caption_fn = caption_fn
        self.device = device
        # Gymnasium seeds environment i with seed + i, so seeds 0 and 1 would share all but one.
        self.images, self.infos = self.envs.reset(seed=seed and seed * envs.num_envs)
        self.needs_reset = np.zeros(envs.num_envs, bool)

    def reset(self) -> State:
        """A masked reset also cancels the autoreset that NEXT_STEP would spend a step on."""
        if self.needs_reset.any():
            self.images, infos = self.envs.reset(options={"reset_mask": self.needs_reset.copy()})
            for env_index in np.flatnonzero(self.needs_reset):
                self.infos[env_index] = infos[env_index]
            self.needs_reset[:] = False
        return self.build_state(self.images, self.infos)

    def step(self, actions: Tensor) -> tuple[State, Tensor, Tensor, Tensor]:
        results: Any = self.envs.step(actions.cpu().numpy() + self.first_action)
        self.images, rewards, terminated, truncated, self.infos = results
        # SAME_STEP has already reset a finished environment, and put its last state in the info.
        was_reset = np.array(["final_obs" in info for info in self.infos])
        self.needs_reset = (terminated | truncated) & ~was_reset
        images = [info.get("final_obs", x) for x, info in zip(self.images, self.infos, strict=True)]
        infos = [info.get("final_info", info) for info in self.infos]
        return (
            self.build_state(images, infos),
            torch.tensor(rewards, dtype=torch.float32, device=self.device),
            torch.tensor(terminated),
            torch.tensor(truncated),
        )

    def build_state(self, images: Sequence[np.ndarray], infos: Sequence[dict[str, Any]]) -> State:
        arrays = {
            "image": list(images),
            "caption": list(map(self.caption_fn, images, infos)),
            "truth": list(map(self.label_fn, images, infos)),
        }
        return {name: torch.tensor(np.array(x), device=self.device) for name, x in arrays.items()}
