"""Crafter's metrics, from episodes as crafter.Recorder writes them."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from crafter import constants

# The achievements that must be unlocked before each one.
PREREQUISITES = {
    "place_table": ["collect_wood"],
    "place_plant": ["collect_sapling"],
    "eat_plant": ["place_plant"],
    "make_wood_pickaxe": ["place_table"],
    "make_wood_sword": ["place_table"],
    "collect_stone": ["make_wood_pickaxe"],
    "collect_coal": ["make_wood_pickaxe"],
    "place_stone": ["collect_stone"],
    "place_furnace": ["collect_stone"],
    "make_stone_pickaxe": ["collect_stone"],
    "make_stone_sword": ["collect_stone"],
    "collect_iron": ["make_stone_pickaxe"],
    "make_iron_pickaxe": ["collect_iron", "collect_coal", "place_furnace"],
    "make_iron_sword": ["collect_iron", "collect_coal", "place_furnace"],
    "collect_diamond": ["make_iron_pickaxe"],
}


def compute_depth(achievement: str) -> int:
    """The length of the longest chain of prerequisites that ends in `achievement`."""
    return 1 + max(map(compute_depth, PREREQUISITES.get(achievement, [])), default=0)


def compute_success_rates(episodes: Sequence[dict[str, Any]]) -> dict[str, float]:
    """The percentage of episodes that unlock each achievement."""
    return {
        name: 100 * sum(e[f"achievement_{name}"] > 0 for e in episodes) / max(len(episodes), 1)
        for name in constants.achievements
    }


def compute_score(episodes: Sequence[dict[str, Any]]) -> float:
    """Crafter's score: exp(mean(ln(1 + success rate in percent))) - 1."""
    return float(np.expm1(np.log1p(list(compute_success_rates(episodes).values())).mean()))


def compute_official_score(episodes: Sequence[dict[str, Any]]) -> float:
    """Crafter's protocol: the score of all training episodes within a budget of 1M steps."""
    episode_count = sum(total <= 1e6 for total in accumulate(e["length"] for e in episodes))
    return compute_score(episodes[:episode_count])


def compute_claim_rates(counts: Sequence[Sequence[int]]) -> dict[str, float]:
    """From each episode's counts of (actions awake, claims, false claims), return two rates."""
    action_count, claim_count, false_count = np.sum(counts, 0).tolist()
    return {
        "claim_rate": claim_count / action_count,
        "false_claim_rate": false_count / action_count,
    }


def summarize_episodes(episodes: Sequence[dict[str, Any]]) -> dict[str, Any]:
    rates = compute_success_rates(episodes)
    unlocked = [name for name, rate in rates.items() if rate]
    samples = np.random.default_rng(0).integers(len(episodes), size=(200, len(episodes)))
    bootstrap_scores = [compute_score([episodes[i] for i in sample]) for sample in samples.tolist()]
    return {
        "score": compute_score(episodes),
        "score_interval": np.percentile(bootstrap_scores, [2.5, 97.5]).tolist(),
        "reward": float(np.mean([e["reward"] for e in episodes])),
        "length": float(np.mean([e["length"] for e in episodes])),
        "achievements": len(unlocked),
        "depth": max(map(compute_depth, unlocked), default=0),
        "success_rates": rates,
    }
