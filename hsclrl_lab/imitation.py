"""Buffers of rare steps that an update sees again: those before a large reward, and successes."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from hsclrl import Rollout, State, flatten_states

HORIZON = 24  # steps of a trajectory, the rewarded one included
CAPACITY = 2048  # steps
SUCCESS_CAPACITY = 128  # steps for each claim


class RingBuffer:
    """The newest `capacity` rows of a dict of tensors. Index 0 is the oldest row."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.storage: State = {}  # allocated by the first `extend`
        self.write_count = 0

    def __len__(self) -> int:
        return min(self.write_count, self.capacity)

    def extend(self, rows: State) -> None:
        start = self.write_count % self.capacity
        row_count = 0
        for name, x in rows.items():
            if name not in self.storage:
                self.storage[name] = x.new_empty(self.capacity, *x.shape[1:])
            newest = x[-self.capacity :]
            row_count = len(newest)
            before_wrap = min(row_count, self.capacity - start)
            self.storage[name][start : start + before_wrap] = newest[:before_wrap]
            self.storage[name][: row_count - before_wrap] = newest[before_wrap:]
        self.write_count += row_count

    def gather(self, indices: Tensor, column_indices: Tensor | None = None) -> State:
        """Return x[indices], or x[indices, column_indices], of each tensor, from CPU indices."""
        if not self.storage:
            return {}
        storage = self.storage
        example = next(iter(storage.values()))
        positions = (self.write_count - len(self) + indices) % self.capacity
        if column_indices is not None:  # index_select is much faster than indexing on a CPU
            positions = positions * example.shape[1] + column_indices
            storage = flatten_states(storage)
        positions = positions.to(example.device, non_blocking=True)
        return {name: x.index_select(0, positions) for name, x in storage.items()}


class ImitationBuffer:
    """After a reward above `threshold`, keep the last HORIZON steps of that episode."""

    def __init__(self, threshold: float) -> None:
        self.threshold = threshold
        self.history = RingBuffer(2 * HORIZON)  # a row is one time step of B environments
        self.steps = RingBuffer(CAPACITY)  # a row is one step of one environment
        self.episode_lengths = np.zeros(1, np.int64)  # so far, in each environment

    def __len__(self) -> int:
        return len(self.steps)

    def store_rollout(self, rollout: Rollout) -> None:
        steps = rollout.states | {"action": rollout.actions}
        successes = rollout.rewards.cpu().numpy() > self.threshold
        running = ~(rollout.terminated | rollout.truncated).cpu().numpy()
        for start in range(0, len(successes), HORIZON):
            chunk = slice(start, start + HORIZON)
            self.history.extend({name: x[chunk] for name, x in steps.items()})
            time_index = len(self.history) - len(successes[chunk])
            indices: list[tuple[int, int]] = []
            for is_success, is_running in zip(successes[chunk], running[chunk], strict=True):
                lengths = self.episode_lengths + np.ones(len(is_success), np.int64)
                for env_index in np.flatnonzero(is_success).tolist():
                    length = min(lengths[env_index], HORIZON)
                    indices += [(time_index - age, env_index) for age in range(length)]
                self.episode_lengths = lengths * is_running
                time_index += 1
            if indices:
                self.steps.extend(self.history.gather(*torch.tensor(indices[-CAPACITY:]).T))

    def sample(self, batch_size: int) -> State:
        return self.steps.gather(torch.randint(len(self), (batch_size,)))

    def state_dict(self) -> dict[str, Any]:
        return {
            "history": self.history.gather(torch.arange(len(self.history))[-HORIZON:]),
            "steps": self.steps.gather(torch.arange(len(self.steps))),
            "episode_lengths": self.episode_lengths.tolist(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.history = RingBuffer(2 * HORIZON)
        self.history.extend(state_dict["history"])
        self.steps = RingBuffer(CAPACITY)
        self.steps.extend(state_dict["steps"])
        self.episode_lengths = np.array(state_dict["episode_lengths"])


class SuccessBuffer:
    """For each claim, the newest steps that were labelled true: at most one from each rollout."""

    def __init__(self) -> None:
        self.storage: State = {}  # [K, SUCCESS_CAPACITY, ...], allocated by the first rollout
        self.counts = torch.zeros((), dtype=torch.long)  # of each claim's stored successes, [K]

    def store_rollout(self, rollout: Rollout) -> None:
        """A claim with no success gets a row too, which is never sampled, so no shape varies."""
        steps = flatten_states(rollout.states | {"action": rollout.actions})
        has_success, rows = steps["truth"].max(0)
        claims = torch.arange(len(rows), device=rows.device)
        for name, x in steps.items():
            if name not in self.storage:
                self.storage[name] = x.new_zeros(len(rows), SUCCESS_CAPACITY, *x.shape[1:])
            self.storage[name][claims, self.counts % SUCCESS_CAPACITY] = x.index_select(0, rows)
        self.counts = self.counts + has_success

    def sample(self, count: int) -> State:
        """Return `count` steps for each claim. They are zeros, with no label, if it has none."""
        counts = self.counts[:, None]
        uniforms = torch.rand(len(counts), count, device=counts.device)
        ages = 1 + (uniforms * counts.clamp(max=SUCCESS_CAPACITY - 1)).long()
        starts = SUCCESS_CAPACITY * torch.arange(len(counts), device=counts.device)[:, None]
        rows = (starts + (counts - ages) % SUCCESS_CAPACITY).flatten()
        return {name: x.index_select(0, rows) for name, x in flatten_states(self.storage).items()}
