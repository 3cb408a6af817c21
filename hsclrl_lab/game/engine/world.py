"""The state of one game of Crafter, as a NumPy record that numba can step."""

from typing import Any

import crafter
import numpy as np
from crafter import constants

from hsclrl_lab.game.engine.jit import jit

SIZE = 64  # tiles along a side of the map
CHUNK_SIZE = 12
MAX_STEPS = 10_000  # in an episode
RIPE_AGE = 300  # steps until a plant is ripe
DIRECTIONS = ((-1, 0), (1, 0), (0, -1), (0, 1))
DAYLIGHT = np.array(
    [1 - abs(np.cos(np.pi * (t / 300 % 1 + 0.3))) ** 3 for t in range(MAX_STEPS + 1)]
)

MATERIALS = ["edge", *constants.materials]  # indexed as in Crafter
EDGE, WATER, GRASS, STONE, PATH, SAND, TREE, LAVA, COAL, IRON, DIAMOND, TABLE, FURNACE = range(13)
# The objects that can occupy a tile. An arrow and the player have a sprite for each direction.
SPRITES = """none cow zombie skeleton plant plant-ripe arrow-left arrow-right arrow-up arrow-down
player-left player-right player-up player-down player-sleep""".split()
NOTHING, COW, ZOMBIE, SKELETON, PLANT, RIPE_PLANT, ARROW = range(7)
PLAYER = SPRITES.index("player-left")
HEALTH, FOOD, DRINK, ENERGY = range(4)  # the first inventory items

GRID = (SIZE, SIZE)  # indexed [x, y]
WORLD = np.dtype(
    [
        ("material", "u1", GRID),
        ("sprite", "u1", GRID),  # of the object on each tile; the next three fields are its too
        ("health", "i2", GRID),
        ("timer", "i2", GRID),  # a plant's age, or a creature's attack cooldown
        ("object_id", "i4", GRID),  # objects are updated in order of creation
        ("object_count", "i8"),
        ("chunk_rank", "i8", (6, 6)),  # the order in which chunks first held an object; 0 if never
        ("step", "i8"),
        ("x", "i8"),  # from here to "recovery", the player
        ("y", "i8"),
        ("facing", "i8"),
        ("sleeping", "?"),
        ("inventory", "i8", len(constants.items)),
        ("achievements", "i8", len(constants.achievements)),
        ("last_health", "i8"),
        ("hunger", "f8"),
        ("thirst", "f8"),
        ("fatigue", "f8"),
        ("recovery", "f8"),
        ("seen_material", "u1", GRID),  # as it was when last in view, or 0; for the caption
        ("seen_sprite", "u1", GRID),  # likewise
        ("seen_planting_step", "i2", GRID),  # valid where seen_sprite is a plant
        ("rng_state", "u4", 624),
        ("rng_index", "i8"),
    ],
    align=True,
)
World = Any  # one record of that dtype


def copy_stock_state(env: crafter.Env, world: World) -> None:
    """Copy from the stock game every field that the caption and the labels depend on."""
    world["material"] = env._world._mat_map
    world["step"] = env._step
    world["sprite"] = NOTHING
    stock_objects = env._world.objects
    xs, ys = np.array([stock_object.pos for stock_object in stock_objects]).T
    world["sprite"][xs, ys] = [
        SPRITES.index(stock_object.texture) for stock_object in stock_objects
    ]
    world["timer"][xs, ys] = [getattr(stock_object, "grown", 0) for stock_object in stock_objects]
    player = env._player
    world["x"], world["y"] = player.pos
    world["facing"] = DIRECTIONS.index(tuple(player.facing))
    world["sleeping"] = player.sleeping
    world["inventory"] = list(player.inventory.values())
    world["achievements"] = list(player.achievements.values())


@jit
def get_tile(world: World, x: int, y: int) -> tuple[int, int]:
    """Return the material and the sprite at (x, y), which may be outside the map."""
    if 0 <= x < SIZE and 0 <= y < SIZE:
        return world.material[x, y], world.sprite[x, y]
    return EDGE, NOTHING


@jit
def set_object(
    world: World, x: int, y: int, sprite: int, health: int, timer: int, object_id: int
) -> None:
    world.sprite[x, y] = sprite
    world.health[x, y] = health
    world.timer[x, y] = timer
    world.object_id[x, y] = object_id
    if not world.chunk_rank[x // CHUNK_SIZE, y // CHUNK_SIZE]:
        world.chunk_rank[x // CHUNK_SIZE, y // CHUNK_SIZE] = world.chunk_rank.max() + 1


@jit
def spawn_object(world: World, x: int, y: int, sprite: int) -> None:
    world.object_count += 1
    health = 5 if sprite == ZOMBIE else 1 if sprite == PLANT else 3
    set_object(world, x, y, sprite, health, 0, world.object_count)
