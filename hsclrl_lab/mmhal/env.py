"""Graded candidates as a VectorEnv for hsclrl.train."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from hsclrl import State
from hsclrl_lab.mmhal.candidates import ACTION_COUNT, KEEP, Candidate, Step
from hsclrl_lab.mmhal.examples import Example
from hsclrl_lab.mmhal.grading import grade_answer, grade_objects
from hsclrl_lab.mmhal.objects import find_objects
from hsclrl_lab.mmhal.policy import stack_steps
from hsclrl_lab.mmhal.settings import MAX_PRICE, MIN_PRICE

# A correct answer earns 1. pi pays for leaving the draft, and most for replacing it: VQA's
# one-word references favor a brief answer more than people do.
EDIT_COSTS = {"draft": 0.0, "skip": 0.1, "denial": 0.1, "brief": 0.3, "sample": 0.3}
FALSE_DENIAL_COST = 2.0
OBJECT_REWARD = 0.3  # for each present object that a description has not yet named
OBJECT_ERROR = 10.0  # a sentence that names an absent object counts as this many incorrect answers


def score_candidate(
    example: Example, earlier_steps: Sequence[Step], candidate: Candidate
) -> tuple[float, float]:
    """Return (gain, errors). At a given price the task reward is gain - price * errors."""
    if candidate.source == "skip":
        return 0, 0
    if candidate.source == "denial":
        is_true = grade_answer(example, candidate.text) == "correct"
        return (
            (1, 0)
            if is_true and not candidate.objects & example.present
            else (-FALSE_DENIAL_COST, 1)
        )
    if example.kind != "description" and not earlier_steps:
        grade = grade_answer(example, candidate.text)
        return grade == "correct", grade == "incorrect"
    if grade_objects(example, candidate.text) == "incorrect":
        return 0, OBJECT_ERROR
    named = find_objects(example.question).union(*(step[KEEP].objects for step in earlier_steps))
    return OBJECT_REWARD * len(candidate.objects & example.present - named), 0


class QuestionEnv:
    """An episode answers a random example at a random price, log-uniform over the range.

    Rewards are relative to keeping the draft's sentence: a baseline that depends on the state.
    `metadata` is stored with the environment's state in a checkpoint.
    """

    def __init__(
        self,
        examples: Sequence[Example],
        episodes: Sequence[list[Step]],
        num_envs: int,
        metadata: dict[str, Any],
    ) -> None:
        self.states = stack_steps([step for steps in episodes for step in steps])
        self.first_indices = torch.tensor([0, *accumulate(map(len, episodes))][:-1])
        rows = []
        for example, steps in zip(examples, episodes, strict=True):
            for index, step in enumerate(steps):
                row = [(0.0, 0.0, False)] * ACTION_COUNT
                for action, candidate in enumerate(step):
                    gain, error_count = score_candidate(example, steps[:index], candidate)
                    row[action] = (
                        gain - EDIT_COSTS[candidate.source],
                        error_count,
                        candidate.continues,
                    )
                rows.append(row)
        gains, errors, continues = torch.tensor(rows, dtype=torch.float32).unbind(-1)  # [steps, A]
        self.gains = gains - gains[:, KEEP, None]
        self.errors = errors - errors[:, KEEP, None]
        self.continues = continues.bool()
        self.metadata = metadata
        self.indices = torch.zeros(num_envs, dtype=torch.long)  # each environment's step
        self.prices = torch.ones(num_envs)
        self.done = torch.ones(num_envs, dtype=torch.bool)

    def get_state(self) -> State:
        return {name: x[self.indices] for name, x in self.states.items()} | {"price": self.prices}

    def reset(self) -> State:
        count = int(self.done.sum())
        self.indices[self.done] = self.first_indices[
            torch.randint(len(self.first_indices), [count])
        ]
        log_prices = torch.empty(count).uniform_(math.log(MIN_PRICE), math.log(MAX_PRICE))
        self.prices[self.done] = log_prices.exp()
        self.done = torch.zeros_like(self.done)
        return self.get_state()

    def step(self, actions: Tensor) -> tuple[State, Tensor, Tensor, Tensor]:
        selected = self.indices, actions
        rewards = self.gains[selected] - self.prices * self.errors[selected]
        self.done = ~self.continues[selected]
        self.indices = self.indices + ~self.done
        # Scaling by price changes no optimal action, and gives every price a similar gradient.
        return self.get_state(), rewards / (1 + self.prices), self.done, torch.zeros_like(self.done)

    def state_dict(self) -> dict[str, Any]:
        return self.metadata | {"indices": self.indices, "prices": self.prices, "done": self.done}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.indices = state_dict["indices"]
        self.prices = state_dict["prices"]
        self.done = state_dict["done"]
