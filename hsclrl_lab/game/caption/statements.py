"""Crafter as text: the caption that the agent reads, and the claims that its actions make.

STATEMENTS and CLAIMS are model inputs: stored agents depend on their wording and order.
"""

from collections.abc import Iterator

import numpy as np
from crafter import constants

from hsclrl_lab.game.caption.routes import TARGETS, UNREACHABLE, find_routes, remember_view
from hsclrl_lab.game.engine import world as w
from hsclrl_lab.game.engine.drawing import VIEW_RADIUS_X, VIEW_RADIUS_Y
from hsclrl_lab.game.engine.jit import jit
from hsclrl_lab.game.engine.rules import DO
from hsclrl_lab.game.engine.world import MATERIALS, World, get_tile


def replace_underscores(name: str) -> str:
    return name.replace("_", " ")


# An action is a claim: "place table" claims "can place table". Noop and the moves claim nothing.
FIRST_CLAIM = DO
CLAIMS = [
    (f"can {replace_underscores(a)}", f"cannot {replace_underscores(a)}")
    for a in constants.actions[FIRST_CLAIM:]
]
# The achievement that `do` unlocks on each kind of target, and that of each action after `do`.
TARGET_ACHIEVEMENTS = {
    name: f"collect {next(iter(rule['receive']))}" for name, rule in constants.collect.items()
}
TARGET_ACHIEVEMENTS |= {"cow": "eat cow", "ripe plant": "eat plant"}
TARGET_ACHIEVEMENTS |= {"zombie": "defeat zombie", "skeleton": "defeat skeleton"}
ACTION_ACHIEVEMENTS = ["wake up", *map(replace_underscores, constants.actions[FIRST_CLAIM + 2 :])]

OBJECTS = ["cow", "zombie", "skeleton", "arrow", "plant", "ripe plant"]
KINDS = MATERIALS + OBJECTS
SIDES = ["left", "right", "above", "below"]
LANDMARKS = ["water", "tree", "stone", "coal", "iron", "diamond", "table", "furnace", "unexplored"]
LOCATED = LANDMARKS + OBJECTS  # the caption locates the nearest of each
# An offset along one axis is described by its bin, between these BIN_EDGES.
BIN_EDGES = np.array([-11, -4, -2, -1, 0, 1, 2, 3, 5, 12])
DISTANCES = ["far", "some way", "near", "two", "one"]
X_BINS = (
    [f"{r} left" for r in DISTANCES] + ["same column"] + [f"{r} right" for r in DISTANCES[::-1]]
)
Y_BINS = [f"{r} above" for r in DISTANCES] + ["same row"] + [f"{r} below" for r in DISTANCES[::-1]]
# Each age lasts 50 steps.
PLANT_AGES = ["new", "young", "small", "half grown", "tall", "nearly ripe", "ripe"]
SUPPLIES = ["wood", "stone", "coal", "iron"]  # what tools are made of
ROUTED = [target for target in TARGETS if target not in ("edge", "grass", "path", "sand", "lava")]
ROUTE_LENGTHS = np.array([1, 2, 3, 4, 6, 8, 12, 18, 26])  # the lower edges of their bins

GROUPS = {
    "have": [
        f"have {n} {replace_underscores(item)}" for item in constants.items for n in range(10)
    ],
    "unlocked": [f"unlocked {replace_underscores(name)}" for name in constants.achievements],
    "facing": [f"facing {kind}" for kind in KINDS],
    "beside": [f"{side} is {kind}" for side in SIDES for kind in KINDS],
    "looking": [f"looking {side}" for side in SIDES],
    "where": [f"{kind} {offset}" for kind in LOCATED for offset in X_BINS + Y_BINS],
    "plant": [f"see {age} plant" for age in PLANT_AGES],
    "at hand": [f"have some {item}" for item in SUPPLIES] + ["near table", "near furnace"],
    "hour": [f"hour {hour}" for hour in range(12)],
    "asleep": ["awake", "asleep"],
    # The setting `routes` adds the statements from here on.
    "route": [f"{side} leads to {kind}" for kind in ROUTED for side in SIDES],
    "route length": [f"{kind} {n} steps" for kind in ROUTED for n in ROUTE_LENGTHS],
    "day": [f"day {day}" for day in range(3)],
    "zombies": [f"see {count} zombie" for count in range(4)],
}
STATEMENTS = [statement for group in GROUPS.values() for statement in group]
GROUP_STARTS = [STATEMENTS.index(group[0]) for group in GROUPS.values()]
HAVE, UNLOCKED, FACING, BESIDE, LOOKING, WHERE, PLANT, RESOURCES, HOUR, ASLEEP = GROUP_STARTS[:10]
ROUTE, ROUTE_LENGTH, DAY, ZOMBIES = GROUP_STARTS[10:]
ROUTED_TARGETS = np.array([TARGETS.index(kind) for kind in ROUTED])
# For each of KINDS, its index in LOCATED, or -1. Kind 0 is a tile that has never been in view.
LOCATED_INDEX = np.array(
    [LOCATED.index(k) if k in LOCATED else -1 for k in ["unexplored", *KINDS[1:]]]
)
# Each of world.SPRITES as one of KINDS; 0 for the player and for nothing.
SPRITE_KIND = np.array(
    [0, *map(KINDS.index, [*OBJECTS[:3], *OBJECTS[4:], *["arrow"] * 4]), *[0] * 5]
)
PLANT_KIND = KINDS.index("plant")
FIRST_SUPPLY = list(constants.items).index("wood")
TABLE = LOCATED.index("table")
LOCATED_COUNT = len(LOCATED)  # numba cannot read a global list
KIND_COUNT = len(KINDS)
BIN_COUNT = len(X_BINS)
AGE_COUNT = len(PLANT_AGES)
NOT_FOUND = 1 << 24  # greater than any result of pack_position


