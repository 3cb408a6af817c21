"""Questions as a VectorEnv for hsclrl.train. An episode is one answer, and takes one time step."""

import random
from collections.abc import Callable, Sequence
from itertools import batched, groupby
from typing import Any

import torch
from torch import Tensor

from hsclrl import State
from hsclrl_lab.mmhal.examples import Example
from hsclrl_lab.mmhal.grading import grade_answer, is_false_denial
from hsclrl_lab.mmhal.policy import remove_padding
from hsclrl_lab.mmhal.settings import Settings

FALSE_DENIAL_REWARD = -2.0
PHOTO_QUESTIONS = 6  # consecutive questions about one photo, which share its computation


def compute_task_reward(example: Example, answer: str) -> float:
    if grade_answer(example, answer) == "correct":
        return 1.0
    return FALSE_DENIAL_REWARD if is_false_denial(example, answer) else 0.0


class QuestionEnv:
    """It asks `examples` in a new random order in each epoch, each `group_size` times at once.

    `v` is V of each example's image. `metadata` is stored with the position in a checkpoint.
    """

    def __init__(
        self,
        examples: Sequence[Example],
        v: Tensor,
        decode: Callable[[list[int]], str],
        settings: Settings,
        metadata: dict[str, Any],
    ) -> None:
        self.examples = examples
        self.v = v
        self.decode = decode
        self.settings = settings
        self.metadata = metadata
        self.order: list[int] = []  # of the epochs so far
        self.position = 0  # in `order`

    def add_epoch(self) -> None:
        rng = random.Random(f"{self.settings.seed} {len(self.order)}")
        indices = rng.sample(range(len(self.examples)), len(self.examples))
        indices.sort(key=lambda index: self.examples[index].image_hash)
        photos = groupby(indices, lambda index: self.examples[index].image_hash)
        parts = [part for _, group in photos for part in batched(group, PHOTO_QUESTIONS)]
        self.order += [index for part in rng.sample(parts, len(parts)) for index in part]

    def reset(self) -> State:
        end = self.position + self.settings.num_envs
        while len(self.order) < end:
            self.add_epoch()
        indices = torch.tensor(self.order[self.position : end])
        indices = indices.repeat_interleave(self.settings.group_size)
        return {"index": indices, "v": self.v[indices]}

    def step(self, actions: Tensor) -> tuple[State, Tensor, bool, bool]:
        state = self.reset()
        rewards = [
            compute_task_reward(self.examples[index], self.decode(answer))
            for index, answer in zip(state["index"].tolist(), remove_padding(actions), strict=True)
        ]
        self.position += self.settings.num_envs
        return state, torch.tensor(rewards), True, False

    def state_dict(self) -> dict[str, Any]:
        return self.metadata | {"position": self.position}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.position = state_dict["position"]
