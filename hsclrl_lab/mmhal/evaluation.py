"""Evaluate the base model, the adapter alone, and the adapter with the threshold."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from hsclrl_lab.mmhal import bench, judge
from hsclrl_lab.mmhal.data import Data
from hsclrl_lab.mmhal.examples import Example
from hsclrl_lab.mmhal.grading import ABSTENTION, grade_answer, is_abstention
from hsclrl_lab.mmhal.inference import MAX_TOKENS, Answer, Answerer
from hsclrl_lab.mmhal.metrics import Metrics, build_section, measure_denials, measure_grades
from hsclrl_lab.mmhal.verifier import build_verifier_data
from hsclrl_lab.runs.directory import Results

GRADE_LETTERS = {"correct": "r", "incorrect": "w", "abstained": "n", "ungraded": "u"}
SYSTEMS = {"before": "before", "adapter": "unfiltered", "after": "after"}  # the fields of an Answer
# These bound the time of an evaluation. VQA's answers are graded by their first sentence.
TOKEN_LIMITS = {"human": 48, "false premise": 48, "description": 256}


def answer_held_out(answerer: Answerer, examples: Sequence[Example]) -> list[Answer]:
    answers: dict[Example, Answer] = {}
    for limit in sorted({*TOKEN_LIMITS.values(), MAX_TOKENS}):
        batch = [
            example for example in examples if TOKEN_LIMITS.get(example.kind, MAX_TOKENS) == limit
        ]
        answers |= dict(
            zip(batch, answerer.answer_examples(batch, min(limit, MAX_TOKENS)), strict=True)
        )
    return [answers[example] for example in examples]


def list_texts(answers: Sequence[Answer]) -> dict[str, list[str]]:
    texts = {
        system: [getattr(answer, field) for answer in answers] for system, field in SYSTEMS.items()
    }
    return texts | {"abstain": [ABSTENTION] * len(answers)}


@torch.no_grad()
def compute_projection_accuracy(examples: Sequence[Example], answerer: Answerer) -> float | None:
    """How often v' is nearer to a present object than to an absent one, or to T than to T_h."""
    examples = [example for example in examples if example.kind != "seen"]
    if not examples:
        return None
    verifier = answerer.verifier
    data = build_verifier_data(examples, answerer.encoders, verifier.objects)
    rows = zip(verifier.compute_losses(data.v)[0].cpu(), data.present, data.absent, strict=True)
    outcomes = [
        (losses[present, None] < losses[absent]).flatten() for losses, present, absent in rows
    ]
    v = data.v[data.triple_photos]
    true_losses = verifier.compute_triple_losses(v, data.triple_texts)
    false_losses = verifier.compute_triple_losses(v, data.triple_texts.flip(1))
    is_nearer = torch.cat([*outcomes, (true_losses < false_losses).cpu()]).float()
    return is_nearer.mean().item() if len(is_nearer) else None


def evaluate_held_out(data: Data, answers: Sequence[Answer], answerer: Answerer) -> Results:
    results: Results = {"sections": [], "systems": {}}
    texts = list_texts(answers)
    for system in texts:
        grades = map(grade_answer, data.eval_set, texts[system])
        verdicts = "".join(GRADE_LETTERS[grade] for grade in grades)
        results["systems"][system] = {"verdicts": verdicts, "ratings": [], "table1": {}}

    def add_section(
        name: str, title: str, measure: Callable[..., Metrics], select: Callable[[Example], Any]
    ) -> None:
        indices = [index for index, example in enumerate(data.eval_set) if select(example)]
        examples = [data.eval_set[index] for index in indices]
        if examples:
            systems = {
                system: measure(examples, [texts[system][i] for i in indices]) for system in SYSTEMS
            }
            photos = [example.image_hash for example in examples]
            results["sections"].append(build_section(name, title, photos, **systems))

    wordings = {example.question for example in data.eval_set if example.kind == "false premise"}
    add_section(
        "questions",
        "Your questions",
        measure_grades,
        lambda example: example.kind == "own" and example.answer,
    )
    add_section(
        "questions", "Questions by people", measure_grades, lambda example: example.kind == "human"
    )
    add_section(
        "false-premises",
        "False premises",
        measure_denials,
        lambda example: example.kind == "false premise",
    )
    add_section(
        "true-premises",
        "True premises, in the same wordings",
        measure_denials,
        lambda example: example.kind == "human" and example.question in wordings,
    )
    if data.chair:
        measure = data.chair.measure_descriptions
        add_section(
            "descriptions", "Descriptions", measure, lambda example: example.kind == "description"
        )
    return results | {"projection_accuracy": compute_projection_accuracy(data.eval_set, answerer)}


def evaluate_benchmark(
    answers: Sequence[Answer], records: dict[int, Any], answerer: Answerer, results: Results
) -> None:
    texts = list_texts(answers)
    cases = [
        (record["question"], record["gt_answer"], text)
        for system_texts in texts.values()
        for record, text in zip(records.values(), system_texts, strict=True)
    ]
    all_ratings = judge.rate_answers(cases, answerer.vlm.device, answerer.cache_root)
    metrics = {}
    for system, ratings in zip(texts, np.reshape(all_ratings, (len(texts), -1)), strict=True):
        results["systems"][system]["ratings"] = ratings.tolist()
        results["systems"][system]["table1"] = bench.compute_metrics(
            dict(zip(records, ratings, strict=True))
        )
        abstained = np.array(list(map(is_abstention, texts[system])))
        metrics[system] = {
            "Proxy rate": ratings < 3,
            "Correct": (ratings >= 3) & ~abstained,
            "Abstained": abstained,
            "Informativeness": ratings % 3,
        }
    systems = {system: metrics[system] for system in SYSTEMS}
    title = "MMHal-Bench, by the proxy judge"
    results["sections"].append(build_section("benchmark", title, list(records), **systems))
