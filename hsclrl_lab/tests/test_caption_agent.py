"""The caption agent's parts: encoders, policy head, losses and bonus."""

import pytest
import torch
from crafter import constants
from helpers import CPU
from torch.testing import assert_close

import hsclrl
from hsclrl import hscl_loss
from hsclrl_lab.game.caption.bonus import Bonus, BonusConfig
from hsclrl_lab.game.caption.encoders import CaptionEncoder, FrameEncoder, TextEncoder
from hsclrl_lab.game.caption.games import CaptionBatch
from hsclrl_lab.game.caption.policy import CaptionPolicyHead
from hsclrl_lab.game.caption.settings import CaptionSettings
from hsclrl_lab.game.caption.statements import STATEMENTS


def build_factory(**settings):
    return CaptionSettings(width=8, **settings).build_factory(CPU)


def build_random_agent(**settings):
    torch.manual_seed(0)
    agent = build_factory(**settings).build_agent()
    for parameter in agent.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return agent


def test_frame_encoder_equals_visual_encoder():
    encoder = FrameEncoder(channels=4, width=8)
    frames = torch.randint(256, (3, 64, 64, 3), dtype=torch.uint8)
    expected = hsclrl.VisualEncoder.forward(encoder, frames)
    assert_close(encoder(frames), expected, atol=1e-4, rtol=0)


def test_text_encoder_equals_language_model():
    encoder = TextEncoder(STATEMENTS, width=8)
    tokens = encoder.tokenize(STATEMENTS)
    assert_close(encoder(tokens), hsclrl.LanguageModel.forward(encoder, tokens), atol=1e-4, rtol=0)


def test_caption_encoder_equals_a_matrix_product():
    caption = torch.rand(9, len(STATEMENTS)) < 0.02
    statements = torch.randn(len(STATEMENTS), 8)
    encoder = CaptionEncoder(len(STATEMENTS), 8, statement_embeddings=True)
    assert_close(encoder(caption, statements), caption.float() @ statements)


def test_logits_read_the_caption_but_neither_read_the_labels_nor_train_f():
    agent = build_random_agent()
    state = CaptionBatch(range(3)).get_state(CPU)
    logits = agent(state).logits
    assert torch.equal(logits, agent(state | {"truth": ~state["truth"]}).logits)
    assert not torch.equal(logits, agent(state | {"caption": ~state["caption"]}).logits)
    logits.sum().backward()
    assert agent.projection_head.weight.grad is None


@pytest.mark.parametrize("project_state", [True, False])
def test_f_reads_s_after_the_residual_block_or_v(project_state):
    agent = build_random_agent(project_state=project_state)
    state = CaptionBatch(range(3)).get_state(CPU)
    _, v, s = agent.encode_state(state, agent.encode_texts())
    assert_close(agent(state).v_proj[:, 0], agent.projection_head(s if project_state else v))


def test_center_texts_standardizes_the_embeddings():
    agent = build_random_agent(center_texts=False)
    t = agent.language_model(agent.tokens)
    assert_close(agent.encode_texts(), t)
    agent.center_texts = True
    assert_close(agent.encode_texts(), 0.2 * (t - t.mean(0)) / t.std(0), atol=1e-4, rtol=0)


@pytest.mark.parametrize("negatives", ["hard", "random"])
def test_line_7_weights_rare_true_claims_more(negatives):
    agent = build_random_agent()
    truth = torch.rand(4, 12) < 0.4
    texts = agent.encode_texts()
    _, t, t_h = texts.split(agent.split_sizes)
    v_proj = torch.randn(4, 1, 8)
    true_texts = torch.where(truth[..., None], t, t_h)
    false_texts = torch.where(truth[..., None], t_h, t)
    if negatives == "random":
        with torch.random.fork_rng([]):
            false_texts = false_texts[:, torch.randperm(12)]
    losses = hscl_loss(v_proj, true_texts, false_texts, agent.tau)
    expected = (torch.where(truth, (truth.sum(0) / 4 + 1e-3) ** -0.5, 1) * losses).mean()
    updater = build_factory(negatives=negatives).build_updater()
    assert_close(updater.compute_contrastive_loss(agent, truth, v_proj, texts), expected)


def test_novelty_logit_is_scaled_by_the_belief_in_the_claim():
    head = CaptionPolicyHead(
        STATEMENTS, 8, gain=1, soft_mask=True, move_features=True, claim_features=True
    )
    head.novelty_head[-1].bias.data = torch.tensor([-1.0, 2.0])  # repeat, new
    holds = {"unlocked make iron sword", "facing diamond"}
    caption = torch.tensor([[statement in holds for statement in STATEMENTS]])
    losses = torch.rand(1, 17)
    novelty_logits = (head(torch.zeros(1, 8), {"caption": caption}, losses) + losses) * losses.exp()
    assert novelty_logits[0].tolist() == pytest.approx([0] * 5 + [2 + 3] * 11 + [-1], abs=1e-4)


def test_predicted_log_odds_give_the_loss_that_the_agent_acts_on():
    agent = build_random_agent()
    state = CaptionBatch(range(3)).get_state(CPU)
    _, log_odds = build_factory().build_player(agent).predict(state)
    assert_close(-log_odds.sigmoid().log(), agent(state).action_losses[:, 5:])


def test_bonus_is_larger_for_a_rare_event_and_given_once_an_episode():
    bonus = Bonus(
        BonusConfig(
            achievement_bonus=1,
            statement_bonus=0.2,
            facing_bonus=0.5,
            repeat_bonus=0.6,
            item_set_bonus=0.03,
            vital_bonus=0.1,
            death_penalty=5,
            include_surplus_events=False,
        ),
        num_envs=1,
    )
    games = CaptionBatch([0])

    def assert_reward(expected, *statements):
        games.captions[0] = [statement in statements for statement in STATEMENTS]
        assert bonus.compute_rewards(games)[0] == pytest.approx(expected)

    assert_reward(10, "unlocked eat cow")
    assert_reward(0)
    assert_reward(0, "unlocked eat cow")
    bonus.rates[STATEMENTS.index("unlocked collect drink")] = 0.9
    assert_reward(0.1, "unlocked collect drink")
    assert_reward(0.3, "have some iron")
    assert_reward(0.6, "have some iron", "near table")
    assert_reward(0.3, "have 3 drink")
    assert_reward(-0.1, "have 2 drink")
    games.worlds["achievements"][0, constants.achievements.index("place_plant")] = 3
    assert_reward(12, "have 2 drink")
    assert_reward(5, "have 2 drink", "facing diamond")
    assert_reward(2, "have 2 drink", "have 2 iron")
    assert_reward(0, "have 2 drink", "have 3 iron", "have 2 wood sword", "facing lava")
    games.worlds["inventory"][0, 0] = 0
    assert_reward(-5, "have 2 drink")
