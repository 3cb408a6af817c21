"""Use a trained run: answer questions about images, or verify the objects in any text."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import batched, pairwise
from pathlib import Path
from pkgutil import resolve_name
from statistics import fmean
from typing import Any, NamedTuple

import torch
from PIL import Image
from tqdm import tqdm

from hsclrl_lab import hardware
from hsclrl_lab.files import UserError, compute_digest, report_malformed
from hsclrl_lab.mmhal.cache import MEMORY_ENTRIES, hash_weights
from hsclrl_lab.mmhal.encoders import Encoders
from hsclrl_lab.mmhal.examples import Example, clean_text, group_by_image
from hsclrl_lab.mmhal.generation import generate_rows
from hsclrl_lab.mmhal.images import hash_image, open_image
from hsclrl_lab.mmhal.objects import OBJECTS, find_mentions, find_objects
from hsclrl_lab.mmhal.policy import Agent
from hsclrl_lab.mmhal.settings import Settings
from hsclrl_lab.mmhal.text import find_sentence_ends
from hsclrl_lab.mmhal.verifier import ObjectLosses, build_verifier, load_verifier
from hsclrl_lab.mmhal.vlm import VLM, Row
from hsclrl_lab.runs import checkpoints, directory

MAX_TOKENS = 1024  # of an answer, as in the benchmark's script
MAX_TEXT_CHARACTERS = 100_000  # for verify_texts
ImageText = tuple[str | Path | Image.Image, str]


class Decision(NamedTuple):
    sentence: str
    action: str  # "keep" or "skip"
    text: str  # what `after` has in its place: the sentence, or nothing
    losses: dict[str, float]  # the verifier's L_HSCL of each object that it adds to the question
    reason: str  # empty if kept


class Answer(NamedTuple):
    before: str  # the base model's answer
    after: str  # the trained model's, without the sentences that the verifier rejects
    decisions: list[Decision]  # for each sentence of `unfiltered`
    unfiltered: str  # the trained model's answer
    confidence: float  # the geometric mean of the probabilities of its tokens


class ObjectCheck(NamedTuple):
    name: str  # one of OBJECTS
    start: int  # text[start:end] is the word that names it
    end: int
    loss: float  # L_HSCL of its presence
    is_rejected: bool


class Answerer:
    """The models of a run, with the weights of `checkpoint`, or untrained if that is None."""

    def __init__(
        self,
        settings: Settings,
        checkpoint: checkpoints.Checkpoint | None,
        device: torch.device,
        cache_root: Path | None = None,
    ) -> None:
        self.settings = settings
        self.cache_root = cache_root
        self.vlm = VLM(settings, device, cache_root)
        self.encoders = Encoders(settings, device, cache_root)
        if checkpoint:
            verifier = load_verifier(checkpoint, settings.tau)
        else:
            verifier = build_verifier(self.encoders, OBJECTS, settings.tau)
        self.verifier = verifier.to(device)
        self.agent = Agent(self.vlm, self.verifier, settings)
        self.agent.scale_adapters(settings.adapter_scale)
        if checkpoint and "model" in checkpoint["task"]:  # otherwise it has F alone
            if checkpoint["task"]["model_digest"] != self.vlm.compute_digest():
                raise UserError(
                    f"the adapter was trained with --model {checkpoint['task']['model']}"
                )
            checkpoints.load_weights(self.agent, checkpoint["agent"])

    def answer_questions(self, questions: Iterable[ImageText]) -> list[Answer]:
        """Answer each (image, question), in batches. An image is a path or a PIL image."""
        return self.answer_examples(read_questions(questions), MAX_TOKENS)

    def answer_examples(self, examples: Sequence[Example], max_tokens: int) -> list[Answer]:
        weights = self.agent.get_adapter_weights().values()
        adapter_digest = hash_weights(weights, [self.settings.adapter_scale])
        threshold = self.settings.threshold if self.settings.hscl else math.inf
        answers = {}
        for groups in batched(group_by_image(examples), MEMORY_ENTRIES):
            batch = [example for group in groups for example in group]
            with self.agent.policy.disable_adapter():
                before = self.generate_texts(batch, max_tokens, "base")
            after = self.generate_texts(batch, max_tokens, adapter_digest)
            v = self.encoders.encode_images([group[0] for group in groups])
            for group, losses in zip(groups, self.verifier.list_losses(v), strict=True):
                for example in group:
                    text, confidence = after[example]
                    decisions, filtered = filter_sentences(
                        example.question, text, losses, threshold
                    )
                    answers[example] = Answer(
                        before[example][0], filtered, decisions, text, confidence
                    )
        return [answers[example] for example in examples]

    def generate_texts(
        self, examples: Sequence[Example], max_tokens: int, weights_name: str
    ) -> dict[Example, tuple[str, float]]:
        """Return each greedy answer and its confidence. They are cached under `weights_name`."""

        def get_key(example: Example) -> tuple:
            return weights_name, max_tokens, example.image_hash, example.question

        def generate_missing(keys: list[tuple]) -> Iterator[tuple[tuple, tuple[str, float]]]:
            rows = [Row(unique[key], self.vlm.encode_prompt(unique[key].question)) for key in keys]
            show_progress = partial(tqdm, leave=False, disable=not self.cache_root)
            for row in show_progress(
                generate_rows(self.vlm, rows, max_tokens), "answering", len(rows)
            ):
                text = self.vlm.decode(row.answer).strip()
                yield get_key(row.example), (text, math.exp(fmean(row.log_probs)))

        unique = {get_key(example): example for example in examples}
        if self.cache_root:
            values = self.vlm.cache.get_values(unique, generate_missing)
        else:  # in memory, answers would displace the images' features
            values = dict(generate_missing(list(unique)))
        return {example: values[get_key(example)] for example in examples}


def filter_sentences(
    question: str, text: str, losses: dict[str, ObjectLosses], threshold: float
) -> tuple[list[Decision], str]:
    """Drop each sentence that names a rejected object, but never all of them.

    The question's own objects are not checked: "Who invented the airplane?" claims no airplane.
    """
    spans = [text[start:end] for start, end in pairwise([0, *find_sentence_ends(text), len(text)])]
    asked = {mention.name for mention in find_mentions(question)}
    names = [sorted(find_objects(span) & losses.keys() - asked) for span in spans]
    margins = [
        max((losses[name].get_margin() for name in objects), default=-math.inf) for objects in names
    ]
    threshold = max(threshold, min(margins))
    decisions = []
    for span, objects, margin in zip(spans, names, margins, strict=True):
        object_losses = {name: losses[name].present for name in objects}
        decision = Decision(span.strip(), "keep", span.strip(), object_losses, "")
        if margin > threshold:
            name = max(objects, key=lambda name: losses[name].get_margin())
            present, absent = losses[name]
            values = f"{present:.2f} if present, {absent:.2f} if absent"
            reason = f'the verifier rejects "{name}": L_HSCL {values}'
            decision = decision._replace(action="skip", text="", reason=reason)
        decisions.append(decision)
    kept = [span for span, decision in zip(spans, decisions, strict=True) if decision.text]
    return decisions, "".join(kept).strip()


def read_image(image: str | Path | Image.Image) -> Example:
    """Validate `image`. A PIL image is copied, since an animation's frames are all one object."""
    if isinstance(image, Image.Image):
        image = open_image(image)
        return Example(image, f"{image.size} {compute_digest(image.tobytes())}", "")
    open_image(Path(image), max_side=64)
    return Example(Path(image), hash_image(Path(image)), "")


