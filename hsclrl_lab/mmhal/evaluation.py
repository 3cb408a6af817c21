"""Evaluate the answers, each metric beside the simplest baseline that could explain it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from hsclrl_lab.mmhal import baselines, bench, judge
from hsclrl_lab.mmhal.candidates import KEEP, NEUTRAL_LOSS
from hsclrl_lab.mmhal.grading import ABSTENTION, grade_answer, grade_objects, is_abstention
from hsclrl_lab.mmhal.inference import Answer, Answerer, Episode
from hsclrl_lab.mmhal.metrics import (
    Metrics,
    Section,
    build_section,
    compute_auroc,
    measure_chair,
    measure_denials,
    measure_grades,
)
from hsclrl_lab.mmhal.objects import find_premises
from hsclrl_lab.mmhal.settings import MAX_PRICE, MIN_PRICE
from hsclrl_lab.mmhal.verifier import VerifierData, build_verifier_data
from hsclrl_lab.runs.directory import Results

GRADE_LETTERS = {"correct": "r", "incorrect": "w", "abstained": "n", "ungraded": "u"}
PRICES = np.geomspace(MIN_PRICE, MAX_PRICE, 13).round(3).tolist()
FILTERS = {
    "truncated": "cut short",
    "self-check": "the generator's own check",
    "untrained": "SigLIP untrained",
    "shuffled": "F trained on shuffled photos",
    "held-out": "F with each class held out of training",
    "trained": "a threshold on F, without pi",
}


class Subset:
    """Some of the evaluation's questions, with their answers."""

    def __init__(self, episodes: Sequence[Episode], answerer: Answerer) -> None:
        self.episodes = episodes
        self.examples = [episode.example for episode in episodes]
        self.answers = answerer.select_answers(episodes, answerer.settings.price)

    def measure_answers(self, measure: Any) -> tuple[Metrics, Metrics]:
        """Return the metrics before and after."""
        before = measure(self.examples, [answer.before for answer in self.answers])
        return before, measure(self.examples, [answer.after for answer in self.answers])

    def build_section(
        self, name: str, title: str, before: Metrics, baseline: Metrics, after: Metrics
    ) -> Section:
        photos = [example.image_hash for example in self.examples]
        return build_section(name, title, photos, before=before, baseline=baseline, after=after)


def evaluate_questions(subset: Subset, answerer: Answerer, results: Results) -> None:
    """Questions with a reference: one section, and the curves over the range of prices."""
    before, after = subset.measure_answers(measure_grades)
    rules = baselines.rank_by_confidence(subset.episodes)
    rule, baseline = baselines.abstain_by_confidence(rules, after["Abstained"].sum())
    for metrics in (before, baseline, after):
        metrics["Still correct"] = before["Correct"] * metrics["Correct"]
    title = "Your questions" if subset.examples[0].kind == "own" else "Questions by people"
    title += f". Baseline: abstain as often, by confidence ({rule})"
    results["sections"].append(
        subset.build_section("questions/confidence", title, before, baseline, after)
    )

    curves: dict[str, list] = {"pi": [], "confidence": [], "random": []}
    for price in PRICES:
        answers = [answer.after for answer in answerer.select_answers(subset.episodes, price)]
        metrics = measure_grades(subset.examples, answers)
        points = {
            "pi": metrics,
            "confidence": baselines.abstain_by_confidence(rules, metrics["Abstained"].sum())[1],
            "random": baselines.abstain_at_random(before, metrics["Abstained"].mean()),
        }
        for name, point in points.items():
            curves[name].append({"price": price} | {x: point[x].mean().round(4) for x in metrics})
    results["price_curves"] = curves


def evaluate_premises(false: Subset, true: Subset, results: Results) -> None:
    """The baseline's threshold denies as many true premises by the check as pi does in all."""
    presences = sorted(map(baselines.get_premise_presence, true.episodes))
    denial_count = true.measure_answers(measure_denials)[1]["Denied"].sum()
    threshold = [*presences, 1.0][denial_count]
    for name, subset in (("false", false), ("true", true)):
        before, after = subset.measure_answers(measure_denials)
        baseline = measure_denials(
            subset.examples, baselines.deny_by_presence(subset.episodes, threshold)
        )
        title = f"{name.capitalize()} premises. Baseline: deny by the generator's own check"
        results["sections"].append(
            subset.build_section(f"{name}-premises/self-check", title, before, baseline, after)
        )


