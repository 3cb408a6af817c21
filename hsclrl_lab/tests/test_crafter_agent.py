"""The default agent's parts and its optimizer."""

import pytest
import torch
from helpers import CPU
from torch.testing import assert_close

import hsclrl
from hsclrl_lab.game import agent as parts
from hsclrl_lab.game.experience import STATEMENTS
from hsclrl_lab.game.settings import Settings
from hsclrl_lab.muon import orthogonalize


def test_default_agent_is_hsclrls():
    agent = parts.build_agent(Settings())
    assert type(agent) is hsclrl.Agent and type(agent.projection_head) is hsclrl.ProjectionHead


def test_paper_preset_replaces_no_part():
    factory = Settings.from_options({"preset": "paper"}).build_factory(CPU)
    agent = factory.build_agent()
    assert {type(part).__module__ for part in (agent, *agent.children())} == {"hsclrl"}
    assert factory.build_updater() is None
    assert type(factory.build_optimizer(agent)) is torch.optim.Adam


def test_split_tiles_returns_each_tile_in_reading_order():
    images = torch.zeros(2, 64, 64, 3, dtype=torch.uint8)
    images[1, 7:14, 14:21] = 48  # row 1, column 2 of the view
    images[1, 56:63, 7:14] = 128  # row 1, column 1 of the inventory
    view, inventory = parts.split_tiles(images)
    assert_close(view[:, 1], (torch.eye(63)[11] - 1 / 63)[:, None].expand(-1, 63))
    assert_close(inventory[1], torch.eye(18)[10, :, None].expand(-1, 147))
    assert not view[:, 0].any() and not inventory[0].any()


def test_pooling_weights_follow_the_moves_and_exclude_the_tiles_behind():
    weights = parts.build_pooling_weights()[:20].view(4, 5, 7, 9)
    adjacent_tiles = [weights[side, 0].nonzero().tolist() for side in range(4)]
    assert adjacent_tiles == [[[3, 3]], [[3, 5]], [[2, 4]], [[4, 4]]]  # left, right, up, down
    assert_close(weights[0], weights[1].flip(-1))
    assert_close(weights[2], weights[3].flip(-2))
    assert not weights[0, :, :, 4:].any() and not weights[2, :, 3:].any()


def test_claim_logit_is_its_novelty_times_its_belief_less_its_capped_loss():
    head = parts.ActionFeatureHead(8, soft_mask=True)
    head.actor.bias.data[-2:] = torch.tensor([-1.0, 2.0])  # repeat, new
    caption = torch.tensor([[x == "did make iron sword" for x in STATEMENTS]])
    losses = torch.tensor([[0] * 7 + [0.5] * 8 + [9, 1]])
    logits, _ = head(torch.randn(1, sum(head.input_sizes)), {"caption": caption}, losses)
    capped = torch.tensor([0.5] * 8 + [4, 1])
    expected = torch.tensor([2 + 3] * 9 + [-1]) * (-capped).exp() - capped
    assert_close(logits[0], torch.cat([torch.zeros(7), expected]))


def test_moves_and_do_share_the_features_of_a_side():
    head = parts.ActionFeatureHead(8, soft_mask=True)
    head.actor.bias.data[17 : 17 + 2 * parts.SIDE_WIDTH] = 4 / parts.SIDE_WIDTH
    sides = torch.tensor([1.0, 2, 3, 4]).repeat_interleave(parts.SIDE_WIDTH)
    s = torch.cat([torch.randn(8), sides, torch.eye(4)[2], torch.randn(8)])[None]
    state = {"caption": torch.zeros(1, len(STATEMENTS), dtype=torch.bool)}
    assert head(s, state, torch.zeros(1, 17))[0][0, :7].tolist() == [0, 1, 2, 3, 4, 3, 0]


def test_gamma_rises_to_its_setting_and_never_exceeds_it():
    settings = Settings(initial_gamma=0.9, gamma=0.98)
    gammas = [settings.get_gamma(count) for count in (0, 10**6, 2 * 10**6, 10**7)]
    assert gammas == pytest.approx([0.9, 0.94, 0.98, 0.98])
    assert Settings(gamma=0.5).get_gamma(0) == 0.5


def test_orthogonalize_equalizes_the_singular_values():
    torch.manual_seed(0)
    matrix = torch.randn(16, 40) * torch.logspace(0, -1, 16)[:, None]
    u, _, v = torch.linalg.svd(matrix, full_matrices=False)
    assert_close(u.T @ orthogonalize(matrix, torch.float32) @ v.T, torch.eye(16), atol=0.35, rtol=0)
