"""F and pi learn, the reward is what the method says, and only the threshold edits an answer."""

from functools import partial
from pathlib import Path

import pytest
import torch
from helpers import CPU, ROOT, compute_triplet_loss
from PIL import Image
from torch.nn.functional import normalize

import hsclrl
from hsclrl_lab.mmhal.coco import build_general_questions
from hsclrl_lab.mmhal.env import QuestionEnv, compute_task_reward
from hsclrl_lab.mmhal.examples import Example
from hsclrl_lab.mmhal.inference import filter_sentences
from hsclrl_lab.mmhal.objects import OBJECTS
from hsclrl_lab.mmhal.policy import (
    Agent,
    compute_text_loss,
    estimate_group_advantages,
    remove_padding,
)
from hsclrl_lab.mmhal.settings import Settings
from hsclrl_lab.mmhal.verifier import ObjectLosses, Verifier, VerifierData, train_verifier
from hsclrl_lab.mmhal.vlm import VLM

DENIAL = "There is no cat in the image."
QUESTION = "What color is the cat?"
LOSSES = {"bus": ObjectLosses(0.1, 2.0), "cat": ObjectLosses(3.0, 0.05)}
FAST = Settings(verifier_steps=150, matrix_lr=0.01, bias_lr=0.01)


def build_verifier():
    torch.manual_seed(0)
    return Verifier(["cat", "bus"], normalize(torch.randn(3, 16)), tau=0.1)


def test_untrained_f_is_the_identity():
    v = torch.randn(4, 16)
    assert torch.equal(build_verifier()(v), v)


@pytest.mark.parametrize("loss", [hsclrl.hscl_loss, compute_triplet_loss])
@pytest.mark.parametrize("use_triples", [False, True])
def test_line_7_trains_f_on_labels_or_on_triples(use_triples, loss, monkeypatch):
    monkeypatch.setattr(hsclrl, "hscl_loss", loss)
    verifier = build_verifier()
    v = normalize(torch.randn(600, 16))
    present = v[:, :2] > 0
    pair = verifier.texts.detach()[[1, 0]]
    texts = torch.where(present[:, 0, None, None], pair, pair.flip(0))
    labels = [x[:400] & (not use_triples) for x in (present, ~present)]
    triple_photos = torch.arange(400 * use_triples)
    data = VerifierData(v[:400], *labels, triple_photos, texts[triple_photos])

    def compute_accuracy():
        accepted = [losses["cat"].get_margin() < 0 for losses in verifier.list_losses(v[400:])]
        return (torch.tensor(accepted) == present[400:, 0]).float().mean()

    assert compute_accuracy() < 0.7
    train_verifier(verifier, data, FAST)
    assert compute_accuracy() > 0.85


def test_f_does_not_accept_an_object_because_it_is_frequent():
    """Every image is the same, and 9 in 10 have a cat, so the best margin is the prior's."""
    verifier = build_verifier()
    v = normalize(torch.ones(100, 16))
    present = torch.stack([torch.arange(100) < 90, torch.zeros(100, dtype=torch.bool)], 1)
    train_verifier(verifier, VerifierData(v, present, ~present, v[:0, 0].long(), v[:0]), FAST)
    assert verifier.list_losses(v[:1])[0]["cat"].get_margin() > -0.4  # the prior alone gives -0.9


@pytest.mark.parametrize(
    ("answer", "expected"),
    [("It is red.", 3.0), ("It is on a bus.", 3.1), (DENIAL, 0.05), ("I don't know.", 0.0)],
)
def test_loss_of_an_answer_is_that_of_its_claims_and_premises(answer, expected):
    example = Example(Path(), "", QUESTION)
    assert compute_text_loss(LOSSES, example, answer) == pytest.approx(expected)


