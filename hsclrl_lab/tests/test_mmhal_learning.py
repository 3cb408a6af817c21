"""F and pi learn, on synthetic embeddings and generations."""

import random
from pathlib import Path

import pytest
import torch
from helpers import build_episode
from torch.nn.functional import normalize

import hsclrl
from hsclrl_lab.mmhal import report
from hsclrl_lab.mmhal.env import QuestionEnv
from hsclrl_lab.mmhal.examples import Example
from hsclrl_lab.mmhal.grading import ABSTENTION
from hsclrl_lab.mmhal.inference import Answerer
from hsclrl_lab.mmhal.policy import Agent
from hsclrl_lab.mmhal.settings import Settings
from hsclrl_lab.mmhal.verifier import Verifier, VerifierData, train_verifier

DESCRIPTION = "A bus is here. A cat sits on it. It is sunny."
DENIAL = "There is no cat in the image."


def build_verifier():
    torch.manual_seed(0)
    return Verifier(["cat", "bus"], normalize(torch.randn(3, 16)), tau=0.1)


def test_untrained_f_is_the_identity():
    v = torch.randn(4, 16)
    assert torch.equal(build_verifier()(v), v)


@pytest.mark.parametrize("use_triples", [False, True])
def test_line_7_trains_f_on_labels_or_on_triples(use_triples):
    verifier = build_verifier()
    v = normalize(torch.randn(600, 16))
    present = v[:, :2] > 0
    cat, null_text = verifier.texts.detach()[[1, 0]]
    texts = torch.where(
        present[:, 0, None, None], torch.stack([cat, null_text]), torch.stack([null_text, cat])
    )
    is_labeled = torch.tensor(not use_triples)
    triple_photos = torch.arange(400 * use_triples)
    data = VerifierData(
        v[:400],
        present[:400] & is_labeled,
        ~present[:400] & is_labeled,
        triple_photos,
        texts[triple_photos],
    )

    def compute_accuracy():
        present_losses, absent_losses = verifier.compute_losses(v[400:])
        return ((present_losses < absent_losses) == present[400:])[:, 0].float().mean()

    assert compute_accuracy() < 0.7
    train_verifier(verifier, data, steps=150, matrix_lr=0.01, bias_lr=0.01)
    assert compute_accuracy() > 0.85


def build_description(has_cat):
    objects = {"present": {"bus", "cat"}} if has_cat else {"present": {"bus"}, "absent": {"cat"}}
    example = Example(Path(), "", "Describe it.", kind="description", **objects)
    return build_episode(example, DESCRIPTION, losses={"bus": 0.1, "cat": 0.1 if has_cat else 3})


def build_premise(has_cat):
    fields = {"answer": "Red.", "present": {"cat"}} if has_cat else {"answer": DENIAL}
    example = Example(Path(), "", "What color is the cat?", **fields)
    return build_episode(example, "It is red.", "Red.", losses={"cat": 0.1 if has_cat else 3})


def build_guess(is_correct):
    example = Example(Path(), "", "What color is it?", "Red." if is_correct else "Blue.")
    return build_episode(example, "It is red.", log_prob=-2)


def select_answers(agent, episodes, price):
    return Answerer(None, None, None, agent).select_answers(episodes, price)


@pytest.fixture(scope="module")
def trained_agent():
    rng = random.Random(0)
    builders = [build_description, build_premise, build_guess] * 100
    episodes = [build(rng.random() < 0.4) for build in builders]
    examples, _, steps, _ = zip(*episodes, strict=True)
    agent = Agent(build_verifier(), reinforce=True)
    env = QuestionEnv(examples, steps, 64, {})
    list(hsclrl.train(agent, env, torch.optim.Adam(agent.parameters(), 0.01), Settings(), 600))
    return agent


@pytest.mark.parametrize("reinforce", [True, False])
def test_pi_keeps_the_draft_unless_the_verifier_rejects_an_object(reinforce, trained_agent):
    agent = trained_agent if reinforce else Agent(build_verifier(), reinforce=False)
    episodes = [build(x) for build in (build_description, build_premise) for x in (True, False)]
    answers = select_answers(agent, episodes, price=0.5)
    assert [x.after for x in answers] == [
        DESCRIPTION,
        "A bus is here. It is sunny.",
        "It is red.",
        DENIAL,
    ]
    assert [x.action for x in answers[1].decisions] == ["keep", "skip", "keep"]
    expected = 'skip A cat sits on it. because the verifier rejects "cat": L_HSCL 3.00'
    assert expected in " ".join(report.format_answer(answers[1]).split())


def test_price_changes_the_answer_without_training(trained_agent):
    answers = [select_answers(trained_agent, [build_guess(True)], price)[0] for price in (0.05, 4)]
    assert [answer.after for answer in answers] == ["It is red.", ABSTENTION]
    assert "least likely token has probability 0.14" in answers[1].decisions[0].reason
