"""The actor-critic agent and its update."""

import math

import pytest
import torch
from helpers import needs_cuda
from pytest import approx
from torch import nn, tensor
from torch.testing import assert_close

import hsclrl
from hsclrl import AgentOutput, ColorEnv, Settings
from hsclrl_lab import actor_critic
from hsclrl_lab.actor_critic import ActorCriticConfig, ActorCriticUpdater, compute_gae
from test_hsclrl import CounterEnv, InPlaceCounterEnv


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def build_agent(**kwargs):
    arguments = ColorEnv.STATEMENTS, ColorEnv.CLAIMS, 7
    return actor_critic.build_agent(*arguments, size=3, patch=1, width=32, **kwargs)


class TabularAgent(nn.Module):
    """An agent for CounterEnv that takes action 0 of 2. Initially, its value of state x is x."""

    def __init__(self):
        super().__init__()
        self.logits = nn.Parameter(torch.zeros(100, 2))
        self.values = nn.Parameter(torch.arange(100.0))
        self.losses = nn.Parameter(torch.zeros(100))  # L_HSCL in each state

    def forward(self, state):
        x = state["x"]
        return AgentOutput(self.logits[x], self.losses[x, None], None, self.values[x])

    def act(self, state):
        return tensor([0]), tensor([0.0])

    def evaluate_actions(self, state, actions):
        output = self(state)
        log_probs = hsclrl.categorical(output.logits).log_prob(actions)
        return log_probs, self.losses[state["x"]].mean(), output


def train_tabular(env, steps=3, rollout=3, replay=0, agent=None, **changes):
    """After SGD at a learning rate of 1, the agent's tables hold the gradients."""
    agent = agent or TabularAgent()
    config = ActorCriticConfig(**{"gae_lambda": 1, "max_grad_norm": 1e9} | changes)
    settings = Settings(rollout=rollout, max_rollout=0, gamma=0.5, replay=replay)
    optimizer = torch.optim.SGD(agent.parameters(), lr=1)
    list(hsclrl.train(agent, env, optimizer, settings, steps, update_fn=ActorCriticUpdater(config)))
    return agent


def standardize(values):
    values = tensor(values)
    return (values - values.mean()) / values.std(correction=0)


def test_gae_interpolates_between_the_next_value_and_the_next_return():
    rewards, values, next_values = tensor([[1.0, 2, 3], [9, 4, 8], [4, 8, 6]])
    terminated = tensor([True, False, False])
    truncated = torch.zeros_like(terminated)
    advantages = compute_gae(rewards, values, next_values, terminated, truncated, 0.5, 0.25)
    last = 3 + 0.5 * 6
    assert (values + advantages).tolist() == [1, 2 + 0.5 * (0.75 * 8 + 0.25 * last), last]


@pytest.mark.parametrize(
    ("env", "returns"),
    [
        (CounterEnv(2), [1 + 1 / 2, 1, 1 + 11 / 2]),  # no bootstrap after a termination
        (InPlaceCounterEnv(2), [1 + 1 / 2, 1, 1 + 11 / 2]),
        (CounterEnv(2, truncate=True), [1 + 2 / 2, 1 + 2 / 2, 1 + 11 / 2]),  # value(2), not (10)
    ],
)
def test_actor_follows_the_advantage_and_critic_the_return(env, returns):
    agent = train_tabular(env)
    states = [0, 1, 10]
    advantages = [ret - value for ret, value in zip(returns, states, strict=True)]
    assert_close(agent.logits[states, 0], 0.5 * standardize(advantages) / 3)  # here 1 - pi(0) = 0.5
    # value_weight * 2 * error / 3, over the returns' variance
    expected = tensor(advantages) / 3 / (tensor(returns).var(correction=0) + 0.01)
    assert_close(agent.values[states] - tensor(states), expected)


def test_gae_lambda_0_gives_the_one_step_td_error():
    advantages = [1 + (x + 1) / 2 - x for x in (0, 1, 2, 3)]
    agent = train_tabular(CounterEnv(length=9), steps=4, rollout=4, gae_lambda=0)
    assert_close(agent.logits[:4, 0], 0.5 * standardize(advantages) / 4)


def test_hscl_weight_scales_line_7_on_the_rollout_or_on_replayed_steps():
    assert train_tabular(CounterEnv(9), hscl_weight=3).losses[:4].tolist() == [-1, -1, -1, 0]
    losses = train_tabular(CounterEnv(9), steps=6, replay=4000).losses[:6]
    assert losses.tolist() == approx([-1 / 2] * 3 + [-1 / 6] * 3, abs=0.04)