def test_task_reward_penalizes_only_a_false_denial():
    examples = [Example(Path(), "", QUESTION, answer) for answer in ("Red.", DENIAL)]
    rewards = [
        [compute_task_reward(x, answer) for answer in ("Red.", "Blue.", DENIAL)] for x in examples
    ]
    assert rewards == [[1, 0, -2], [0, 0, 1]]


@pytest.mark.parametrize(
    ("question", "reference", "answer", "expected"),
    [
        ("What is the mother doing?", "Eating.", "There is no mother in the image.", -2),
        ("What is the server holding?", "Racket.", "The server is not visible.", -2),
        ("How many mothers are there?", "0.", "There are no mothers.", 1),
        ("Is there a mother?", "Yes.", "No, there is no mother.", 0),
    ],
)
def test_task_reward_penalizes_the_denial_of_any_word(question, reference, answer, expected):
    assert compute_task_reward(Example(Path(), "", question, reference), answer) == expected


def test_general_knowledge_is_rewarded_above_a_denial_whatever_the_photo_shows():
    photo = Example(Path(), "", "Describe it.", kind="description", absent=frozenset(OBJECTS))
    losses = dict.fromkeys(OBJECTS, ObjectLosses(present=9.0, absent=0.0))
    examples = build_general_questions([photo] * 120)
    assert len(set(examples)) == 120
    for example in examples:
        answers = example.answer, "It is a thing.", DENIAL
        assert [compute_task_reward(example, answer) for answer in answers] == [1, 0, -2]
        assert compute_text_loss(losses, example, example.answer) == 0
    test_set = (ROOT / "data/results/ordinary_questions.jsonl").read_text()
    assert not [example for example in examples if example.question in test_set]


@pytest.mark.parametrize(
    ("question", "text", "expected"),
    [
        ("Describe it.", "A bus. A cat is on it.\nIt is sunny.", "A bus.\nIt is sunny."),
        ("Describe it.", "A cat is asleep.", "A cat is asleep."),
        ("Describe it.", "A bus. There is no cat.", "A bus. There is no cat."),
        ("Who named the cat?", "Nobody. A cat has no name.", "Nobody. A cat has no name."),
        ("What?", "", ""),
    ],
)
def test_threshold_only_drops_sentences_and_never_all_of_them(question, text, expected):
    decisions, after = filter_sentences(question, text, LOSSES, threshold=0)
    assert after == expected
    assert all(('rejects "cat"' in x.reason) == (x.sentence not in after) for x in decisions)
    assert filter_sentences(question, text, LOSSES, threshold=3)[1] == text


@pytest.mark.parametrize("hscl", [True, False])
def test_line_14_makes_the_verifiers_correction_more_probable(hscl, tiny_models, monkeypatch):
    monkeypatch.setattr("hsclrl_lab.mmhal.policy.MAX_ACTION_TOKENS", 17)
    settings = Settings(model=str(tiny_models / "smolvlm"), num_envs=1, group_size=2, hscl=hscl)
    settings.beta *= hscl
    verifier = build_verifier()
    agent = Agent(VLM(settings, CPU), verifier, settings)
    agent.examples = [
        Example(Image.new("RGB", (9, 9)), "a", QUESTION, DENIAL, kind="false premise")
    ]
    v = verifier.texts.detach()[:1]  # it equals the null text, so every object is rejected
    env = QuestionEnv(agent.examples, v, agent.vlm.decode, settings, {})
    state = env.reset()
    actions, _ = agent.act(state)
    is_corrected = ["There is no cat" in agent.vlm.decode(x) for x in remove_padding(actions)]
    assert is_corrected == [False, hscl]
    before = agent.evaluate_actions(state, actions)[0]
    update_fn = partial(hsclrl.update, advantage_fn=estimate_group_advantages)
    list(
        hsclrl.train(
            agent, env, torch.optim.Adam(agent.parameters(), 0.01), settings, 4, None, update_fn
        )
    )
    gain = (agent.evaluate_actions(state, actions)[0] - before)[1]
    assert gain > 1 if hscl else gain == 0  # equal rewards teach nothing
