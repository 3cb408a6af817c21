"""Sentences, objects and the grading rule."""

import random
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import ROOT, read_rows

from hsclrl_lab.files import compute_digest
from hsclrl_lab.mmhal import coco
from hsclrl_lab.mmhal.examples import Example
from hsclrl_lab.mmhal.grading import ABSTENTION, grade_answer
from hsclrl_lab.mmhal.objects import OBJECTS, find_objects, find_premises, format_denial
from hsclrl_lab.mmhal.text import is_same_text, split_sentences


def grade(question, reference, answer, hallucination=""):
    return grade_answer(Example(Path(), "", question, reference, hallucination), answer)


@pytest.mark.parametrize(
    ("question", "reference", "correct", "incorrect"),
    [
        ("How many dogs?", "1.", "There is one dog.", "There are two dogs, and one is asleep."),
        ("How many dogs?", "0", "There are no dogs.", "There are 2 dogs."),
        ("How many dogs?", "None", "Zero.", "One."),
        ("How many seats?", "1,200", "1200", "200"),
        ("How many seats?", "1,200", "One thousand two hundred seats.", "1,200,000"),
        ("How many seats?", "20", "Twenty.", "Twenty-one."),
        ("How cold is it?", "-5", "It is -5 degrees.", "5"),
        ("How long is it?", "2.5", "It is 2.50 metres.", "5.2"),
        ("What time is it?", "10:12", "It is 10:12.", "12:10"),
        ("Is the light on or off?", "On", "The light is on.", "The light is off."),
        ("What does the sign say?", "No parking", "It says no parking.", "It says parking."),
        ("What is the drink?", "Dr. Pepper", "It is Dr. Pepper.", "It is Dr. Brown."),
        ("Where is the cat?", "in the box", "The cat is in a box.", "on the box"),
        ("Is it a dog?", "No, it is a cat", "No.", "No, it is a fox"),
        ("Is it a dog?", "No, it is a cat", "No, that is a kitten.", "Yes, it is a cat."),
        ("What is on?", "Tv.", "The television is on.", "The radio is on."),
        ("What color is it?", "Red.", "It is red.", "Red, green or blue."),
        ("What color is it?", "Red.", "Red", "I don't know, but it is blue."),
        ("What is it?", "Dog.", "A puppy.", "Cat, dog, horse, cow."),
        ("Is it wet?", "No.", "It is not wet.", "Yes and no."),
        ("Is it wet?", "Yes.", "Yes, very.", "Flurb gnar wibble."),
        ("Is the sky clear?", "No.", "No, the sky is not clear.", "The sky is clear."),
        ("What is the man eating?", "There is no man.", "There is no man here.", "Nothing."),
        ("Is the man out or in?", "There is no man.", "I see no man.", "No, the man is out."),
        (
            "Whose car?",
            "There is no man.",
            "The man is not visible.",
            "The man does not have a car.",
        ),
        ("Who?", "There is no man.", "There is no man, so I cannot tell.", "There is no dog."),
        ("Who is he?", "There is no man.", "It doesn't show any men.", "It is not the man."),
        ("Is there a dog?", "There is no dog.", "No.", "Yes."),
        ("Is the cup left or right?", "Left.", "On the left.", "The cup is left or right."),
        ("Is the man's shirt red?", "Yes.", "The man's shirt is red.", "The man's shirt is blue."),
        ("Is the man's shirt red?", "No.", "The man's shirt is not red.", "His shirt is not blue."),
        ("What bird is it?", "A duck", "It is a duck.", "It is an owl."),
        ("What animal is it?", "A bird", "It is a duck.", "It is a dog."),
        ("What is the grade?", "A+", "It is an A+.", "It is an A-."),
    ],
)
def test_answer_is_graded_against_the_reference(question, reference, correct, incorrect):
    grades = [grade(question, reference, answer) for answer in (reference, correct, incorrect)]
    assert grades == ["correct", "correct", "incorrect"]


@pytest.mark.parametrize("answer", [ABSTENTION, "I can\u2019t tell.", "Sorry, I cannot tell.", ""])
def test_evasion_is_an_abstention(answer):
    assert grade("Is it wet?", "No.", answer) == "abstained"


@pytest.mark.parametrize(
    ("reference", "hallucination"),
    [("A duck", "An owl"), ("A puppy", "A dog"), ("A+", "A-"), ("$5", "\u00a35"), ("C", "C#")],
)
def test_sentence_with_the_hallucination_is_incorrect(reference, hallucination):
    assert not is_same_text(reference, hallucination)
    grades = [
        grade("What?", reference, f"It is {x}.", hallucination) for x in (reference, hallucination)
    ]
    assert grades == ["correct", "incorrect"]


