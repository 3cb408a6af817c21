"""The Gymnasium adapter gives the same transitions in every autoreset mode."""

from functools import partial

import numpy as np
import pytest
import torch

import hsclrl

gymnasium = pytest.importorskip("gymnasium")
from hsclrl_lab.gym_adapter import GymnasiumAdapter  # noqa: E402


class CountingEnv(gymnasium.Env):
    """Every pixel is 10 * episode + step. Odd lengths are truncated, even ones terminated."""

    observation_space = gymnasium.spaces.Box(0, 255, (3, 3, 3), np.uint8)
    action_space = gymnasium.spaces.Discrete(2, start=5)

    def __init__(self, length):
        self.length = length
        self.x = -10

    def observe(self):
        return np.full((3, 3, 3), self.x, np.uint8), {"is_first": self.x % 10 == 0}

    def reset(self, seed=None, options=None):
        self.x = self.x // 10 * 10 + 10
        return self.observe()

    def step(self, action):
        self.x += 1
        image, info = self.observe()
        done = self.x % 10 == self.length
        is_odd = self.length % 2 == 1
        return image, float(action), done and not is_odd, done and is_odd, info


class ConstantAgent:
    def act(self, state):
        return torch.tensor([0, 1]), torch.zeros(2)


@pytest.mark.parametrize("mode", list(gymnasium.vector.AutoresetMode))
@pytest.mark.parametrize("kind", ["Sync", pytest.param("Async", marks=pytest.mark.slow)])
def test_no_transition_starts_from_a_finished_episode(kind, mode):
    env_fns = [partial(CountingEnv, length) for length in (2, 3)]
    kwargs = {"context": "fork"} if kind == "Async" else {}
    envs = getattr(gymnasium.vector, f"{kind}VectorEnv")(env_fns, autoreset_mode=mode, **kwargs)
    env = GymnasiumAdapter(envs, label_fn=lambda image, info: [info["is_first"]])
    buffer = hsclrl.ReplayBuffer(7)
    list(hsclrl.train(ConstantAgent(), env, None, hsclrl.Settings(), 7, buffer, lambda *_: {}))
    envs.close()

    states, _, rewards, next_states, terminated, truncated = buffer.newest(7)
    x = states["image"][..., 0, 0, 0]
    assert x.T.tolist() == [[0, 1, 10, 11, 20, 21, 30], [0, 1, 2, 10, 11, 12, 20]]
    assert torch.equal(next_states["image"], states["image"] + 1)
    assert torch.equal(states["truth"][..., 0], x % 10 == 0)
    assert not next_states["truth"].any()
    assert rewards.tolist() == [[5, 6]] * 7
    assert terminated.nonzero().tolist() == [[1, 0], [3, 0], [5, 0]]
    assert truncated.nonzero().tolist() == [[2, 1], [5, 1]]


def test_observations_that_are_not_images_are_rejected():
    with pytest.raises(ValueError, match=r"\[height, width, 3\], got \(4,\)"):
        GymnasiumAdapter(gymnasium.make_vec("CartPole-v1", 2), label_fn=None)


def build_counting_envs(mode, kind="Sync", **kwargs):
    env_fns = [partial(CountingEnv, length) for length in (2, 3)]
    return getattr(gymnasium.vector, f"{kind}VectorEnv")(env_fns, autoreset_mode=mode, **kwargs)


def test_vector_wrapper_records_the_true_returns():
    envs = gymnasium.wrappers.vector.RecordEpisodeStatistics(build_counting_envs("SameStep"))
    env = GymnasiumAdapter(envs, label_fn=lambda image, info: [True])
    list(hsclrl.train(ConstantAgent(), env, None, hsclrl.Settings(), 6, None, lambda *_: {}))
    assert sorted(envs.return_queue) == [10, 10, 10, 18, 18]


@pytest.mark.parametrize("name", ["RecordEpisodeStatistics", "NormalizeObservation", "Async"])
def test_environment_that_a_masked_reset_would_corrupt_is_refused(name):
    if name == "Async":
        envs = build_counting_envs("NextStep", name, shared_memory=False, context="fork")
    else:
        envs = getattr(gymnasium.wrappers.vector, name)(build_counting_envs("NextStep"))
    with pytest.raises(ValueError, match="SameStep"):
        GymnasiumAdapter(envs, label_fn=None)
    envs.close()


def test_two_seeds_share_no_environment(monkeypatch):
    seeds = []
    monkeypatch.setattr(
        CountingEnv,
        "reset",
        lambda self, seed, options: seeds.append(seed) or (self.observation_space.sample(), {}),
    )
    for seed in (0, 1):
        GymnasiumAdapter(build_counting_envs("NextStep"), label_fn=None, seed=seed)
    assert len(set(seeds)) == 4
