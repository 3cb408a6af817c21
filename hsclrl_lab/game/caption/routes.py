"""Shortest routes over the tiles that the player remembers, by breadth-first search."""

import numpy as np

from hsclrl_lab.game.engine import world as w
from hsclrl_lab.game.engine.drawing import VIEW_RADIUS_X, VIEW_RADIUS_Y
from hsclrl_lab.game.engine.jit import jit
from hsclrl_lab.game.engine.rules import COLLECT, has_items, is_walkable
from hsclrl_lab.game.engine.world import World

# What a route can lead to. A remembered tile is an index into this list, or 0 if it is unexplored.
TARGETS = [*w.MATERIALS, "cow", "plant", "ripe plant", "unexplored grass", "unexplored rock"]
COW, PLANT, RIPE_PLANT, UNEXPLORED_GRASS, UNEXPLORED_ROCK, TARGET_COUNT = range(
    len(w.MATERIALS), len(TARGETS) + 1
)
UNREACHABLE = w.SIZE * w.SIZE  # longer than any route
DX, DY = np.array(w.DIRECTIONS).T.copy()


@jit
def remember_view(world: World) -> None:
    """Record the tiles in view: their materials, cows and plants."""
    for x in range(max(world.x - VIEW_RADIUS_X, 0), min(world.x + VIEW_RADIUS_X + 1, w.SIZE)):
        for y in range(max(world.y - VIEW_RADIUS_Y, 0), min(world.y + VIEW_RADIUS_Y + 1, w.SIZE)):
            world.seen_material[x, y] = world.material[x, y]
            world.seen_sprite[x, y] = world.sprite[x, y]
            world.seen_planting_step[x, y] = world.step - world.timer[x, y]


@jit
def get_remembered_tile(world: World, x: int, y: int) -> int:
    """A plant that is out of view is assumed to have survived and kept growing."""
    sprite = world.seen_sprite[x, y]
    if sprite == w.PLANT or sprite == w.RIPE_PLANT:
        return RIPE_PLANT if world.step - world.seen_planting_step[x, y] > w.RIPE_AGE else PLANT
    return COW if sprite == w.COW else world.seen_material[x, y]


@jit
def find_routes(world: World) -> tuple[np.ndarray, np.ndarray]:
    """For each of TARGETS, return the distance to the nearest, and the moves that reduce it.

    The moves are a bit mask over DIRECTIONS. A route may cross what the player's tools can clear.
    """
    is_passable = np.zeros(TARGET_COUNT, np.bool_)
    for material, rule in enumerate(COLLECT):
        can_clear = is_walkable(rule["leaves"]) and has_items(world, rule["needs"])
        is_passable[material] = is_walkable(material) or can_clear
    target_distances = np.full(TARGET_COUNT, UNREACHABLE)
    target_moves = np.zeros(TARGET_COUNT, np.uint8)
    distances = np.full(w.GRID, UNREACHABLE, np.int16)
    first_moves = np.zeros(w.GRID, np.uint8)
    distances[world.x, world.y] = 0
    queue = np.empty((w.SIZE * w.SIZE, 2), np.int8)  # of (x, y), from `head` to `tail`
    queue[0] = world.x, world.y
    head = 0
    tail = 1
    while head < tail:
        x = queue[head, 0]
        y = queue[head, 1]
        head += 1
        distance = distances[x, y] + 1
        is_lowland = world.seen_material[x, y] in (w.GRASS, w.TREE, w.SAND)
        for direction in range(4):
            i = x + DX[direction]
            j = y + DY[direction]
            if not (0 <= i < w.SIZE and 0 <= j < w.SIZE) or distances[i, j] < distance:
                continue
            target = get_remembered_tile(world, i, j)
            if not target:  # unexplored; it is named after the terrain that it borders
                target = UNEXPLORED_GRASS if is_lowland else UNEXPLORED_ROCK
            if is_passable[target] and distances[i, j] == UNREACHABLE:
                queue[tail, 0] = i
                queue[tail, 1] = j
                tail += 1
                distances[i, j] = distance
            moves = first_moves[x, y] if distance > 1 else 1 << direction
            first_moves[i, j] |= moves
            if distance <= target_distances[target]:
                target_distances[target] = distance
                target_moves[target] |= moves
    return target_distances, target_moves
