"""The actions of each time step, and the evidence about each that pi reads.

An episode is an answer, and a time step is a sentence of its draft.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean

from hsclrl_lab.migrations.selector.generator import SAMPLE_COUNT, Completion, Generation
from hsclrl_lab.mmhal.grading import ABSTENTION, is_abstention, matches_reference
from hsclrl_lab.mmhal.objects import find_objects, find_premises
from hsclrl_lab.mmhal.text import find_sentence_ends, get_content_words, tokenize

ACTION_COUNT = 3 + SAMPLE_COUNT  # skip, the draft, the brief answer, and the samples
SKIP = 0  # the first two actions of every step
KEEP = 1
NEUTRAL_LOSS = math.log(2)  # L_HSCL when T and T_h are equally similar to the image


@dataclass
class Candidate:
    source: str  # "skip", "draft", "brief" or "sample"
    text: str
    log_probs: Sequence[float] = (0.0,)
    objects: frozenset[str] = frozenset()  # that it says are present
    continues: bool = False  # whether the draft's next sentence follows it
    features: dict[str, float] = field(default_factory=dict)  # each from 0 to 1
    loss: float = 0.0  # L_HSCL of its least plausible claim about an object


Step = list[Candidate]
# Three probabilities that an object is present, each by object: "belief" is exp(-L_HSCL),
# "likelihood" is that without the object's prior, and "presence" is the generator's own.
Evidence = dict[str, dict[str, float]]


def split_completion(completion: Completion) -> list[Candidate]:
    """Return its sentences. One that was cut off is dropped, unless it is a draft's only one."""
    text = completion["text"]
    offset = len(text) - len(text.lstrip())
    ends = [offset + end for end in find_sentence_ends(text.strip())]
    is_draft = completion["source"] == "draft"
    if completion["is_complete"] or text.endswith((".", "!", "?")) or (is_draft and not ends):
        ends.append(len(text))
    sentences = []
    for start, end in pairwise([0, *ends]):
        tokens = zip(completion["token_ends"], completion["log_probs"], strict=True)
        log_probs = [log_prob for token_end, log_prob in tokens if start < token_end <= end]
        sentence = text[start:end].strip()
        sentences.append(
            Candidate(completion["source"], sentence, log_probs or [0.0], find_objects(sentence))
        )
    return sentences


def build_steps(generation: Generation) -> list[Step]:
    """Any sentence may be skipped. The first may also give way to an alternative."""
    draft, *alternatives = generation["completions"]
    sentences = split_completion(draft)
    steps = []
    for index, sentence in enumerate(sentences):
        sentence.continues = index + 1 < len(sentences)
        # A short draft makes no sense without its first sentence, so skipping that abstains.
        skip_continues = sentence.continues and not (index == 0 and alternatives)
        steps.append([Candidate("skip", ABSTENTION, continues=skip_continues), sentence])
    steps[0] += [
        sentence for completion in alternatives for sentence in split_completion(completion)[:1]
    ]
    return steps


def add_features(question: str, steps: list[Step], evidence: Evidence) -> None:
    """Set each candidate's features and loss, and drop repeated candidates."""

    def summarize_evidence(objects: Collection[str], prefix: str = "") -> dict[str, float]:
        """Return each kind's value for the least plausible of `objects`."""
        return {
            prefix + kind: min((values.get(name, 0.5) for name in objects), default=1)
            for kind, values in evidence.items()
        }

    premises = find_premises(question)
    shared = summarize_evidence(premises, "premise_") | {
        "has_premise": bool(premises),
        "is_counting": tokenize(question)[:2] == ["how", "many"],
        "is_one_sentence": len(steps) == 1,
        "sentence_belief": 0.5,  # set only by a verifier that was trained on triples
    }
    earlier_objects = set(find_objects(question))
    for index, step in enumerate(steps):
        for candidate in step[KEEP:]:
            features = shared | summarize_evidence(candidate.objects)
            features |= compute_text_features(question, candidate, step)
            features["has_objects"] = bool(candidate.objects)
            features["new_objects"] = (1 + len(candidate.objects - earlier_objects)) / 10
            features["is_first"] = index == 0
            candidate.features = features
            for name in ("least_token", "sample_agreement", "length"):
                features[f"draft_{name}"] = step[KEEP].features[name]
            candidate.loss = -math.log(max(features["belief"], 1e-6))
        earlier_objects |= step[KEEP].objects
        texts = [candidate.text for candidate in step[KEEP:]]
        step[KEEP:] = [step[KEEP + texts.index(text)] for text in dict.fromkeys(texts)]


def compute_text_features(question: str, candidate: Candidate, step: Step) -> dict[str, float]:
    """The generator's confidence in a candidate, and the kind of sentence that it is."""
    agreeing = [
        other for other in step[KEEP:] if matches_reference(question, other.text, candidate.text)
    ]
    words = get_content_words(candidate.text)
    return {
        "mean_token": math.exp(fmean(candidate.log_probs)),
        "least_token": math.exp(min(candidate.log_probs)),
        "all_tokens": math.exp(sum(candidate.log_probs)),
        "sample_agreement": (0.5 + sum(candidate.source == "sample" for candidate in agreeing))
        / (SAMPLE_COUNT + 1),
        "brief_agreement": sum(
            math.exp(min(candidate.log_probs))
            for candidate in agreeing
            if candidate.source == "brief"
        ),
        "length": len(candidate.log_probs) / (len(candidate.log_probs) + 8),
        "is_draft": candidate.source == "draft",
        "is_brief": candidate.source == "brief",
        "is_denial": False,  # the denial wrote false statements, so it is never a candidate
        "says_yes": "yes" in words,
        "says_no": "no" in words,
        "abstains": is_abstention(candidate.text),
    }
