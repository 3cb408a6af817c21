"""An example is the paper's (I, T, T_h) with a question. Reading a user's own, and splitting."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from hsclrl_lab.files import UserError, read_jsonl
from hsclrl_lab.mmhal.images import ImageSource, hash_image, open_image
from hsclrl_lab.mmhal.text import is_same_text

MAX_TRIPLES = 100_000
MAX_CHARACTERS = 1000  # of a question or an answer
# A photo's split depends on its own hash alone: the upper bound of each, for a hash in [0, 1).
SPLIT_BOUNDS = {"test": 0.22, "validation": 0.32, "policy": 0.57, "verifier": 1.0}
# "general" is not about its photo. "seen" is about a photo that the weights were trained on.
Kind = Literal["own", "human", "false premise", "general", "description", "benchmark", "seen"]


@dataclass(frozen=True)
class Example:
    image: ImageSource = field(compare=False)
    image_hash: str
    question: str
    answer: str = ""  # T, the reference
    hallucination: str = ""  # T_h
    kind: Kind = "own"
    present: frozenset[str] = frozenset()  # the objects that the labels confirm
    absent: frozenset[str] = frozenset()  # and those that they rule out
    boxes: frozenset[str] = frozenset()  # the classes of COCO's boxes, for CHAIR
    captions: tuple[str, ...] = ()  # COCO's, for CHAIR
    source_id: str = ""  # identifies a data set's photo even if it was resized


def is_missing(value: Any) -> bool:
    """pandas writes a missing value as NaN."""
    if isinstance(value, float):
        return not math.isfinite(value)
    return value is None or (isinstance(value, str) and not value.strip())


def clean_text(value: Any, name: str) -> str:
    if type(value) in (int, float) and not is_missing(value):  # "answer": 3
        value = str(value)
    if not isinstance(value, str) or not value.strip():
        raise UserError(f"{name} is missing, empty or not text")
    if len(value) > MAX_CHARACTERS:
        raise UserError(f"{name} is longer than {MAX_CHARACTERS:,} characters")
    return " ".join(value.encode(errors="replace").decode().split())


def read_triples(path: Path, for_training: bool) -> list[Example]:
    """Read one JSON object a line. Only training needs "answer" and "hallucination"."""
    with path.open("rb") as file:
        if file.read(100).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"["):
            raise UserError(
                f"{path} is a JSON array; write one object a line, with no [ ] or commas"
            )
    examples: list[Example] = []
    hashes: dict[Path, str] = {}
    for line_number, record in read_jsonl(path):
        try:
            if len(examples) == MAX_TRIPLES:
                raise UserError(f"more than {MAX_TRIPLES:,} triples")
            record = record if isinstance(record, dict) else {}
            image = resolve_image_path(record.get("image"), path.parent)
            texts = read_texts(record, for_training)
            if image not in hashes:
                open_image(image, max_side=64)
                hashes[image] = hash_image(image)
        except (UserError, ValueError) as error:  # ValueError: a path that the system rejects
            raise UserError(f"{path}, line {line_number}: {error}") from error
        examples.append(Example(image, hashes[image], *texts))
    if not examples:
        raise UserError(f"{path} holds no triples")
    return examples


def resolve_image_path(value: Any, base_directory: Path) -> Path:
    clean_text(value, '"image"')
    name = str(value).strip()
    if min(name) < " ":  # JSON reads the \t of photos\tree.jpg as a tab
        raise UserError('a backslash in "image" was read as an escape: write / or \\\\')
    return (base_directory / name.replace("\\", "/")).resolve()


def read_texts(record: dict[str, Any], for_training: bool) -> tuple[str, str, str]:
    question = clean_text(record.get("question"), '"question"')
    answer, hallucination = (
        clean_text(record.get(key), f'"{key}"')
        if for_training or not is_missing(record.get(key))
        else ""
        for key in ("answer", "hallucination")
    )
    if answer and hallucination and is_same_text(answer, hallucination):
        raise UserError("the answer and the hallucination are the same")
    return question, answer, hallucination


def group_by_image(examples: Iterable[Example]) -> list[list[Example]]:
    """Copies of one file are one image."""
    groups: dict[str, list[Example]] = {}
    for example in examples:
        groups.setdefault(example.image_hash, []).append(example)
    return list(groups.values())


def get_split(image_hash: str) -> str:
    position = int(image_hash[:8], 16) / 16**8
    return next(split for split, bound in SPLIT_BOUNDS.items() if position < bound)
