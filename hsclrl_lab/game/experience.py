"""Line 7's labels and the text in s, from frames and the agent's own actions.

This is all that the design of the default agent knows of Crafter:
  The frame    is 9 rows of 9 tiles. The first 7 rows are a view centered on the player, and the
               last 2 are the inventory: 16 slots, whose pixels change only with their contents.
  The slots    Food, drink and energy start full and fall a point at a time. Five slots hold
               supplies, of which four are raw materials, and the rest hold what those lead to.
  The actions  have names. Four move in known directions, and `do` acts on the tile in front.
               The last ten place or make something, and change the items if they succeed. A table
               or a furnace is of use with raw materials, soon after it is placed.
  The reward   is above 0.25 for an achievement, which is paid once an episode.
It is not told what any tile or digit looks like, any recipe, or which achievement a reward is for.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from crafter import constants
from torch import Tensor

from hsclrl import State

TILE = 7  # pixels
VIEW_ROWS = 7
SLOT_COUNT = 16
VITALS = slice(1, 4)  # among the slots
ITEMS = slice(4, SLOT_COUNT)
SUPPLIES = slice(4, 9)
MATERIALS = slice(5, 9)
ACTIONS = [name.replace("_", " ") for name in constants.actions]
MOVES = slice(1, 5)  # among the actions
DIRECTIONS = ((-1, 0), (1, 0), (0, -1), (0, 1))  # of the moves, as (dx, dy)
DO = ACTIONS.index("do")
FIRST_CLAIM = ACTIONS.index("place stone")
CLAIMS = [(f"can {action}", f"cannot {action}") for action in ACTIONS[FIRST_CLAIM:]]
STATIONS = [ACTIONS.index(f"place {name}") - FIRST_CLAIM for name in ("table", "furnace")]
ACHIEVEMENT_THRESHOLD = 0.25

STATEMENTS = [f"did {action}" for action in ACTIONS[FIRST_CLAIM:]]
STATEMENTS += [f"regained {vital}" for vital in ("food", "drink", "energy")]
HASH_COUNT = 509  # a test checks that no two contents of a slot collide
HASH_WEIGHTS = np.random.RandomState(1).randint(1, 1000, TILE * TILE * 3).astype(np.int32)
TRIAL_SUCCESSES = 30  # after this many, a claim's false labels have their full weight


def hash_slots(frames: np.ndarray) -> np.ndarray:
    """Return a hash of the pixels of each inventory slot: [B, 64, 64, 3] -> [B, 16]."""
    rows = frames[:, VIEW_ROWS * TILE : 9 * TILE, : 9 * TILE].reshape(-1, 2, TILE, 9, TILE * 3)
    tiles = rows.swapaxes(2, 3).reshape(len(frames), 18, -1)
    return tiles[:, :SLOT_COUNT] @ HASH_WEIGHTS % HASH_COUNT


class Changes(NamedTuple):
    """What one step did to the inventory."""

    slots: np.ndarray  # the new hashes, [B, 16]
    has_changed: np.ndarray  # [B, 16]
    vital_gains: np.ndarray  # in points, [B, 3]
    claimed: np.ndarray  # the action's claim, one-hot or none, [B, K]
    succeeded: np.ndarray  # the same, if it was true


class Observer:
    """The agent's memory of each running episode. It begins with the episodes' first `frames`."""

    def __init__(self, frames: np.ndarray, device: torch.device) -> None:
        self.device = device
        self.memory = {
            "slots": hash_slots(frames),
            "caption": np.zeros((len(frames), len(STATEMENTS)), bool),
            "levels": np.zeros((len(frames), 3), np.int8),  # of the vitals: 0 is full, then -1
            "levels_by_hash": np.ones((len(frames), 3, HASH_COUNT), np.int8),  # unseen is 1
        }
        self.start_episodes(np.arange(len(frames)), frames)

    def start_episodes(self, env_indices: np.ndarray, frames: np.ndarray) -> None:
        memory = self.memory
        for index in env_indices:
            memory["slots"][index] = hash_slots(frames[index, None])[0]
            memory["caption"][index] = False
            memory["levels"][index] = 0
            memory["levels_by_hash"][index] = 1
            memory["levels_by_hash"][index, range(3), memory["slots"][index, VITALS]] = 0

    def record_step(self, actions: np.ndarray, frames: np.ndarray) -> Changes:
        """A claim was true if its action changed the pixels of an item."""
        memory = self.memory
        slots = hash_slots(frames)
        has_changed = slots != memory["slots"]
        claimed = actions[:, None] == np.arange(FIRST_CLAIM, len(ACTIONS))
        succeeded = claimed & has_changed[:, ITEMS].any(1, keepdims=True)

        # No digit is read: pixels that a vital shows for the first time are one point lower.
        indices = np.arange(len(slots))[:, None], np.arange(3), slots[:, VITALS]
        known_levels = memory["levels_by_hash"][indices]
        levels = np.where(known_levels > 0, memory["levels"] - 1, known_levels)
        vital_gains = levels - memory["levels"]

        memory["levels_by_hash"][indices] = levels
        memory["levels"] = levels
        memory["slots"] = slots
        memory["caption"] |= np.hstack([succeeded, vital_gains > 0])
        return Changes(slots, has_changed, vital_gains, claimed, succeeded)

    def get_state(self, frames: np.ndarray) -> State:
        return self.to_device(image=frames, caption=self.memory["caption"])

    def to_device(self, **arrays: np.ndarray) -> State:
        tensors = {name: torch.from_numpy(x) for name, x in arrays.items()}
        return {name: x.to(self.device, non_blocking=True) for name, x in tensors.items()}

    def select_envs(self, mask: np.ndarray) -> None:
        self.memory = {name: x[mask] for name, x in self.memory.items()}


class ExperienceEnv:
    """An hsclrl.VectorEnv on `env`, which gives only frames, rewards and the two flags.

    The task reward is game_weight * the game's + what `bonus`, a bonus.Bonus, computes.
    """

    def __init__(self, env: Any, bonus: Any, game_weight: float, device: torch.device) -> None:
        self.env = env
        self.bonus = bonus
        self.game_weight = game_weight
        frames = env.reset()
        self.observer = Observer(frames, device)
        self.finished = np.zeros(0, np.int64)  # the indices of the environments to reset
        self.success_counts = np.zeros(len(CLAIMS), np.int64)
        self.start_episodes(np.arange(len(frames)), frames)

    def start_episodes(self, env_indices: np.ndarray, frames: np.ndarray) -> None:
        self.observer.start_episodes(env_indices, frames)
        self.bonus.start_episodes(env_indices, self.observer.memory["slots"])

    def reset(self) -> State:
        frames = self.env.reset()
        self.bonus.end_episodes(self.finished)
        self.start_episodes(self.finished, frames)
        self.finished = self.finished[:0]
        return self.observer.get_state(frames)

    def step(self, actions: Tensor) -> tuple:
        """Only the action's own claim gets a label."""
        host_actions = actions.cpu().numpy()
        frames, game_rewards, terminated, truncated = self.env.step(host_actions)
        self.finished = np.flatnonzero(terminated | truncated)
        changes = self.observer.record_step(host_actions, frames)
        bonuses = self.bonus.compute_rewards(changes, game_rewards, terminated)

        # A claim that has seldom succeeded is not ruled out by its failures, so it is tried again.
        self.success_counts += changes.succeeded.sum(0)
        failure_weights = np.minimum(1, self.success_counts / TRIAL_SUCCESSES)
        label_weights = np.where(changes.succeeded, 1, changes.claimed * failure_weights)
        labels = self.observer.to_device(
            truth=changes.succeeded,
            label_weights=label_weights.astype(np.float32),
            reward=(self.game_weight * game_rewards + bonuses).astype(np.float32),
        )
        rewards = labels.pop("reward")
        return self.observer.get_state(frames), rewards, terminated, truncated, labels

    def list_arrays(self) -> dict[str, np.ndarray]:
        """Return all that resuming needs, apart from the game."""
        return self.observer.memory | self.bonus.arrays | {"success_counts": self.success_counts}

    def load_rates(self, state_dict: dict[str, Any]) -> None:
        """Load how often each event and each success has occurred."""
        for name in ("rates", "success_counts"):
            self.list_arrays()[name][:] = state_dict[name].numpy()

    def state_dict(self) -> dict[str, Any]:
        return self.env.state_dict() | {k: torch.tensor(x) for k, x in self.list_arrays().items()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.load_rates(state_dict)
        if self.env.load_state_dict(state_dict):  # otherwise its episodes start again
            for name, array in self.list_arrays().items():
                array[:] = state_dict[name].numpy()
