"""crafter.worldgen, compiled: the same noise and the same random samples in the same order."""

import numpy as np
from crafter import constants
from opensimplex.internals import _noise3

from hsclrl_lab.game.engine import world as w
from hsclrl_lab.game.engine.jit import jit
from hsclrl_lab.game.engine.rng import sample_integer, sample_uniform, seed_rng
from hsclrl_lab.game.engine.world import World, set_object, spawn_object

CENTER = w.SIZE // 2
FACING_DOWN = w.DIRECTIONS.index((0, 1))


def generate_world(seed: int) -> World:
    """Return the first world of crafter.Env(seed=seed)."""
    world = np.zeros(1, w.WORLD)[0]
    world["inventory"] = [item["initial"] for item in constants.items.values()]
    initialize_world(world, hash((seed, 1)) % (2**31 - 1))
    return world


@jit
def initialize_world(world: World, rng_seed: int) -> None:
    seed_rng(world, rng_seed)
    world.last_health = world.inventory[w.HEALTH]
    world.x = CENTER
    world.y = CENTER
    world.facing = FACING_DOWN
    permutation = build_permutation(sample_integer(world, 2**31 - 1))
    tunnels = generate_materials(world, permutation, permutation % 24 * 3)
    spawn_creatures(world, tunnels)


@jit
def build_permutation(seed: int) -> np.ndarray:
    """OpenSimplex's permutation of 0 to 255. The library's version is slow and holds the GIL."""
    permutation = np.zeros(256, np.int64)
    source = np.arange(256)
    for i in range(258, -1, -1):
        seed = seed * 6364136223846793005 + 1442695040888963407  # wraps at 64 bits
        if i < 256:  # the first three are discarded
            index = (seed + 31) % (i + 1)
            permutation[i] = source[index]
            source[index] = source[i]
    return permutation


@jit
def generate_materials(world: World, permutation: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    """Write each tile's material. Return a mask of the tunnels."""

    def noise(x: float, y: float, z: float, size: float) -> float:
        return _noise3(x / size, y / size, float(z), permutation, gradients)

    tunnels = np.zeros(w.GRID, np.bool_)
    for x, y in np.ndindex(w.GRID):
        start = 4 - np.hypot(x - CENTER, y - CENTER) + 2 * noise(x, y, 8, 3)
        start = 1 / (1 + np.exp(-start))
        water = noise(x, y, 3, 15) + 0.15 * noise(x, y, 3, 5) + 0.1 - 2 * start
        mountain = (noise(x, y, 0, 15) + 0.3 * noise(x, y, 0, 5)) / 1.3 - (4 * start + 0.3 * water)
        if start > 0.5:
            material = w.GRASS
        elif mountain > 0.15:
            if mountain > 0.3 and noise(x, y, 6, 7) > 0.15:
                material = w.PATH
            elif noise(2 * x, y / 5, 7, 3) > 0.4 or noise(x / 5, 2 * y, 7, 3) > 0.4:
                material = w.PATH
                tunnels[x, y] = True
            elif noise(x, y, 1, 8) > 0 and sample_uniform(world) > 0.85:
                material = w.COAL
            elif noise(x, y, 2, 6) > 0.4 and sample_uniform(world) > 0.75:
                material = w.IRON
            elif mountain > 0.18 and sample_uniform(world) > 0.994:
                material = w.DIAMOND
            elif mountain > 0.3 and noise(x, y, 6, 5) > 0.35:
                material = w.LAVA
            else:
                material = w.STONE
        elif 0.25 < water <= 0.35 and noise(x, y, 4, 9) > -0.2:
            material = w.SAND
        elif water > 0.3:
            material = w.WATER
        else:
            material = w.TREE if noise(x, y, 5, 7) > 0 and sample_uniform(world) > 0.8 else w.GRASS
        world.material[x, y] = material
    return tunnels


@jit
def spawn_creatures(world: World, tunnels: np.ndarray) -> None:
    set_object(world, CENTER, CENTER, w.PLAYER + world.facing, 0, 0, 0)
    for x, y in np.ndindex(w.GRID):
        distance = np.hypot(x - CENTER, y - CENTER)
        material = world.material[x, y]
        if material not in (w.GRASS, w.PATH, w.SAND):
            continue
        if distance > 3 and material == w.GRASS and sample_uniform(world) > 0.985:
            spawn_object(world, x, y, w.COW)
        elif distance > 10 and sample_uniform(world) > 0.993:
            spawn_object(world, x, y, w.ZOMBIE)
        elif tunnels[x, y] and sample_uniform(world) > 0.95:
            spawn_object(world, x, y, w.SKELETON)
