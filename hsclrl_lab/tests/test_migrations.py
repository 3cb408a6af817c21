"""Stored runs of every format open, and give the logits and updates that they gave when stored.

Each archive says how it was made, in commands.txt or make_fixtures.py.
"""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import CPU, ROOT, extract_release, read_rows
from torch.testing import assert_close

import train_crafter
import train_mmhal
from hsclrl_lab.game import play
from hsclrl_lab.game.caption.statements import ROUTE
from hsclrl_lab.game.settings import Settings
from hsclrl_lab.migrations import mmhal as legacy_mmhal
from hsclrl_lab.migrations.crafter import PlantMemory
from hsclrl_lab.migrations.formats import REMOVED_SETTINGS, rename_layer, rename_parameter
from hsclrl_lab.mmhal.inference import load_answerer
from hsclrl_lab.runs.checkpoints import read_checkpoint
from hsclrl_lab.runs.directory import is_finished, read_settings

ON_CPU = "--device cpu --workers 0".split()
FORMAT_3_RUNS = "interrupted full-buffer as-printed no-caption ablations no-hscl plant-memory"
INTERRUPTED_RUNS = {"format_1": "1/interrupted", "format_2": "2/interrupted"}
INTERRUPTED_RUNS |= {name: f"3/{name}" for name in FORMAT_3_RUNS.split()}
# A random model writes control characters, which no font has.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Glyph")]


@pytest.fixture(scope="module")
def archives(tmp_path_factory):
    """A directory with the unpacked archive of each format, in 1/ to 6/. Do not modify it."""
    root = tmp_path_factory.mktemp("formats")
    for version in "123456":
        (archive,) = Path(__file__).parent.glob(f"format_{version}.*")
        shutil.unpack_archive(archive, root / version)
    return root


def load_expected(archives, name):
    return torch.load(archives / f"3/expected/{name}.pt")


