"""Loading a trained agent: its score, its beliefs and its GIF."""

from types import SimpleNamespace

import crafter
import numpy as np
import pytest
import torch
from helpers import ROOT, DeterministicCrafter, extract_release, read_results, read_rows
from PIL import Image

from hsclrl_lab.game import animation, play, report
from hsclrl_lab.game.engine.env import get_world_seed
from train_crafter import main


@pytest.mark.slow
@pytest.mark.parametrize("release", [None, "7eac065", "a7fbe66", "93d8fd1"])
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
        observer = player.factory.build_observer(game)
        while not game.is_done()[0]:
            move = player.select_move(observer.get_state(game.frames))
            beliefs += move.beliefs.values()
            labels += game.compute_truth()[0].tolist()
            game.step(np.array([move.action]))
            observer.record_step(np.array([move.action]), game.frames)
    assert sum(beliefs) == pytest.approx(sum(labels), rel=0.15)


@pytest.fixture(scope="module")
def stock_envs():
    envs = [crafter.Env(seed=seed) for seed in (0, 1)]
    return [(env, env.reset()) for env in envs]


@pytest.mark.slow
def test_move_accepts_a_wrapper_and_a_float_frame(crafter_run, stock_envs):
    player = play.load(crafter_run, calibrated=False)
    env, image = stock_envs[0]
    expected = player.move(env, image).beliefs
    assert player.move(SimpleNamespace(unwrapped=env), image / 255).beliefs == expected
    with pytest.raises(ValueError, match="from 0 to 1"):
        player.move(env, image.astype(float))
    with pytest.raises(ValueError, match="has been reset"):
        player.move(crafter.Env(), image)


def test_environments_that_share_a_player_keep_their_own_memory(caption_run, stock_envs):
    player = play.load(caption_run, calibrated=False)
    (env, image), other = stock_envs
    env._world[33, 33] = "diamond"
    player.move(env, image)
    env._player.pos = np.array([50, 32])
    assert "diamond far left" not in player.move(*other).caption
    assert "diamond far left" in player.move(env, image).caption


@pytest.mark.slow
def test_caption_is_the_history_of_its_own_episode(crafter_run, stock_envs):
    player = play.load(crafter_run, calibrated=False)
    script = iter(["noop", "place_stone", "place_table", "noop", "noop", "noop"])
    env = crafter.Env(seed=0)

    def predict(state):
        logits = torch.full((1, 17), -torch.inf)
        logits[0, env.action_names.index(next(script))] = 0
        return logits, torch.zeros(1, 10)

    player.predict = predict
    move = player.move(env, env.reset())
    env._player.inventory["wood"] = 2
    for _ in range(3):
        move = player.move(env, env.step(move.action)[0])
    assert move.caption == ["did place table"]
    assert player.move(*stock_envs[0]).caption == player.move(env, env.reset()).caption == []


@pytest.mark.slow
def test_shipped_agent_plays_the_stock_game_as_it_is_evaluated(tmp_path):
    """With one world and one seed, `move` on the stock game repeats the evaluation exactly."""
    agent = ROOT / "data/results/agent"
    main(["--evaluate", str(agent), "--eval-episodes=1", "--device=cpu", f"--out={tmp_path}"])
    player = play.load(agent, calibrated=False)
    env = DeterministicCrafter(seed=get_world_seed(0, 0, evaluation=True))
    env = crafter.recorder.StatsRecorder(env, tmp_path / "stock")
    torch.manual_seed(0)
    image = env.reset()
    done = False
    while not done:
        image, _, done, _ = env.step(player.move(env._env, image).action)
    assert read_rows(tmp_path / "stock/stats.jsonl") == read_rows(tmp_path / "eval/episodes.jsonl")
    assert read_results(tmp_path)["achievements"] > 8


@pytest.mark.slow
def test_gif_shows_players_side_by_side(crafter_run, tmp_path):
    player = play.load(crafter_run, calibrated=False)
    report.draw_episode({"one": player, "two": player}, tmp_path / "both.gif", frames=5)
    with Image.open(tmp_path / "both.gif") as gif:
        assert (gif.n_frames, gif.width) == (5, 640)


@pytest.mark.slow
def test_incorrect_belief_is_drawn_in_red(crafter_run):
    player = play.load(crafter_run, calibrated=False)
    game = player.factory.build_games([0], evaluation=True)
    game.worlds["inventory"][0, 4] = 1  # a sapling, so that one claim is true
    claims = [claim for claim, _ in player.CLAIMS]

    def has_red(beliefs):
        panel = animation.render_panel(
            "", game, play.Move(0, [], dict(zip(claims, beliefs, strict=True)))
        )
        return (panel[290:, :, 0] > panel[290:, :, 1]).any()

    assert not has_red(game.compute_truth()[0])
    assert has_red(np.ones(10)) and has_red(np.zeros(10))
