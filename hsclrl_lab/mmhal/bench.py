"""MMHal-Bench: its questions, its official scoring and the layout of the paper's Table 1."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from hsclrl_lab.files import UserError, read_json, report_malformed

QUESTION_COUNT = 96
TYPES = "attribute adversarial comparison counting relation environment holistic other".split()
ROWS = ["Overall score", "Hallucination rate", *map(str.capitalize, TYPES)]
PAPER = dict(zip(ROWS, [2.15, 0.48, 3.00, 2.20, 2.35, 2.00, 1.55, 2.00, 2.05, 2.25], strict=True))


def read_records(path: Path) -> list[Any]:
    records = read_json(path)
    if not isinstance(records, list) or len(records) != QUESTION_COUNT:
        raise UserError(f"{path} must be a list of {QUESTION_COUNT} records, one for each question")
    return records


def read_benchmark(directory: Path) -> tuple[list[dict[str, Any]], dict[int, Path]]:
    """Return all the records, and by index the image of each record that has one."""
    path = directory / "response_template.json"
    records = read_records(path)
    for record_number, record in enumerate(records, 1):
        for name in ("image_src", "question", "gt_answer"):
            if not isinstance(record, dict) or not isinstance(record.get(name), str):
                raise UserError(f'{path}, record {record_number}: "{name}" is missing')
    images = [directory / "images" / record["image_src"].rsplit("/")[-1] for record in records]
    found = {index: image for index, image in enumerate(images) if image.is_file()}
    if not found:
        raise UserError(f"{directory / 'images'} holds none of the benchmark's images")
    return records, found


def build_responses(
    records: Sequence[dict[str, Any]], answers: Mapping[int, str]
) -> list[dict[str, Any]]:
    """The official script requires all 96, so a question that was not asked is flagged."""
    return [
        record | {"model_answer": answers.get(i, ""), "asked": i in answers}
        for i, record in enumerate(records)
    ]


def compute_metrics(ratings: Mapping[int, float]) -> dict[str, float]:
    """Table 1's rows from ratings of 0 to 6 by question index. Under 3 is a hallucination."""
    if not ratings:
        return {}
    result = {
        ROWS[0]: fmean(ratings.values()),
        ROWS[1]: fmean(rating < 3 for rating in ratings.values()),
    }
    for type_index, row in enumerate(ROWS[2:]):
        type_ratings = [
            rating for index, rating in ratings.items() if index % len(TYPES) == type_index
        ]
        if type_ratings:
            result[row] = fmean(type_ratings)
    return result


def format_table(columns: Mapping[str, Mapping[str, float]]) -> str:
    lines = [" " * 20 + "".join(f"{name:>16}" for name in columns)]
    for row in dict.fromkeys(row for column in columns.values() for row in column):
        cells = (f"{column[row]:.2f}" if row in column else "-" for column in columns.values())
        lines.append(f"{row:20}" + "".join(f"{cell:>16}" for cell in cells))
    return "\n".join(lines)


def format_official_report(path: Path, run_directory: Path | None) -> str:
    """Score what eval_gpt_mmhal.py --evaluation saved, by its rules, without those not asked."""
    asked = [True] * QUESTION_COUNT
    responses_path = (run_directory or path.parent) / "responses.json"
    if responses_path.exists():
        with report_malformed(responses_path):
            asked = [record.get("asked", True) for record in read_records(responses_path)]
    if not any(asked) or (run_directory and not responses_path.exists()):
        raise UserError(
            f"{responses_path.parent} holds no answers to MMHal-Bench; a validation run has none"
        )
    ratings = {}
    unparsable_count = 0
    for index, record in enumerate(read_records(path)):
        try:
            reply = record["choices"][0]["message"]["content"].lower()
        except (LookupError, TypeError, AttributeError):
            raise UserError(f"{path}, record {index + 1}: no choices[0].message.content") from None
        if asked[index]:
            found = [rating for rating in range(7) if f"rating: {rating}" in reply]
            ratings[index] = found[0] if len(found) == 1 else 0
            unparsable_count += len(found) != 1
    heading = f"MMHal-Bench by the official rules, {len(ratings)} of {QUESTION_COUNT} questions"
    note = f"Replies without one clear rating, which count as 0: {unparsable_count}"
    return "\n".join(
        [heading, format_table({"These ratings": compute_metrics(ratings), "Paper": PAPER}), note]
    )
