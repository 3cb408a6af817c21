"""Examples on COCO's photos: VQA's questions, and ones made from COCO's boxes and captions."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

from hsclrl_lab.files import compute_digest, read_json, report_malformed
from hsclrl_lab.mmhal.examples import Example
from hsclrl_lab.mmhal.images import hash_image
from hsclrl_lab.mmhal.objects import COCO_OBJECTS, find_objects, find_premises, format_denial

VQA_FILES = "OpenEnded_mscoco_val2014_questions.json", "mscoco_val2014_annotations.json"
DESCRIPTION_PROMPTS = (
    "Describe the image.",
    "Describe this photo in detail.",
    "What is in this picture?",
)


class Photo(NamedTuple):
    id: int
    path: Path
    url: str
    boxes: set[str]  # their classes
    captions: list[str]


def read_photos(coco_directory: Path, count: int) -> list[Photo]:
    """Return `count` photos of val2017. Those of the reported runs come first."""
    instances = read_json(coco_directory / "annotations/instances_val2017.json")
    texts = read_json(coco_directory / "annotations/captions_val2017.json")
    reported = set(map(int, Path(__file__).with_name("photo_ids.txt").read_text().split()))
    boxes = defaultdict(set)
    captions = defaultdict(list)
    with report_malformed(coco_directory / "annotations"):
        names = {category["id"]: category["name"] for category in instances["categories"]}
        for box in instances["annotations"]:
            boxes[box["image_id"]].add(names[box["category_id"]])
        for caption in texts["annotations"]:
            captions[caption["image_id"]].append(" ".join(caption["caption"].split()))
        records = sorted(instances["images"], key=lambda r: (r["id"] not in reported, r["id"]))
        return [
            Photo(
                record["id"],
                coco_directory / "val2017" / Path(record["file_name"]).name,
                record["coco_url"],
                boxes[record["id"]],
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
    """Return a request for a description, and then VQA's questions.

    Boxes and captions confirm objects. Only COCO's classes are labeled well enough to rule out.
    """
    present = frozenset(photo.boxes).union(*map(find_objects, photo.captions))
    description = Example(
        photo.path,
        hash_image(photo.path),
        DESCRIPTION_PROMPTS[photo.id % len(DESCRIPTION_PROMPTS)],
        kind="description",
        present=present,
        absent=COCO_OBJECTS - present,
        boxes=frozenset(photo.boxes),
        captions=tuple(photo.captions),
        source_id=f"coco:{photo.id}",
    )
    examples = [description]
    for question, answer in vqa_pairs:
        absent = description.absent - find_objects(answer)
        examples.append(
            replace(description, question=question, answer=answer, kind="human", absent=absent)
        )
    return examples


def build_false_premises(questions: Sequence[Example], targets: Sequence[Example]) -> list[Example]:
    """Ask each open question about "the dog" again, of a photo of `targets` that has no dog."""
    photos = [example for example in targets if example.kind == "description"]
    added = []
    for example in questions:
        premises = find_premises(example.question)
        # "No" answers "Is the dog wet?" correctly with no dog there, so only open questions serve.
        is_open = example.kind == "human" and not re.fullmatch(r"(Yes|No|0|None)\.", example.answer)
        name = next(iter(premises), "")
        candidates = [photo for photo in photos if name not in photo.present]
        if is_open and name in example.present and candidates:
            # The choice depends on the hashes, so that adding a photo changes few pairs.
            photo = min(
                candidates,
                key=lambda target: compute_digest(
                    f"{target.image_hash}{example.image_hash}{example.question}".encode()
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
    return added


def build_general_questions(targets: Sequence[Example]) -> list[Example]:
    """Ask a question of general knowledge with each photo of `targets`.

    "Where does the camel live?" presupposes no camel in the photo, so pi must learn not to deny it.
    """
    lines = Path(__file__).with_name("general_knowledge.txt").read_text().splitlines()
    photos = [example for example in targets if example.kind == "description"]
    return [
        Example(photo.image, photo.image_hash, f"{question}?", answer, kind="general")
        for photo, (question, answer) in zip(photos, cycle(line.split("? ") for line in lines))
    ]