def list_action_features(side: str) -> Iterator[tuple[str, str]]:
    """Yield (statement, feature): while the statement holds, a move to `side` has that feature."""
    yield f"looking {side}", "straight on"
    for kind in KINDS:
        yield f"{side} is {kind}", f"into {kind}"
    for kind in LOCATED:
        for distance in DISTANCES:
            range_name = "distant" if distance in DISTANCES[:2] else "close"
            yield f"{kind} {distance} {side}", f"toward {kind}"
            yield f"{kind} {distance} {side}", f"toward {range_name} {kind}"
    for kind in ROUTED:
        yield f"{side} leads to {kind}", f"route to {kind}"


@jit
def write_caption(world: World, caption: np.ndarray) -> None:
    """Remember the tiles in view, and write which STATEMENTS hold: [S]."""
    caption[:] = False
    for item, amount in enumerate(world.inventory):
        caption[HAVE + 10 * item + amount] = True
    for achievement, count in enumerate(world.achievements):
        caption[UNLOCKED + achievement] = count
    for supply in range(4):
        caption[RESOURCES + supply] = world.inventory[FIRST_SUPPLY + supply]
    for side, (dx, dy) in enumerate(w.DIRECTIONS):
        material, sprite = get_tile(world, world.x + dx, world.y + dy)
        kind = SPRITE_KIND[sprite] or material
        caption[BESIDE + side * KIND_COUNT + kind] = True
        caption[FACING + kind] |= side == world.facing
    caption[LOOKING + world.facing] = True
    caption[ASLEEP + world.sleeping] = True
    caption[HOUR + world.step % 300 // 25] = True
    caption[DAY + min(world.step // 300, 2)] = True
    remember_view(world)
    write_locations(world, caption)
    write_routes(world, caption)


@jit
def write_routes(world: World, caption: np.ndarray) -> None:
    """Write which moves start a shortest route to each of ROUTED, and the route's length."""
    distances, moves = find_routes(world)
    for index, target in enumerate(ROUTED_TARGETS):
        if distances[target] < UNREACHABLE:
            length_bin = np.searchsorted(ROUTE_LENGTHS, distances[target], "right") - 1
            caption[ROUTE_LENGTH + len(ROUTE_LENGTHS) * index + length_bin] = True
            for side in range(4):
                caption[ROUTE + 4 * index + side] = moves[target] >> side & 1


@jit
def write_locations(world: World, caption: np.ndarray) -> None:
    """Write where the nearest of each of LOCATED is; the zombies and the oldest plant in view."""
    x = world.x
    y = world.y
    nearest = np.full(LOCATED_COUNT + 1, NOT_FOUND)  # index -1 takes the other materials
    plant_age = -1
    zombie_count = 0

    def update_nearest(kind: int, i: int, j: int) -> None:
        position = pack_position(x, y, i, j)
        if position < nearest[LOCATED_INDEX[kind]]:
            nearest[LOCATED_INDEX[kind]] = position

    for i in range(max(x - VIEW_RADIUS_X, 0), min(x + VIEW_RADIUS_X + 1, w.SIZE)):
        for j in range(max(y - VIEW_RADIUS_Y, 0), min(y + VIEW_RADIUS_Y + 1, w.SIZE)):
            zombie_count += world.sprite[i, j] == w.ZOMBIE
            kind = SPRITE_KIND[world.sprite[i, j]]
            if kind:
                update_nearest(kind, i, j)
            if kind >= PLANT_KIND:
                plant_age = max(plant_age, world.timer[i, j])
    left, right, top, bottom = get_search_bounds(world)
    for i in range(left, right):
        for j in range(top, bottom):
            update_nearest(world.seen_material[i, j], i, j)

    for index, position in enumerate(nearest[:-1]):
        if position < NOT_FOUND:
            write_offset(caption, index, (position >> 8 & 255) - x, (position & 255) - y)
    caption[ZOMBIES + min(zombie_count, 3)] = True
    if plant_age >= 0:
        caption[PLANT + min(max(plant_age - 1, 0) // 50, AGE_COUNT - 1)] = True


@jit
def get_search_bounds(world: World) -> tuple[int, int, int, int]:
    """Return the bounding box of the explored tiles, with a margin of one unexplored tile."""
    columns = np.zeros(w.SIZE, np.uint8)
    rows = np.zeros(w.SIZE, np.uint8)
    for i in range(w.SIZE):
        column = np.uint8(0)
        for j in range(w.SIZE):
            column |= world.seen_material[i, j]
            rows[j] |= world.seen_material[i, j]
        columns[i] = column
    xs = np.flatnonzero(columns)
    ys = np.flatnonzero(rows)
    return max(xs[0] - 1, 0), min(xs[-1] + 2, w.SIZE), max(ys[0] - 1, 0), min(ys[-1] + 2, w.SIZE)


@jit
def pack_position(x: int, y: int, i: int, j: int) -> int:
    """Return (the Manhattan distance from (x, y), i, j) as one integer with the same ordering."""
    return (abs(i - x) + abs(j - y)) << 16 | i << 8 | j


@jit
def write_offset(caption: np.ndarray, located_index: int, dx: int, dy: int) -> None:
    start = WHERE + 2 * BIN_COUNT * located_index
    caption[start + np.searchsorted(BIN_EDGES, dx, "right")] = True
    caption[start + BIN_COUNT + np.searchsorted(BIN_EDGES, dy, "right")] = True
    if TABLE <= located_index <= TABLE + 1:  # or the furnace
        caption[RESOURCES + 4 + located_index - TABLE] = max(abs(dx), abs(dy)) <= 1
