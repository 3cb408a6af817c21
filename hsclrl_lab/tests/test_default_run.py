"""The default run executes hsclrl.py, on frames and rewards alone, in few files."""

import re
import subprocess
import sys
from dataclasses import replace
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest
import torch
from crafter import constants
from helpers import ROOT, TINY, read_rows

import hsclrl
import train_crafter
from hsclrl_lab.game import report
from hsclrl_lab.game.engine.env import CrafterEnv
from hsclrl_lab.runs.checkpoints import read_checkpoint

ARGUMENTS = [*TINY, "--steps=256", "--eval-episodes=1"]


@pytest.fixture
def train_weights(tmp_path_factory, monkeypatch):
    monkeypatch.setitem(constants.items["sapling"], "initial", 9)  # so that a claim succeeds soon
    monkeypatch.setattr(report, "draw_episode", lambda *_: None)
    monkeypatch.setattr(train_crafter, "run_evaluation", lambda *_: {})
    monkeypatch.setattr(train_crafter, "finish_episodes", lambda *_: [])
    monkeypatch.setattr(report, "format_table", lambda *_, **__: "")

    def train_weights(*options):
        run_directory = tmp_path_factory.mktemp("run")
        train_crafter.main([*ARGUMENTS, *options, f"--out={run_directory}"])
        weights = read_checkpoint(run_directory)["agent"].values()
        return torch.cat([x.flatten() for x in weights]), run_directory

    return train_weights


def scale_result(original):
    return lambda *args: 0.5 * original(*args)


def init_with_another_tau(original):
    return lambda *args, **kwargs: original(*args, **kwargs | {"tau": 1})


def invert_caption(original):
    return lambda self, state: original(self, state | {"caption": ~state["caption"]})


def roll_actions(original):
    return lambda self, state: tuple(x.roll(1) for x in original(self, state))


def store_no_reward(original):
    return lambda self, s, a, r, *rest: original(self, s, a, 0 * r, *rest)


def use_shorter_rollouts(original):
    return lambda *args: original(*args[:3], replace(args[3], rollout=2), *args[4:])


def use_half_of_the_rollout(original):
    return lambda *args, **kwargs: original(*args[:4], args[4] // 2, **kwargs)


# For each name in the README's table of lines, but V: what is replaced, and how.
REPLACEMENTS = {
    "Agent": ("Agent.__init__", init_with_another_tau),
    "LanguageModel": ("LanguageModel.forward", lambda f: lambda *args: f(*args).square()),
    "ProjectionHead": ("ProjectionHead.forward", lambda f: lambda *args: f(*args).relu()),
    "cosine_similarity": ("cosine_similarity", scale_result),
    "hscl_loss": ("hscl_loss", scale_result),
    "compute_label_losses": ("compute_label_losses", scale_result),
    "Agent.forward": ("Agent.forward", invert_caption),
    "train": ("train", use_shorter_rollouts),
    "Agent.act": ("Agent.act", roll_actions),
    "hscl_reward": ("hscl_reward", lambda f: lambda loss, reward, beta: f(loss, reward, 0)),
    "ReplayBuffer": ("ReplayBuffer.add", store_no_reward),
    "discounted_returns": ("discounted_returns", lambda f: lambda r, dones, _: f(r, dones, 0)),
    "reinforce_loss": ("reinforce_loss", scale_result),
    "update": ("update", use_half_of_the_rollout),
}


def test_replacements_cover_the_readmes_table_of_lines():
    rows = re.findall(r"^\| \d.*?\|(.*?)\|.*\|$", (ROOT / "README.md").read_text("utf-8"), re.M)
    assert set(re.findall("`(.*?)`", "".join(rows))) == {*REPLACEMENTS, "VisualEncoder"}


@pytest.mark.slow
@pytest.mark.parametrize("name", REPLACEMENTS)
def test_replacing_a_line_of_algorithm_1_changes_the_weights(name, train_weights, monkeypatch):
    expected, _ = train_weights()
    target, replace_function = REPLACEMENTS[name]
    monkeypatch.setattr(f"hsclrl.{target}", replace_function(attrgetter(target)(hsclrl)))
    assert (train_weights()[0] - expected).abs().max() > 1e-4


class FramesOnlyEnv:
    """It passes on copies of the frames, the rewards and the two flags, and holds nothing else."""

    def __init__(self, *args, **kwargs):
        env = CrafterEnv(*args, **kwargs)
        self.reset = lambda: env.reset().copy()
        self.step = lambda actions: tuple(map(np.array, env.step(actions)))
        self.state_dict = dict


@pytest.mark.slow
def test_training_needs_only_frames_rewards_and_flags(train_weights, monkeypatch):
    options = "--steps=2048", "--rollout=16"  # long enough for episodes to finish
    expected, expected_directory = train_weights(*options)
    monkeypatch.setattr(train_crafter, "CrafterEnv", FramesOnlyEnv)
    weights, run_directory = train_weights(*options)
    assert torch.equal(weights, expected)
    for name in ("log.jsonl", "stats.jsonl"):
        assert read_rows(run_directory / name) == read_rows(expected_directory / name) != []


def test_training_loop_runs_in_8_files_and_1500_lines(train_weights, monkeypatch):
    """That is every file that hsclrl.train executes, but the engine's."""
    file_names = set()
    original = hsclrl.train

    def trace_train(*args):
        logs = original(*args)
        while True:
            sys.setprofile(lambda frame, *_: file_names.add(Path(frame.f_code.co_filename)))
            log = next(logs, None)
            sys.setprofile(None)
            if log is None:
                return
            yield log

    monkeypatch.setattr(hsclrl, "train", trace_train)
    train_weights("--steps=64")
    paths = [x for x in file_names if x == ROOT / "hsclrl.py" or ROOT / "hsclrl_lab" in x.parents]
    paths = [x for x in paths if x.parent.name not in ("engine", "tests")]
    assert ROOT / "hsclrl.py" in paths and len(paths) <= 8
    assert sum(len(path.read_text("utf-8").splitlines()) for path in paths) <= 1500


@pytest.mark.slow
def test_new_run_imports_neither_the_caption_nor_the_migrations(tmp_path):
    code = "import sys, train_crafter; train_crafter.main(sys.argv[1:]); print(*sys.modules)"
    command = [sys.executable, "-c", code, *ARGUMENTS, f"--out={tmp_path}"]
    modules = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()[-1]
    assert "hsclrl_lab.game.experience" in modules
    assert "game.caption" not in modules and "hsclrl_lab.migrations" not in modules
