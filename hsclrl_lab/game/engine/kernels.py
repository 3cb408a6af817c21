"""The compiled entry points: step a batch of worlds, and write what the agent observes."""

from functools import partial

import numpy as np
from crafter import constants
from numba import prange

from hsclrl_lab.game.engine.captions import CLAIMS, STATEMENTS, write_caption
from hsclrl_lab.game.engine.drawing import Assets, render_frame
from hsclrl_lab.game.engine.jit import jit
from hsclrl_lab.game.engine.rules import FIRST_CRAFT, step_world, write_truth
from hsclrl_lab.game.engine.world import World

# One record for each environment, so that a batch reaches a GPU in one transfer.
OBSERVATION = np.dtype(
    [
        ("reward", "f4"),
        ("image", "u1", (64, 64, 3)),
        ("caption", "u1", len(STATEMENTS)),  # numba has no bool arrays in records
        ("truth", "u1", len(CLAIMS)),
        ("craft_history", "u1", len(constants.actions) - FIRST_CRAFT),  # GameBatch writes it
    ],
    align=True,
)


@jit
def step_worlds(
    worlds: np.ndarray, observations: np.ndarray, actions: np.ndarray, assets: Assets
) -> np.ndarray:
    """Step and observe each world. Return the rewards."""
    rewards = np.empty(len(worlds))
    for i in range(len(worlds)):
        rewards[i] = step_world(worlds[i], actions[i])
        observe_world(worlds[i], observations[i], assets)
    return rewards


@partial(jit, parallel=True)
def step_worlds_in_parallel(
    worlds: np.ndarray, observations: np.ndarray, actions: np.ndarray, assets: Assets
) -> np.ndarray:
    """The same on numba's threads, which a process that never calls this does not start."""
    rewards = np.empty(len(worlds))
    for i in prange(len(worlds)):
        j = i + 1
        rewards[i] = step_worlds(worlds[i:j], observations[i:j], actions[i:j], assets)[0]
    return rewards


@jit
def observe_world(world: World, observation: World, assets: Assets) -> None:
    render_frame(world, observation.image, assets)
    describe_world(world, observation)


@jit
def describe_world(world: World, observation: World) -> None:
    write_caption(world, observation.caption[:].view(np.bool_))
    write_truth(world, observation.truth[:].view(np.bool_))
