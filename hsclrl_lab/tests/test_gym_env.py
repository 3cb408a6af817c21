"""The compiled game as a Gymnasium vector environment, and for Stable-Baselines3."""

import numpy as np
import pytest
from helpers import DeterministicCrafter

from hsclrl_lab.game import scores
from hsclrl_lab.game.engine.env import get_world_seed

gymnasium = pytest.importorskip("gymnasium")
from hsclrl_lab.game.gym_env import CrafterVectorEnv  # noqa: E402


def test_episode_equals_the_stock_games_and_the_next_starts_on_its_last_step():
    envs = CrafterVectorEnv(1)
    stock = DeterministicCrafter(seed=get_world_seed(3, 0, evaluation=False))
    frames, info = envs.reset(seed=3)
    kept_frames = [frames[0]]
    expected_frames = [stock.reset()]
    rng = np.random.default_rng(0)
    while not envs.episodes:
        actions = rng.integers(17, size=1, dtype=np.uint8)
        frames, rewards, terminated, truncated, info = envs.step(actions)
        image, reward, done, stock_info = stock.step(actions[0])
        assert (rewards[0], terminated[0], truncated[0]) == (reward, done, False)
        assert frames in envs.observation_space
        achievements = info.get("final_info", info)["achievements"]
        expected = stock_info["achievements"]
        assert {name: achievements[name][0] for name in expected} == expected
        kept_frames.append(info.get("final_obs", frames)[0])
        expected_frames.append(image)
    assert np.array_equal(kept_frames, expected_frames)
    next_stock = DeterministicCrafter(seed=get_world_seed(3, 1, evaluation=False))
    assert np.array_equal(frames[0], next_stock.reset())
    assert envs.compute_score() == scores.compute_score(envs.episodes) > 0


def test_seed_fixes_the_worlds_and_no_two_seeds_share_one():
    def list_frames(*seeds):
        envs = CrafterVectorEnv(4)
        frames = []
        for seed in seeds:
            envs.reset(seed=seed)
            frames += [world.tobytes() for world in envs.env.games.worlds["material"]]
        return frames

    assert list_frames(0, None) == list_frames(0, None)
    assert len(set(list_frames(0, 1, None, 2**40 + 5, 2**63))) == 20


def test_gymnasiums_wrappers_record_the_same_episodes():
    envs = CrafterVectorEnv(4)
    wrappers = gymnasium.wrappers.vector
    wrapped = wrappers.DictInfoToList(wrappers.RecordEpisodeStatistics(envs))
    wrapped.reset(seed=0)
    recorded = []
    for actions in np.random.default_rng(0).integers(17, size=(600, 4)):
        recorded += [info["episode"] for info in wrapped.step(actions)[4] if "episode" in info]
    assert len(recorded) > 8
    assert [x["l"] for x in recorded] == [x["length"] for x in envs.episodes]
    assert [x["r"] for x in recorded] == pytest.approx([x["reward"] for x in envs.episodes])


@pytest.mark.parametrize("actions", [[0, 17], [-1, 0], [0], [0.5, 1], [[0], [1]]])
def test_invalid_actions_are_refused(actions):
    envs = CrafterVectorEnv(2)
    with pytest.raises(gymnasium.error.ResetNeeded):
        envs.step([0, 0])
    envs.reset()
    with pytest.raises(ValueError, match="actions must be 2 integers"):
        envs.step(actions)


def test_stable_baselines3_sees_the_seed_and_the_final_frame():
    pytest.importorskip("stable_baselines3")
    from hsclrl_lab.game.sb3_env import CrafterVecEnv

    expected = CrafterVectorEnv(2)
    envs = CrafterVecEnv(CrafterVectorEnv(2))
    envs.seed(7)
    assert np.array_equal(envs.reset(), expected.reset(seed=7)[0])
    for games in (expected.env.games, envs.envs.env.games):
        games.worlds["step"][1] = 9_999
    _, _, done, infos = envs.step(np.array([1, 2]))
    assert done.tolist() == [x["TimeLimit.truncated"] for x in infos] == [False, True]
    final_frames = expected.step([1, 2])[4]["final_obs"]
    assert np.array_equal(infos[1]["terminal_observation"], final_frames[1])
