"""CHAIR, from "Object Hallucination in Image Captioning" (Rohrbach et al. 2018).

It has its own word list and rules, and shares no code with objects.py, which gives the reward.
"""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hsclrl_lab.files import UserError
from hsclrl_lab.mmhal.examples import Example
from hsclrl_lab.mmhal.metrics import Metrics

ANIMALS = "bird cat dog horse sheep cow elephant bear zebra giraffe animal cub".split()
# Pairs that are one word, besides those of the word list.
WORD_PAIRS = {f"{age} {animal}": animal for age in ("baby", "adult") for animal in ANIMALS}
WORD_PAIRS |= {"passenger jet": "jet", "passenger train": "train", "toilet seat": "toilet"}
WORD_PAIRS |= {"home plate": "", "train track": ""}
IRREGULAR_PLURALS = {"men": "man", "women": "woman", "policemen": "policeman", "mice": "mouse"}
IRREGULAR_PLURALS |= {"gentlemen": "gentleman", "geese": "goose", "calves": "calf"}


class Chair:
    def __init__(self, path: Path) -> None:
        """A line of the word list `path` is a COCO class, then its synonyms."""
        lines = [line.split(",") for line in path.read_text("utf-8-sig", "replace").splitlines()]
        self.classes = {
            word.strip().lower(): line[0].strip() for line in lines for word in line if word.strip()
        }
        if self.classes.get("man") != "person":
            raise UserError(f"{path} is not CHAIR's synonyms.txt")
        self.vocabulary = {
            word for phrase in [*self.classes, *WORD_PAIRS] for word in phrase.split()
        }

    def singularize(self, word: str) -> str:
        """The official script calls the package pattern. Only the listed words matter."""
        forms = [word, word.removesuffix("s"), word.removesuffix("es"), re.sub("ies$", "y", word)]
        return next(
            (form for form in forms if form in self.vocabulary), IRREGULAR_PLURALS.get(word, word)
        )

    def list_objects(self, text: str) -> list[str]:
        """Return the class of each mention. As in the official rule, a negated one counts too."""
        tokens = [self.singularize(word) for word in re.findall(r"\w+(?:-\w+)*|\S", text.lower())]
        words = []
        index = 0
        while index < len(tokens):
            pair = " ".join(tokens[index : index + 2])
            is_pair = pair in WORD_PAIRS or pair in self.classes
            words.append(WORD_PAIRS.get(pair, pair) if is_pair else tokens[index])
            index += 2 if is_pair else 1
        if "toilet" in words:
            words = [word for word in words if word != "seat"]
        return [self.classes[word] for word in words if word in self.classes]

    def measure_descriptions(self, examples: Sequence[Example], answers: Sequence[str]) -> Metrics:
        """The truth is a photo's boxes and the objects of its captions.

        CHAIRs is the share of descriptions that name another object, and CHAIRi that of mentions.
        Repetition is the share of a description's word 4-grams that occurred earlier in it.
        """
        rows = []
        for example, answer in zip(examples, answers, strict=True):
            truth = example.boxes.union(*map(self.list_objects, example.captions))
            mentions = self.list_objects(answer)
            words = re.findall(r"\w+", answer.lower())
            ngrams = [tuple(words[index : index + 4]) for index in range(len(words) - 3)]
            false_count = sum(name not in truth for name in mentions)
            recall = len(truth.intersection(mentions)) / max(len(truth), 1)
            repetition = (len(ngrams) - len(set(ngrams))) / max(len(ngrams), 1)
            rows.append((false_count, len(mentions), recall, repetition, len(words)))
        false_counts, mention_counts, recalls, repetitions, lengths = np.array(rows).T
        return {
            "CHAIRs": false_counts > 0,
            "CHAIRi": false_counts / (mention_counts.mean() or 1),  # its mean is the ratio of sums
            "Recall": recalls,
            "Repetition": repetitions,
            "Words": lengths,
        }