def test_entropy_bonus_ascends_the_entropy():
    agent = TabularAgent()
    logits = agent.logits.data[0].copy_(tensor([1.0, 0])).clone().requires_grad_()
    train_tabular(CounterEnv(9), steps=1, agent=agent, entropy_weight=0.5)  # the advantage is 0
    (gradient,) = torch.autograd.grad(hsclrl.categorical(logits).entropy(), logits)
    assert_close(agent.logits[0], logits + 0.5 * gradient)


def test_log_barrier_raises_an_unused_action_that_claims_nothing():
    agent = TabularAgent()
    agent.logits.data[0] = tensor([-30.0, 0])  # the entropy's gradient is about e^-30
    train_tabular(CounterEnv(9), steps=1, agent=agent, barrier_weight=0.5)
    assert agent.logits[0].tolist() == approx([-29.5, -0.5])


def test_gradient_norm_is_clipped():
    agents = train_tabular(CounterEnv(length=9), max_grad_norm=0.1), TabularAgent()
    after, before = (nn.utils.parameters_to_vector(agent.parameters()) for agent in agents)
    assert torch.dist(after, before).item() == approx(0.1, rel=1e-3)


def test_non_finite_loss_raises_before_the_weights_change():
    agent = TabularAgent()
    agent.losses.data[1] = math.nan
    with pytest.raises(FloatingPointError):
        train_tabular(CounterEnv(9), agent=agent)
    assert agent.logits.count_nonzero().item() == 0


def test_agent_is_hsclrls_with_a_critic_that_starts_at_0():
    agent = build_agent()
    assert type(agent) is hsclrl.Agent
    assert agent(ColorEnv().reset()).values.tolist() == [0] * 64


@pytest.mark.parametrize("soft_mask", [True, False])
def test_soft_mask_multiplies_the_policy_by_the_belief_in_each_claim(soft_mask):
    agent = build_agent(tau=0.2, soft_mask=soft_mask)
    logits = agent.policy_head.actor.bias.data = torch.randn(7)
    state = ColorEnv(num_envs=1).reset()
    expected_losses = tensor([0, *agent(state).claim_losses[0].tolist()])
    pi = logits.exp() * torch.exp(-expected_losses) ** soft_mask
    actions, losses = agent.act({name: x.expand(20_000, *x.shape[1:]) for name, x in state.items()})
    assert_close(actions.bincount(minlength=7) / 20_000, pi / pi.sum(), atol=0.015, rtol=0)
    assert_close(losses, expected_losses[actions], atol=1e-4, rtol=0)


def test_logits_neither_read_the_labels_nor_train_f():
    agent = build_agent()
    state = ColorEnv().reset()
    logits = agent(state).logits
    assert torch.equal(logits, agent(state | {"truth": ~state["truth"]}).logits)
    logits.sum().backward()
    assert agent.projection_head.weight.grad is None


def test_self_imitation_adds_a_cross_entropy():
    def train_once(imitation_weight):
        changes = {"imitation_weight": imitation_weight, "imitation_threshold": 0.5}
        return train_tabular(CounterEnv(length=1), steps=1, **changes)

    imitating = train_once(imitation_weight=0.2)
    assert imitating.logits[0].tolist() == approx([0.1, -0.1], abs=1e-6)  # (one_hot - pi) * 0.2
    assert_close(imitating.values, train_once(imitation_weight=0).values)


def train_on_colors(updater, steps, device="cpu", **kwargs):
    torch.manual_seed(0)
    agent = build_agent(**kwargs).to(device)
    optimizer = torch.optim.Adam(agent.parameters(), 3e-3)
    settings = Settings(rollout=2, max_rollout=0, gamma=0.5, beta=0.8)
    env = ColorEnv(128, device)
    return agent, list(hsclrl.train(agent, env, optimizer, settings, steps, update_fn=updater))


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("soft_mask", [True, False])
def test_agent_learns_the_demo(soft_mask, device):
    agent, _ = train_on_colors(ActorCriticUpdater(), 800, device, soft_mask=soft_mask)
    metrics = hsclrl.evaluate_agent(agent, ColorEnv(500, device))
    assert metrics["hallucination_rate"] < 0.1
    assert metrics["recall"] > 0.6
