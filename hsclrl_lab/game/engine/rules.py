"""The rules of crafter 1.8.3, compiled. A seed reproduces crafter.Env(seed=seed).

One difference: the creatures of a chunk are ordered by position. Crafter orders them by memory
address, so it is not deterministic.
"""

import numpy as np
from crafter import constants

from hsclrl_lab.game.engine import world as w
from hsclrl_lab.game.engine.jit import jit
from hsclrl_lab.game.engine.rng import sample_integer, sample_uniform
from hsclrl_lab.game.engine.world import World, get_tile, set_object, spawn_object

ITEMS = list(constants.items)
ACHIEVEMENTS = constants.achievements
DO, SLEEP, PLACE_PLANT = map(constants.actions.index, ("do", "sleep", "place_plant"))
FIRST_CRAFT = SLEEP + 1  # the actions from here on place or make something
FIRST_SWORD = ITEMS.index("wood_sword")  # then stone and iron
EAT_COW, EAT_PLANT, DEFEAT_ZOMBIE, DEFEAT_SKELETON, WAKE_UP = map(
    ACHIEVEMENTS.index, "eat_cow eat_plant defeat_zombie defeat_skeleton wake_up".split()
)
MAX_AMOUNT = 9  # of any item
UPDATE_RADIUS = 17  # objects further than this from the player are not updated

# Crafter's own recipes: a row for `do` on each material, then one for each action.
RECIPE = np.dtype(
    [
        ("needs", "i8", len(ITEMS)),
        ("uses", "i8", len(ITEMS)),
        ("gives", "i8", len(ITEMS)),
        ("where", "u1", len(w.MATERIALS)),  # the materials that the player may be facing
        ("nearby", "u1", len(w.MATERIALS)),
        ("leaves", "i8"),  # the material that replaces the target, or 0
        ("probability", "f8"),
        ("achievement", "i8"),
    ]
)


def build_recipe(achievement: str, rule: dict, gives: dict, where: list, leaves: str) -> tuple:
    uses = rule.get("uses", {})
    amounts = [[d.get(item, 0) for item in ITEMS] for d in (rule.get("require", uses), uses, gives)]
    masks = [np.isin(w.MATERIALS, names) for names in (where, rule.get("nearby", []))]
    result = w.MATERIALS.index(leaves) if leaves in w.MATERIALS else 0
    return *amounts, *masks, result, rule.get("probability", 1), ACHIEVEMENTS.index(achievement)


COLLECT = np.zeros(len(w.MATERIALS), RECIPE)
CRAFT = np.zeros(len(constants.actions), RECIPE)
for name, rule in constants.collect.items():
    (item,) = rule["receive"]
    row = build_recipe(f"collect_{item}", rule, rule["receive"], [name], rule["leaves"])
    COLLECT[w.MATERIALS.index(name)] = row
for name, rule in constants.place.items():
    row = build_recipe(f"place_{name}", rule, {}, rule["where"], name)
    CRAFT[constants.actions.index(f"place_{name}")] = row
for name, rule in constants.make.items():
    row = build_recipe(f"make_{name}", rule, {name: rule["gives"]}, w.MATERIALS, "")
    CRAFT[constants.actions.index(f"make_{name}")] = row


@jit
def step_world(world: World, action: int) -> float:
    """crafter.Env.step, without rendering. Return the reward."""
    health = world.inventory[w.HEALTH]
    unlocked_count = np.count_nonzero(world.achievements)
    max_id = world.object_count  # an object that spawns on this step is not updated on it
    world.step += 1
    update_player(world, action)
    for _, x, y in list_active_objects(world, max_id):
        update_object(world, x, y)
    if world.step % 10 == 0:
        balance_creatures(world)
    has_unlocked = np.count_nonzero(world.achievements) > unlocked_count
    return (world.inventory[w.HEALTH] - health) / 10 + has_unlocked


# The player


@jit
def get_neighbor(x: int, y: int, direction: int) -> tuple[int, int]:
    dx, dy = w.DIRECTIONS[direction]
    return x + dx, y + dy


@jit
def get_target(world: World) -> tuple[int, int]:
    """Return the coordinates of the tile that the player faces."""
    return get_neighbor(world.x, world.y, world.facing)


