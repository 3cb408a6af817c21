"""train_crafter.py's command line and run directories, bad input included."""

import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from crafter import constants
from helpers import ROOT, SHORT_RUN, TINY, needs_cuda, read_results, read_rows
from PIL import Image

from hsclrl_lab.game import report
from hsclrl_lab.game.caption.settings import CaptionSettings
from hsclrl_lab.game.settings import Settings
from hsclrl_lab.runs.checkpoints import read_checkpoint
from hsclrl_lab.runs.directory import is_finished
from train_crafter import main


def read_files(run_directory):
    return {path: path.read_bytes() for path in run_directory.rglob("[!.]*") if path.is_file()}


@pytest.mark.slow
def test_run_writes_its_results_figures_and_gif(crafter_run):
    results = read_results(crafter_run)
    episodes = read_rows(crafter_run / "eval/episodes.jsonl")
    assert (results["steps"], len(episodes), len(results["success_rates"])) == (8000, 3, 22)
    assert results["reward"] == pytest.approx(sum(episode["reward"] for episode in episodes) / 3)
    assert 0 < results["false_claim_rate"] < results["claim_rate"] < 1
    assert results["train_score"] > 0
    for name in ("curves.png", "success_rates.png"):
        Image.open(crafter_run / name).verify()
    assert Image.open(crafter_run / "episode.gif").n_frames > 20


@pytest.mark.slow
def test_crafters_analysis_finds_only_the_training_episodes(crafter_run):
    assert list(crafter_run.glob("**/stats.jsonl")) == [crafter_run / "stats.jsonl"]


@pytest.mark.slow
def test_every_training_step_is_in_a_recorded_episode(crafter_run):
    lengths = [row["length"] for row in read_rows(crafter_run / "stats.jsonl")]
    assert sum(lengths[:-8]) <= 8000 < sum(lengths)  # each environment's last episode is finished


@pytest.mark.slow
def test_finished_run_prints_its_report_and_is_never_overwritten(crafter_run, capsys, get_error):
    before = read_files(crafter_run)
    main([*TINY, "--steps", "8_000", "--out", str(crafter_run)])
    output = capsys.readouterr().out
    assert output.startswith("This is the stored result") and "Paper: HSCL-RL, 5M steps" in output
    assert "seed 0, not 1" in get_error(main, *SHORT_RUN, "--seed", 1, "--out", crafter_run)
    assert "with agent" in get_error(main, "--evaluate", crafter_run, "--out", crafter_run)
    assert read_files(crafter_run) == before


@pytest.mark.slow
def test_printing_a_finished_run_writes_nothing(crafter_run, tmp_path):
    copy = shutil.copytree(crafter_run, tmp_path / "run", ignore=shutil.ignore_patterns(".lock"))
    mtimes = {path: path.stat().st_mtime_ns for path in [copy, *copy.rglob("*")]}
    main(["--out", str(copy)])
    assert {path: path.stat().st_mtime_ns for path in [copy, *copy.rglob("*")]} == mtimes


@pytest.mark.slow
def test_evaluate_reproduces_the_runs_evaluation(crafter_run, tmp_path):
    main(["--evaluate", str(crafter_run), "--out", str(tmp_path), "--device", "cpu"])
    assert read_rows(tmp_path / "eval/episodes.jsonl") == read_rows(
        crafter_run / "eval/episodes.jsonl"
    )


@pytest.mark.slow
def test_each_preset_has_its_own_directory_and_its_own_log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(report, "draw_episode", lambda *_: None)
    # In so few steps, only an agent that has saplings and explores triggers every addition.
    monkeypatch.setitem(constants.items["sapling"], "initial", 9)
    presets = [[name] for name in Settings.PRESETS] + [["no-hscl", "no-bonus"]]
    presets += [["caption", name] for name in CaptionSettings.PRESETS if name != "caption"]
    for names in presets:
        main([*TINY, "--steps", "512", *(f"--preset={name}" for name in names)])
    logs = {log.read_text() for log in tmp_path.glob("runs/*/log.jsonl")}
    assert len(logs) == len(presets)