def assert_same_updates(run_directory, expected, rename=rename_parameter):
    rows = read_rows(run_directory / "log.jsonl")[-len(expected["log"]) :]
    for row, expected_row in zip(rows, expected["log"], strict=True):
        assert row.pop("episodes", None) == expected_row.pop("episodes", None)
        assert {key: row[key] for key in expected_row} == pytest.approx(
            expected_row, rel=1e-4, abs=1e-5
        )
    weights = read_checkpoint(run_directory)["agent"]
    expected_weights = {rename_layer(rename(name)): x for name, x in expected["weights"].items()}
    assert_close(
        {name: weights[name] for name in expected_weights}, expected_weights, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(("name", "path"), [*INTERRUPTED_RUNS.items(), ("finished", "3/finished")])
def test_crafter_agent_gives_the_stored_logits(name, path, archives):
    player = play.load(archives / path, calibrated=False)
    logits, _ = player.predict(load_expected(archives, "state"))
    assert_close(logits.log_softmax(-1), load_expected(archives, name)["logits"], atol=1e-4, rtol=0)


@pytest.mark.parametrize(("name", "path"), INTERRUPTED_RUNS.items())
def test_crafter_run_resumes_with_the_same_updates(name, path, archives, tmp_path, interrupt_after):
    run_directory = shutil.copytree(archives / path, tmp_path / "run")
    for _ in range(2):  # the second time from a checkpoint of the current format
        interrupt_after(2, train_crafter.main, "--out", run_directory, *ON_CPU)
    rename = str if name == "as-printed" else rename_parameter
    assert_same_updates(run_directory, load_expected(archives, name), rename)


@pytest.mark.parametrize(
    "path", "4/replay 4/pixels 5/default 5/pixels 6/default 6/pixels 6/as-printed".split()
)
def test_recent_format_resumes_with_the_same_updates(path, archives, tmp_path, interrupt_after):
    run_directory = shutil.copytree(archives / path, tmp_path / "run")
    for _ in range(2):
        interrupt_after(2, train_crafter.main, "--out", run_directory, *ON_CPU)
    expected = torch.load(archives / f"{path.replace('/', '/expected/')}.pt")
    assert_same_updates(run_directory, expected, rename=str)


@pytest.mark.parametrize("name", ["format_1", "format_2", "plant-memory", "no-caption"])
def test_crafter_run_finishes_and_passes_its_removed_settings_on(name, archives, tmp_path):
    run_directory = shutil.copytree(archives / INTERRUPTED_RUNS[name], tmp_path / "run")
    train_crafter.main(["--out", str(run_directory), *ON_CPU])
    child = tmp_path / "child"
    train_crafter.main(["--from", str(run_directory), "--steps=64", f"--out={child}", *ON_CPU])
    assert is_finished(run_directory) and is_finished(child)
    parent_values, child_values = (
        {key: read_settings(path, Settings).to_dict()[key] for key in REMOVED_SETTINGS}
        for path in (run_directory, child)
    )
    assert child_values == parent_values != REMOVED_SETTINGS


@pytest.mark.parametrize(("version", "tau"), [("1", "0.2"), ("2", "0.1"), ("3", "0.1")])
def test_finished_crafter_run_prints_its_stored_report(version, tau, archives, capsys, get_error):
    train_crafter.main(["--out", str(archives / version / "finished"), "--tau", tau])
    expected = (archives / version / "finished.txt").read_text().splitlines()
    expected = {line for line in expected if not line.startswith(("Run folder", "Its captions"))}
    output = capsys.readouterr().out
    assert ("focus=30.0" in output) == (version == "3")  # its default then, and removed since
    # The label now also names each setting whose default has changed.
    changed = r" (focus|gamma|lam|routes|egocentric|weight_decay|death_penalty|useless_events)=\S+"
    assert expected <= {*output.splitlines(), *re.sub(changed, "", output).splitlines()}
    arguments = "--out", archives / version / "interrupted", "--tau", 0.3
    assert f"tau {tau}, not 0.3" in get_error(train_crafter.main, *arguments)


def test_plain_run_opens_whatever_the_additions_defaults_were(archives, tmp_path):
    header = json.loads((archives / "2/finished/settings.json").read_text())
    header["settings"]["plain"] = True
    (tmp_path / "settings.json").write_text(json.dumps(header))
    stored = read_settings(tmp_path, Settings)
    assert stored.from_options({"seed": 1}, stored).use_paper_agent


def test_plant_memory_gives_the_stored_captions(archives):
    games = PlantMemory(range(4), None, ROUTE)
    rng = np.random.default_rng(0)
    all_actions = rng.choice([1, 2, 3, 4, 10], (700, 4), p=[0.24, 0.24, 0.24, 0.24, 0.04])
    for actions, expected in zip(
        all_actions, load_expected(archives, "plant_captions"), strict=True
    ):
        games.worlds["inventory"][:, :5] = 9
        games.step(actions)
        assert torch.equal(games.get_state(CPU)["caption"], expected)


def test_finished_run_of_format_6_prints_its_stored_report(archives, capsys):
    train_crafter.main(["--out", str(archives / "6/finished")])
    changed, stored, *output = capsys.readouterr().out.splitlines()
    assert "code has changed" in changed and "stored result" in stored
    expected = (archives / "6/finished.txt").read_text("utf-8").splitlines()
    assert output[:13] + output[14:15] == expected[:13] + expected[14:15]
    assert "a caption from game state, labels from the game's rules" in output[13]
    assert {*expected[15].split(), "routes=False"} == set(output[15].split())


def test_new_caption_run_trains_as_the_default_of_format_6_did(archives, tmp_path, interrupt_after):
    arguments = "--preset caption --games 4 --width 8 --channels 2 --steps 1280".split()
    interrupt_after(10, train_crafter.main, *arguments, "--out", tmp_path, *ON_CPU)
    assert_same_updates(tmp_path, torch.load(archives / "6/expected/default.pt"), rename=str)


def test_stored_default_of_format_6_is_not_taken_for_a_new_run(archives, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = "crafter-default-seed=0-steps=1280-eval_episodes=2-games=4-channels=2-width=8"
    stored = shutil.copytree(archives / "6/default", Path("runs", name))
    arguments = "--games 4 --width 8 --channels 2 --eval-episodes 2 --steps 1280".split()
    train_crafter.main([*arguments, *ON_CPU])
    (new,) = set(Path("runs").iterdir()) - {stored}
    assert type(read_settings(new, Settings)) is Settings and not is_finished(stored)


@pytest.fixture
def enter_archive(archives, tmp_path, monkeypatch):
    """MMHal runs name their model by a relative path."""
    pytest.importorskip("transformers")
    monkeypatch.setattr(
        "hsclrl_lab.migrations.selector.generator.MAX_DRAFT_TOKENS", 96
    )  # as stored
    return lambda version: monkeypatch.chdir(
        shutil.copytree(archives / version, tmp_path / version)
    )


@pytest.mark.parametrize("name", ["mmhal-finished", "mmhal-interrupted"])
def test_mmhal_run_gives_the_stored_logits_and_answer(
    name, archives, enter_archive, monkeypatch, capsys
):
    enter_archive("3")
    outputs = []
    original = legacy_mmhal.run_legacy_policy
    monkeypatch.setattr(
        legacy_mmhal, "run_legacy_policy", lambda *x: outputs.append(original(*x)) or outputs[-1]
    )
    train_mmhal.main(["--out", name, "--device", "cpu", "--ask", "photos/0.png", "What is it?"])
    assert capsys.readouterr().out.split() == Path(f"{name}-ask.txt").read_text("utf-8").split()
    logits = outputs[0][1].log_softmax(0)
    assert_close(
        logits, load_expected(archives, name)["logits"][0, : len(logits)], atol=1e-4, rtol=0
    )


def test_mmhal_run_prints_its_stored_report_and_is_not_trained(enter_archive, capsys, get_error):
    enter_archive("3")
    train_mmhal.main(["--out", "mmhal-finished"])
    expected = Path("mmhal-finished.txt").read_text().splitlines()[1:-2]
    assert capsys.readouterr().out.splitlines()[2:-2] == expected
    assert "only the report and --ask" in get_error(train_mmhal.main, "--out", "mmhal-interrupted")
    assert "only the report and --ask" in get_error(train_mmhal.main, "--from", "mmhal-finished")


def test_mmhal_run_with_adapters_reports_and_answers(enter_archive, capsys, get_error):
    enter_archive("1")
    train_mmhal.main(["--out", "adapters"])
    output = " ".join(capsys.readouterr().out.split())
    lines = Path("adapters.txt").read_text().splitlines()
    rows = [line.split() for line in lines if re.search(r"\d\.\d\d", line)]
    assert len(rows) > 15
    assert all(" ".join(row) in output for row in rows)
    train_mmhal.main(["--out", "adapters", "--ask", "photo.png", "What is it?", "--device", "cpu"])
    assert capsys.readouterr().out.split() == Path("ask.txt").read_text("utf-8").split()
    assert "only the report and --ask" in get_error(train_mmhal.main, "--evaluate", "adapters")


def test_mmhal_run_of_format_6_reports_answers_and_is_evaluated(
    enter_archive, capsys, monkeypatch, get_error
):
    enter_archive("6")
    monkeypatch.setattr("hsclrl_lab.migrations.selector.generator.MAX_DRAFT_TOKENS", 8)
    train_mmhal.main(["--out", "mmhal-finished"])
    expected = Path("mmhal-finished.txt").read_text().splitlines()[1:]
    assert capsys.readouterr().out.splitlines()[2:] == expected
    train_mmhal.main(
        ["--out=mmhal-finished", "--device=cpu", "--ask", "photos/0.png", "What is it?"]
    )
    expected = Path("mmhal-finished-ask.txt").read_text("utf-8")
    assert capsys.readouterr().out.split()[:-2] == expected.split()  # then the confidence
    assert "cannot be trained" in get_error(train_mmhal.main, "--out=mmhal-interrupted")
    for name in ("mmhal-finished", "mmhal-interrupted"):
        train_mmhal.main([f"--evaluate={name}", "--triples=own.jsonl", f"--out={name}-evaluated"])
    stored, evaluated = (
        {
            (row["image_hash"], row["after"])
            for row in json.loads(Path(name, "held_out.json").read_text())
        }
        for name in ("mmhal-finished", "mmhal-finished-evaluated")
    )
    assert stored <= evaluated


def test_from_takes_the_verifier_of_format_6(enter_archive, monkeypatch):
    enter_archive("6")
    monkeypatch.setattr("hsclrl_lab.mmhal.evaluation.MAX_TOKENS", 2)
    model = json.loads(Path("mmhal-finished/settings.json").read_text())["settings"]["model"]
    options = "--steps=1 --questions=1 --verifier-steps=0 --bench-questions=0 --triples=own.jsonl"
    train_mmhal.main(["--from=mmhal-finished", f"--model={model}", "--out=new", *options.split()])
    old, new = (read_checkpoint(Path(name))["agent"] for name in ("mmhal-finished", "new"))
    name = "verifier.projection_head.weight"
    assert old[name].any() and torch.equal(old[name], new[name])
    assert Path("new/adapter_config.json").exists()


def test_shipped_answerer_of_format_4_writes_no_denial(external_data, tmp_path):
    answerer = load_answerer(extract_release("93d8fd1", "answerer", tmp_path))
    questions = ["Is the cat male or female?", "Who invented the airplane?", "What animal is it?"]
    answers = answerer.answer_questions((ROOT / "data/results/cat.jpg", x) for x in questions)
    assert not any("There is no" in answer.after for answer in answers)
    assert "cat" in answers[2].after.lower()


def test_shipped_answerer_of_format_2_reports_and_answers(external_data, tmp_path, capsys):
    run_directory = str(extract_release("a7fbe66", "answerer", tmp_path))
    train_mmhal.main(["--out", run_directory])
    assert "False premises. Baseline" in capsys.readouterr().out
    question = str(ROOT / "data/results/cat.jpg"), "What colour is the dog?"
    train_mmhal.main(["--out", run_directory, "--ask", *question])
    output = capsys.readouterr().out
    assert "1.73  The dog is brown in color." in output  # as a7fbe66's README shows
    assert output.endswith("After:  I don't know.\n")