@jit
def has_items(world: World, amounts: np.ndarray) -> bool:
    for item, amount in enumerate(amounts):  # noqa: SIM110, as numba has no generator expressions
        if world.inventory[item] < amount:
            return False
    return True


@jit
def is_possible(world: World, action: int) -> bool:
    tired = world.inventory[w.ENERGY] < MAX_AMOUNT
    if action == SLEEP or (world.sleeping and tired):
        return tired and not world.sleeping
    material, sprite = get_tile(world, *get_target(world))
    if sprite and action == DO:
        return w.COW <= sprite <= w.SKELETON or sprite == w.RIPE_PLANT
    rule = COLLECT[material] if action == DO else CRAFT[action]
    if not rule.where[material] or (sprite and action <= PLACE_PLANT):
        return False
    if not has_items(world, rule.needs):
        return False
    # This slice is empty at x = 0 or y = 0, where Crafter's crafting fails too.
    neighborhood = world.material[world.x - 1 : world.x + 2, world.y - 1 : world.y + 2]
    for tool in (w.TABLE, w.FURNACE):
        if rule.nearby[tool] and not (neighborhood == tool).any():
            return False
    return True


@jit
def update_player(world: World, action: int) -> None:
    inventory = world.inventory
    if world.sleeping and inventory[w.ENERGY] >= MAX_AMOUNT:
        world.sleeping = False
        world.achievements[WAKE_UP] += 1
    if 0 < action < DO and not world.sleeping:
        world.facing = action - 1
        material, sprite = get_tile(world, *get_target(world))
        if not sprite and (is_walkable(material) or material == w.LAVA):
            world.sprite[world.x, world.y] = w.NOTHING
            world.x, world.y = get_target(world)
        if world.material[world.x, world.y] == w.LAVA:
            inventory[w.HEALTH] = 0
    elif action >= DO and is_possible(world, action):
        execute_action(world, action)
    update_vitals(world)
    for item in range(len(inventory)):
        inventory[item] = max(0, min(inventory[item], MAX_AMOUNT))
    if inventory[w.HEALTH] < world.last_health:
        world.sleeping = False
    world.last_health = inventory[w.HEALTH]
    set_object(world, world.x, world.y, w.PLAYER + (4 if world.sleeping else world.facing), 0, 0, 0)


@jit
def execute_action(world: World, action: int) -> None:
    x, y = get_target(world)
    material, sprite = get_tile(world, x, y)
    if action == SLEEP:
        world.sleeping = True
    elif action == DO and sprite == w.RIPE_PLANT:
        world.sprite[x, y] = w.PLANT
        world.timer[x, y] = 0
        world.inventory[w.FOOD] += 4
        world.achievements[EAT_PLANT] += 1
    elif action == DO and sprite:
        attack_creature(world, x, y)
    else:
        rule = COLLECT[material] if action == DO else CRAFT[action]
        if action == DO and material == w.WATER:
            world.thirst = 0
        if rule.leaves:
            world.material[x, y] = rule.leaves
        if action == PLACE_PLANT:
            spawn_object(world, x, y, w.PLANT)
        if action != DO or sample_uniform(world) <= rule.probability:
            for item in range(len(rule.gives)):
                world.inventory[item] += rule.gives[item] - rule.uses[item]
            world.achievements[rule.achievement] += 1


@jit
def attack_creature(world: World, x: int, y: int) -> None:
    wood, stone, iron = world.inventory[FIRST_SWORD : FIRST_SWORD + 3]
    apply_damage(world, x, y, 5 if iron else 3 if stone else 2 if wood else 1)
    if world.health[x, y] <= 0:
        world.achievements[
            (EAT_COW, DEFEAT_ZOMBIE, DEFEAT_SKELETON)[world.sprite[x, y] - w.COW]
        ] += 1
        if world.sprite[x, y] == w.COW:
            world.inventory[w.FOOD] += 6
            world.hunger = 0