@pytest.mark.slow
def test_repeated_presets_combine_and_the_footer_names_what_was_used(tmp_path, capsys):
    main([*TINY, "--steps=64", "--preset=no-hscl", "--preset=no-bonus", f"--out={tmp_path}"])
    settings = read_results(tmp_path)["settings"]
    assert (settings["hscl_weight"], settings["achievement_bonus"]) == (0, 0)
    output = capsys.readouterr().out
    assert "It was trained on: frames, the game's reward.\n" in output
    assert "Settings: no-hscl+no-bonus seed=0 steps=64" in output


@pytest.mark.slow
def test_stored_run_does_not_change_its_agent(crafter_run, caption_run, get_error):
    assert "another agent" in get_error(main, "--from", crafter_run, "--preset=caption")
    assert "not 'caption'" in get_error(main, "--out", crafter_run, "--preset=caption")
    assert "another agent" in get_error(main, "--evaluate", crafter_run, "--out", caption_run)


@pytest.mark.slow
def test_paper_preset_learns(tmp_path):
    main([*"--preset paper --steps 1e5 --eval-episodes 100 --out".split(), str(tmp_path)])
    assert read_results(tmp_path)["reward"] > 2  # random play gets 1.3, and saplings alone 1.5


@pytest.mark.slow
def test_as_printed_learns_to_claim_nothing(tmp_path):
    main([*"--preset as-printed --steps 6e4 --eval-episodes 4 --out".split(), str(tmp_path)])
    assert read_results(tmp_path)["claim_rate"] < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["default", "caption"])
def test_stock_game_trains_and_evaluates(preset, tmp_path):
    main([*TINY, "--preset", preset, "--steps", "64", "--stock-game", "--out", str(tmp_path)])
    assert read_results(tmp_path)["length"] > 10


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--steps 0", "--steps: 0 is not an integer from 1"),
        ("--steps -5", "--steps: -5"),
        ("--steps 1.5", "--steps: 1.5"),
        ("--steps many", "'many' is not a number"),
        ("--steps 10", "at least --games = 128"),
        ("--gamma nan", "--gamma: nan"),
        ("--preset best", "invalid choice: 'best'"),
        ("--device cuda", "no CUDA device"),
        ("--games 1000 --rollout 1000", "at most 65,536"),
        ("--out curves.png/run", "curves.png"),
        ("--out .", "would overwrite its curves.png"),
        ("--preset paper --imitation 1", "the setting imitation must be 0"),
        ("--no-tile-encoder", "needs --no-action-features"),
        ("--no-routes", "unrecognized arguments"),
        ("--compare nowhere", "not a run directory"),
        ("--evaluate nowhere", "not a run directory"),
    ],
)
def test_bad_argument_gets_one_line_and_writes_nothing(
    arguments, message, tmp_path, monkeypatch, get_error
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    Path("curves.png").touch()
    assert message in get_error(main, *arguments.split())
    assert os.listdir() == ["curves.png"]


@pytest.mark.slow
@pytest.mark.parametrize("corruption", ["truncated", "bit flip", "pickled code"])
def test_corrupt_checkpoint_is_reported_and_nothing_is_lost(
    corruption, crafter_run, tmp_path, get_error
):
    copy = shutil.copytree(crafter_run, tmp_path / "run")
    (copy / "results.json").unlink()
    data = bytearray((copy / "checkpoint.pt").read_bytes())
    data[len(data) // 2] ^= 1
    (copy / "checkpoint.pt").write_bytes(data[:1000] if corruption == "truncated" else data)
    if corruption == "pickled code":
        torch.save({"format": 1, "agent": Path.cwd}, copy / "checkpoint.pt")
    before = read_files(copy)
    assert "checkpoint.pt is corrupt" in get_error(main, *SHORT_RUN, "--out", copy)
    assert "checkpoint.pt is corrupt" in get_error(main, "--evaluate", copy)
    assert read_files(copy) == before


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("settings.json", '"tau": 0.1,', "", "tau is missing"),
        ("settings.json", '"tau"', '"color": 1, "tau"', "color is unknown"),
        ("settings.json", '"tau": 0.1', '"tau": "low"', "tau cannot be 'low'"),
        ("settings.json", "crafter-pixels", "chess", "settings.json is malformed"),
        ("settings.json", '"format": 7', '"format": 8', "none of the formats"),
        ("results.json", '"score"', '"gone"', "results.json is malformed"),
        ("results.json", None, "", "results.json is not valid JSON"),
        ("results.json", None, "{}", "results.json is in none"),
    ],
)
@pytest.mark.slow
def test_edited_file_is_reported(name, old, new, message, crafter_run, tmp_path, get_error):
    path = shutil.copytree(crafter_run, tmp_path / "run") / name
    path.write_text(path.read_text().replace(old, new) if old else new)
    assert message in get_error(main, "--out", path.parent)


