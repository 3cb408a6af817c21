"""The objects that the verifier knows, and finding them in English text.

A line of objects.txt is an object's name, then its synonyms, and after a semicolon any kinds of it,
such as a duck for a bird. The first 80 are COCO's classes. A word with several common meanings,
such as calf or mother, is not listed.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

LINES = Path(__file__).with_name("objects.txt").read_text().splitlines()
WORDS = [re.split("[,;] ", line) for line in LINES]
OBJECTS = [words[0] for words in WORDS]
COCO_OBJECTS = frozenset(OBJECTS[:80])
KINDS = {word for line in LINES if ";" in line for word in line.partition("; ")[2].split(", ")}


def pluralize(word: str) -> str:
    if word.endswith("s") and not word.endswith("ss"):
        return word
    return re.sub(r"(?<=[^aeiou])y$", "ie", re.sub(r"(ch|sh|ss|x)$", r"\1e", word)) + "s"


OBJECT_BY_SYNONYM = {word: words[0] for words in WORDS for word in words}
OBJECT_BY_SYNONYM |= {pluralize(word): name for word, name in OBJECT_BY_SYNONYM.items()}
del OBJECT_BY_SYNONYM["orange"]  # usually the color; "oranges" is the fruit
SYNONYM = re.compile(rf"\b({'|'.join(sorted(OBJECT_BY_SYNONYM, key=len, reverse=True))})\b")
# Before these nouns an object only modifies them: a train station need not have a train.
HEAD_NOUN = re.compile(
    r" (station|stop|track|lane|path|park|lot|shop|store|restaurant|resort|slope|lift|pole"
    r"|room|game|show|race|pad|top|sauce|juice|paper|holder|stand|rack|cover|logo|number|bed|area|location)s?\b"
)
# In these compounds the last word does not have its usual meaning.
COMPOUND = re.compile(
    r"\b((flower|river|sea|garden|truck) bed|(train|rail|cable|subway|street) car|toilet bowl"
    r"|(home|license|number|name) plate|(water|toilet|fish|gas|fuel) tank|(bottle|hub) cap"
    r"|sea (lion|horse)|(toy|stuffed) \w+)s?$"
)
# A negation covers the noun phrase after it, and any that are listed with that one.
MODIFIER = (
    r"(?!(?:an?|the|his|her|its|their|this|that|it|there|is|are|was|were|has|and|or|but|only|just"
    r"|while|because)\b)[\w-]+"
)
ADJECTIVES = rf"(?:(?!(?:in|on|at|by|with|near|\w+ing)\b){MODIFIER} ){{0,2}}"
ARTICLE = r"(?:an? |any )?"
NEGATION = re.compile(
    rf"(?:\b(?:no|zero|0|without|neither|nor)(?: \w+ of)?|(?:not|n't|never)(?: {MODIFIER}){{0,4}}) "
    rf"{ARTICLE}(?:{ADJECTIVES}[\w-]+(?:, |,? and |,? n?or {ARTICLE}))*{ADJECTIVES}$"
)
DETERMINER = re.compile(
    r"\b(the|this|that|these|those|his|her|their)( (?!(of|or|and|a|an) )\w+){0,2} $"
)
CONTEXT_CHARACTERS = 100  # before a mention


class Mention(NamedTuple):
    name: str  # one of OBJECTS
    word: str  # as the text has it, in lowercase
    start: int  # its offsets in the text
    end: int
    is_negated: bool
    is_definite: bool  # as "the dog" is


def find_mentions(text: str) -> Iterator[Mention]:
    text = "".join(character.lower()[0] for character in text).replace(
        "\u2019", "'"
    )  # with the same offsets
    for match in SYNONYM.finditer(text):
        start, end = match.span()
        prefix = text[max(start - CONTEXT_CHARACTERS, 0) : start]
        is_modifier = text[end : end + 1] == " " and SYNONYM.match(text, end + 1)
        if not (is_modifier or HEAD_NOUN.match(text, end) or COMPOUND.search(prefix + match[0])):
            flags = bool(NEGATION.search(prefix)), bool(DETERMINER.search(prefix))
            yield Mention(OBJECT_BY_SYNONYM[match[0]], match[0], start, end, *flags)


@lru_cache(4096)
def find_objects(text: str) -> frozenset[str]:
    """Return the objects that `text` says are present."""
    return frozenset(mention.name for mention in find_mentions(text) if not mention.is_negated)


def find_premises(question: str) -> dict[str, str]:
    """Return the objects that `question` presupposes, as "the dog" does, each with its word."""
    return {
        mention.name: mention.word for mention in find_mentions(question) if mention.is_definite
    }


def add_article(name: str) -> str:
    if name.endswith("s") and not name.endswith(("ss", "us")):  # such as skis
        return name
    return f"{'an' if name[0] in 'aeio' or name == 'umbrella' else 'a'} {name}"


def format_denial(word: str) -> str:
    is_plural = word in ("people", "men", "women", "children") or add_article(word) == word
    return f"There {'are' if is_plural else 'is'} no {word} in the image."
