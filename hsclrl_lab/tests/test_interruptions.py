"""Signals, non-finite values and a full disk: the last good checkpoint survives each."""

import itertools
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from crafter import constants
from helpers import ROOT, SHORT_RUN, TINY, read_rows

import hsclrl
from hsclrl_lab.muon import Muon
from hsclrl_lab.runs import trainer
from hsclrl_lab.runs.checkpoints import read_checkpoint
from train_crafter import main

needs_posix = pytest.mark.skipif(os.name != "posix", reason="sends signals to a process group")


def start_script(*arguments, **pipes):
    """Start the script as a terminal does, even if pytest is under nohup or in the background."""

    def restore_signals():
        for number in (signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)

    command = [sys.executable, ROOT / "train_crafter.py", *arguments]
    return subprocess.Popen(command, preexec_fn=restore_signals, start_new_session=True, **pipes)


def wait_for_updates(process, run_directory, update_count):
    log = run_directory / "log.jsonl"
    while not log.exists() or log.read_text().count("\n") < update_count:
        assert process.poll() is None
        time.sleep(0.005)


@needs_posix
@pytest.mark.slow
def test_interrupted_run_with_workers_equals_an_uninterrupted_one(crafter_run, tmp_path, get_error):
    arguments = [*SHORT_RUN, "--workers", "1", "--out", str(tmp_path)]
    signals = {8: signal.SIGINT, 16: signal.SIGHUP, 24: signal.SIGTERM, 45: signal.SIGKILL}
    for update_count, number in signals.items():
        process = start_script(*arguments, stderr=subprocess.PIPE)
        wait_for_updates(process, tmp_path, update_count)
        assert "another process" in get_error(main, *arguments)
        (os.kill if number == signal.SIGKILL else os.killpg)(process.pid, number)
        stderr = process.communicate(timeout=60)[1].decode()
        assert "Traceback" not in stderr, stderr
        assert process.returncode == (-9 if number == signal.SIGKILL else 130)
        assert read_checkpoint(tmp_path)["step"] >= 16 * min(update_count, 24)
    main(arguments)
    for name in ("stats.jsonl", "log.jsonl", "eval/episodes.jsonl"):
        assert (tmp_path / name).read_text() == (crafter_run / name).read_text()


@needs_posix
@pytest.mark.slow
def test_sigint_saves_a_checkpoint_after_the_output_pipe_has_closed(tmp_path):
    process = start_script(
        *TINY, "--out", tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    wait_for_updates(process, tmp_path, 1)
    process.stdout.close()
    time.sleep(1.5)  # the progress bar is redrawn every second
    process.send_signal(signal.SIGINT)
    process.wait(60)
    assert read_checkpoint(tmp_path)["step"] == 8 * len(read_rows(tmp_path / "log.jsonl"))


def test_non_finite_loss_keeps_the_last_good_checkpoint(tmp_path, monkeypatch, get_error):
    rewards = iter([0.0] * 32 + [torch.nan] * 16)
    monkeypatch.setattr(hsclrl, "hscl_reward", lambda loss, *_: loss + next(rewards))
    monkeypatch.setattr(trainer, "CHECKPOINT_SECONDS", 0)
    message = get_error(main, *SHORT_RUN, "--out", tmp_path)
    assert "not finite; the last checkpoint is kept" in message
    checkpoint = read_checkpoint(tmp_path)
    assert checkpoint["step"] == 32
    assert all(weight.isfinite().all() for weight in checkpoint["agent"].values())


@pytest.mark.parametrize("update_index", [0, 1])  # of two
def test_nan_weight_is_never_saved_or_reported(update_index, tmp_path, monkeypatch, get_error):
    def step_and_corrupt(optimizer):
        step(optimizer)
        if next(counter) == update_index:
            optimizer.param_groups[0]["params"][0].data.fill_(torch.nan)

    step = Muon.step
    counter = itertools.count()
    monkeypatch.setattr(Muon, "step", step_and_corrupt)
    assert "not finite" in get_error(main, *TINY, "--steps", 128, "--out", tmp_path)
    assert not (tmp_path / "results.json").exists()
    assert not (tmp_path / "checkpoint.pt").exists()


def test_full_disk_is_reported_and_keeps_the_last_checkpoint(tmp_path, monkeypatch, get_error):
    def replace_file(path, target):
        if target.name == "checkpoint.pt" and target.exists():
            raise OSError(28, "No space left on device")
        os.replace(path, target)

    monkeypatch.setattr(trainer, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(Path, "replace", replace_file)
    assert "checkpoint.pt: [Errno 28] No space" in get_error(main, *SHORT_RUN, "--out", tmp_path)
    assert read_checkpoint(tmp_path)["step"] == 16
    assert not list(tmp_path.glob("*.partial"))


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["default", "paper", "caption"])
def test_resumed_run_equals_an_uninterrupted_one(preset, tmp_path, monkeypatch, interrupt_after):
    monkeypatch.setitem(constants.items["sapling"], "initial", 9)  # so that it crafts at once
    arguments = [*TINY, "--preset", preset, "--out"]
    interrupt_after(8, main, *arguments, tmp_path / "uninterrupted")
    for _ in range(2):
        interrupt_after(4, main, *arguments, tmp_path / "resumed")
    logs = [read_rows(tmp_path / name / "log.jsonl") for name in ("uninterrupted", "resumed")]
    assert logs[0] == logs[1]
