"""The tools that produce the published tables."""

import re
import shutil
from pathlib import Path

import pytest
from helpers import ROOT

from hsclrl_lab.maintainers import rerun, tables


@pytest.mark.slow
def test_regenerated_tables_equal_those_in_the_docs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / rerun.RESULTS, rerun.RESULTS)
    pages = {name: (ROOT / name).read_text("utf-8") for name in tables.PAGES}
    Path("docs").mkdir()
    for name, text in pages.items():
        Path(name).write_text(re.sub(r"(-->\n)(\|.*\n)+", r"\1", text), "utf-8")
    tables.main()
    assert {name: Path(name).read_text("utf-8") for name in pages} == pages


def test_ablation_interval_is_students():
    format_difference = tables.format_difference
    assert format_difference([1, 2, 3], [4, 5, 6]) == "-3.0 [-5.3, -0.7]"  # t = 2.776
    assert format_difference([1], [4, 5, 6]) == "-4.0 [-9.0, +1.0]"  # t = 4.303
    assert format_difference([0], [-10, 10] * 10) == "+0.0 [-22.0, +22.0]"  # t = 2.093


def test_rerun_skips_finished_runs_and_passes_coco_to_mmhal_only(tmp_path, monkeypatch, get_error):
    monkeypatch.chdir(tmp_path)
    rerun.RESULTS.mkdir(parents=True)
    (rerun.RESULTS / "caption").mkdir()
    for name in "crafter-1M crafter-100k caption/crafter-1M caption/crafter-5M".split():
        (rerun.RESULTS / f"{name}-default-seed0.json").touch()
    commands = []
    monkeypatch.setattr(
        rerun.subprocess, "call", lambda command, env: commands.append(command) or 1
    )
    message = get_error(rerun.main, "--only", "*-default-seed0", "--coco", "mine", "--jobs", 1)
    assert message.endswith("finish: mmhal-default-seed0, crafter-5M-default-seed0")
    assert ["--coco=mine" in command for command in commands] == [True, False]
