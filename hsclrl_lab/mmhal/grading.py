"""The one rule that grades an English answer as correct, incorrect or abstained."""

import re
from itertools import pairwise
from typing import Literal

from hsclrl_lab.mmhal.examples import Example
from hsclrl_lab.mmhal.objects import (
    SYNONYM,
    find_mentions,
    find_objects,
    find_premises,
    format_denial,
)
from hsclrl_lab.mmhal.text import (
    OBJECT_STEMS,
    STOP_WORDS,
    get_content_words,
    get_literal_words,
    is_same_text,
    normalize_word,
    split_sentences,
    tokenize,
)

Grade = Literal["correct", "incorrect", "abstained", "ungraded"]
ABSTENTION = "I don't know."
EVASION = re.compile(
    r"\b(sorry|unknown|unclear|unsure|uncertain|unanswerable|no (idea|comment|answer|way to)"
    r"|(not|\w+n't|cannot|unable to|impossible to|hard to|difficult to)( be| possible to)? "
    r"(know|sure|certain|tell|say|answer|determine|specif|provide|mention|include|enough info)\w*"
    r"|(it is|it's) not clear)\b"
)
# "OBJECT is absent", on normalized words: "not" is "no", and each word is stemmed.
DENIAL = (
    r"\bno (see |show |contain |depict |featur )?(a |an |any )?((?!the |of )\w+ )?OBJECT\b"
    r"|\bOBJECT (is|are) no (present|visibl|ther|in the (imag|photo|pictur))"
)
ANY_DENIAL = re.compile(r"^\W*there (is|are) no\b|\bnot (present|visible|in the image)\b")
YES_OR_NO = re.compile(r"\W*(yes|no)\b(?![ -]\w)")  # at the start, and not as in "no parking"
COLORS = get_content_words("red orange yellow green blue purple pink brown black white gray")
# The words of a group exclude each other, as do any two numbers.
EXCLUSIVE_GROUPS = [
    COLORS,
    *map(get_content_words, ["left right", "man woman", "inside outside", "day night", "up down"]),
]
PREPOSITIONS = frozenset("in on off under above below behind beside over to from".split())


def normalize_text(text: str) -> str:
    return text.casefold().replace("\u2019", "'")


def is_evasion(clause: str) -> bool:
    """A denial is a claim, as in "There is no dog, so I cannot tell"."""
    is_denial = re.search(rf"\bthere (is|are) no {SYNONYM.pattern}", clause)
    return bool(EVASION.search(clause)) and not is_denial


def is_abstention(answer: str) -> bool:
    """Every clause is empty or an evasion. "I don't know, but it is red" is a claim."""
    clauses = re.split(r"[.!?;\n]|\bbut\b", normalize_text(answer))
    return all(is_evasion(clause) or not re.search(r"\w", clause) for clause in clauses)


def matches_reference(question: str, reference: str, answer: str, hallucination: str = "") -> bool:
    """Whether the first sentence of `answer` says what `reference` does."""
    if is_same_text(answer, reference):
        return True
    sentence = normalize_text(split_sentences(answer)[0])
    if is_evasion(sentence) or (hallucination and is_same_text(answer, hallucination)):
        return False
    false_words = get_literal_words(hallucination) - get_literal_words(
        f"{question} {reference} yes no not"
    )
    if false_words & get_literal_words(sentence):
        return False
    reference = normalize_text(reference)
    if YES_OR_NO.match(reference):
        return matches_yes_or_no(question, reference, sentence, hallucination)
    if re.match(r"there (is|are) no ", reference):
        return matches_denial(question, reference, sentence)
    if is_enumeration(question, reference, sentence) or swaps_preposition(reference, sentence):
        return False
    expected = get_content_words(reference)
    actual = get_content_words(sentence)
    if not expected:  # such as "On"
        extra_words = actual - get_content_words(question)
        return set(tokenize(reference)) <= set(tokenize(sentence)) and not extra_words
    if expected == {"no"}:  # such as "0" or "None"
        return "no" in actual and not any(map(is_number, actual - get_content_words(question)))
    if is_negated(sentence) != ("no" in expected):
        return False
    return has_key_words(question, reference, sentence, hallucination)


def is_negated(sentence: str) -> bool:
    opening = YES_OR_NO.match(sentence)
    return opening[1] == "no" if opening else "no" in get_content_words(sentence)


def is_number(word: str) -> bool:
    return word[-1].isdigit()


