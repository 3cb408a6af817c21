"""The examples of one run: their sources, and their splits."""

import warnings
from argparse import Namespace
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hsclrl_lab.files import UserError, compute_digest
from hsclrl_lab.mmhal import bench, coco, downloads
from hsclrl_lab.mmhal.chair import Chair
from hsclrl_lab.mmhal.examples import SPLIT_BOUNDS, Example, get_split, group_by_image, read_triples
from hsclrl_lab.mmhal.images import hash_image
from hsclrl_lab.mmhal.settings import Settings
from hsclrl_lab.mmhal.text import tokenize

DATA_DIRECTORY = Path("data")  # downloads and caches
CACHE_ROOT = DATA_DIRECTORY / "cache"
MIN_TRIPLES = 500  # to train on; with fewer, there is a warning
FALSE_PREMISE_RATIO = 0.5  # to the questions by people, in training


@dataclass
class Data:
    verifier_set: list[Example]  # F's training examples
    policy_set: list[Example]  # pi's
    eval_set: list[Example]
    benchmark: dict[int, Example]  # the questions to ask, by index
    records: list[Any]  # all of the benchmark's
    chair: Chair | None = None

    def compute_digest(self) -> str:
        """Other questions, photos or labels make another run, wherever their files are."""
        parts = self.verifier_set, self.policy_set, self.eval_set, self.benchmark.values()
        rows = [
            [
                (
                    example.image_hash,
                    example.question,
                    example.answer,
                    example.hallucination,
                    example.captions,
                    sorted(example.present),
                    sorted(example.absent),
                )
                for example in part
            ]
            for part in parts
        ]
        references = [self.records[index]["gt_answer"] for index in self.benchmark]
        return compute_digest(repr([rows, references]).encode())

    def list_training_photos(self) -> set[str]:
        examples = self.verifier_set + self.policy_set
        return {
            key for example in examples for key in (example.image_hash, example.source_id) if key
        }

    def exclude_photos(self, seen: set[str]) -> None:
        """Leave questions about `seen` photos ungraded, and out of the benchmark."""

        def is_seen(example: Example) -> bool:
            return example.image_hash in seen or example.source_id in seen

        self.eval_set = [
            replace(example, kind="seen") if is_seen(example) else example
            for example in self.eval_set
        ]
        self.benchmark = {index: x for index, x in self.benchmark.items() if not is_seen(x)}


def read_coco_examples(args: Namespace, photo_count: int) -> list[Example]:
    photos = coco.read_photos(args.coco or downloads.fetch_coco_labels(DATA_DIRECTORY), photo_count)
    vqa = coco.read_vqa(args.vqa or downloads.fetch_vqa(DATA_DIRECTORY))
    if not args.coco:
        downloads.fetch_photos({photo.path: photo.url for photo in photos})
    return [example for photo in photos for example in coco.build_examples(photo, vqa[photo.id])]


def split_examples(examples: list[Example], max_policy_photos: int) -> dict[str, list[Example]]:
    splits: dict[str, list[Example]] = {name: [] for name in SPLIT_BOUNDS}
    policy_photo_count = 0
    for group in group_by_image(examples):
        name = get_split(group[0].image_hash)
        policy_photo_count += name == "policy"
        splits[
            "verifier" if name == "policy" and policy_photo_count > max_policy_photos else name
        ] += group
    return splits


def build_policy_set(splits: dict[str, list[Example]]) -> list[Example]:
    """Return people's questions, false premises and general knowledge, all with pi's photos.

    No question has the wording of a held-out false premise.
    """
    held_out = splits["test"] + splits["validation"]
    excluded = {
        tuple(tokenize(example.question))
        for example in coco.build_false_premises(held_out, held_out)
    }

    def select_questions(examples: list[Example]) -> list[Example]:
        return [
            example
            for example in examples
            if example.kind == "human" and tuple(tokenize(example.question)) not in excluded
        ]

    photos = splits["policy"] or splits["verifier"]  # with very few photos, F and pi share them
    questions = select_questions(photos)
    wordings = select_questions(splits["policy"] + splits["verifier"])
    false_premises = coco.build_false_premises(wordings, photos)
    false_premises = false_premises[: int(FALSE_PREMISE_RATIO * len(questions))]
    return questions + false_premises + coco.build_general_questions(photos)


def read_coco_data(args: Namespace, settings: Settings) -> Data:
    splits = split_examples(read_coco_examples(args, settings.photos), settings.policy_photos)
    held_out = splits[settings.split]
    eval_set = [example for example in held_out if example.kind == "description"][
        : settings.descriptions
    ]
    chair = Chair(args.chair or downloads.fetch_chair_words(DATA_DIRECTORY)) if eval_set else None
    eval_set += [example for example in held_out if example.kind == "human"]
    eval_set += coco.build_false_premises(held_out, held_out)
    if settings.evaluated_digest:
        return Data([], [], eval_set, {}, [], chair)
    verifier_set = splits["verifier"] or splits["policy"]
    return Data(verifier_set, build_policy_set(splits), eval_set, {}, [], chair)


def read_own_data(path: Path, settings: Settings) -> Data:
    examples = read_triples(path, for_training=not settings.evaluated_digest)
    if settings.evaluated_digest:
        return Data([], [], examples, {}, [])
    splits = split_examples(examples, max_policy_photos=0)
    triples = splits["verifier"]  # all that are not held out
    if len(triples) < MIN_TRIPLES:
        message = f"only {len(triples)} triples are not held out. With under {MIN_TRIPLES}"
        warnings.warn(f"{message}, training may make the answers worse", stacklevel=2)
    return Data(triples, triples, splits[settings.split], {}, [])


def read_data(args: Namespace, settings: Settings) -> Data:
    data = read_own_data(args.triples, settings) if args.triples else read_coco_data(args, settings)
    if not settings.evaluated_digest and not data.policy_set:
        raise UserError("there are too few photos: by its hash, each one is held out")
    if settings.split == "test" and settings.bench_questions:
        data.records, images = bench.read_benchmark(
            args.mmhal or downloads.fetch_mmhal(DATA_DIRECTORY)
        )
        for index, image in list(images.items())[: settings.bench_questions]:
            question = data.records[index]["question"]
            data.benchmark[index] = Example(image, hash_image(image), question, kind="benchmark")
    if not data.eval_set and not data.benchmark:
        raise UserError(f"there are too few photos to hold any out for --split {settings.split}")
    counts = {"train F": data.verifier_set, "train pi": data.policy_set, "evaluate": data.eval_set}
    print("Questions:", ", ".join(f"{len(x):,} to {use}" for use, x in counts.items() if x))
    return data
