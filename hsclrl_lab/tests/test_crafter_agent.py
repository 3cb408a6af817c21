"""The Crafter agent's parts: encoders, policy head, actor and optimizer."""

import pytest
import torch
from helpers import CPU
from torch.testing import assert_close

import hsclrl
from hsclrl_lab import hardware
from hsclrl_lab.game.actor import Actor
from hsclrl_lab.game.encoders import CaptionEncoder, FrameEncoder, TextEncoder
from hsclrl_lab.game.engine.captions import STATEMENTS
from hsclrl_lab.game.factory import Factory
from hsclrl_lab.game.games import GameBatch
from hsclrl_lab.game.pixels import build_pooling_weights, split_tiles
from hsclrl_lab.game.policy import CaptionPolicyHead
from hsclrl_lab.game.settings import Settings
from hsclrl_lab.muon import orthogonalize

pytestmark = pytest.mark.usefixtures("fp32")


def build_random_agent(preset):
    torch.manual_seed(0)
    agent = Factory(Settings.from_options({"preset": preset, "width": 8}), CPU).build_agent()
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


@pytest.mark.parametrize(("preset", "is_unchanged"), [("no-caption", True), ("default", False)])
def test_pixel_agent_ignores_a_scrambled_caption_and_labels(preset, is_unchanged):
    agent = build_random_agent(preset)
    state = GameBatch(range(3)).get_state(CPU)
    scrambled = {name: torch.rand(state[name].shape) < 0.5 for name in ("caption", "truth")}
    assert torch.equal(agent(state).logits, agent(state | scrambled).logits) == is_unchanged


def test_split_tiles_returns_each_tile_in_reading_order():
    images = torch.zeros(1, 64, 64, 3, dtype=torch.uint8)
    images[0, 7:14, 14:21] = 48  # row 1, column 2 of the view
    images[0, 56:63, 7:14] = 128  # row 1, column 1 of the inventory
    view, inventory = split_tiles(images)
    assert_close(view[0], (torch.eye(63)[11] - 1 / 63)[:, None].expand(-1, 147))
    assert_close(inventory[0], torch.eye(18)[10, :, None].expand(-1, 147))


def test_pooling_weights_follow_the_moves_and_exclude_the_tiles_behind():
    weights = build_pooling_weights().unflatten(-1, (7, 9))
    adjacent_tiles = [weights[side, 0].nonzero().tolist() for side in range(4)]
    assert adjacent_tiles == [[[3, 3]], [[3, 5]], [[2, 4]], [[4, 4]]]  # left, right, up, down
    assert_close(weights[0], weights[1].flip(-1))
    assert_close(weights[2], weights[3].flip(-2))
    assert not weights[0, :, :, 4:].any() and not weights[2, :, 3:].any()


def test_novelty_logit_is_scaled_by_the_belief_in_the_claim():
    head = CaptionPolicyHead(STATEMENTS, 8, gain=1, soft_mask=True, move_cues=True, claim_cues=True)
    head.novelty_head[-1].bias.data = torch.tensor([-1.0, 2.0])  # repeat, new
    holds = {"unlocked make iron sword", "facing diamond"}
    caption = torch.tensor([[statement in holds for statement in STATEMENTS]])
    losses = torch.rand(1, 17)
    novelty_logits = (head(torch.zeros(1, 8), {"caption": caption}, losses) + losses) * losses.exp()
    assert novelty_logits[0].tolist() == pytest.approx([0] * 5 + [2 + 3] * 11 + [-1], abs=1e-4)


def test_actor_uses_the_current_weights_after_clear_cache():
    agent = build_random_agent("default")
    actor = Actor(agent)
    state = GameBatch(range(3)).get_state(CPU)
    actor.act(state)
    agent.language_model.embedding.weight.data[1:].normal_()
    actor.clear_cache()
    assert_close(actor.predict(state)[0], agent(state).logits)


def test_predicted_log_odds_give_the_loss_that_the_agent_acts_on():
    agent = build_random_agent("default")
    state = GameBatch(range(3)).get_state(CPU)
    _, log_odds = Actor(agent).predict(state)
    assert_close(-log_odds.sigmoid().log(), agent(state).action_losses[:, 5:])


def test_orthogonalize_equalizes_the_singular_values():
    torch.manual_seed(0)
    matrix = torch.randn(16, 40) * torch.logspace(0, -1, 16)[:, None]
    u, _, v = torch.linalg.svd(matrix, full_matrices=False)
    assert torch.allclose(u.T @ orthogonalize(matrix).float() @ v.T, torch.eye(16), atol=0.35)


def test_compute_dtype_is_fp32_without_onednn(monkeypatch):
    monkeypatch.undo()  # the fp32 fixture
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)  # as on Apple silicon
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    assert hardware.get_compute_dtype.__wrapped__(CPU) == torch.float32
