"""The series of episodes, the evaluation protocol and the score."""

import json
from types import SimpleNamespace

import crafter
import numpy as np
import pytest
import torch
from crafter import constants
from helpers import CPU, DeterministicCrafter, observe_stock_game

from hsclrl_lab.game import evaluation, scores
from hsclrl_lab.game.caption.games import CaptionBatch
from hsclrl_lab.game.caption.settings import CaptionSettings
from hsclrl_lab.game.engine.env import CrafterEnv, get_world_seed
from hsclrl_lab.game.engine.games import GameBatch
from hsclrl_lab.game.engine.threads import ThreadPool
from hsclrl_lab.game.settings import Settings


def test_evaluation_and_training_worlds_are_disjoint():
    def list_worlds(evaluation):
        seeds = [get_world_seed(seed, n, evaluation) for seed in range(3) for n in range(2000)]
        return {hash((seed, 1)) % (2**31 - 1) for seed in seeds}  # as crafter.Env.reset does

    assert {world % 2 for world in list_worlds(False)} == {0}
    assert {world % 2 for world in list_worlds(True)} == {1}
    assert len(list_worlds(True)) > 5990


def evaluate_policy(select_actions, worker_count=0, settings_type=Settings, **settings):
    """Evaluate an agent whose actions are select_actions(num_envs)."""
    agent = SimpleNamespace(act=lambda state: (select_actions(len(state["image"])), 0))
    factory = settings_type(**settings).build_factory(CPU, worker_count)
    return list(evaluation.evaluate_agent(agent, factory))


@pytest.mark.parametrize(("settings_type", "first_claim"), [(Settings, 7), (CaptionSettings, 5)])
def test_episode_stats_match_crafters_recorder(settings_type, first_claim, tmp_path):
    actions = np.random.default_rng(0).integers(17, size=1000).tolist()
    env = DeterministicCrafter(seed=get_world_seed(5, 0, evaluation=True))
    recorder = crafter.recorder.StatsRecorder(env, tmp_path)
    recorder.reset()
    games = CaptionBatch([0])
    counts = np.zeros(3, int)
    for action in actions:
        if not env._player.sleeping:
            is_claim = action >= first_claim
            counts += (
                1,
                is_claim,
                is_claim and not observe_stock_game(env, games).truth[0, action - 5],
            )
        if recorder.step(action)[2]:
            break
    script = iter(torch.tensor(actions)[:, None])
    (episode,) = evaluate_policy(lambda _: next(script), 0, settings_type, seed=5, eval_episodes=1)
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
    expected = CaptionBatch(range(50))
    games = CaptionBatch(range(50), ThreadPool(worker_count))
    for actions in np.random.default_rng(0).integers(17, size=(50, 50)):
        assert np.array_equal(games.step(actions), expected.step(actions))
        assert np.array_equal(games.frames, expected.frames)
        assert np.array_equal(games.captions, expected.captions)


def test_time_limit_truncates_and_returns_the_final_state():
    episodes = []
    env = CrafterEnv(GameBatch([0]), 0, episodes.append)
    env.games.worlds["step"] = 9_999
    frames, _, terminated, truncated = env.step(np.array([0]))
    assert (terminated.item(), truncated.item()) == (False, True)
    final_frames = frames.copy()
    assert not np.array_equal(env.reset(), final_frames)
    assert [episode["stats"]["length"] for episode in episodes] == [10_000]


def test_score_is_a_geometric_mean_and_depth_the_longest_chain():
    zeros = {f"achievement_{name}": 0 for name in constants.achievements}
    episodes = [
        zeros | {"achievement_collect_wood": 3},
        zeros | {"achievement_collect_wood": 1, "achievement_eat_cow": 1},
    ]
    assert scores.compute_score(episodes) == pytest.approx((101 * 51) ** (1 / 22) - 1)
    achievements = ["collect_wood", "collect_iron", "make_iron_sword", "collect_diamond"]
    assert list(map(scores.compute_depth, achievements)) == [1, 6, 7, 8]


def test_official_score_counts_the_episodes_within_a_million_steps():
    zeros = {f"achievement_{name}": 0 for name in constants.achievements} | {"length": 500_000}
    episodes = [zeros | {"achievement_collect_wood": 1}, zeros, zeros | {"achievement_eat_cow": 1}]
    assert scores.compute_official_score(episodes) == pytest.approx(51 ** (1 / 22) - 1)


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
