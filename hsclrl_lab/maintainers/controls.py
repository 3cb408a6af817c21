"""Measure the controls of docs/results.md on finished MMHal runs, and write them as a summary."""

import argparse
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from hsclrl_lab import hardware
from hsclrl_lab.files import read_json, read_jsonl, write_jsonl
from hsclrl_lab.maintainers.rerun import RESULTS
from hsclrl_lab.mmhal import coco
from hsclrl_lab.mmhal.chair import Chair
from hsclrl_lab.mmhal.data import CACHE_ROOT, DATA_DIRECTORY
from hsclrl_lab.mmhal.encoders import Encoders
from hsclrl_lab.mmhal.examples import Example
from hsclrl_lab.mmhal.inference import filter_sentences, load_answerer, verify_texts
from hsclrl_lab.mmhal.metrics import format_interval
from hsclrl_lab.mmhal.settings import Settings
from hsclrl_lab.mmhal.text import split_sentences
from hsclrl_lab.mmhal.verifier import ObjectLosses, Verifier, load_verifier
from hsclrl_lab.runs import checkpoints, cli, directory

# It needs no list of objects, so it also finds "There is no mother in the image."
DENIAL = re.compile(
    r"(?i)\bthere (is|are) no\b|\bno [\w ]+ (present|visible)|\bnot (present|visible)"
)
LOW_THRESHOLD = -1.25  # it keeps 90% of the recall on validation photos
Table = list[list[str]]  # the header, then the rows


def answer_ordinary_questions(runs: Sequence[Path], photos: dict[int, Example]) -> list[dict]:
    rows = [
        row for _, row in read_jsonl(RESULTS / "ordinary_questions.jsonl") if row["photo"] in photos
    ]
    examples = [replace(photos[row["photo"]], question=row["question"]) for row in rows]
    for run in runs:
        answers = load_answerer(run, cache_root=CACHE_ROOT).answer_examples(examples, 32)
        for row, answer in zip(rows, answers, strict=True):
            row["before"] = answer.before
            row.setdefault("after", []).append(answer.unfiltered)
    return rows


def count_denials(rows: list[dict]) -> Table:
    """No question has a false premise, so every denial is an error."""
    table = [["Kind", "Questions", "Base model", "Adapter, each seed", "Difference in rate"]]
    for kind in [*dict.fromkeys(row["kind"] for row in rows), "all"]:
        selected = [row for row in rows if kind in (row["kind"], "all")]
        texts = [[row["before"], *row["after"]] for row in selected]
        denied = np.array(
            [[bool(DENIAL.search(split_sentences(text)[0])) for text in row] for row in texts]
        )
        differences = denied[:, 1:].mean(1) - denied[:, 0]
        interval = format_interval(differences, [row["photo"] for row in selected])
        before, *after = map(str, denied.sum(0))
        table.append([kind, str(len(selected)), before, ", ".join(after), interval])
    return table


def measure_filters(run: Path, photos: dict[int, Example], chair: Chair) -> Table:
    """Filter the adapter's descriptions in other ways: the first two at the run's own recall."""
    by_question = {(photo.image_hash, photo.question): photo for photo in photos.values()}
    rows = [
        row
        for row in read_json(run / "held_out.json")
        if (row["image_hash"], row["question"]) in by_question
    ]
    examples = [by_question[row["image_hash"], row["question"]] for row in rows]
    texts = [row["unfiltered"] for row in rows]
    settings = directory.read_settings(run, Settings)
    encoders = Encoders(settings, hardware.prepare_device("auto"), CACHE_ROOT)
    trained = load_verifier(checkpoints.read_checkpoint(run), settings.tau)
    untrained = Verifier(trained.objects, trained.texts.detach(), trained.tau)
    v = encoders.encode_images(examples)
    label_losses = [dict.fromkeys(example.absent, ObjectLosses(1.0, 0.0)) for example in examples]

    def cut_short(count: int) -> list[str]:
        return [" ".join(split_sentences(text)[:count]) for text in texts]

    def filter_texts(all_losses: list[dict], threshold: float) -> list[str]:
        arguments = zip(examples, texts, all_losses, strict=True)
        return [
            filter_sentences(example.question, text, losses, threshold)[1]
            for example, text, losses in arguments
        ]

    candidates: dict[str, Iterable[list[str]]] = {
        "Cut short": map(cut_short, range(1, 16)),
        "SigLIP untrained": map(
            partial(filter_texts, untrained.list_losses(v)), np.arange(-2, 10, 0.5).tolist()
        ),
        f"F at a threshold of {LOW_THRESHOLD}": [
            filter_texts(trained.list_losses(v), LOW_THRESHOLD)
        ],
        "The labels, as a perfect verifier": [filter_texts(label_losses, 0.0)],
    }
    reference = chair.measure_descriptions(examples, [row["after"] for row in rows])
    table = [["Filter", "CHAIRs", "Recall", "CHAIRs, F minus this"]]
    for name, versions in candidates.items():
        metrics = min(
            (chair.measure_descriptions(examples, answers) for answers in versions),
            key=lambda metrics: abs((metrics["Recall"] - reference["Recall"]).mean()),
        )
        interval = format_interval(1 * reference["CHAIRs"] - metrics["CHAIRs"], range(len(rows)))
        table.append(
            [name, *(f"{metrics[key].mean():.3f}" for key in ("CHAIRs", "Recall")), interval]
        )
    return table


def measure_mhaldetect(path: Path, run: Path, photos: dict[int, Example]) -> Table:
    """A span is flagged if verify_texts rejects an object in it."""
    records = [record for _, record in read_jsonl(path) if record["image_id"] in photos]
    pairs = [(photos[record["image_id"]].image, record["response"]) for record in records]
    flags: dict[str, list[bool]] = {"INACCURATE": [], "ACCURATE": []}
    for record, checks in zip(records, verify_texts(pairs, run), strict=True):
        starts = [check.start for check in checks if check.is_rejected]
        for span in record["annotations"]:
            if span["label"] in flags:
                flags[span["label"]].append(
                    any(span["start"] <= start < span["end"] for start in starts)
                )
    photo_count = len({record["image_id"] for record in records})
    rows = [
        [label.lower(), str(len(values)), f"{np.mean(values):.3f}"]
        for label, values in flags.items()
    ]
    return [[f"Spans, on {photo_count} unseen photos", "Count", "Flagged"], *rows]


@cli.report_errors()
def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mhaldetect", type=Path, help="M-HalDetect's records, with image_id")
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="one for each seed")
    parser.add_argument("--coco", type=Path, default=DATA_DIRECTORY / "coco")
    parser.add_argument("--chair", type=Path, default=DATA_DIRECTORY / "chair/synonyms.txt")
    args = parser.parse_args(argv)
    run = args.runs[0]
    settings = directory.read_settings(run, Settings)
    seen = set(checkpoints.read_checkpoint(run)["task"]["seen"])
    photos = {
        photo.id: coco.build_examples(photo, [])[0]
        for photo in coco.read_photos(args.coco, settings.photos)
        if f"coco:{photo.id}" not in seen
    }
    answers = answer_ordinary_questions(args.runs, photos)
    summary = {
        "ordinary": count_denials(answers),
        "filters": measure_filters(run, photos, Chair(args.chair)),
        "mhaldetect": measure_mhaldetect(args.mhaldetect, run, photos),
    }
    write_jsonl(RESULTS / "controls.json", [summary])
    write_jsonl(RESULTS / "ordinary_answers.jsonl", answers)


if __name__ == "__main__":
    main()
