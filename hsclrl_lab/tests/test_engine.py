"""The compiled engine against the stock game, and the captions and labels against its rules."""

import copy
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import crafter
import numpy as np
import pytest
from crafter import constants, objects
from helpers import ROOT, DeterministicCrafter, get_statements, observe_stock_game

from hsclrl_lab.game.caption.games import CaptionBatch, StockCaptionBatch, describe_worlds
from hsclrl_lab.game.caption.statements import CLAIMS, FIRST_CLAIM
from hsclrl_lab.game.engine import rng as engine_rng
from hsclrl_lab.game.engine import world as w
from hsclrl_lab.game.engine.games import GameBatch


def find_free_tile(env, position, material="grass"):
    """Return the free tile of `material` that is nearest to `position`."""
    stock = env._world
    tiles = np.argwhere((stock._mat_map == stock._mat_ids[material]) & (stock._obj_map == 0))
    return tuple(tiles[np.abs(tiles - position).sum(1).argmin()].tolist())


def perturb_games(stock, world, rng, step):
    """A random player unlocks little, so give it items and teleport it, in both games."""
    items = {item: int(rng.integers(10)) for item in list(constants.items)[4:]}
    stock._player.inventory.update(items, health=9, food=5, drink=5)
    stock._last_health = 9
    world["inventory"] = list(stock._player.inventory.values())
    if step % 100 == 0:
        x, y = find_free_tile(stock, rng.choice([0, 20, 40, 63], 2), rng.choice(["grass", "path"]))
        stock._world.move(stock._player, (x, y))
        world["sprite"][world["x"], world["y"]] = w.NOTHING
        world["x"] = x
        world["y"] = y
        w.set_object(world, x, y, w.PLAYER, 0, 0, 0)
        for dx, material in ((-1, "furnace"), (1, rng.choice(["iron", "diamond"]))):
            stock._world[(x + dx) % 64, y] = material
            world["material"][(x + dx) % 64, y] = w.MATERIALS.index(material)
    for plant in stock._world.objects:
        if isinstance(plant, objects.Plant):
            plant.grown = world["timer"][tuple(plant.pos)] = max(plant.grown, 297)


def compare_episode(seed):
    """Assert that both games agree on every step. Return the events that occurred."""
    rng = np.random.default_rng(seed)
    stock = DeterministicCrafter(seed=seed)
    games = GameBatch([seed])
    assert np.array_equal(stock.reset(), games.frames[0])
    weights = np.array([1, 4, 4, 4, 4, 10, 0.3, *[1] * 10])
    occurred = set()
    for step, action in enumerate(rng.choice(17, 420, p=weights / weights.sum())):
        if seed > 1 and step % 5 == 0:
            perturb_games(stock, games.worlds[0], rng, step)
        image, reward, done, info = stock.step(action)
        assert (reward, done) == (games.step(action[None])[0], games.is_done()[0])
        assert np.array_equal(image, games.frames[0]), (seed, step)
        expected = np.zeros(1, w.WORLD)[0]
        w.copy_stock_state(stock, expected)
        for name in ("material", "sprite", "inventory", "achievements"):
            assert np.array_equal(expected[name], games.worlds[name][0]), (seed, step, name)
        events = {
            "night": stock._world.daylight < 0.5,
            "edge": {0, 63} & set(stock._player.pos),
            "arrow": (expected["sprite"] == w.ARROW).any(),
            "death": done,
        }
        occurred |= {name for name, value in (events | info["achievements"]).items() if value}
        if done:
            break
    return occurred


def test_engine_matches_the_stock_game_through_a_night():
    assert "night" in compare_episode(seed=2)


@pytest.mark.slow
def test_engine_matches_the_stock_game_on_every_achievement():
    occurred = set().union(*map(compare_episode, range(20)))
    assert occurred == {"night", "edge", "arrow", "death", *constants.achievements}


def test_rng_matches_numpy():
    expected = np.random.RandomState(7)
    world = np.zeros(1, w.WORLD)[0]
    engine_rng.seed_rng(world, 7)
    for n in range(1, 200):
        assert engine_rng.sample_integer(world, n) == expected.randint(0, n)
        assert np.array_equal(
            engine_rng.sample_uniforms(world, 7 * n), expected.uniform(size=7 * n)
        )


