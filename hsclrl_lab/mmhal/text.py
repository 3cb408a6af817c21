"""English text as sentences, and as normalized words in which synonyms and numerals are equal."""

import re
import unicodedata
from functools import lru_cache

from hsclrl_lab.mmhal.objects import KINDS, OBJECT_BY_SYNONYM, pluralize

# Words that answer a question the same way. A man and a woman are both a person, but differ.
SYNONYM_GROUPS = """
gray grey silver; brown tan beige; man men male guy gentleman; woman women female lady;
child children kid; person people; outside outdoor outdoors; inside indoor indoors;
day daytime daylight; night nighttime; usa america american; wood wooden; sun sunny;
cloud cloudy overcast; snow snowy; ocean sea; street road; surf surfboard; cell_phone mobile;
soccer football; taxi cab; seagull gull; burger hamburger; goose geese;
cow ox oxen; 1 single; yes yeah;
no not none nothing nobody neither never cannot 0 nope"""
STOP_WORDS = frozenset(
    """a an the is are was were be been being am do does did has have had of in on at to with
for from by as it its this that these those there here he she they his her their them i you we and
but which who what where when why how can could would will image photo picture photograph scene
appear appears seem seems look looks visible shown show shows see seen very some any also""".split()
)
UNITS = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen
fifteen sixteen seventeen eighteen nineteen""".split()
TENS = "twenty thirty forty fifty sixty seventy eighty ninety".split()
NUMBER_WORDS = {word: value for value, word in enumerate(UNITS)}
NUMBER_WORDS |= {word: 10 * value for value, word in enumerate(TENS, 2)}
MULTIPLIERS = {"hundred": 100, "thousand": 1000}
NUMBER_WORD = "|".join([*NUMBER_WORDS, *MULTIPLIERS])
NUMBER_PHRASE = re.compile(
    rf"\b(?:(?:{NUMBER_WORD})[ -](?=hundred|thousand)"
    rf"|(?:hundred|thousand) (?:and )?(?={NUMBER_WORD})"
    rf"|(?:{'|'.join(TENS)})[ -](?=(?:{'|'.join(UNITS[1:10])})\b))*(?:{NUMBER_WORD})\b"
)
# A number keeps its sign and its separators: -5, 2.5, 10:12 and 1/2 are one token each.
# So are A+, A- and C#.
TOKEN = re.compile(r"(?:(?<!\w)-)?\d+(?:[.:/]\d+)*|[^\W\d]+(?:[+#]+|-(?![\w-]))?")
COMPOUND = re.compile(rf"\b({'|'.join(name for name in OBJECT_BY_SYNONYM if ' ' in name)})\b")
ABBREVIATION = re.compile(
    r"(?i)(?:^|[^\w'])(?:dr|mr|mrs|ms|st|mt|ft|jr|sr|vs|ave|blvd|rd|prof|inc|co|corp|ltd|bros|dept"
    r"|approx|fig|vol|[a-z])\.$"
)
LIST_MARKER = re.compile(r"(?:^|[\n:]) *\d{1,2}\.$")


def find_sentence_ends(text: str) -> list[int]:
    """Return the offset after each sentence that is followed by whitespace.

    In a text that has capitals, a period before a lowercase word ends an abbreviation.
    """
    ends = [0]
    has_capitals = not text.islower()
    for match in re.finditer(r"""[.!?]["')]?(?=\s)|\S(?=\n)""", text):
        sentence = text[ends[-1] : match.end()]
        is_line_end = text[match.end()] == "\n"
        continues = has_capitals and text[match.end() + 1 : match.end() + 2].islower()
        if is_line_end or not (
            continues or ABBREVIATION.search(sentence) or LIST_MARKER.search(sentence)
        ):
            ends.append(match.end())
    return ends[1:]


def split_sentences(text: str) -> list[str]:
    text = text.strip()
    ends = [*find_sentence_ends(text), len(text)]
    return [text[start:end].strip() for start, end in zip([0, *ends], ends, strict=False)]


def parse_number(phrase: re.Match) -> str:
    total = 0
    group = 0  # the part below the last "thousand"
    for word in re.findall(r"\w+", phrase[0]):
        if word == "thousand":
            total = 1000 * max(group, 1)
            group = 0
        elif word == "hundred":
            group = 100 * max(group, 1)
        else:
            group += NUMBER_WORDS.get(word, 0)
    return str(total + group)


def tokenize(text: str) -> list[str]:
    """Return lowercase words and numbers. An object's name of two words is one token."""
    text = text.casefold().replace("\u2019", "'").replace("\u2212", "-")
    text = re.sub(r"'s\b", "", re.sub(r"n't\b", " not", text)).replace("no one", "nobody")
    text = re.sub(r"(?<=\d),(?=\d{3}\b)", "", NUMBER_PHRASE.sub(parse_number, text))
    text = re.sub(r"(\.\d*[1-9])0+\b|(?<=\d)\.0+\b", r"\1", text)
    return TOKEN.findall(COMPOUND.sub(lambda name: name[0].replace(" ", "_"), text))


def is_same_text(first: str, second: str) -> bool:
    """Whether the texts differ only in case, punctuation and the spelling of numbers."""
    has_same_words = (tokenize(first) or first.split()) == (tokenize(second) or second.split())
    return has_same_words and list_symbols(first) == list_symbols(second)


def list_symbols(text: str) -> list[str]:
    """Return the characters that are neither letters, digits nor mere punctuation: $, <, %."""
    return [
        character
        for character in text
        if unicodedata.category(character)[0] == "S" or character in "%#"
    ]


def stem_word(word: str) -> str:
    """A crude stemmer: the same stem for a word, its plural and its -ing form."""
    if len(word) > 3:
        word = re.sub(r"(?<=\w{3})(ing|ed)$|(?<![su])s$", "", re.sub("ies$", "y", word))
        word = re.sub(r"(?<=\w{3})e$", "", word)
    return re.sub(r"([^\d\W])\1$", r"\1", word) if len(word) > 3 else word


OBJECT_STEMS = {
    stem_word(synonym.replace(" ", "_")): stem_word(name.replace(" ", "_"))
    for synonym, name in OBJECT_BY_SYNONYM.items()
    if name != "person"
}
# A duck is a bird, but it is not an owl, so a kind keeps its own stem.
KIND_STEMS = {stem_word(form) for kind in KINDS for form in (kind, pluralize(kind))}
CANONICAL_STEMS = {
    stem: canonical for stem, canonical in OBJECT_STEMS.items() if stem not in KIND_STEMS
} | {
    stem_word(synonym): stem_word(group.split()[0])
    for group in SYNONYM_GROUPS.split(";")
    for synonym in group.split()
}


def normalize_word(word: str) -> str:
    stem = stem_word(word)
    return CANONICAL_STEMS.get(stem, stem)


@lru_cache(4096)
def get_content_words(text: str) -> frozenset[str]:
    return frozenset(normalize_word(word) for word in tokenize(text) if word not in STOP_WORDS)


def get_literal_words(text: str) -> set[str]:
    """Return the stems and symbols of `text`, with no synonym replaced."""
    return {stem_word(word) for word in tokenize(text) if word not in STOP_WORDS} | set(
        list_symbols(text)
    )
