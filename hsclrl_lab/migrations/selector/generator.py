"""Generate: the frozen model's answers to a question, and its own check of the objects they name.

The draft is its greedy answer. If that is short, it also gives samples, and an answer to a prompt
for brevity.
"""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypedDict

import torch
from PIL import Image

from hsclrl_lab.migrations.selector.tree import Node, Tree
from hsclrl_lab.migrations.selector.vlm import TreeVLM
from hsclrl_lab.mmhal.examples import Example, group_by_image
from hsclrl_lab.mmhal.objects import OBJECT_BY_SYNONYM, SYNONYM, add_article
from hsclrl_lab.mmhal.text import find_sentence_ends

MAX_DRAFT_TOKENS = 1024
SHORT_DRAFT_TOKENS = 48  # a shorter draft gets alternatives
MAX_SENTENCE_TOKENS = 24  # of an alternative
SAMPLE_COUNT = 3
BRIEF_PROMPT = "\nGive a very brief answer."
MAX_CACHE_BYTES = 1.2e9  # of a batch's keys and values
MAX_ROWS = 24  # images in a batch; more are slower on a CPU
MAX_ROW_QUESTIONS = 8


class Completion(TypedDict):
    source: str  # "draft", "brief" or "sample"
    text: str
    token_ends: list[int]  # each token's end offset in `text`
    log_probs: list[float]  # of each token
    is_complete: bool  # false if the token limit cut it off


class Generation(TypedDict):
    completions: list[Completion]  # the draft comes first
    presence: dict[str, float]  # the model's probability of "yes" to "is there a ...?", by object


@dataclass
class Decoder:
    """An answer that is being decoded after the node `prompt`. Only a draft outlasts a sentence."""

    source: str
    prompt: Node
    max_tokens: int = MAX_SENTENCE_TOKENS
    rng: random.Random | None = None  # None decodes greedily
    nodes: list[Node] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    token_ends: list[int] = field(default_factory=list)
    text: str = ""
    is_complete: bool = False

    def get_leaf(self) -> Node:
        return self.nodes[-1] if self.nodes else self.prompt

    def select_token(self) -> int:
        log_probs = self.get_leaf().next_log_probs
        if self.rng is None:
            return next(iter(log_probs))
        return self.rng.choices(list(log_probs), list(map(math.exp, log_probs.values())))[0]

    def has_sentence(self, vlm: TreeVLM, token_id: int, text: str) -> bool:
        """Whether `text`, which ends with `token_id`, goes beyond a complete sentence."""
        return bool(find_sentence_ends(text.lstrip()))

    def decode_step(self, vlm: TreeVLM, tree: Tree) -> bool:
        """Append a token, and return whether decoding continues."""
        leaf = self.get_leaf()
        token_id = self.select_token()
        text = vlm.decode([*(node.token_id for node in self.nodes), token_id])
        is_enough = self.has_sentence(vlm, token_id, text) and self.source != "draft"
        self.is_complete = token_id in vlm.eos_ids or is_enough
        if self.is_complete or len(self.nodes) == self.max_tokens:
            return False
        self.text = text
        self.token_ends.append(len(text))
        self.log_probs.append(leaf.next_log_probs[token_id])
        self.nodes += tree.insert(leaf, [token_id])
        return True


def run_decoders(vlm: TreeVLM, tree: Tree, decoders: Sequence[Decoder]) -> None:
    while decoders:
        tree.predict([decoder.get_leaf() for decoder in decoders])
        decoders = [decoder for decoder in decoders if decoder.decode_step(vlm, tree)]


