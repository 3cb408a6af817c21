"""One test for each exercise. It checks what the paper and the docstring ask, and nothing else.

An exercise may call earlier ones, and its test never calls a later one.
"""

import math

import torch
from pytest import approx
from torch import Tensor, tensor

import hsclrl


def normalize_gradient(x: Tensor | None) -> list[float]:
    assert x is not None and x.any(), "there is no gradient"
    return (x / x.norm()).flatten().tolist()


def test_exercise_1_cosine_similarity() -> None:
    a = tensor([[3.0, 4], [1, 0], [1, 1]])
    b = tensor([[8.0, 6], [0, 5], [-2, -2]])
    assert hsclrl.cosine_similarity(a, b).tolist() == approx([24 / 25, 0, -1], abs=1e-5)
    pairs = hsclrl.cosine_similarity(a[:2, None], b)
    assert pairs.shape == (2, 3), "[2, 1, W] and [3, W] must broadcast to [2, 3]"
    assert pairs[1].tolist() == approx([0.8, 0, -(0.5**0.5)], abs=1e-5)
    a.requires_grad_()
    hsclrl.cosine_similarity(a, b)[1].backward()
    assert normalize_gradient(a.grad) == approx([0, 0, 0, 1, 0, 0], abs=1e-5)


def test_exercise_2_hscl_loss() -> None:
    v_proj = tensor([[2.0, 0], [0, 3]], requires_grad=True)
    t = tensor([[3.0, 4], [3, 4]], requires_grad=True)  # similarities 0.6 and 0.8
    t_h = tensor([[0.0, 5], [0, 5]], requires_grad=True)  # similarities 0 and 1
    for tau in (0.1, 2):
        expected = [
            -math.log(math.exp(a / tau) / (math.exp(a / tau) + math.exp(b / tau)))
            for a, b in ((0.6, 0), (0.8, 1))
        ]
        assert hsclrl.hscl_loss(v_proj, t, t_h, tau).tolist() == approx(expected, abs=1e-5)
    assert hsclrl.hscl_loss(v_proj[:, None], t[:1], t_h[:1], 1).shape == (2, 1)
    loss = hsclrl.hscl_loss(v_proj, t, t_h, 1e-3)
    assert loss.tolist() == approx([0, 200], abs=1e-2), "the loss must not overflow at a small tau"
    hsclrl.hscl_loss(v_proj, t, t_h, 1).sum().backward()
    assert all(map(normalize_gradient, (v_proj.grad, t.grad, t_h.grad)))


def test_exercise_3_hscl_reward() -> None:
    loss = tensor([0.5, 2])
    assert hsclrl.hscl_reward(loss, torch.zeros(2), 1).tolist() == [-0.5, -2]
    assert hsclrl.hscl_reward(loss, tensor([1.0, 3]), 0.25).tolist() == [0.875, 2.5]


def test_exercise_4_discounted_returns() -> None:
    rewards = tensor([[1.0, 1], [2, 2], [4, 4]])  # a column for each environment
    dones = tensor([[False, False], [False, True], [False, False]])
    assert hsclrl.discounted_returns(rewards, dones, 0.5).tolist() == [[3, 2], [4, 2], [4, 4]]
    assert rewards.tolist() == [[1, 1], [2, 2], [4, 4]], "rewards must not be modified"
    assert hsclrl.discounted_returns(rewards, dones, 0.25)[0].tolist() == [1.75, 1.5]


def test_exercise_5_reinforce_loss() -> None:
    log_probs = tensor([[-1.0, -2], [-3, -1]], requires_grad=True)
    returns = tensor([[1.0, 2], [-2, 4]], requires_grad=True)
    hsclrl.reinforce_loss(log_probs, returns).backward()
    assert normalize_gradient(log_probs.grad) == approx([-0.2, -0.4, 0.4, -0.8])
    loss = hsclrl.reinforce_loss(log_probs, returns).item()
    assert loss == approx(0.75), "take the mean: a sum would outweigh line 7 in `update`"
    assert returns.grad is None, "the returns are constants to the policy gradient"


class TabularAgent(torch.nn.Module):
    """Its parameters are log pi(a | s) and L_HSCL in each state, so they record the gradients."""

    def __init__(self) -> None:
        super().__init__()
        self.log_probs = torch.nn.Parameter(torch.zeros(12, 2))
        self.losses = torch.nn.Parameter(torch.ones(12))

    def evaluate_actions(self, state: hsclrl.State, actions: Tensor) -> tuple[Tensor, Tensor]:
        return self.log_probs[state["x"], actions], self.losses[state["x"]].mean()


def test_exercise_6_update() -> None:
    # Two environments, in states 2 k and 2 k + 1 on step k. The newest three steps are the rollout.
    buffer = hsclrl.ReplayBuffer(capacity=10)
    actions = tensor([0, 1])
    for k in range(5):
        x = tensor([2 * k, 2 * k + 1])
        terminated = tensor([k == 2, False])
        truncated = tensor([False, k == 3])
        buffer.add({"x": x}, actions, tensor([1.0, 2]), {"x": x + 2}, terminated, truncated)
    agent = TabularAgent()
    for parameter in agent.parameters():
        parameter.grad = torch.ones_like(parameter)  # as an earlier update leaves it
    optimizer = torch.optim.SGD(agent.parameters(), lr=1)
    settings = hsclrl.Settings(gamma=0.5, normalize_returns=False)
    log = hsclrl.update(agent, optimizer, settings, buffer, 3)  # type: ignore[arg-type]

    returns = torch.zeros(12, 2)
    returns[range(4, 10), actions.repeat(3)] = tensor([1, 3, 1.5, 2, 1, 2])
    assert normalize_gradient(agent.log_probs) == approx(normalize_gradient(returns), abs=1e-5)
    is_trained = (agent.losses < 1).tolist()
    assert is_trained == [4 <= x < 10 for x in range(12)], "line 7 must be minimized too"
    step_sizes = agent.log_probs[4, 0].item(), 1 - agent.losses[4].item()
    assert step_sizes == approx((1 / 6, 1 / 6)), "each term is a mean over the rollout's 6 steps"
    assert (log["reward"], log["hscl_loss"]) == approx((1.5, 1))
