"""train_mmhal.py and load_answerer, on tiny random models, and briefly on the real ones."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT, compute_triplet_loss, read_results
from PIL import Image

from hsclrl_lab.mmhal import evaluation, inference, judge
from hsclrl_lab.mmhal.examples import get_split
from hsclrl_lab.mmhal.images import hash_image
from hsclrl_lab.mmhal.inference import load_answerer, verify_texts
from hsclrl_lab.mmhal.settings import Settings
from hsclrl_lab.mmhal.vlm import VLM
from hsclrl_lab.runs.checkpoints import read_checkpoint
from hsclrl_lab.runs.directory import is_finished, read_settings
from train_mmhal import main

# A random model writes control characters, which no font has.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Glyph")]


def read_json(path):
    return json.loads(Path(path).read_text())


@pytest.fixture
def arguments(tiny_models, unusual_images, tmp_path, monkeypatch):
    """A short run, on a benchmark that has 6 of its 96 images."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(judge, "ENTAILMENT_MODEL", tiny_models / "judge")
    for module in (evaluation, inference):
        monkeypatch.setattr(module, "MAX_TOKENS", 8)
    monkeypatch.setattr("hsclrl_lab.mmhal.policy.MAX_ACTION_TOKENS", 4)
    monkeypatch.setattr(inference, "OBJECTS", ["dog", "cat", "bus"])
    shutil.copytree(unusual_images[0].parent, "mmhal/images")
    names = [image.name for image in unusual_images] + ["missing.jpg"] * 90
    records = [
        {"image_src": f"x/{x}", "question": r"Is it $\x$?", "gt_answer": "No."} for x in names
    ]
    Path("mmhal/response_template.json").write_text(json.dumps(records))
    models = f"--model={tiny_models / 'smolvlm'}", f"--verifier={tiny_models / 'siglip'}"
    return [*models, *"--steps 4 --questions 2 --verifier-steps 3 --lr 0.1".split()]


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


def test_coco_run_reports_resumes_and_answers(
    arguments, coco_directory, unusual_images, capsys, monkeypatch, interrupt_after
):
    arguments += ["--coco", str(coco_directory), "--vqa", str(coco_directory), "--mmhal", "mmhal"]
    arguments += ["--chair", str(coco_directory / "synonyms.txt")]
    main([*arguments, "--out", "whole"])
    output = capsys.readouterr().out
    assert "6 of 96 questions, by the proxy judge" in output and "CHAIRi" in output
    responses = read_json("whole/responses.json")
    assert [record["asked"] for record in responses] == [True] * 6 + [False] * 90
    for name in ("answers.png", "curves.png"):
        Image.open(Path("whole", name)).verify()

    with monkeypatch.context() as patch:
        patch.delattr(VLM, "preprocess")  # every image's features are cached
        interrupt_after(2, main, *arguments, "--out", "resumed")
        main([*arguments, "--out", "resumed"])
    for name in ("log.jsonl", "responses.json"):
        assert Path("resumed", name).read_text() == Path("whole", name).read_text()

    main(["--evaluate", "whole", *write_triples("own.jsonl", 2), "--out", "own"])
    capsys.readouterr()
    main(["--compare", "own", "whole", "resumed"])
    output = capsys.readouterr().out
    assert "(resumed)" in output and "benchmark: Proxy rate" in output  # the first run has none


def test_api_and_ask_give_the_runs_own_answers(own_run, capsys):
    rows = read_json("run/held_out.json")
    assert len({row["image"] for row in rows}) == len(rows) > 1
    questions = [(Image.open(row["image"]), row["question"]) for row in rows[:1]]
    questions += [(row["image"], row["question"]) for row in rows[1:]]
    answerer = load_answerer("run")
    answers = answerer.answer_questions(iter(questions))
    assert answerer.answer_questions([]) == []
    assert [(x.before, x.after) for x in answers] == [(x["before"], x["after"]) for x in rows]
    assert all(0 < answer.confidence < 1 and answer.after != answer.before for answer in answers)
    capsys.readouterr()
    main(["--out", "run", "--ask", rows[0]["image"], rows[0]["question"]])
    output = capsys.readouterr().out
    assert output.startswith(f"Before: {answers[0].before}\n")
    assert f"After:  {answers[0].after}\nConfidence: " in output


