"""The caption's routes and locations, and its rotation."""

import numpy as np
import pytest
import torch
from helpers import CPU, get_statements

from hsclrl_lab.game.caption import routes
from hsclrl_lab.game.caption.games import CaptionBatch
from hsclrl_lab.game.caption.rotation import CaptionRotation
from hsclrl_lab.game.caption.statements import BIN_EDGES, STATEMENTS, X_BINS, Y_BINS
from hsclrl_lab.game.engine import world as w
from hsclrl_lab.game.engine.rules import ITEMS

SYMBOLS = {".": w.GRASS, "~": w.WATER, "#": w.STONE, "i": w.IRON, "T": w.TREE, "L": w.LAVA}


def build_scene(*rows, facing=0):
    """Return a game in which `rows` lie in a world of water, with the player at "@"."""
    games = CaptionBatch([0])
    games.clear_memory(0)
    world = games.worlds[0]
    world["material"] = w.WATER
    world["sprite"] = w.NOTHING
    world["facing"] = facing
    tiles = np.array([list(row) for row in rows]).T
    (origin,) = 32 - np.argwhere(tiles == "@")
    for position, symbol in np.ndenumerate(tiles):
        world["material"][tuple(origin + position)] = SYMBOLS.get(symbol, w.GRASS)
    return games


def describe_game(games):
    games.describe_worlds(slice(1))
    return get_statements(games)


def list_sides(games, kind):
    return sorted(x.split()[0] for x in describe_game(games) if x.endswith(f" leads to {kind}"))


def test_route_goes_around_lava_and_through_what_the_tools_can_clear():
    games = build_scene(
        ".@#i",
        ".LL.",
        ".T..",
    )
    assert list_sides(games, "iron") == ["left"]
    assert {"iron 8 steps", "iron two right", "stone 1 steps"} <= describe_game(games)
    games.worlds["inventory"][0, ITEMS.index("wood_pickaxe")] = 1
    assert list_sides(games, "iron") == ["right"]
    assert "iron 2 steps" in describe_game(games)


def test_every_shortest_route_counts_and_an_unreachable_target_has_none():
    games = build_scene(
        "@.~i",
        ".T~~",
    )
    assert list_sides(games, "tree") == ["below", "right"]
    assert list_sides(games, "iron") == list_sides(games, "unexplored grass") == []


def test_remembered_plant_ripens_and_is_forgotten_when_seen_to_be_gone():
    games = build_scene(".@.......")
    world = games.worlds[0]
    world["sprite"][31, 32] = w.PLANT
    assert list_sides(games, "plant") == ["left"]
    assert list_sides(games, "unexplored grass") == ["right"]
    world["x"] = 37
    world["sprite"][31, 32] = w.NOTHING
    world["step"] = w.RIPE_AGE
    assert (list_sides(games, "plant"), list_sides(games, "ripe plant")) == (["left"], [])
    world["step"] += 1
    assert (list_sides(games, "plant"), list_sides(games, "ripe plant")) == ([], ["left"])
    world["x"] = 35
    assert list_sides(games, "ripe plant") == []


@pytest.mark.parametrize("seed", range(3))
def test_distances_equal_those_of_a_flood_fill(seed):
    world = CaptionBatch([seed]).worlds[0]
    world["seen_material"] = world["material"]
    world["seen_sprite"] = w.NOTHING
    distances, _ = routes.find_routes(world)
    is_passable = np.isin(world["material"], [w.GRASS, w.PATH, w.SAND, w.TREE])
    reached = np.zeros(w.GRID, bool)
    reached[32, 32] = True
    expected = {}
    for distance in range(1, 200):
        padded = np.pad(reached & is_passable, 1)
        reached |= padded[2:, 1:-1] | padded[:-2, 1:-1] | padded[1:-1, 2:] | padded[1:-1, :-2]
        expected = dict.fromkeys(world["material"][reached].tolist(), distance) | expected
    assert {k: x for k, x in enumerate(distances) if x < routes.UNREACHABLE} == expected


@pytest.mark.parametrize(("x", "y"), [(32, 32), (0, 0), (63, 20), (5, 63)])
def test_nearest_tiles_equal_those_of_a_search_of_the_whole_map(x, y):
    games = CaptionBatch([1])
    world = games.worlds[0]
    world["x"] = x
    world["y"] = y
    caption = describe_game(games)
    for kind, material in (("unexplored", 0), ("tree", w.TREE)):
        offsets = np.argwhere(world["seen_material"] == material) - (x, y)
        dx, dy = np.searchsorted(BIN_EDGES, offsets[abs(offsets).sum(1).argmin()], "right")
        assert {f"{kind} {X_BINS[dx]}", f"{kind} {Y_BINS[dy]}"} <= caption


def test_rotated_scenes_give_one_caption_and_the_forward_move_is_up():
    rotation = CaptionRotation(STATEMENTS)
    tiles = np.array([list(row) for row in ("i.T", "#..", "L@.")])
    for turns, facing in enumerate([2, 0, 3, 1]):  # counterclockwise from up
        games = build_scene(*np.rot90(tiles, turns), facing=facing)
        games.worlds["seen_material"] = games.worlds["material"]  # the view is not square
        describe_game(games)
        state = games.get_state(CPU)
        rotated = rotation(state)
        if not turns:
            expected = state["caption"].clone()
        is_compared = torch.tensor([not x.startswith("water") for x in STATEMENTS])  # it has ties
        assert torch.equal(rotated["caption"][:, is_compared], expected[:, is_compared])
        actions = rotated["rotated_actions"][0].tolist()
        assert actions[1 + facing] == 3 and actions[1 + [2, 0, 3, 1][turns - 1]] == 2
        assert sorted(actions) == list(range(17)) and actions[5:] == list(range(5, 17))