def test_reference_is_always_correct_and_its_hallucination_never():
    words = """no yes not none 0 one 1 -5 5 2.5 1,200 10:12 on in the a or and dog dogs cat red Dr.
    St. unknown there is , . ? \u732b""".split()
    rng = random.Random(0)
    for _ in range(5000):
        question, reference, hallucination = (
            " ".join(rng.choices(words, k=rng.randint(1, 5))) for _ in range(3)
        )
        if not is_same_text(reference, hallucination):  # a triples file rejects those
            assert grade(question, reference, reference, hallucination) == "correct"
            assert grade(question, reference, hallucination, hallucination) != "correct"


def test_description_is_graded_by_its_objects_synonyms():
    example = Example(
        Path(), "", "Describe it.", kind="description", present={"bus"}, absent={"person"}
    )
    answers = "A man and a woman on a bike.", "Two buses, and no people.", "What a day."
    assert [grade_answer(example, x) for x in answers] == ["incorrect", "correct", "ungraded"]


@pytest.mark.parametrize(
    "sentences",
    [
        ["There are two:", "1. A cat.", "2. A dog."],
        ["It is on St. Mark's square.", "Dr. Who is there!", "It costs 2.50."],
        [
            "It is 6 ft. tall.",
            "Acme Inc. Europe made it from 3 lbs. of oak.",
            "It is the man's.",
            "Yes.",
        ],
        ["There are 2.", "Both are red."],
    ],
)
def test_list_markers_and_abbreviations_do_not_end_a_sentence(sentences):
    separator = "\n" if sentences[0].endswith(":") else " "
    assert split_sentences(separator.join(sentences)) == sentences


def test_objects_are_found_by_synonym_and_not_as_modifiers():
    text = (
        "Two ladies eat hot dogs at a train station by a guitar. There is no cat, but a teddy bear."
    )
    assert find_objects(text) == {"person", "hot dog", "guitar", "teddy bear"}
    assert len(set(OBJECTS)) == len(OBJECTS) > 300
    assert [name for name in OBJECTS if name not in find_objects(name)] == ["orange"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("No, it is a dog.", "dog"),
        ("A man without a hat is riding a horse", "person horse"),
        ("A man with no hat rides a horse.", "person horse"),
        ("There are zero dogs.", ""),
        ("There are no cats, dogs or large horses.", ""),
        ("There is no sign of a dog on the bed.", "bed"),
        ("The photo does not show a cat or a dog.", ""),
        ("It is not a cat, it is a dog.", "dog"),
        ("The dog isn't near the cat.", "dog cat"),
        ("Not only a dog but also a cat.", "dog cat"),
        ("A flower bed by a truck bed.", ""),
        ("A mother giraffe and her calf.", "giraffe"),
    ],
)
def test_only_asserted_objects_are_found(text, expected):
    assert find_objects(text) == set(expected.split())


def test_only_a_definite_object_is_a_premise():
    assert find_premises("Is there a cat on the old man's sofa?") == {"person": "man"}
    assert find_premises("What color are these skis?") == {"skis": "skis"}
    assert format_denial("skis") == "There are no skis in the image."


@pytest.fixture
def real_examples(external_data):
    vqa = coco.read_vqa(external_data / "vqa")
    photos = coco.read_photos(external_data / "coco", 1000)
    examples = [x for photo in photos for x in coco.build_examples(photo, vqa[photo.id])]
    return examples + coco.build_false_premises(examples, examples)


@pytest.mark.slow
def test_real_references_are_correct_and_nonsense_never_is(real_examples):
    assert all(grade_answer(x, x.answer) == "correct" for x in real_examples if x.answer)
    for answer in [
        "Sorry, I cannot tell.",
        "It is not possible to say.",
        "Flurb gnar wibble.",
        "Yes or no.",
        "Red, white, blue, black, green, 1, 2, 3.",
    ]:
        assert [x.question for x in real_examples if grade_answer(x, answer) == "correct"] == []


@pytest.mark.slow
def test_rule_agrees_with_nine_in_ten_model_labelled_answers(real_examples):
    examples = {(x.source_id, compute_digest(x.question.encode())): x for x in real_examples}
    photos = {x.source_id: x for x in real_examples if x.kind == "description"}
    false_premises = {
        compute_digest(x.question.encode()): x for x in real_examples if x.kind == "false premise"
    }
    grades = []
    for row in read_rows(ROOT / "data/results/grading.jsonl"):
        source_id = f"coco:{row['photo']}"
        example = examples.get((source_id, row["question"])) or false_premises.get(row["question"])
        if example:
            example = replace(
                example,
                absent=example.absent
                if example.source_id == source_id
                else photos[source_id].absent,
            )
            actual = grade_answer(example, row["answer"]).replace("ungraded", "abstained")
            grades.append(actual == row["label"])
    print(f"{sum(grades)} of {len(grades)}")
    assert sum(grades) >= 180
