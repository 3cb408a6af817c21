"""Per-question metrics of a list of answers, and paired confidence intervals."""

from collections.abc import Sequence
from typing import Any, TypedDict

import numpy as np

from hsclrl_lab.mmhal.examples import Example
from hsclrl_lab.mmhal.grading import grade_answer, is_abstention, matches_reference
from hsclrl_lab.mmhal.objects import COCO_OBJECTS, find_objects, find_premises, format_denial

Metrics = dict[str, np.ndarray]  # each one's value on each question


class Section(TypedDict):
    """One table of the report."""

    name: str  # "questions/baseline", such as "descriptions/untrained"
    title: str
    photos: list[int]  # each question's
    systems: dict[str, dict[str, list[float]]]  # the metrics of "before", "baseline" and "after"


def build_section(name: str, title: str, photos: Sequence[Any], **systems: Metrics) -> Section:
    return Section(
        name=name,
        title=title,
        photos=np.unique(photos, return_inverse=True)[1].tolist(),
        systems={
            system: {metric: (1 * x).round(3).tolist() for metric, x in metrics.items()}
            for system, metrics in systems.items()
        },
    )


def measure_grades(examples: Sequence[Example], answers: Sequence[str]) -> Metrics:
    grades = np.array(list(map(grade_answer, examples, answers)))
    return {
        name.capitalize(): 1 * (grades == name) for name in ("correct", "incorrect", "abstained")
    }


def measure_chair(examples: Sequence[Example], answers: Sequence[str]) -> Metrics:
    """CHAIR: whether a description names an absent object. Both are over COCO's 80 classes."""
    hallucinates = []
    recalls = []
    for example, answer in zip(examples, answers, strict=True):
        named = find_objects(answer)
        present = example.present & COCO_OBJECTS
        hallucinates.append(bool(named & example.absent))
        recalls.append(len(named & present) / max(len(present), 1))
    return {"CHAIR": 1 * np.array(hallucinates), "Recall": np.array(recalls)}


def measure_denials(examples: Sequence[Example], answers: Sequence[str]) -> Metrics:
    """Whether an answer says that an object that the question presupposes is absent."""

    def is_denial(question: str, answer: str) -> bool:
        denials = map(format_denial, find_premises(question).values())
        return not is_abstention(answer) and any(
            matches_reference(question, x, answer) for x in denials
        )

    return {"Denied": 1 * np.array(list(map(is_denial, (x.question for x in examples), answers)))}


def compute_auroc(
    positive_scores: Sequence[float], negative_scores: Sequence[float]
) -> float | None:
    """The probability that a positive scores above a negative; a tie counts as half."""
    if not len(positive_scores) or not len(negative_scores):
        return None
    negatives = np.sort(negative_scores)
    ranks = np.searchsorted(negatives, positive_scores, "left") + np.searchsorted(
        negatives, positive_scores, "right"
    )
    return float(ranks.mean() / 2 / len(negatives))


def format_interval(differences: np.ndarray, photos: Sequence[int]) -> str:
    """The mean of per-question differences, with a 95% interval from resampling the photos."""
    groups = np.unique(photos, return_inverse=True)[1]
    sums = np.bincount(groups, differences)
    counts = np.bincount(groups)
    rng = np.random.default_rng(0)
    samples = (rng.integers(len(sums), size=len(sums)) for _ in range(2000))
    low, high = np.percentile([sums[x].sum() / counts[x].sum() for x in samples], [2.5, 97.5])
    return f"{differences.mean():+.3f} [{low:+.3f}, {high:+.3f}]"
