"""The official scoring, the proxy judge, intervals and baselines."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import CPU, build_episode

from hsclrl_lab.maintainers import fit_judge
from hsclrl_lab.mmhal import baselines, bench, judge
from hsclrl_lab.mmhal.examples import Example
from hsclrl_lab.mmhal.metrics import compute_auroc, format_interval
from train_mmhal import main


def run_main(capsys, *arguments):
    main(list(map(str, arguments)))
    return " ".join(capsys.readouterr().out.split())


def test_ratings_follow_the_official_rules_and_skip_what_was_not_asked(tmp_path, capsys, get_error):
    replies = ["Rating: 6", "rating: 2 or rating: 4", "no idea", "- RATING: 3, fine"] * 24
    path = tmp_path / "ratings.json"
    path.write_text(
        json.dumps([{"choices": [{"message": {"content": r}}]} for r in replies]), "utf-8-sig"
    )
    report = run_main(capsys, "--ratings", path)
    assert "96 of 96" in report
    assert "Overall score 2.25 2.15 Hallucination rate 0.50 0.48 Attribute 6.00" in report
    (tmp_path / "responses.json").write_text(
        json.dumps(bench.build_responses([{}] * 96, {0: "", 3: "a"}))
    )
    report = run_main(capsys, "--ratings", path)
    assert "2 of 96" in report
    assert "Overall score 4.50" in report
    path.write_text("[]")
    assert "96 records" in get_error(main, "--ratings", path)


def test_official_figures_of_a_real_ratings_file(external_data, capsys):
    report = run_main(capsys, "--ratings", external_data / "mmhal_rated/blip2_evaluation.json")
    assert "Overall score 1.31 2.15 Hallucination rate 0.65" in report


def test_judges_agreement_is_held_out():
    rng = np.random.default_rng(0)
    ratings = rng.integers(7, size=300)
    questions = rng.integers(96, size=300)
    families = rng.choice(["a", "b", "c"], 300)
    noise = rng.normal(size=(300, 150))
    informative = np.stack([ratings < 3, np.minimum(ratings, 5) % 3, np.ones(300)], 1)
    assert (
        fit_judge.compute_agreement(informative, ratings, families, questions, families)[
            "agreement"
        ]
        == 1
    )
    assert (
        fit_judge.compute_agreement(noise, ratings, families, questions, families)["agreement"]
        < 0.6
    )


def test_interval_resamples_photos_and_not_questions():
    differences = np.repeat([0.0, 1], 50)
    assert format_interval(differences, np.repeat([3, 7], 50)) == "+0.500 [+0.000, +1.000]"
    assert format_interval(differences, np.arange(100)).startswith("+0.500 [+0.4")


def test_auroc_counts_a_tie_as_half():
    assert compute_auroc([3, 1], [0, 1]) == (1 + 1 + 1 + 0.5) / 4
    assert compute_auroc([], [0]) is None


def test_filter_mixes_two_thresholds_to_match_a_recall():
    example = Example(
        Path(), "", "Describe it.", kind="description", present={"bus"}, absent={"cat"}
    )
    episode = build_episode(example, "What a day. A cat is on a bus.")
    metrics = baselines.filter_to_recall([episode], [[0, 1]], recall=0.25)
    assert {name: x.item() for name, x in metrics.items()} == {"CHAIR": 0.25, "Recall": 0.25}


def test_random_abstention_scales_every_metric():
    metrics = {"Correct": np.array([1, 1, 0, 0]), "Abstained": np.array([0, 0, 0, 1])}
    expected = baselines.abstain_at_random(metrics, abstention_rate=0.625)
    assert (expected["Correct"].mean(), expected["Abstained"].mean()) == (0.25, 0.625)


@pytest.mark.slow
def test_judge_reads_the_answer_after_a_long_question(external_data):
    question = "I took this on holiday, and I have been wondering about it since. " * 14
    question += "What colour is the car?"
    cases = [(question, "The car is red.", f"The car is {color}.") for color in ("red", "blue")]
    correct, incorrect = judge.rate_answers(cases, CPU)
    assert incorrect < 3 <= correct