class Request:
    """One question's part of a tree."""

    decoder_type: type[Decoder] = Decoder

    def __init__(self, vlm: TreeVLM, tree: Tree, root: Node, question: str) -> None:
        self.vlm = vlm
        self.tree = tree
        self.root = root
        self.question = question
        self.draft = self.decoder_type("draft", self.insert_prompt(question), MAX_DRAFT_TOKENS)
        self.alternatives: list[Decoder] = []
        self.checks: dict[str, Node] = {}

    def insert_prompt(self, question: str) -> Node:
        return self.tree.insert(self.root, self.vlm.encode_prompt(question))[-1]

    def add_alternatives(self) -> list[Decoder]:
        if len(self.draft.nodes) < SHORT_DRAFT_TOKENS:
            prompt = self.insert_prompt(self.question + BRIEF_PROMPT)
            self.alternatives = [self.decoder_type("brief", prompt)]
            for index in range(SAMPLE_COUNT):
                rng = random.Random(f"{index} {self.question}")
                self.alternatives.append(self.decoder_type("sample", self.draft.prompt, rng=rng))
        return self.alternatives

    def add_checks(self) -> list[Node]:
        """Ask the model about each object that the question or an answer names."""
        texts = [self.question, *(decoder.text for decoder in [self.draft, *self.alternatives])]
        words = SYNONYM.findall("\n".join(texts).casefold())
        for name in sorted({OBJECT_BY_SYNONYM[word] for word in words}):
            self.checks[name] = self.insert_prompt(self.format_check(name))
        return list(self.checks.values())

    def format_check(self, name: str) -> str:
        return f"Yes or no: is there {add_article(name)}?"

    def compute_presence(self, name: str) -> float:
        probabilities = {"yes": 1e-6, "no": 1e-6}
        for token_id, log_prob in self.checks[name].next_log_probs.items():
            word = self.vlm.decode([token_id]).strip().lower()
            if word in probabilities:
                probabilities[word] += math.exp(log_prob)
        return probabilities["yes"] / sum(probabilities.values())

    def get_generation(self) -> Generation:
        completions = [
            Completion(
                source=decoder.source,
                text=decoder.text,
                token_ends=decoder.token_ends,
                log_probs=decoder.log_probs,
                is_complete=decoder.is_complete,
            )
            for decoder in [self.draft, *self.alternatives]
        ]
        presence = {name: self.compute_presence(name) for name in self.checks}
        return Generation(completions=completions, presence=presence)


def run_requests(vlm: TreeVLM, tree: Tree, requests: Sequence[Request]) -> None:
    run_decoders(vlm, tree, [request.draft for request in requests])
    run_decoders(
        vlm, tree, [decoder for request in requests for decoder in request.add_alternatives()]
    )
    tree.predict([node for request in requests for node in request.add_checks()])


@torch.no_grad()
def generate_batch(vlm: TreeVLM, rows: Sequence[Sequence[Example]]) -> list[Generation]:
    """The examples of a row have the same image."""
    tree = Tree(vlm.text_model, vlm.model.lm_head, [vlm.embed_image(row[0].image) for row in rows])
    requests = [
        Request(vlm, tree, root, example.question)
        for root, row in zip(tree.roots, rows, strict=True)
        for example in row
    ]
    run_requests(vlm, tree, requests)
    return [request.get_generation() for request in requests]


def split_batches(vlm: TreeVLM, examples: Sequence[Example]) -> Iterator[list[list[Example]]]:
    """Yield as many rows as fit MAX_CACHE_BYTES, given that each is padded to the longest."""
    keys = vlm.text_model.layers[0].self_attn.k_proj.weight
    token_bytes = 2 * len(vlm.text_model.layers) * len(keys) * keys.element_size()
    image_tokens = vlm.preprocess(Image.new("RGB", (512, 512))).input_ids.shape[1]
    batch: list[list[Example]] = []
    max_row_bytes = 0.0
    for group in group_by_image(examples):
        for start in range(0, len(group), MAX_ROW_QUESTIONS):
            row = group[start : start + MAX_ROW_QUESTIONS]
            text_tokens = sum(len(example.question) / 2 + 4 * SHORT_DRAFT_TOKENS for example in row)
            row_bytes = token_bytes * (image_tokens + text_tokens)
            is_full = (len(batch) + 1) * max(max_row_bytes, row_bytes) > MAX_CACHE_BYTES
            if batch and (is_full or len(batch) == MAX_ROWS):
                yield batch
                batch = []
                max_row_bytes = 0
            batch.append(row)
            max_row_bytes = max(max_row_bytes, row_bytes)
    if batch:
        yield batch


def generate_answers(vlm: TreeVLM, examples: Sequence[Example]) -> list[Generation]:
    generations: dict[Example, Generation] = {}
    for rows in split_batches(vlm, examples):
        batch = [example for row in rows for example in row]
        generations |= dict(zip(batch, generate_batch(vlm, rows), strict=True))
    return [generations[example] for example in examples]