def evaluate_descriptions(
    subset: Subset, answerer: Answerer, verifier_data: VerifierData | None, results: Results
) -> None:
    """A section for each of FILTERS at pi's recall, and its AUROC for hallucinated sentences."""
    episodes = subset.episodes
    verifier = answerer.agent.verifier
    v = answerer.encoders.encode_images(subset.examples)
    absences = [
        {x: 1 - p for x, p in episode.generation["presence"].items()} for episode in episodes
    ]
    scores = {
        "truncated": [list(map(float, range(len(episode.steps)))) for episode in episodes],
        "self-check": baselines.score_sentences(episodes, absences),
    }
    controls = baselines.compute_control_losses(verifier, verifier_data, v, answerer.settings)
    for name, losses in controls.items():
        rows = [dict(zip(verifier.objects, row, strict=True)) for row in losses.tolist()]
        scores[name] = baselines.score_sentences(episodes, rows)

    before, after = subset.measure_answers(measure_chair)
    grades = np.array(
        [grade_objects(x.example, step[KEEP].text) for x in episodes for step in x.steps]
    )
    results["auroc"] = {}
    for name in (name for name in FILTERS if name in scores):
        baseline = baselines.filter_to_recall(episodes, scores[name], after["Recall"].mean())
        title = f"Descriptions. Baseline, at the same recall: {FILTERS[name]}"
        results["sections"].append(
            subset.build_section(f"descriptions/{name}", title, before, baseline, after)
        )
        flat = np.concatenate(scores[name])
        results["auroc"][name] = compute_auroc(
            flat[grades == "incorrect"].tolist(), flat[grades == "correct"].tolist()
        )


def evaluate_benchmark(
    answers: Sequence[Answer], records: dict[int, Any], answerer: Answerer, results: Results
) -> None:
    texts = list_system_answers(answers)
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
    baseline = baselines.abstain_at_random(metrics["before"], metrics["after"]["Abstained"].mean())
    title = "MMHal-Bench, by the proxy judge. Baseline: abstain as often, at random"
    systems = {"before": metrics["before"], "baseline": baseline, "after": metrics["after"]}
    results["sections"].append(build_section("benchmark/random", title, list(records), **systems))


def list_system_answers(answers: Sequence[Answer]) -> dict[str, list[str]]:
    return {
        "before": [answer.before for answer in answers],
        "abstain": [ABSTENTION] * len(answers),
        "after": [answer.after for answer in answers],
    }


@torch.no_grad()
def compute_projection_accuracy(episodes: Sequence[Episode], answerer: Answerer) -> float | None:
    """How often v' is nearer to a present object than to an absent one, or to T than to T_h."""
    examples = [x.example for x in episodes if x.example.kind != "seen"]
    if not examples:
        return None
    verifier = answerer.agent.verifier
    data = build_verifier_data(examples, answerer.encoders, verifier.objects)
    rows = zip(verifier.compute_losses(data.v)[0], data.present, data.absent, strict=True)
    outcomes = [
        (losses[present, None] < losses[absent]).flatten() for losses, present, absent in rows
    ]
    outcomes.append(
        verifier.compute_triple_losses(data.v[data.triple_photos], data.triple_texts) < NEUTRAL_LOSS
    )
    is_nearer = torch.cat(outcomes).float()
    return is_nearer.mean().item() if len(is_nearer) else None


def has_true_premise(episode: Episode) -> bool:
    example = episode.example
    premises = find_premises(example.question).keys()
    return example.kind == "human" and bool(premises) and premises <= example.present


def evaluate_held_out(
    episodes: Sequence[Episode],
    answers: Sequence[Answer],
    answerer: Answerer,
    verifier_data: VerifierData | None,
) -> Results:
    """`verifier_data` is what F was trained on, or None to skip the controls that need it."""

    def select_kinds(*kinds: str) -> Subset:
        return Subset([episode for episode in episodes if episode.example.kind in kinds], answerer)

    results: Results = {"sections": [], "systems": {}}
    for system, texts in list_system_answers(answers).items():
        grades = map(grade_answer, (episode.example for episode in episodes), texts)
        verdicts = "".join(GRADE_LETTERS[grade] for grade in grades)
        results["systems"][system] = {"verdicts": verdicts, "ratings": [], "table1": {}}
    with_reference = [
        x for x in episodes if x.example.kind in ("human", "own") and x.example.answer
    ]
    if with_reference:
        evaluate_questions(Subset(with_reference, answerer), answerer, results)
    false_premises = select_kinds("false premise")
    true_premises = Subset(list(filter(has_true_premise, episodes)), answerer)
    if false_premises.episodes and true_premises.episodes:
        evaluate_premises(false_premises, true_premises, results)
    descriptions = select_kinds("description")
    if descriptions.episodes:
        evaluate_descriptions(descriptions, answerer, verifier_data, results)
    return results | {"projection_accuracy": compute_projection_accuracy(episodes, answerer)}
