"""The exploration bonus: a reward when a statement first holds in an episode, larger if rare."""

from dataclasses import dataclass

import numpy as np
from crafter import constants

from hsclrl_lab.game.caption.games import CaptionBatch
from hsclrl_lab.game.caption.statements import (
    GROUPS,
    RESOURCES,
    ROUTE,
    STATEMENTS,
    replace_underscores,
)

VITAL_LEVELS = np.arange(40) % 10  # the first statements count health, food, drink and energy
# Every subset of the "at hand" statements, as a bit mask. "All of these hold" is an event too.
RESOURCE_COUNT = len(GROUPS["at hand"])
RESOURCE_BITS = 1 << np.arange(RESOURCE_COUNT)
SUBSETS = np.arange(1, 2**RESOURCE_COUNT)
# Few plants survive to ripen, so "has placed this many" is an event as well.
PLACE_PLANT = constants.achievements.index("place_plant")
PLANT_COUNTS = np.array([2, 3, 5])
USEFUL_COUNTS = {"wood": 9, "stone": 9, "coal": 2, "iron": 2}  # of any other item, 1
# These are rare but lead to no achievement, so a bonus for them would waste steps and supplies.
SURPLUS_STATEMENTS = ["facing edge", "facing lava", "facing arrow"] + [
    f"have {count} {replace_underscores(item)}"
    for item in constants.items
    for count in range(USEFUL_COUNTS.get(item, 1) + 1, 10)
]
RATE_OFFSET = 0.1  # an event that never occurred earns weight / RATE_OFFSET


@dataclass(kw_only=True)
class BonusConfig:
    """The weight of each kind of event. settings.py describes them."""

    achievement_bonus: float
    statement_bonus: float
    facing_bonus: float
    repeat_bonus: float
    item_set_bonus: float
    vital_bonus: float
    death_penalty: float
    include_surplus_events: bool


class Bonus:
    """weight * (1 - rate) / (rate + RATE_OFFSET), where rate is the share of recent episodes.

    With the game's own 1, an achievement then earns in proportion to 1 / (rate + RATE_OFFSET),
    which approximates the gradient of Crafter's score, a geometric mean.
    """

    def __init__(self, config: BonusConfig, num_envs: int) -> None:
        # The vital levels have no weight as statements, which would reward going hungry.
        # The statements from ROUTE on are not events.
        items = GROUPS["have"][len(VITAL_LEVELS) :]
        weights = dict.fromkeys(GROUPS["unlocked"], config.achievement_bonus)
        weights |= dict.fromkeys(items + GROUPS["asleep"], config.statement_bonus)
        weights |= dict.fromkeys(GROUPS["facing"] + GROUPS["plant"], config.facing_bonus)
        if not config.include_surplus_events:
            weights |= dict.fromkeys(SURPLUS_STATEMENTS, 0.0)
        self.weights = np.array(
            [weights.get(statement, 0.0) for statement in STATEMENTS[:ROUTE]]
            + [config.item_set_bonus] * len(SUBSETS)
            + [config.repeat_bonus] * len(PLANT_COUNTS)
        )
        self.rates = np.zeros(len(self.weights))
        self.seen_mask = np.zeros((num_envs, len(self.weights)), bool)  # in the current episode
        self.vital_weight = config.vital_bonus
        self.death_penalty = config.death_penalty
        self.vital_sums = np.zeros(num_envs, np.int64)

    def start_episodes(self, games: CaptionBatch, envs: slice) -> None:
        self.seen_mask[envs], self.vital_sums[envs] = detect_events(games, envs)

    def compute_rewards(self, games: CaptionBatch) -> np.ndarray:
        events, vital_sums = detect_events(games, slice(None))
        env_indices, new = divmod(np.flatnonzero(events > self.seen_mask), len(self.weights))
        rewards = self.weights[new] * (1 - self.rates[new]) / (self.rates[new] + RATE_OFFSET)
        survival_rewards = self.vital_weight * (vital_sums - self.vital_sums)
        survival_rewards -= self.death_penalty * games.is_terminated()
        self.seen_mask |= events
        self.vital_sums = vital_sums
        return np.bincount(env_indices, rewards, minlength=len(games)) + survival_rewards

    def end_episode(self, env_index: int) -> None:
        self.rates += 0.01 * (self.seen_mask[env_index] - self.rates)


def detect_events(games: CaptionBatch, envs: slice) -> tuple[np.ndarray, np.ndarray]:
    """Return which events hold [B, events], and the sum of the vital levels [B]."""
    captions = games.captions[envs, :ROUTE]
    resources = captions[:, RESOURCES : RESOURCES + RESOURCE_COUNT] @ RESOURCE_BITS
    plant_counts = games.worlds["achievements"][envs, PLACE_PLANT, None]
    events = [captions, resources[:, None] & SUBSETS == SUBSETS, plant_counts >= PLANT_COUNTS]
    return np.hstack(events), captions[:, : len(VITAL_LEVELS)] @ VITAL_LEVELS
