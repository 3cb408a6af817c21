"""train_mmhal.py and load_answerer, on tiny random models, and briefly on the real ones."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT, read_results
from PIL import Image

from hsclrl_lab.mmhal import generator, judge
from hsclrl_lab.mmhal.examples import get_split
from hsclrl_lab.mmhal.images import hash_image
from hsclrl_lab.mmhal.inference import load_answerer
from hsclrl_lab.mmhal.settings import Settings
from hsclrl_lab.mmhal.vlm import VLM
from hsclrl_lab.runs.checkpoints import read_checkpoint
from hsclrl_lab.runs.directory import is_finished, read_settings
from train_mmhal import main

pytestmark = pytest.mark.filterwarnings("ignore:Glyph")  # a random model writes control characters


def read_json(path):
    return json.loads(Path(path).read_text())


@pytest.fixture
def arguments(tiny_models, unusual_images, tmp_path, monkeypatch):
    """A short run, on a benchmark that has 6 of its 96 images."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(judge, "ENTAILMENT_MODEL", tiny_models / "judge")
    monkeypatch.setattr(generator, "MAX_DRAFT_TOKENS", 8)
    monkeypatch.setattr("train_mmhal.OBJECTS", ["dog", "cat", "bus"])
    shutil.copytree(unusual_images[0].parent, "mmhal/images")
    names = [image.name for image in unusual_images] + ["missing.jpg"] * 90
    records = [
        {"image_src": f"x/{x}", "question": r"Is it $\x$?", "gt_answer": "No."} for x in names
    ]
    Path("mmhal/response_template.json").write_text(json.dumps(records))
    models = f"--model={tiny_models / 'smolvlm'}", f"--verifier={tiny_models / 'siglip'}"
    return [*models, *"--steps 6 --verifier-steps 3".split()]