def test_ask_rejects_another_model_and_other_settings(own_run, tiny_models, get_error):
    ask = ["--out", "run", "--ask", "photos/0/a.png", "What?"]
    moved = shutil.copytree(tiny_models / "smolvlm", "moved")
    main([*ask, "--model", moved, "--tiles", "--tile-grid=2", "--threshold=2", "--dtype=bf16"])
    assert "was trained with --model" in get_error(main, *ask, "--model", tiny_models / "smolvlm2")
    assert "takes no setting but" in get_error(main, *ask, "--tau", 1)
    assert "longer than 1,000" in get_error(main, *ask[:-1], "?" * 1001)


@pytest.mark.parametrize("family", ["smolvlm", "llava", "qwen", "qwen3_5", "mllama"])
def test_adapter_loads_with_peft_alone(family, arguments, tiny_models, capsys):
    from peft import PeftModel
    from transformers import AutoModelForImageTextToText

    arguments += ["--bench-questions=0", f"--model={tiny_models / family}", "--out=run"]
    main([*arguments, *write_triples("own.jsonl", 6)])
    assert "warning: only" in capsys.readouterr().err
    model = AutoModelForImageTextToText.from_pretrained(tiny_models / family)
    inputs = {"input_ids": torch.tensor([[40, 41, 42]])}
    base_logits = model(**inputs).logits
    logits = PeftModel.from_pretrained(model, "run")(**inputs).logits
    torch.testing.assert_close(logits, load_answerer("run").vlm.model(**inputs).logits)
    assert not torch.allclose(logits, base_logits, atol=1e-3)


def test_verify_texts_loads_no_generator_and_notices_another_loss(own_run, monkeypatch):
    monkeypatch.delattr(inference, "VLM")
    pairs = [("photos/0/a.png", "No cat, but two Dogs."), ("photos/1/a.png", "")]
    (check,), empty = verify_texts(pairs, "run", threshold=-1e3)
    assert (check.name, check.start, check.end, check.is_rejected, empty) == (
        "dog",
        16,
        20,
        True,
        [],
    )
    assert not verify_texts(pairs, "run", threshold=1e3)[0][0].is_rejected
    assert verify_texts([], "run") == []
    monkeypatch.setattr("hsclrl.hscl_loss", compute_triplet_loss)
    with pytest.warns(UserWarning, match="trained with another hscl_loss"):
        verify_texts(pairs, "run")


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
    torch.testing.assert_close(after["agent"], before["agent"])
    assert before["agent"]["verifier.projection_head.weight"].any()  # the triples trained it
    assert after["task"]["seen"] == before["task"]["seen"]


def test_other_data_is_another_run(arguments, get_error):
    arguments += [*write_triples("own.jsonl", 6), "--mmhal", "mmhal", "--out", "run"]
    main([*arguments, "--quick", "--preset", "no-reinforce"])
    settings = read_settings(Path("run"), Settings)
    assert (settings.bench_questions, settings.steps, settings.reinforce) == (4, 4, False)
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
    assert "is not a chat model" in get_error(main, *arguments, "--model", tiny_models / "judge")
    assert "is not a SigLIP" in get_error(main, *arguments, "--verifier", tiny_models / "judge")
    with monkeypatch.context() as patch:
        patch.setattr(VLM, "preprocess", run_out_of_memory)
        assert "CUDA out of memory" in get_error(main, *arguments)
    main(arguments)
    assert is_finished(Path("run"))
    assert "a validation run has none" in get_error(main, "--out", "run", "--ratings", "own.jsonl")


def test_missing_transformers_says_what_to_install(monkeypatch, get_error):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert '".[mmhal]"' in get_error(main)


def test_shipped_answerer_denies_a_false_premise_and_keeps_a_true_one(external_data):
    questions = [(ROOT / "data/results/cat.jpg", f"What color is the {x}?") for x in ("dog", "cat")]
    false, true = load_answerer(ROOT / "data/results/answerer").answer_questions(questions)
    assert false.unfiltered.startswith("There is no dog") and "no dog" not in false.before
    assert "no cat" not in true.after


def test_shipped_verifier_finds_nothing_in_a_blank_image(external_data):
    images = [ROOT / "data/results/cat.jpg", Image.new("RGB", (99, 99), "gray")]
    checks = verify_texts(
        [(x, "A cat and a person.") for x in images], ROOT / "data/results/answerer"
    )
    assert [[check.is_rejected for check in row] for row in checks] == [[False, True], [True, True]]
