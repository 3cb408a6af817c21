"""The report's sections, from an MMHal results.json of any format."""

import numpy as np

from hsclrl_lab.mmhal.metrics import Metrics, Section, build_section
from hsclrl_lab.runs.directory import Results

SECTION_NAMES = {  # by the title's first word, in formats 2 and 3
    "Your": "questions",
    "Questions": "questions",
    "False": "false-premises",
    "Descriptions.": "descriptions",
    "MMHal-Bench,": "benchmark",
}


def upgrade_sections(results: Results) -> list[Section]:
    if results["format"] == 1:
        return build_format_1_sections(results)
    if results["format"] <= 3:
        return [
            section | {"name": SECTION_NAMES.get(section["title"].split()[0], section["title"])}
            for section in results["sections"]
        ]
    return results["sections"]


def build_format_1_sections(results: Results) -> list[Section]:
    """Its verdicts are a letter per question: r right, w wrong, d denied (so wrong), n neither."""
    counts = list(map(int, results["questions_per_photo"]))
    photos = np.repeat(np.arange(len(counts)), counts)
    premises = np.array(list(results["premises"]))
    is_true = premises == "T"
    is_false = premises == "F"

    def list_metrics(system: str) -> list[Metrics]:
        letters = np.array(list(results["systems"][system]["verdicts"]))
        ratings = np.array(results["systems"][system]["ratings"])
        is_wrong = np.isin(letters, ["w", "d"])
        return [
            {"Wrong": is_wrong, "Right": letters == "r"},
            {"False premise accepted": is_wrong[is_false]},
            {"True premise denied": letters[is_true] == "d"},
            {"Proxy rate": ratings < 3, "Informativeness": ratings % 3},
        ]

    names = "questions", "false-premises", "true-premises", "benchmark"
    titles = f"Checked by {results['checked_by']}", "False premises", "True premises", "MMHal-Bench"
    groups = photos, photos[is_false], photos[is_true], results["asked"]
    parts = zip(
        names, titles, groups, *map(list_metrics, ("before", "abstain", "after")), strict=True
    )
    return [
        build_section(
            name,
            f"{title}. Baseline: always abstain",
            group,
            before=before,
            baseline=abstain,
            after=after,
        )
        for name, title, group, before, abstain, after in parts
        if len(group)
    ]
