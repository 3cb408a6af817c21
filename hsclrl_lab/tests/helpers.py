"""Constants and functions that several test files use."""

import json
import shutil
import subprocess
from pathlib import Path

import crafter
import numpy as np
import pytest
import torch

import hsclrl
from hsclrl_lab.game.caption.statements import STATEMENTS

ROOT = Path(hsclrl.__file__).parent
CPU = torch.device("cpu")
TINY = "--games 8 --width 32 --channels 4 --eval-episodes 3 --device cpu --workers 0".split()
SHORT_RUN = [*TINY, "--steps", "8e3", "--rollout", "16"]
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def read_results(run_directory):
    return json.loads(Path(run_directory, "results.json").read_text())


def extract_release(commit, name, output_directory):
    """Return a copy of the run that `commit` shipped as data/results/`name`."""
    archive = output_directory / f"{name}.zip"
    command = ["git", "archive", "-o", archive, f"{commit}:data/results/{name}"]
    if not shutil.which("git") or subprocess.call(command, cwd=ROOT):
        pytest.skip("needs the project's git history")
    shutil.unpack_archive(archive, output_directory / name)
    return output_directory / name


def compute_triplet_loss(v_proj, t, t_h, tau):
    difference = hsclrl.cosine_similarity(v_proj, t_h) - hsclrl.cosine_similarity(v_proj, t)
    return (1 + difference / tau).relu()


def get_statements(games):
    """The statements that hold in the first game of a batch."""
    return {STATEMENTS[i] for i in np.flatnonzero(games.captions[0])}


def observe_stock_game(env, games):
    """Write the caption and labels of a stock game into a batch of one, and return the batch."""
    games.copy_stock_game(env, image=0)
    return games


class DeterministicCrafter(crafter.Env):
    """The stock game, with a chunk's creatures ordered by position."""

    def _balance_chunk(self, chunk, objs):
        super()._balance_chunk(chunk, sorted(objs, key=lambda obj: tuple(obj.pos)))
