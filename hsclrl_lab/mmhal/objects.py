"""The objects that the verifier knows, and finding them in English text.

A line of objects.txt is an object's name, then its synonyms. The first 80 are COCO's classes.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

LINES = Path(__file__).with_name("objects.txt").read_text().splitlines()
OBJECTS = [line.split(", ")[0] for line in LINES]
COCO_OBJECTS = frozenset(OBJECTS[:80])
OBJECT_BY_SYNONYM = {synonym: line.split(", ")[0] for line in LINES for synonym in line.split(", ")}
OBJECT_BY_SYNONYM |= {
    re.sub(r"(?<=[^aeiou])y$", "ie", re.sub(r"(ch|sh|ss|x)$", r"\1e", synonym)) + "s": name
    for synonym, name in OBJECT_BY_SYNONYM.items()
    if not synonym.endswith("s") or synonym.endswith("ss")
}
del OBJECT_BY_SYNONYM["orange"]  # usually the color; "oranges" is the fruit
SYNONYM = re.compile(rf"\b({'|'.join(sorted(OBJECT_BY_SYNONYM, key=len, reverse=True))})\b")
# Before these nouns an object only modifies them: a train station need not have a train.
HEAD_NOUN = re.compile(
    r" (station|stop|track|lane|path|park|lot|shop|store|restaurant|resort|slope|lift|pole"
    r"|room|game|show|race|pad|top|sauce|juice|paper|holder|stand|rack|cover|logo|number)s?\b"
)
NEGATION = re.compile(r"\b(no|not|without|neither|nor)\b|n't\b")
DETERMINER = re.compile(
    r"\b(the|this|that|these|those|his|her|their)( (?!(of|or|and|a|an) )\w+){0,2} $"
)


class Mention(NamedTuple):
    name: str  # one of OBJECTS
    word: str  # as the text has it
    prefix: str  # the clause before it


def find_mentions(text: str) -> Iterator[Mention]:
    for clause in re.split(r"[.;!?]|\bbut\b", text.casefold().replace("\u2019", "'")):
        for match in SYNONYM.finditer(clause):
            end = match.end()
            is_modifier = clause[end : end + 1] == " " and SYNONYM.match(clause, end + 1)
            if not is_modifier and not HEAD_NOUN.match(clause, end):
                yield Mention(OBJECT_BY_SYNONYM[match[0]], match[0], clause[: match.start()])


@lru_cache(4096)
def find_objects(text: str) -> frozenset[str]:
    """Return the objects that `text` says are present."""
    return frozenset(x.name for x in find_mentions(text) if not NEGATION.search(x.prefix))


def find_premises(question: str) -> dict[str, str]:
    """Return the objects that `question` presupposes, as "the dog" does, each with its word."""
    mentions = find_mentions(question)
    return {x.name: x.word for x in mentions if DETERMINER.search(x.prefix)}


def find_all_objects(text: str) -> set[str]:
    """Return every object whose name occurs in `text`, whatever the grammar."""
    return {OBJECT_BY_SYNONYM[word] for word in SYNONYM.findall(text.casefold())}


def add_article(name: str) -> str:
    if name.endswith("s") and not name.endswith(("ss", "us")):  # such as skis
        return name
    return f"{'an' if name[0] in 'aeio' or name == 'umbrella' else 'a'} {name}"


def format_denial(word: str) -> str:
    is_plural = word in ("people", "men", "women", "children") or add_article(word) == word
    return f"There {'are' if is_plural else 'is'} no {word} in the image."
