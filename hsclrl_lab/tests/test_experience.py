"""The labels, the history and the bonus that come from pixels, against the game's own state."""

import numpy as np
import pytest
import torch
from crafter import constants
from helpers import CPU

from hsclrl_lab.game.bonus import Bonus, BonusConfig
from hsclrl_lab.game.engine.drawing import load_assets, render_frame
from hsclrl_lab.game.engine.env import CrafterEnv
from hsclrl_lab.game.engine.games import GameBatch
from hsclrl_lab.game.experience import ACTIONS, ExperienceEnv, Observer, hash_slots
from hsclrl_lab.game.settings import Settings

ITEMS = list(constants.items)
NO_WEIGHTS = dict.fromkeys(BonusConfig.__annotations__, 0)


def set_items(games, **amounts):
    for name, amount in amounts.items():
        games.worlds["inventory"][:, ITEMS.index(name)] = amount
    for world, frame in zip(games.worlds, games.frames, strict=True):
        render_frame(world, frame, load_assets())


def test_each_amount_of_each_item_has_its_own_hash_by_day_and_night():
    games = GameBatch([0] * 10)
    set_items(games, **dict.fromkeys(ITEMS, range(10)))
    hashes = hash_slots(games.frames)
    assert [len(set(column)) for column in hashes.T] == [10] * 16
    games.worlds["step"] = 200
    games.worlds["sleeping"] = True
    set_items(games)
    assert np.array_equal(hash_slots(games.frames), hashes)


def test_labels_history_and_vital_gains_equal_the_games_own():
    games = GameBatch(range(32))
    observer = Observer(games.frames, CPU)
    indices = [constants.achievements.index(name) for name in constants.actions[7:]]
    rng = np.random.default_rng(0)
    has_gained = np.zeros((32, 3), bool)
    for step in range(300):  # through a night
        if step % 10 == 0:
            set_items(games, health=9, **dict.fromkeys(ITEMS[4:9], 9))
            observer.memory["slots"] = hash_slots(games.frames)
        actions = rng.choice([*range(17), 5, 5], 32)
        truth = games.compute_truth()
        vitals = games.worlds["inventory"][:, 1:4].copy()
        games.step(actions)
        changes = observer.record_step(actions, games.frames)
        assert np.array_equal(changes.claimed.sum(1), actions >= 7)
        assert np.array_equal(changes.succeeded, changes.claimed & truth)
        assert np.array_equal(changes.vital_gains, games.worlds["inventory"][:, 1:4] - vitals)
        has_gained |= changes.vital_gains > 0
    history = np.hstack([games.worlds["achievements"][:, indices] > 0, has_gained])
    assert np.array_equal(observer.get_state(games.frames)["caption"], history)
    assert history.any(0).all() and not history.all()


def test_failure_has_more_weight_as_its_claim_succeeds_more_often():
    games = GameBatch([0] * 4)
    set_items(games, sapling=[1, 1, 0, 0])
    env = Settings().build_factory(CPU).build_env(CrafterEnv(games, 0, None))
    actions = torch.tensor([*3 * [ACTIONS.index("place plant")], ACTIONS.index("place table")])
    *_, labels = env.step(actions)
    assert labels["truth"].nonzero().tolist() == [[0, 3], [1, 3]]
    assert labels["label_weights"][:, 3].tolist() == pytest.approx([1, 1, 2 / 30, 0])
    assert labels["label_weights"].count_nonzero() == 3


class ScriptedGame:
    """A step sets the items, and gives the reward and the flag that the test chose."""

    def __init__(self, **weights):
        self.games = GameBatch([0])
        bonus = Bonus(BonusConfig(**NO_WEIGHTS | weights), num_envs=1)
        self.env = ExperienceEnv(self, bonus, 0, CPU)

    def reset(self):
        set_items(self.games, **{name: x["initial"] for name, x in constants.items.items()})
        return self.games.frames

    def step(self, actions):
        return self.games.frames, *self.outcome, np.array([False])

    def get_bonus(self, action="noop", reward=0, terminated=False, **amounts):
        set_items(self.games, **amounts)
        self.outcome = np.array([reward]), np.array([terminated])
        return pytest.approx(self.env.step(torch.tensor([ACTIONS.index(action)]))[1].item())


def test_supply_bonus_is_given_once_an_episode_and_falls_as_the_event_gets_common():
    game = ScriptedGame(supply_bonus=0.2)
    assert [game.get_bonus(wood=n) for n in (0, 1, 2, 1, 0)] == [0, 2, 2, 0, 0]
    assert game.get_bonus(wood_sword=2, terminated=True) == 0
    game.env.reset()
    assert game.get_bonus(wood=1) == 0.2 * 0.99 / 0.11
    assert game.get_bonus(wood=3) == 2


def test_achievements_are_told_apart_by_their_slot_and_their_order():
    game = ScriptedGame(achievement_bonus=1)
    assert game.get_bonus(reward=0.1) == 0
    assert game.get_bonus(reward=1, wood=1) == 10
    assert game.get_bonus(reward=0.8, terminated=True, health=7) == 10
    game.env.reset()
    assert [game.get_bonus(reward=1) for _ in range(2)] == [9, 10]
    assert game.get_bonus(reward=1, stone=1) == 10
    assert game.get_bonus(reward=1, wood=1) == 9
    assert [game.get_bonus(energy=n) for n in (8, 9)] == [0, 0]
    assert game.get_bonus(reward=1, terminated=True) == 10  # waking
    game.env.reset()
    assert game.get_bonus(reward=1) == (1 - 0.0199) / 0.1199


def test_each_new_set_of_materials_and_stations_is_an_event():
    game = ScriptedGame(item_set_bonus=0.1)
    assert game.get_bonus(wood=3) == 1
    assert game.get_bonus("place table", wood=1) == 2
    assert [game.get_bonus() for _ in range(7)] == [0] * 7
    assert game.get_bonus(iron=1) == 2  # the table is no longer at hand


def test_vital_bonus_and_death_penalty():
    game = ScriptedGame(vital_bonus=0.5, death_penalty=2)
    assert [game.get_bonus(food=n) for n in (8, 7, 9, 8)] == [-0.5, -0.5, 1, -0.5]
    assert game.get_bonus(terminated=True, health=0) == -2