@pytest.mark.slow
@pytest.mark.parametrize("unwritable", ["nothing", "package", "package and home"])
def test_editing_a_constant_in_world_py_invalidates_the_numba_cache(unwritable, tmp_path):
    """A file where a directory belongs stops even root from writing there."""
    ignore = shutil.ignore_patterns("__pycache__", "tests")
    shutil.copytree(ROOT / "hsclrl_lab", tmp_path / "hsclrl_lab", ignore=ignore)
    if "package" in unwritable:
        (tmp_path / "hsclrl_lab/game/engine/__pycache__").touch()
    if "home" in unwritable:
        (tmp_path / "cache").touch()
    variables = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache"), "NUMBA_CACHE_DIR": ""}
    code = """from hsclrl_lab.game.engine import rules
print(rules.get_neighbor(0, 0, 0), len(rules.get_neighbor.stats.cache_hits))"""

    def run_code():
        command = [sys.executable, "-Bc", code]
        return subprocess.check_output(command, cwd=tmp_path, env=variables, text=True)

    hit_count = int("home" not in unwritable)
    assert [run_code(), run_code()] == ["(-1, 0) 0\n", f"(-1, 0) {hit_count}\n"]
    path = tmp_path / "hsclrl_lab/game/engine/world.py"
    path.write_text(path.read_text().replace("DIRECTIONS = ((-1, 0)", "DIRECTIONS = ((-2, 0)"))
    assert run_code() == "(-2, 0) 0\n"


def simulate_action(env, action):
    """Return the effects of `action` on a copy of the stock game, in which all chances succeed."""
    player = copy.deepcopy(env._player, {id(env._world.random): SimpleNamespace(uniform=float)})
    player.action = constants.actions[action]
    player.update()
    healths = [obj.health for obj in player.world.objects if not isinstance(obj, objects.Arrow)]
    # Fatigue shows that a sleep began, even if damage ended it on the same step.
    return player.inventory, player.achievements, player.sleeping, player._fatigue, healths


@pytest.mark.slow
def test_claim_is_true_exactly_when_the_stock_game_executes_the_action():
    rng = np.random.default_rng(0)
    env = crafter.Env(seed=0)
    env.reset()
    world = env._world
    player = env._player
    games = CaptionBatch([0])
    covered = set()
    for _ in range(250):
        for obj in world.objects[1:]:
            world.remove(obj)
        x, y = rng.choice([0, 1, 30, 31, 63], 2)
        if (x, y) != tuple(player.pos):
            world.move(player, (x, y))
        materials = constants.materials + ["table", "furnace", "grass"] * 3
        for i, j in np.ndindex(3, 3):
            world[(x + i - 1) % 64, (y + j - 1) % 64] = rng.choice(materials)
        player.facing = player.all_dirs[rng.integers(4)]
        player.sleeping = rng.random() < 0.1
        player.inventory.update({item: rng.choice([0, 1, 2, 4, 9]) for item in constants.items})
        target = player.pos + player.facing
        if world[target][0] and rng.random() < 0.3:
            candidates = [objects.Cow(world, target), objects.Plant(world, target)]
            candidates += [x(world, target, player) for x in (objects.Zombie, objects.Skeleton)]
            candidates += [objects.Arrow(world, target, (0, 1)), objects.Plant(world, target)]
            candidates[-1].grown = 301
            world.add(candidates[rng.integers(6)])
        noop_effects = simulate_action(env, 0)
        for claim, is_true in enumerate(observe_stock_game(env, games).truth[0]):
            has_effect = simulate_action(env, FIRST_CLAIM + claim) != noop_effects
            assert is_true == has_effect, CLAIMS[claim]
            covered.add((claim, bool(is_true)))
    assert len(covered) == 2 * len(CLAIMS)


def test_caption_does_not_depend_on_tiles_out_of_view():
    rng = np.random.default_rng(0)
    games = CaptionBatch([3])
    for actions in rng.choice([1, 2, 3, 4, 5, 10], (150, 1)):
        games.step(actions)
        (world,) = worlds = games.worlds.copy()
        captions = np.zeros_like(games.captions)
        hidden = np.ones((64, 64), bool)
        hidden[world["x"] - 4 : world["x"] + 5, world["y"] - 3 : world["y"] + 4] = False
        for name, high in (("material", 13), ("sprite", 10), ("timer", 400)):
            world[name][hidden] = rng.integers(1, high, hidden.sum())
        describe_worlds(worlds, captions, games.truth.copy())
        assert np.array_equal(captions, games.captions)


def test_caption_describes_the_view_and_remembers_materials():
    games = StockCaptionBatch([0])
    (env,) = games.envs
    env._world[33, 31] = "table"
    env._world[28, 35] = "diamond"
    env._world.add(objects.Plant(env._world, (32, 33)))
    env._player.inventory["coal"] = 3
    caption = get_statements(observe_stock_game(env, games))
    assert caption >= {"have 3 coal", "have some coal", "facing plant", "see new plant"}
    assert caption >= {"near table", "table one right", "table one above"}
    assert caption >= {"diamond near left", "diamond near below"}
    assert not caption & {"have some wood", "near furnace", "asleep"}
    env._world.move(env._player, find_free_tile(env, (60, 10)))
    caption = get_statements(observe_stock_game(env, games))
    assert caption >= {"diamond far left", "diamond far below"}
    assert "plant far left" not in caption
