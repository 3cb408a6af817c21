"""Examples on COCO's photos: VQA's questions, and ones made from COCO's boxes and captions."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from hsclrl_lab.files import compute_digest, read_json, report_malformed
from hsclrl_lab.mmhal.examples import Example
from hsclrl_lab.mmhal.images import hash_image
from hsclrl_lab.mmhal.objects import (
    COCO_OBJECTS,
    find_mentions,
    find_objects,
    find_premises,
    format_denial,
)

VQA_FILES = "OpenEnded_mscoco_val2014_questions.json", "mscoco_val2014_annotations.json"
DESCRIPTION_PROMPTS = (
    "Describe the image.",
    "Describe this photo in detail.",
    "What is in this picture?",
)
SENTENCE_QUESTIONS = (
    "Where is the {}, and what is near it?",
    "What is happening around the {}?",
    "What can be seen besides the {}?",
)


class Photo(NamedTuple):
    id: int
    path: Path
    url: str
    box_areas: Counter  # the total, by class
    captions: list[str]


def read_photos(coco_directory: Path, count: int) -> list[Photo]:
    """Return `count` photos of val2017. Those of the reported runs come first."""
    instances = read_json(coco_directory / "annotations/instances_val2017.json")
    texts = read_json(coco_directory / "annotations/captions_val2017.json")
    reported = set(map(int, Path(__file__).with_name("photo_ids.txt").read_text().split()))
    areas: dict[int, Counter] = defaultdict(Counter)
    captions = defaultdict(list)
    with report_malformed(coco_directory / "annotations"):
        names = {category["id"]: category["name"] for category in instances["categories"]}
        for box in instances["annotations"]:
            areas[box["image_id"]][names[box["category_id"]]] += box["area"]
        for caption in texts["annotations"]:
            captions[caption["image_id"]].append(" ".join(caption["caption"].split()))
        records = sorted(instances["images"], key=lambda r: (r["id"] not in reported, r["id"]))
        return [
            Photo(
                record["id"],
                coco_directory / "val2017" / Path(record["file_name"]).name,
                record["coco_url"],
                areas[record["id"]],
                captions[record["id"]],
            )
            for record in records[:count]
        ]


def read_vqa(vqa_directory: Path) -> dict[int, list[tuple[str, str]]]:
    """Return the (question, answer) pairs of each photo, by id."""
    pairs = defaultdict(list)
    with report_malformed(vqa_directory / VQA_FILES[1]):
        labels = read_json(vqa_directory / VQA_FILES[1])["annotations"]
        answers = {label["question_id"]: label["multiple_choice_answer"] for label in labels}
    with report_malformed(vqa_directory / VQA_FILES[0]):
        for record in read_json(vqa_directory / VQA_FILES[0])["questions"]:
            answer = f"{answers[record['question_id']].capitalize()}."
            pairs[record["image_id"]].append((record["question"], answer))
    return pairs


def build_examples(photo: Photo, vqa_pairs: Sequence[tuple[str, str]]) -> list[Example]:
    """Return a request for a description, VQA's questions, and one that needs a sentence.

    Boxes and captions confirm objects. Only COCO's classes are labeled well enough to rule out.
    """
    captioned = frozenset().union(*map(find_objects, photo.captions))
    present = captioned.union(photo.box_areas)
    description = Example(
        photo.path,
        hash_image(photo.path),
        DESCRIPTION_PROMPTS[photo.id % len(DESCRIPTION_PROMPTS)],
        kind="description",
        present=present,
        absent=COCO_OBJECTS - present,
        source_id=f"coco:{photo.id}",
    )
    examples = [description]
    for question, answer in vqa_pairs:
        absent = description.absent - find_objects(answer)
        examples.append(
            replace(description, question=question, answer=answer, kind="human", absent=absent)
        )
    captions = " ".join(photo.captions)
    # The subject is the captions' own word for the object with the largest boxes.
    mentions = sorted(find_mentions(captions), key=lambda mention: -photo.box_areas[mention.name])
    subjects = [x.word for x in mentions if x.name in captioned and " is " in format_denial(x.word)]
    if subjects:
        template = SENTENCE_QUESTIONS[photo.id // 3 % len(SENTENCE_QUESTIONS)]
        question = template.format(subjects[0])
        examples.append(replace(description, question=question, kind="sentence", captions=captions))
    return examples


def add_false_premises(examples: Sequence[Example]) -> list[Example]:
    """Ask each open question about "the dog" once more, of a photo whose labels have no dog.

    So each such wording is as often true as false, and leaks nothing.
    """
    photos = [example for example in examples if example.kind == "description"]
    added = []
    for example in examples:
        premises = find_premises(example.question)
        # "No" answers "Is the dog wet?" correctly with no dog there, so only open questions serve.
        is_open = example.kind == "human" and not re.fullmatch(r"(Yes|No|0|None)\.", example.answer)
        name = next(iter(premises), "")
        candidates = [photo for photo in photos if name not in photo.present]
        if is_open and name in example.present and candidates:
            # The choice depends on the hashes, so that adding a photo changes few pairs.
            photo = min(
                candidates,
                key=lambda x: compute_digest(
                    f"{x.image_hash}{example.image_hash}{example.question}".encode()
                ),
            )
            added.append(
                replace(
                    photo,
                    question=example.question,
                    answer=format_denial(premises[name]),
                    hallucination=example.answer,
                    kind="false premise",
                )
            )
    return [*examples, *added]
