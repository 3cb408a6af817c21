"""The buffers of rare steps, against plain lists."""

import pytest
import torch

from hsclrl import Rollout
from hsclrl_lab import imitation
from hsclrl_lab.imitation import HORIZON, ImitationBuffer, RingBuffer, SuccessBuffer


def test_ring_buffer_keeps_the_newest_rows_in_order():
    torch.manual_seed(0)
    buffer = RingBuffer(capacity=7)
    expected = []
    for row_count in torch.randint(12, (50,)).tolist():
        rows = torch.rand(row_count)
        buffer.extend({"x": rows})
        expected = (expected + rows.tolist())[-7:]
        assert buffer.gather(torch.arange(len(buffer)))["x"].tolist() == expected


@pytest.mark.parametrize("rollout", [1, 8, 70])
@pytest.mark.parametrize("capacity", [50, 5000])
def test_buffer_keeps_the_steps_before_a_success_in_the_same_episode(
    rollout, capacity, monkeypatch
):
    monkeypatch.setattr(imitation, "CAPACITY", capacity)
    torch.manual_seed(0)
    step_ids = torch.arange(560 * 3).view(560, 3)
    rewards = torch.randint(-40, 8, (560, 3)).float()
    dones = torch.rand(560, 3) < 0.03

    expected = []
    episodes = [[], [], []]
    for k, env_index in torch.cartesian_prod(torch.arange(560), torch.arange(3)).tolist():
        episodes[env_index].append(step_ids[k, env_index].item())
        if rewards[k, env_index] > 6:
            expected += reversed(episodes[env_index][-HORIZON:])
        if dones[k, env_index]:
            episodes[env_index] = []

    buffer = ImitationBuffer(threshold=6)
    for start in range(0, 560, rollout):
        steps = slice(start, start + rollout)
        ids = step_ids[steps]
        buffer.store_rollout(Rollout({"id": ids}, ids, rewards[steps], {}, *2 * [dones[steps]]))
        if start == 280:
            state_dict = buffer.state_dict()
            buffer = ImitationBuffer(threshold=6)
            buffer.load_state_dict(state_dict)
    assert buffer.state_dict()["steps"]["id"].tolist() == expected[-capacity:]
    assert set(buffer.sample(20_000)["id"].tolist()) == set(expected[-capacity:])


def test_success_buffer_samples_the_newest_successes_of_each_claim(monkeypatch):
    monkeypatch.setattr(imitation, "SUCCESS_CAPACITY", 5)
    torch.manual_seed(0)
    buffer = SuccessBuffer()
    expected = [[], [], []]
    for step_id in range(1, 40):
        truth = torch.zeros(2, 3, 3, dtype=torch.bool)
        truth[1, 2] = torch.rand(3) < torch.tensor([0.7, 0.1, 0])
        ids = torch.tensor([[-1, -1, -1], [-1, -1, step_id]])
        buffer.store_rollout(Rollout({"truth": truth}, ids, None, {}, None, None))
        for claim in truth[1, 2].nonzero():
            expected[claim].append(step_id)
        sampled = [set(row) for row in buffer.sample(200)["action"].view(3, -1).tolist()]
        assert sampled == [set(ids[-4:]) or {0} for ids in expected]
