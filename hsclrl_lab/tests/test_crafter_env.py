"""The Crafter environment, its bonus, its evaluation protocol and its score."""

import json
from types import SimpleNamespace

import crafter
import numpy as np
import pytest
import torch
from crafter import constants
from helpers import CPU, DeterministicCrafter, observe_stock_game

from hsclrl_lab.game import evaluation, scores
from hsclrl_lab.game.bonus import Bonus, BonusConfig
from hsclrl_lab.game.engine.captions import STATEMENTS
from hsclrl_lab.game.engine.rules import FIRST_CRAFT
from hsclrl_lab.game.env import get_world_seed
from hsclrl_lab.game.factory import Factory
from hsclrl_lab.game.games import GameBatch
from hsclrl_lab.game.settings import Settings
from hsclrl_lab.parallel import ThreadPool


def test_bonus_is_larger_for_a_rare_event_and_given_once_an_episode():
    bonus = Bonus(
        BonusConfig(
            achievement_bonus=1,
            statement_bonus=0.2,
            sight_bonus=0.5,
            repeat_bonus=0.6,
            together_bonus=0.03,
            vital_bonus=0.1,
            death_penalty=5,
            useless_events=False,
        ),
        num_envs=1,
    )
    games = GameBatch([0])

    def assert_reward(expected, *statements):
        games.captions[0] = [statement in statements for statement in STATEMENTS]
        assert bonus.compute_rewards(games)[0] == pytest.approx(expected)

    assert_reward(10, "unlocked eat cow")
    assert_reward(0)
    assert_reward(0, "unlocked eat cow")
    bonus.rates[STATEMENTS.index("unlocked collect drink")] = 0.9
    assert_reward(0.1, "unlocked collect drink")
    assert_reward(0.3, "have some iron")
    assert_reward(0.6, "have some iron", "near table")
    assert_reward(0.3, "have 3 drink")
    assert_reward(-0.1, "have 2 drink")
    games.worlds["achievements"][0, constants.achievements.index("place_plant")] = 3
    assert_reward(12, "have 2 drink")
    assert_reward(5, "have 2 drink", "facing diamond")
    assert_reward(2, "have 2 drink", "have 2 iron")
    assert_reward(0, "have 2 drink", "have 3 iron", "have 2 wood sword", "facing lava")
    games.worlds["inventory"][0, 0] = 0
    assert_reward(-5, "have 2 drink")


def test_evaluation_and_training_worlds_are_disjoint():
    def list_worlds(evaluation):
        seeds = [get_world_seed(seed, n, evaluation) for seed in range(3) for n in range(2000)]
        return {hash((seed, 1)) % (2**31 - 1) for seed in seeds}  # as crafter.Env.reset does

    assert {world % 2 for world in list_worlds(False)} == {0}
    assert {world % 2 for world in list_worlds(True)} == {1}
    assert len(list_worlds(True)) > 5990


def evaluate_policy(select_actions, worker_count=0, **settings):
    """Evaluate an actor whose actions are select_actions(num_envs)."""
    actor = SimpleNamespace(device=CPU, act=lambda state: (select_actions(len(state["image"])), 0))
    factory = Factory(Settings(**settings), CPU, ThreadPool(worker_count))
    return list(evaluation.evaluate_agent(actor, factory))


def test_episode_stats_match_crafters_recorder(tmp_path):
    actions = np.random.default_rng(0).integers(17, size=1000).tolist()
    env = DeterministicCrafter(seed=get_world_seed(5, 0, evaluation=True))
    recorder = crafter.recorder.StatsRecorder(env, tmp_path)
    recorder.reset()
    games = GameBatch([0])
    counts = np.zeros(3, int)
    for action in actions:
        if not env._player.sleeping:
            is_claim = action >= 5
            counts += (
                1,
                is_claim,
                is_claim and not observe_stock_game(env, games).truth[0, action - 5],
            )
        if recorder.step(action)[2]:
            break
    script = iter(torch.tensor(actions)[:, None])
    (episode,) = evaluate_policy(lambda _: next(script), seed=5, eval_episodes=1)
    assert json.dumps(episode["stats"]) + "\n" == (tmp_path / "stats.jsonl").read_text()
    assert episode["counts"] == counts.tolist()


