"""Per-question metrics of a list of answers, and paired confidence intervals."""

from collections.abc import Sequence
from typing import Any, TypedDict

import numpy as np

from hsclrl_lab.mmhal.examples import Example
from hsclrl_lab.mmhal.grading import find_denied_objects, grade_answer
from hsclrl_lab.mmhal.objects import find_premises

Metrics = dict[str, np.ndarray]  # each one's value on each question


class Section(TypedDict):
    """One table of the report."""

    name: str  # such as "descriptions"
    title: str
    photos: list[int]  # each question's
    systems: dict[str, dict[str, list[float]]]  # the metrics of "before", "adapter" and "after"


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


def measure_denials(examples: Sequence[Example], answers: Sequence[str]) -> Metrics:
    """Whether an answer says that an object that the question presupposes is absent."""
    denied = [
        find_denied_objects(example.question, answer) & find_premises(example.question).keys()
        for example, answer in zip(examples, answers, strict=True)
    ]
    return {"Denied": 1 * np.array(list(map(bool, denied)))}


def format_interval(differences: np.ndarray, photos: Sequence[int]) -> str:
    """The mean of per-question differences, with a 95% interval from resampling the photos."""
    groups = np.unique(photos, return_inverse=True)[1]
    sums = np.bincount(groups, differences)
    counts = np.bincount(groups)
    rng = np.random.default_rng(0)
    samples = (rng.integers(len(sums), size=len(sums)) for _ in range(2000))
    low, high = np.percentile(
        [sums[sample].sum() / counts[sample].sum() for sample in samples], [2.5, 97.5]
    )
    return f"{differences.mean():+.3f} [{low:+.3f}, {high:+.3f}]"