@pytest.mark.parametrize("settings_type", [Settings, CaptionSettings])
def test_help_lists_every_setting_and_preset(settings_type, capsys):
    with pytest.raises(SystemExit):
        main(["--help", "--preset", settings_type.BASE_PRESET])
    text = " ".join(capsys.readouterr().out.split())
    keys = settings_type().to_dict().keys() - {"agent", "start"}
    assert all(f"--{key.replace('_', '-')}" in text for key in keys)
    assert all(
        f"{name} {description}" in text for name, (description, _) in settings_type.PRESETS.items()
    )
    assert "temperature of L_HSCL (default: 0.1)" in text
    assert text.index("--steps") < text.index("--compare") < text.index("--entropy-weight")


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["default", "caption"])
def test_dtype_is_a_setting_that_changes_the_updates(preset, tmp_path, interrupt_after):
    for dtype in ("fp32", "bf16"):
        options = f"--preset={preset}", f"--dtype={dtype}", f"--out={tmp_path / dtype}"
        interrupt_after(4, main, *SHORT_RUN, *options)
    assert read_rows(tmp_path / "fp32/log.jsonl") != read_rows(tmp_path / "bf16/log.jsonl")


@pytest.mark.slow
def test_main_runs_in_a_notebook_thread_and_keeps_other_files(tmp_path):
    (tmp_path / "train.log").write_text("mine")
    cell = {"__name__": "notebook"}
    exec(compile((ROOT / "train_crafter.py").read_text(), "<cell>", "exec"), cell)
    arguments = [*TINY, "--steps", "64", "--workers", "1", "--out", str(tmp_path)]
    thread = threading.Thread(target=cell["main"], args=[arguments])
    thread.start()
    thread.join()
    assert is_finished(tmp_path)
    assert (tmp_path / "train.log").read_text() == "mine"


@pytest.mark.slow
def test_from_loads_the_weights_and_compare_lists_both_runs(
    crafter_run, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    main(["--from", str(crafter_run), *"--steps 1024 --lr 0 --device cpu --workers 0".split()])
    (child,) = Path("runs").iterdir()
    assert "lr=0.0" in child.name and "width=32" in child.name
    torch.testing.assert_close(*(read_checkpoint(run)["agent"] for run in (crafter_run, child)))

    assert "Ours, 8,000 + 1,024 steps" in capsys.readouterr().out
    main(["--evaluate", str(child), "--eval-episodes=1", "--out=evaluated"])
    assert "Ours, 8,000 + 1,024 steps" in capsys.readouterr().out

    Path("runs/compare.png").touch()
    main(["--compare", str(crafter_run), *map(str, Path("runs").iterdir())])
    header, first, second, _ = capsys.readouterr().out.splitlines()
    assert "Score" in header and "steps=8000" in first and "lr=0.0" in second
    Image.open("runs/compare.png").verify()


@needs_cuda
@pytest.mark.slow
def test_run_moves_between_cuda_and_a_machine_without_it(tmp_path, interrupt_after):
    arguments = [*SHORT_RUN, "--replay", "2", "--capacity", "20", "--out", str(tmp_path / "run")]
    interrupt_after(5, main, *arguments)
    interrupt_after(5, main, *arguments, "--device", "cuda")
    interrupt_after(5, main, *arguments, "--device", "cuda")
    command = [sys.executable, ROOT / "train_crafter.py", "--out", "run"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, check=True)
    assert read_results(tmp_path / "run")["steps"] == 8000
