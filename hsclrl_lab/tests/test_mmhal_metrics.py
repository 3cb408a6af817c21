"""The official scoring, the proxy judge, intervals and baselines."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import CPU

from hsclrl_lab.maintainers import fit_judge
from hsclrl_lab.mmhal import bench, judge
from hsclrl_lab.mmhal.chair import Chair
from hsclrl_lab.mmhal.examples import Example
from hsclrl_lab.mmhal.metrics import format_interval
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


def test_chair_follows_the_official_rule(tmp_path):
    path = tmp_path / "synonyms.txt"
    path.write_text("person, man, baby\ndog, puppy\nhot dog\ntrain\ntoilet\nchair, seat\nbus\ncat ")
    chair = Chair(path)
    text = (
        "Two men, puppies and a baby cat eat hot dogs by train tracks, buses and a toilet's seat."
    )
    assert chair.list_objects(text) == ["person", "dog", "cat", "hot dog", "bus", "toilet"]
    example = Example(Path(), "", "", boxes=frozenset(["dog", "bus"]), captions=("A man.",))
    answers = ["A dog, a man and no cat.", "It is a dog. It is a dog."]
    metrics = chair.measure_descriptions([example] * 2, answers)
    expected = {
        "CHAIRs": 1 / 2,
        "CHAIRi": 1 / 5,
        "Recall": 1 / 2,
        "Repetition": 1 / 10,
        "Words": 7.5,
    }
    assert {name: x.mean() for name, x in metrics.items()} == pytest.approx(expected)


def test_chair_finds_every_word_of_the_official_list(external_data):
    chair = Chair(external_data / "chair_synonyms.txt")
    missed = [word for word, name in chair.classes.items() if name not in chair.list_objects(word)]
    assert len(chair.classes) > 400 and missed == []


@pytest.mark.slow
def test_judge_reads_the_answer_after_a_long_question(external_data):
    question = "I took this on holiday, and I have been wondering about it since. " * 14
    question += "What colour is the car?"
    cases = [(question, "The car is red.", f"The car is {color}.") for color in ("red", "blue")]
    correct, incorrect = judge.rate_answers(cases, CPU)
    assert incorrect < 3 <= correct