def read_questions(questions: Iterable[ImageText]) -> list[Example]:
    """Validate every image and question, before any is answered."""
    images: dict[str, Example] = {}  # so that one copy of each is kept
    examples = []
    for image, question in questions:
        example = read_image(image)
        example = images.setdefault(example.image_hash, example)
        examples.append(replace(example, question=clean_text(question, "the question")))
    return examples


def build_answerer(
    settings: Settings,
    checkpoint: checkpoints.Checkpoint | None,
    device: torch.device,
    cache_root: Path | None,
) -> Answerer:
    """The type of `settings` selects the type of the answerer."""
    return resolve_name(settings.ANSWERER)(settings, checkpoint, device, cache_root)


def load_answerer(
    run: str | Path, device: str = "auto", cache_root: Path | None = None, **overrides: Any
) -> Answerer:
    """Load the run in the directory `run`. `overrides` are settings, such as `threshold`."""
    settings = replace(directory.read_settings(Path(run), Settings), **overrides)
    checkpoint = checkpoints.read_checkpoint(Path(run))
    with torch.random.fork_rng([]):  # leave the caller's generator as it was
        return build_answerer(settings, checkpoint, hardware.prepare_device(device), cache_root)


def verify_texts(
    pairs: Iterable[ImageText],
    run: str | Path = "data/results/answerer",
    device: str = "auto",
    threshold: float = 0.0,
) -> list[list[ObjectCheck]]:
    """For each (image, text), check the objects that the text asserts. It loads only V and F."""
    images = []
    texts = []
    for image, text in pairs:
        if not isinstance(text, str) or len(text) > MAX_TEXT_CHARACTERS:
            raise UserError(
                f"a text must be a string of at most {MAX_TEXT_CHARACTERS:,} characters"
            )
        images.append(read_image(image))
        texts.append(text)
    settings = directory.read_settings(Path(run), Settings)
    encoders = Encoders(settings, hardware.prepare_device(device))
    with report_malformed(Path(run, "checkpoint.pt")):
        verifier = load_verifier(checkpoints.read_checkpoint(Path(run)), settings.tau)
    checks = []
    for v, text in zip(encoders.encode_images(images), texts, strict=True):
        (losses,) = verifier.list_losses(v[None])
        mentions = [
            mention
            for mention in find_mentions(text)
            if not mention.is_negated and mention.name in losses
        ]
        checks.append(
            [
                ObjectCheck(
                    mention.name,
                    mention.start,
                    mention.end,
                    losses[mention.name].present,
                    losses[mention.name].get_margin() > threshold,
                )
                for mention in mentions
            ]
        )
    return checks
