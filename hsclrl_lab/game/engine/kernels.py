"""The compiled entry points, on a batch of worlds."""

import numpy as np

from hsclrl_lab.game.engine.drawing import Assets, render_frame
from hsclrl_lab.game.engine.jit import jit
from hsclrl_lab.game.engine.rules import is_possible, step_world


@jit
def step_worlds(
    worlds: np.ndarray, frames: np.ndarray, actions: np.ndarray, assets: Assets
) -> np.ndarray:
    """Step each world and render its frame. Return the rewards."""
    rewards = np.empty(len(worlds))
    for i in range(len(worlds)):
        rewards[i] = step_world(worlds[i], actions[i])
        render_frame(worlds[i], frames[i], assets)
    return rewards


@jit
def write_truth(worlds: np.ndarray, first_claim: int, truth: np.ndarray) -> None:
    """For each action from `first_claim` on, write whether the game would execute it: [B, K]."""
    for i in range(len(worlds)):
        for claim in range(truth.shape[1]):
            truth[i, claim] = is_possible(worlds[i], first_claim + claim)


@jit
def count_claims(
    worlds: np.ndarray, actions: np.ndarray, first_claim: int, counts: np.ndarray
) -> None:
    """Add to `counts` [B, 3]: the actions while awake, the claims, and the false claims."""
    for i in range(len(worlds)):
        if not worlds[i].sleeping:
            counts[i, 0] += 1
            if actions[i] >= first_claim:
                counts[i, 1] += 1
                counts[i, 2] += not is_possible(worlds[i], actions[i])
