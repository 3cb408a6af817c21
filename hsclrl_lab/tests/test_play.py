"""Loading a trained agent: its score, its beliefs and its GIF."""

from itertools import compress
from types import SimpleNamespace

import crafter
import numpy as np
import pytest
import torch
from helpers import ROOT, extract_release, read_results
from PIL import Image

from hsclrl_lab.game import animation, play, report
from hsclrl_lab.game.pixels import CRAFT_STATEMENTS
from train_crafter import main


@pytest.mark.slow
@pytest.mark.parametrize("release", [None, "7eac065", "a7fbe66"])
def test_shipped_agent_of_each_release_scores_well(release, tmp_path):
    agent = extract_release(release, "agent", tmp_path) if release else ROOT / "data/results/agent"
    main(["--evaluate", str(agent), *"--eval-episodes 16 --workers 0 --out".split(), str(tmp_path)])
    assert read_results(tmp_path)["score"] > 45
    assert read_results(tmp_path)["false_claim_rate"] < 0.02


@pytest.mark.slow
def test_beliefs_are_calibrated_in_evaluation_worlds(crafter_run):
    player = play.load(str(crafter_run))
    torch.manual_seed(0)
    beliefs = []
    labels = []
    for episode_index in range(12):
        game = player.factory.build_games([episode_index], evaluation=True)
        while not game.is_done()[0]:
            move = player.select_move(game)
            beliefs += move.beliefs.values()
            labels += game.truth[0].tolist()
            game.step(np.array([move.action]))
    assert sum(beliefs) == pytest.approx(sum(labels), rel=0.15)


@pytest.fixture(scope="module")
def stock_envs():
    envs = [crafter.Env(seed=seed) for seed in (0, 1)]
    return [(env, env.reset()) for env in envs]


def test_move_accepts_a_wrapper_and_a_float_frame(crafter_run, stock_envs):
    player = play.load(crafter_run, calibrated=False)
    env, image = stock_envs[0]
    expected = player.move(env, image).beliefs
    assert player.move(SimpleNamespace(unwrapped=env), image / 255).beliefs == expected
    with pytest.raises(ValueError, match="from 0 to 1"):
        player.move(env, image.astype(float))
    with pytest.raises(ValueError, match="has been reset"):
        player.move(crafter.Env(), image)


def test_environments_that_share_a_player_keep_their_own_memory(crafter_run, stock_envs):
    player = play.load(crafter_run, calibrated=False)
    (env, image), other = stock_envs
    env._world[33, 33] = "diamond"
    player.move(env, image)
    env._player.pos = np.array([50, 32])
    assert "diamond far left" not in player.move(*other).caption
    assert "diamond far left" in player.move(env, image).caption


def test_move_records_only_a_craft_that_changed_the_frame(crafter_run):
    player = play.load(crafter_run, calibrated=False)
    env = crafter.Env(seed=0)
    player.move(env, env.reset())
    env._player.inventory["wood"] = 2
    for action in ("noop", "place_stone", "place_table", "noop"):
        player.move(env, env.step(env.action_names.index(action))[0])
    history = player.games[env._player].observations["craft_history"][0]
    assert list(compress(CRAFT_STATEMENTS, history)) == ["did place table"]


def test_gif_shows_players_side_by_side(crafter_run, tmp_path):
    player = play.load(crafter_run, calibrated=False)
    report.draw_episode({"one": player, "two": player}, tmp_path / "both.gif", frames=5)
    with Image.open(tmp_path / "both.gif") as gif:
        assert (gif.n_frames, gif.width) == (5, 640)


def test_incorrect_belief_is_drawn_in_red(crafter_run):
    player = play.load(crafter_run, calibrated=False)
    game = player.factory.build_games([0], evaluation=True)
    move = player.select_move(game)._replace(action=0)

    def has_red(beliefs):
        panel = animation.render_panel("", game, move._replace(beliefs=dict(enumerate(beliefs))))
        return (panel[290:, :, 0] > panel[290:, :, 1]).any()

    assert not has_red(game.truth[0])
    assert has_red(np.ones(12)) and has_red(np.zeros(12))