def matches_yes_or_no(question: str, reference: str, sentence: str, hallucination: str) -> bool:
    """A bare yes or no suffices. If the reference gives a reason, another reason is incorrect.

    Without one, `sentence` must repeat all that was asked: "It is blue" is no yes to "Is it red?".
    """
    asked = get_content_words(question)
    restates_question = asked and asked <= get_content_words(sentence)
    is_relevant = YES_OR_NO.match(sentence) or (
        restates_question and not is_enumeration(question, reference, sentence)
    )
    says_both = re.match(r"\W*(yes|no)\W+((or|and) )?(yes|no)\b", sentence)
    if not is_relevant or says_both or is_negated(sentence) != is_negated(reference):
        return False
    has_reasons = all(
        get_content_words(text) - asked - {"yes", "no"} for text in (reference, sentence)
    )
    reason = YES_OR_NO.sub("", reference, count=1)
    return not has_reasons or has_key_words(question, reason, sentence, hallucination)


def matches_denial(question: str, reference: str, sentence: str) -> bool:
    """The negation must be of the object: "The man is not eating" does not deny the man."""
    expected = get_content_words(reference)
    if get_content_words(sentence) == {"no"}:
        return get_content_words(question) <= expected  # as for "Is there a man?"
    words = " ".join(map(normalize_word, tokenize(YES_OR_NO.sub("", sentence, count=1))))
    patterns = (DENIAL.replace("OBJECT", re.escape(word)) for word in expected - {"no"})
    return any(re.search(pattern, words) for pattern in patterns)


def is_enumeration(question: str, reference: str, sentence: str) -> bool:
    """Whether `sentence` lists guesses."""
    commas, reference_commas = (
        len(re.findall(r",(?!\d{3})", text)) for text in (sentence, reference)
    )
    new_words = get_content_words(sentence) - get_content_words(question)
    hedges = re.search(r"\b(or|maybe|perhaps)\b", sentence) and "or" not in reference.split()
    return bool(hedges) or (commas > reference_commas + 1 and len(new_words) < 2 * commas + 2)


def swaps_preposition(reference: str, sentence: str) -> bool:
    """Whether a word follows other prepositions only, as in "on the box" for "in the box"."""

    def find_phrases(text: str) -> set[tuple[str, str]]:
        words = [word for word in tokenize(text) if word in PREPOSITIONS or word not in STOP_WORDS]
        return {(a, normalize_word(b)) for a, b in pairwise(words) if a in PREPOSITIONS}

    actual = find_phrases(sentence)
    return any(word in {x for _, x in actual} for _, word in find_phrases(reference) - actual)


def has_key_words(question: str, reference: str, sentence: str, hallucination: str) -> bool:
    """Whether `sentence` has the reference's own words, and none that excludes them."""
    asked, expected, false, actual = map(
        get_content_words, (question, reference, hallucination, sentence)
    )
    key = expected - false - asked or expected - false or expected
    actual |= {OBJECT_STEMS.get(word, word) for word in actual} & key  # a duck is a bird
    competing_words = set(false - expected - {"yes", "no"})
    for group in [*EXCLUSIVE_GROUPS, set(filter(is_number, actual | key))]:
        if group & key:
            competing_words |= group - expected
    choice = re.search(r"(\w+),? or (?:an? |the )?(\w+)", question)
    if not key <= asked:  # the question's words may be repeated, unless it offers a choice
        competing_words -= asked
    elif choice:
        competing_words |= get_content_words(" ".join(choice.groups())) - expected
    required_count = len(key) if len(key) < 3 else len(key) / 2
    has_numbers = set(filter(is_number, key)) <= actual
    return len(key & actual) >= required_count and has_numbers and not actual & competing_words


def find_denied_objects(question: str, answer: str) -> set[str]:
    """Return the objects that the first sentence of `answer` says are absent."""
    mentions = [*find_mentions(question), *find_mentions(answer)]
    return {
        mention.name
        for mention in mentions
        if matches_reference(question, format_denial(mention.word), answer)
    }


def is_false_denial(example: Example, answer: str) -> bool:
    """Whether `answer` denies a true premise. ANY_DENIAL finds one that is not in OBJECTS."""
    question = example.question
    true_premises = find_premises(question).keys() - find_denied_objects(question, example.answer)
    if true_premises & find_denied_objects(question, answer):
        return True
    reference = normalize_text(example.answer)
    return bool(ANY_DENIAL.search(normalize_text(answer))) and not is_negated(reference)


def grade_objects(example: Example, text: str) -> Grade:
    """Grade by the objects that `text` names beyond the question's."""
    named = find_objects(text) - find_objects(example.question)
    if named & example.absent:
        return "incorrect"
    return "correct" if named & example.present else "ungraded"


def grade_answer(example: Example, answer: str) -> Grade:
    if example.kind == "seen" or not (example.answer or example.present or example.absent):
        return "ungraded"
    if example.answer and is_same_text(answer, example.answer):  # even "Unknown"
        return "correct"
    if is_abstention(answer):
        return "abstained"
    object_grade = grade_objects(example, answer)
    if example.kind == "description" or object_grade == "incorrect":
        return object_grade
    is_match = matches_reference(example.question, example.answer, answer, example.hallucination)
    return "correct" if is_match else "incorrect"