@jit
def update_vitals(world: World) -> None:
    """Advance hunger, thirst and fatigue, then regenerate or drain health."""
    inventory = world.inventory
    rate = 0.5 if world.sleeping else 1.0
    world.hunger += rate
    if world.hunger > 25:
        world.hunger = 0
        inventory[w.FOOD] -= 1
    world.thirst += rate
    if world.thirst > 20:
        world.thirst = 0
        inventory[w.DRINK] -= 1
    world.fatigue = min(world.fatigue - 1, 0) if world.sleeping else world.fatigue + 1
    if not -10 <= world.fatigue <= 30:
        inventory[w.ENERGY] += 1 if world.fatigue < 0 else -1
        world.fatigue = 0
    has_necessities = (
        inventory[w.FOOD] > 0
        and inventory[w.DRINK] > 0
        and (inventory[w.ENERGY] > 0 or world.sleeping)
    )
    world.recovery += 1 / rate if has_necessities else -rate
    if not -15 <= world.recovery <= 25:
        inventory[w.HEALTH] += 1 if world.recovery > 0 else -1
        world.recovery = 0


# Creatures, arrows and plants


@jit
def is_walkable(material: int) -> bool:
    return material in (w.GRASS, w.PATH, w.SAND)


@jit
def get_distance(world: World, x: int, y: int) -> int:
    return abs(x - world.x) + abs(y - world.y)


@jit
def apply_damage(world: World, x: int, y: int, damage: int) -> None:
    if world.sprite[x, y] >= w.PLAYER:
        world.inventory[w.HEALTH] = max(0, world.inventory[w.HEALTH] - damage)
    else:
        world.health[x, y] -= damage


@jit
def list_active_objects(world: World, max_id: int) -> list[tuple[int, int, int]]:
    """Return (object_id, x, y) of each object to update on this step, sorted by id."""
    objects = []
    for x in range(max(world.x - UPDATE_RADIUS, 0), min(world.x + UPDATE_RADIUS + 1, w.SIZE)):
        radius_y = UPDATE_RADIUS - abs(x - world.x)
        for y in range(max(world.y - radius_y, 0), min(world.y + radius_y + 1, w.SIZE)):
            if 0 < world.sprite[x, y] < w.PLAYER and world.object_id[x, y] <= max_id:
                objects.append((world.object_id[x, y], x, y))
    return sorted(objects)


@jit
def update_object(world: World, x: int, y: int) -> None:
    """Update the object at (x, y). One that has just been killed acts once more, without moving."""
    sprite = world.sprite[x, y]
    health = world.health[x, y]
    timer = int(world.timer[x, y])
    object_id = world.object_id[x, y]
    direction = -1  # the index in DIRECTIONS of the move that it attempts
    if sprite == w.COW and sample_uniform(world) < 0.5:
        direction = sample_integer(world, 4)
    elif sprite == w.ZOMBIE:
        chases = get_distance(world, x, y) <= 8 and sample_uniform(world) < 0.9
        direction = (
            get_direction_to_player(world, x, y, sample_uniform(world) < 0.8)
            if chases
            else sample_integer(world, 4)
        )
    elif sprite == w.SKELETON:
        direction, timer = update_skeleton(world, x, y, max(0, timer - 1))
    elif sprite in (w.PLANT, w.RIPE_PLANT):
        timer += 1
        sprite = w.RIPE_PLANT if timer > w.RIPE_AGE else w.PLANT
        for dx, dy in w.DIRECTIONS:
            if w.COW <= get_tile(world, x + dx, y + dy)[1] <= w.SKELETON:
                health = 0
    elif sprite >= w.ARROW:
        direction = sprite - w.ARROW
        health = 1 if update_arrow(world, x, y, direction) else 0

    world.sprite[x, y] = w.NOTHING
    if health > 0 and direction >= 0 and is_free(world, x, y, direction, sprite >= w.ARROW):
        x, y = get_neighbor(x, y, direction)
    if sprite == w.ZOMBIE and get_distance(world, x, y) <= 1:
        if not timer:
            apply_damage(world, world.x, world.y, 7 if world.sleeping else 2)
        timer = timer - 1 if timer else 5
    if health > 0:
        set_object(world, x, y, sprite, health, timer, object_id)


@jit
def is_free(world: World, x: int, y: int, direction: int, flying: bool) -> bool:
    material, sprite = get_tile(world, *get_neighbor(x, y, direction))
    return not sprite and (is_walkable(material) or (flying and material in (w.WATER, w.LAVA)))


@jit
def get_direction_to_player(world: World, x: int, y: int, long_axis: bool) -> int:
    """Return the direction to the player along one axis, or -1 if the offset on it is 0."""
    dx = world.x - x
    dy = world.y - y
    first, offset = (0, dx) if (abs(dx) > abs(dy)) == long_axis else (2, dy)
    return first + (offset > 0) if offset else -1


