"""The programs in the README and the docs run, and their tables name real code and tests."""

import re
import shutil
from operator import attrgetter
from pathlib import Path

import pytest
import torch
from helpers import ROOT

import hsclrl

README = (ROOT / "README.md").read_text("utf-8")
WALKTHROUGH = (ROOT / "docs/walkthrough.md").read_text("utf-8")
USAGE = (ROOT / "docs/usage.md").read_text("utf-8")


def list_code_blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("index", range(len(list_code_blocks(README))))
def test_readme_example_runs(index, monkeypatch, request):
    """The corridor's own assertion checks that the default settings learn it, on three seeds."""
    code = list_code_blocks(README)[index]
    if "results/answerer" in code:  # it downloads the real models
        request.getfixturevalue("external_data")
    monkeypatch.chdir(ROOT)
    for seed in range(3 if "Corridor" in code else 1):
        torch.manual_seed(seed)
        exec(code, {})


@pytest.mark.slow
def test_walkthrough_runs_and_supports_its_claims(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    namespace = {}
    for block in list_code_blocks(WALKTHROUGH):
        exec(block, namespace)
    assert namespace["compute_gap"](*namespace["before"]) > 1
    assert namespace["compute_gap"](*namespace["after"]) < 0.25
    assert Path("gap.png").exists() and Path("estimators.png").exists()

    output = capsys.readouterr().out
    expected = "".join(list_code_blocks(WALKTHROUGH, "text"))
    assert re.findall("[a-z]+", output) == re.findall("[a-z]+", expected)
    rows = re.findall(r"(\d+)% +(\d+)% +(\d+)%", output)
    hard, random, _, large_tau, untrained, _, trained, _, offset, *baselines = (
        sum(map(int, row)) / 3 for row in rows
    )
    assert hard < random < large_tau
    assert max(trained, *baselines) < 20 and offset > 40 and untrained > 90


@pytest.mark.slow
@pytest.mark.parametrize("index", range(len(list_code_blocks(USAGE))))
def test_usage_example_runs(index, crafter_run, tmp_path, monkeypatch):
    for text, module in {"gym": "gymnasium", "sb3": "stable_baselines3"}.items():
        if text in list_code_blocks(USAGE)[index]:
            pytest.importorskip(module)
    monkeypatch.chdir(tmp_path)
    shutil.copytree(crafter_run, "runs/early")
    shutil.copytree(ROOT / "data/results/agent", "data/results/agent")
    torch.manual_seed(0)
    exec(list_code_blocks(USAGE)[index], {})


def test_no_other_page_has_a_program():
    pages = [path for path in ROOT.glob("docs/*.md") if list_code_blocks(path.read_text("utf-8"))]
    assert sorted(path.stem for path in pages) == ["usage", "walkthrough"]


def test_each_line_of_algorithm_1_has_its_code_and_its_test():
    spec = (ROOT / "test_hsclrl.py").read_text()
    rows = re.findall(r"^\| (\d[\d, ]*).*?\|(.*?)\|(.*?)\|$", README, re.MULTILINE)
    line_numbers = []
    for lines, code, selectors in rows:
        line_numbers += map(int, re.findall(r"\d+", lines))
        assert all(attrgetter(name)(hsclrl) for name in re.findall(r"`(.*?)`", code))
        assert all(f"def test_{name}" in spec for name in re.findall(r"lines?_\d+_", selectors))
    assert sorted(line_numbers) == list(range(1, 19))
