"""The exploration bonus: a reward for each event's first occurrence in an episode, larger if rare.

Every event comes from the inventory's pixels, the agent's actions and the game's reward.
"""

from dataclasses import dataclass

import numpy as np

from hsclrl_lab.game.experience import (
    ACHIEVEMENT_THRESHOLD,
    HASH_COUNT,
    MATERIALS,
    SLOT_COUNT,
    STATIONS,
    SUPPLIES,
    VITALS,
    Changes,
)

RATE_OFFSET = 0.1  # an event that never occurred earns weight / RATE_OFFSET
RATE_STEP = 0.01  # of the moving average over episodes
STATION_STEPS = 8  # for which a table or a furnace counts as at hand
MAX_REPEATS = 4  # achievements that one slot tells apart, by their order

# The index of each event. Event 0 stands for none.
SUPPLY_EVENTS = 1 + HASH_COUNT * np.arange(SUPPLIES.stop - SUPPLIES.start)  # plus the slot's hash
FIRST_ACHIEVEMENT_EVENT = SUPPLY_EVENTS[-1] + HASH_COUNT
ACHIEVEMENT_EVENT_COUNT = SLOT_COUNT * MAX_REPEATS
SUBSETS = np.arange(1, 2**6)  # of the four raw materials and the two stations, as bit masks
SUBSET_EVENTS = FIRST_ACHIEVEMENT_EVENT + ACHIEVEMENT_EVENT_COUNT + np.arange(len(SUBSETS))


@dataclass(kw_only=True)
class BonusConfig:
    """settings.py describes these weights."""

    achievement_bonus: float
    supply_bonus: float
    item_set_bonus: float
    vital_bonus: float
    death_penalty: float


class Bonus:
    """weight * (1 - rate) / (rate + RATE_OFFSET), where rate is the share of recent episodes.

    With the game's own 1, an achievement then earns in proportion to 1 / (rate + RATE_OFFSET),
    which approximates the gradient of Crafter's score, a geometric mean.
    """

    def __init__(self, config: BonusConfig, num_envs: int) -> None:
        self.config = config
        self.weights = np.zeros(SUBSET_EVENTS[-1] + 1)
        self.weights[1:FIRST_ACHIEVEMENT_EVENT] = config.supply_bonus
        self.weights[FIRST_ACHIEVEMENT_EVENT:] = config.achievement_bonus
        self.weights[SUBSET_EVENTS] = config.item_set_bonus
        self.arrays: dict[str, np.ndarray] = {
            "rates": np.zeros(len(self.weights)),
            "seen": np.zeros((num_envs, len(self.weights)), bool),  # in the current episode
            "initial_slots": np.zeros((num_envs, SLOT_COUNT), np.int32),  # with no items
            "station_timers": np.zeros((num_envs, len(STATIONS)), np.int64),
            "had_gained": np.zeros((num_envs, 3), bool),  # which vitals rose on the last step
        }

    def start_episodes(self, env_indices: np.ndarray, slots: np.ndarray) -> None:
        for name in ("seen", "station_timers", "had_gained"):
            self.arrays[name][env_indices] = 0
        self.arrays["initial_slots"][env_indices] = slots[env_indices]
        initial_events = SUPPLY_EVENTS + slots[env_indices, SUPPLIES]
        self.arrays["seen"][env_indices[:, None], initial_events] = True

    def end_episodes(self, env_indices: np.ndarray) -> None:
        for seen in self.arrays["seen"][env_indices]:
            self.arrays["rates"] += RATE_STEP * (seen - self.arrays["rates"])

    def compute_rewards(
        self, changes: Changes, game_rewards: np.ndarray, terminated: np.ndarray
    ) -> np.ndarray:
        supply_events = SUPPLY_EVENTS + changes.slots[:, SUPPLIES]
        achievement_events = self.detect_achievements(changes, game_rewards)
        events = np.column_stack([supply_events, achievement_events, self.detect_sets(changes)])
        indices = np.arange(len(events))[:, None], events
        is_new = ~self.arrays["seen"][indices]
        self.arrays["seen"][indices] = True
        rates = self.arrays["rates"][events]
        rewards = (is_new * self.weights[events] * (1 - rates) / (rates + RATE_OFFSET)).sum(1)
        rewards += self.config.vital_bonus * changes.vital_gains.sum(1)
        return rewards - self.config.death_penalty * terminated

    def detect_achievements(self, changes: Changes, game_rewards: np.ndarray) -> np.ndarray:
        """An achievement is the n-th reward that came with a change of one slot, or of none: [B].

        A vital counts if it rose on this step or the last, as waking follows a gain of energy.
        """
        has_changed = changes.has_changed.copy()
        has_changed[:, VITALS] = (changes.vital_gains > 0) | self.arrays["had_gained"]
        self.arrays["had_gained"][:] = changes.vital_gains > 0
        last_slot = (has_changed * np.arange(SLOT_COUNT)).max(1)  # health, or none, is 0
        first_event = FIRST_ACHIEVEMENT_EVENT + MAX_REPEATS * last_slot
        earlier_events = first_event[:, None] + np.arange(MAX_REPEATS - 1)
        repeats = np.take_along_axis(self.arrays["seen"], earlier_events, 1).sum(1)
        return np.where(game_rewards > ACHIEVEMENT_THRESHOLD, first_event + repeats, 0)

    def detect_sets(self, changes: Changes) -> np.ndarray:
        """Each subset of what is at hand is an event, such as wood, iron and a table: [B, 63]."""
        timers = self.arrays["station_timers"]
        timers[:] = np.where(changes.succeeded[:, STATIONS], STATION_STEPS, timers - 1)
        is_held = changes.slots[:, MATERIALS] != self.arrays["initial_slots"][:, MATERIALS]
        resources = np.hstack([is_held, timers > 0]) @ (1 << np.arange(6))
        return np.where(resources[:, None] & SUBSETS == SUBSETS, SUBSET_EVENTS, 0)