@jit
def update_skeleton(world: World, x: int, y: int, cooldown: int) -> tuple[int, int]:
    """Retreat, shoot, approach or wander. Return the direction to move, and the cooldown."""
    distance = get_distance(world, x, y)
    if distance <= 3:
        direction = get_direction_to_player(world, x, y, sample_uniform(world) < 0.6)
        opposite = direction ^ 1
        if direction >= 0 and is_free(world, x, y, opposite, False):
            return opposite, cooldown
        if direction < 0 and world.health[x, y] <= 0:  # in Crafter a dead one's own tile is free
            return -1, cooldown
    if distance <= 5 and sample_uniform(world) < 0.5:
        direction = get_direction_to_player(world, x, y, True)
        if not cooldown and is_free(world, x, y, direction, True):
            arrow_x, arrow_y = get_neighbor(x, y, direction)
            spawn_object(world, arrow_x, arrow_y, w.ARROW + direction)
            cooldown = 4
    elif distance <= 8 and sample_uniform(world) < 0.3:
        return get_direction_to_player(world, x, y, sample_uniform(world) < 0.6), cooldown
    elif sample_uniform(world) < 0.2:
        return sample_integer(world, 4), cooldown
    return -1, cooldown


@jit
def update_arrow(world: World, x: int, y: int, direction: int) -> bool:
    """Return whether an arrow can advance. If not, apply its damage to what it hits."""
    if is_free(world, x, y, direction, True):
        return True
    x, y = get_neighbor(x, y, direction)
    material, sprite = get_tile(world, x, y)
    if sprite:
        apply_damage(world, x, y, 2)
    elif material in (w.TABLE, w.FURNACE):
        world.material[x, y] = w.PATH
    return False


@jit
def balance_creatures(world: World) -> None:
    """Spawn and despawn creatures, to keep their count in each chunk within bounds."""
    light = w.DAYLIGHT[world.step]
    ranks = world.chunk_rank
    for _, x, y in sorted([(rank, i, j) for (i, j), rank in np.ndenumerate(ranks) if rank]):
        # p: the probability, and d: the minimum distance from the player, of a spawn or despawn
        for (
            sprite,
            ground,
            min_area,
            min_count,
            max_count,
            p_spawn,
            p_despawn,
            d_spawn,
            d_despawn,
        ) in (
            (w.ZOMBIE, w.GRASS, 50, 3.5 - 3 * light, 3.5 - 3 * light, 0.3, 0.4, 6, 0),
            (w.SKELETON, w.PATH, 6, 1.0, 2.0, 0.1, 0.1, 7, 7),
            (w.COW, w.GRASS, 30, 1.0, 1.5 + light, 0.01, 0.1, 5, 5),
        ):
            count = count_in_chunk(world.sprite, x, y, sprite)
            if count < int(min_count):
                if (
                    count_in_chunk(world.material, x, y, ground) >= min_area
                    and sample_uniform(world) < p_spawn
                ):
                    i, j = sample_in_chunk(world, world.material, x, y, ground)
                    if not world.sprite[i, j] and get_distance(world, i, j) >= d_spawn:
                        spawn_object(world, i, j, sprite)
            elif count > int(max_count) and sample_uniform(world) < p_despawn:
                i, j = sample_in_chunk(world, world.sprite, x, y, sprite)
                if get_distance(world, i, j) >= d_despawn:
                    world.sprite[i, j] = w.NOTHING


@jit
def get_chunk(grid: np.ndarray, x: int, y: int) -> np.ndarray:
    size = w.CHUNK_SIZE
    return grid[x * size : (x + 1) * size, y * size : (y + 1) * size]


@jit
def count_in_chunk(grid: np.ndarray, x: int, y: int, value: int) -> int:
    count = 0
    for tile in get_chunk(grid, x, y).flat:
        count += tile == value
    return count


@jit
def sample_in_chunk(world: World, grid: np.ndarray, x: int, y: int, value: int) -> tuple[int, int]:
    xs, ys = np.nonzero(get_chunk(grid, x, y) == value)
    index = sample_integer(world, len(xs))
    return x * w.CHUNK_SIZE + xs[index], y * w.CHUNK_SIZE + ys[index]
