"""An edit of the method makes another run, and --compare sets it beside ours."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT, TINY, read_rows

import hsclrl
from hsclrl_lab.runs.code import hash_code
from hsclrl_lab.runs.compare import format_mean
from train_crafter import main

LINE_7 = "torch.nn.functional.softplus(difference / tau)"
TRIPLET_LOSS = "torch.relu(1 + difference / tau)"


def test_digest_follows_the_code_and_not_its_comments(tmp_path, monkeypatch):
    source = (ROOT / "hsclrl.py").read_text("utf-8")
    monkeypatch.setattr(hsclrl, "__file__", tmp_path / "hsclrl.py")

    def hash_edit(old, new, patterns=()):
        assert old in source
        hsclrl.__file__.write_text(source.replace(old, new), "utf-8")
        return hash_code(patterns)

    original = hash_edit("", "")
    assert hash_edit("# line 6", "# mine") == hash_edit("Line 7,", "Mine,") == original
    assert hash_edit("\n", "\r\n") == original
    assert hash_edit(LINE_7, TRIPLET_LOSS) != original != hash_edit("", "", ["train_crafter.py"])


@pytest.mark.slow
def test_same_command_trains_again_after_an_edit(tmp_path):
    def run_script(*options):
        command = [sys.executable, "train_crafter.py", *TINY, "--steps=512", *options]
        env = os.environ | {"PYTHONPATH": str(ROOT)}
        return subprocess.check_output(command, cwd=tmp_path, env=env, text=True)

    shutil.copy(ROOT / "train_crafter.py", tmp_path)
    path = tmp_path / "hsclrl.py"
    shutil.copy(ROOT / "hsclrl.py", path)
    assert "stored" not in run_script()
    (first,) = tmp_path.glob("runs/*")
    path.write_text(path.read_text("utf-8").replace(LINE_7, TRIPLET_LOSS), "utf-8")
    assert "stored" not in run_script()
    (second,) = set(tmp_path.glob("runs/*")) - {first}
    assert read_rows(first / "log.jsonl") != read_rows(second / "log.jsonl")
    output = run_script(f"--out={first}")
    assert "The code has changed" in output and "stored result" in output


def test_interval_over_seeds_is_students():
    assert format_mean([10, 20, 30]) == "20.0 [-4.8, 44.8]"  # t = 4.303
    assert format_mean([0.25]) == "0.250"


@pytest.mark.slow
def test_compare_groups_seeds_of_summaries_and_directories(
    crafter_run, tmp_path, capsys, get_error
):
    summary = json.loads((crafter_run / "results.json").read_text())
    paths = [tmp_path / f"{seed}.json" for seed in (1, 2, 3)]
    for seed, path in enumerate(paths, 1):
        changes = {"settings": summary["settings"] | {"seed": seed}, "score": 10.0 * seed}
        path.write_text(json.dumps(summary | changes | {"code": "edited"}))
    published = sorted(ROOT.glob("data/results/**/crafter-5M-default-seed*.json"))
    main(["--out", str(tmp_path), "--compare", *map(str, [crafter_run, *paths, *published])])
    header, own, edited, caption, default, _ = capsys.readouterr().out.splitlines()
    assert "Official" in header and summary["code"] in own
    assert "edited 1,2,3 20.0 [-4.8, 44.8]" in " ".join(edited.split())
    assert "71.4" in caption and "63.5" in default
    assert "is not valid JSON" in get_error(main, "--compare", crafter_run, ROOT / "README.md")