def test_evaluation_does_not_depend_on_batch_size_or_workers(monkeypatch):
    def list_lengths(batch_size, worker_count):
        monkeypatch.setattr(evaluation, "BATCH_SIZE", batch_size)
        episodes = evaluate_policy(lambda n: torch.ones(n).long(), worker_count, eval_episodes=7)
        return sorted(episode["stats"]["length"] for episode in episodes)

    assert len(list_lengths(1, 0)) == 7
    assert list_lengths(1, 0) == list_lengths(3, 1) == list_lengths(9, 3)


@pytest.mark.slow
@pytest.mark.parametrize("worker_count", [1, 3])
def test_games_step_the_same_on_any_number_of_workers(worker_count):
    expected = GameBatch(range(10))
    games = GameBatch(range(10), ThreadPool(worker_count))
    for actions in np.random.default_rng(0).integers(17, size=(50, 10)):
        assert np.array_equal(games.step(actions), expected.step(actions))
        assert np.array_equal(games.observations, expected.observations)


def test_time_limit_truncates_and_returns_the_final_state():
    episodes = []
    env = Factory(Settings(num_envs=1), CPU).build_env(on_episode=episodes.append)
    env.games.worlds["step"] = 9_999
    state, _, terminated, truncated = env.step(torch.tensor([0]))
    assert (terminated.item(), truncated.item()) == (False, True)
    assert state["caption"][0, STATEMENTS.index("hour 4")]
    assert env.reset()["caption"][0, STATEMENTS.index("hour 0")]
    assert [episode["stats"]["length"] for episode in episodes] == [10_000]


def test_craft_history_from_frames_equals_the_games_achievements():
    names = constants.actions[FIRST_CRAFT:]
    indices = [constants.achievements.index(name) for name in names]
    games = GameBatch(range(32))
    for actions in np.random.default_rng(0).integers(17, size=(300, 32)):  # through a night
        games.worlds["inventory"][:, :9] = 9  # the vitals and the supplies
        games.step(np.zeros_like(actions))
        games.step(actions)
        history = games.get_state(CPU)["craft_history"]
        assert history.tolist() == (games.worlds["achievements"][:, indices] > 0).tolist()
    assert history.any(0).all() and not history.all()
    games.start_episode(0, seed=0)
    assert not games.get_state(CPU)["craft_history"][0].any()


def test_score_is_a_geometric_mean_and_depth_the_longest_chain():
    zeros = {f"achievement_{name}": 0 for name in constants.achievements}
    episodes = [
        zeros | {"achievement_collect_wood": 3},
        zeros | {"achievement_collect_wood": 1, "achievement_eat_cow": 1},
    ]
    assert scores.compute_score(episodes) == pytest.approx((101 * 51) ** (1 / 22) - 1)
    achievements = ["collect_wood", "collect_iron", "make_iron_sword", "collect_diamond"]
    assert list(map(scores.compute_depth, achievements)) == [1, 6, 7, 8]


@pytest.mark.slow
def test_random_agent_scores_about_1_6():
    episodes = evaluate_policy(lambda n: torch.randint(17, (n,)), eval_episodes=400)
    assert scores.compute_score([x["stats"] for x in episodes]) == pytest.approx(1.6, abs=0.2)


def test_human_experts_score_50_5(external_data):
    player_scores = []
    for player in json.loads((external_data / "crafter/human.json").read_text()):
        names = [name for name in player if name.startswith("achievement_")]
        episodes = [{name: player[name][i] for name in names} for i in range(len(player["xs"]))]
        player_scores.append(scores.compute_score(episodes))
    assert (round(np.mean(player_scores), 1), round(np.std(player_scores), 1)) == (50.5, 6.8)