def write_triples(name, photo_count, **changes):
    """Every photo is named a.png, in a directory of its own."""
    records = []
    for index in range(photo_count):
        path = Path(f"photos/{index}/a.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (20, 20), (10 * index, 0, 0)).save(path)
        texts = {"question": "What is the dog?", "answer": f"A {index}", "hallucination": "A cat"}
        records.append({"image": str(path)} | texts | changes)
    Path(name).write_text("\n".join(map(json.dumps, records)))
    return ["--triples", name]


@pytest.fixture
def own_run(arguments):
    arguments += ["--bench-questions", "0", *write_triples("own.jsonl", 12)]
    main([*arguments, "--out", "run"])
    return arguments


@pytest.mark.slow
def test_coco_run_reports_resumes_and_answers(
    arguments, coco_directory, unusual_images, capsys, monkeypatch, interrupt_after
):
    arguments += ["--coco", str(coco_directory), "--vqa", str(coco_directory), "--mmhal", "mmhal"]
    main([*arguments, "--out", "whole"])
    output = capsys.readouterr().out
    assert "6 of 96 questions, by the proxy judge" in output and "shuffled photos" in output
    responses = read_json("whole/responses.json")
    assert [record["asked"] for record in responses] == [True] * 6 + [False] * 90
    for name in ("answers.png", "curves.png", "price.png"):
        Image.open(Path("whole", name)).verify()

    with monkeypatch.context() as patch:
        patch.delattr(generator, "generate_batch")  # all of it is cached
        interrupt_after(2, main, *arguments, "--out", "resumed")
        main([*arguments, "--out", "resumed"])
    for name in ("log.jsonl", "responses.json"):
        assert Path("resumed", name).read_text() == Path("whole", name).read_text()

    main(["--evaluate", "whole", *write_triples("own.jsonl", 2), "--out", "own"])
    capsys.readouterr()
    main(["--compare", "own", "whole", "resumed"])
    output = capsys.readouterr().out
    assert "(resumed)" in output and "benchmark: Proxy rate" in output  # the first run has none


def test_api_and_ask_give_the_runs_own_answers(own_run, capsys, fp32):
    rows = read_json("run/held_out.json")
    assert len({row["image"] for row in rows}) == len(rows) > 1
    questions = [(Image.open(row["image"]), row["question"]) for row in rows[:1]]
    questions += [(row["image"], row["question"]) for row in rows[1:]]
    answerer = load_answerer("run")
    answers = answerer.answer_questions(iter(questions))
    assert answerer.answer_questions([]) == []
    assert all(answer.decisions[0].losses.keys() == {"dog"} for answer in answers)
    capsys.readouterr()
    main(["--out", "run", "--ask", rows[0]["image"], rows[0]["question"]])
    output = capsys.readouterr().out
    assert output.startswith(f"Before: {answers[0].before}\n")
    assert output.endswith(f"After:  {answers[0].after}\n")


def test_ask_applies_model_and_tiles_and_rejects_other_settings(
    own_run, tiny_models, monkeypatch, get_error
):
    calls = []
    monkeypatch.setattr("hsclrl_lab.mmhal.inference.VLM", lambda *x: calls.append(x) or VLM(*x))
    ask = ["--out", "run", "--ask", "photos/0/a.png", "What?"]
    main([*ask, "--model", str(tiny_models / "smolvlm2"), "--tiles", "--tile-grid=2", "--price=2"])
    assert calls[0][:2] == (str(tiny_models / "smolvlm2"), 2)
    assert "takes no setting but" in get_error(main, *ask, "--tau", 1)
    assert "longer than 1,000" in get_error(main, *ask[:-1], "?" * 1001)
    assert "from 0.05 to 4" in get_error(main, *ask, "--price", 9)


def test_evaluate_grades_only_unseen_photos_that_have_a_reference(own_run, capsys):
    main(["--evaluate", "run", *write_triples("more.jsonl", 14), "--out", "more"])
    rows = read_json("more/held_out.json")
    is_trained = [
        get_split(hash_image(Path(x["image"]))) in ("policy", "verifier") for x in rows[:12]
    ]
    assert [not row["held_out"] for row in rows] == [*is_trained, False, False]
    assert len(read_results("more")["sections"][0]["photos"]) == 14 - sum(is_trained)
    assert f"{sum(is_trained)} questions are not graded" in capsys.readouterr().out

    unlabeled = write_triples("new.jsonl", 14, answer=None, hallucination=None)
    main(["--evaluate", "run", *unlabeled, "--out", "new"])
    assert [x["after"] for x in read_json("new/held_out.json")] == [x["after"] for x in rows]
    assert read_results("new")["systems"]["after"]["verdicts"] == "u" * 14


@pytest.mark.slow
def test_from_keeps_the_weights_and_the_seen_photos(
    arguments, tiny_models, get_error, interrupt_after
):
    arguments += ["--bench-questions", "0"]
    main([*arguments, *write_triples("own.jsonl", 12), "--preset", "no-hscl", "--out", "run"])
    fewer = ["--from", "run", *arguments, *write_triples("fewer.jsonl", 8), "--out", "more"]
    assert "was trained with --model" in get_error(main, *fewer, "--model", tiny_models / "llava")
    fewer += "--preset default --lr 0 --matrix-lr 0 --bias-lr 0".split()
    interrupt_after(2, main, *fewer)
    main(fewer[2:])  # resumed without --from
    assert read_settings(Path("more"), Settings).hscl
    before, after = (read_checkpoint(Path(name)) for name in ("run", "more"))
    counts = [x["agent"].pop("verifier.photo_counts").sum() for x in (before, after)]
    assert counts[0] < counts[1]
    torch.testing.assert_close(after["agent"], before["agent"])
    assert before["agent"]["verifier.projection_head.weight"].any()  # the triples trained it
    assert after["task"]["seen"] == before["task"]["seen"]


@pytest.mark.slow
def test_other_data_is_another_run(arguments, get_error):
    arguments += [*write_triples("own.jsonl", 6), "--mmhal", "mmhal", "--out", "run"]
    main([*arguments, "--quick", "--preset", "no-reinforce"])
    settings = read_settings(Path("run"), Settings)
    assert (settings.bench_questions, settings.steps, settings.reinforce) == (16, 6, False)
    template = Path("mmhal/response_template.json")
    original = template.read_text()
    template.write_text(original.replace("No.", "Yes."))
    assert "holds a run with data" in get_error(main, *arguments)
    template.write_text(original)
    write_triples("own.jsonl", 6, answer="A bus")
    assert "holds a run with data" in get_error(main, *arguments)


def test_model_error_gets_one_line_and_the_corrected_command_runs(
    arguments, tiny_models, get_error, monkeypatch
):
    def run_out_of_memory(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.\nTried to allocate 2 GiB.")

    arguments += [*write_triples("own.jsonl", 20), "--out", "run", "--split", "validation"]
    assert "is not a SmolVLM" in get_error(main, *arguments, "--model", tiny_models / "judge")
    assert "is not a SigLIP" in get_error(main, *arguments, "--verifier", tiny_models / "judge")
    with monkeypatch.context() as patch:
        patch.setattr(VLM, "embed_image", run_out_of_memory)
        assert "CUDA out of memory" in get_error(main, *arguments)
    main(arguments)
    assert is_finished(Path("run"))
    assert "a validation run has none" in get_error(main, "--out", "run", "--ratings", "own.jsonl")


def test_missing_transformers_says_what_to_install(monkeypatch, get_error):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert '".[mmhal]"' in get_error(main)


@pytest.mark.slow
def test_shipped_answerer_denies_a_false_premise_and_keeps_a_true_one(external_data):
    questions = [(ROOT / "data/results/cat.jpg", f"What color is the {x}?") for x in ("dog", "cat")]
    false, true = load_answerer(ROOT / "data/results/answerer").answer_questions(questions)
    assert false.after == "There is no dog in the image."
    assert true.after == true.before
