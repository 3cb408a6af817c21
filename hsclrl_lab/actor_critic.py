"""Advantage actor-critic (A2C) with self-imitation, as parts for hsclrl.update.

They suit any environment, and the agent is still an hsclrl.Agent:

    hsclrl.train(build_agent(...), env, optimizer, settings, steps, update_fn=ActorCriticUpdater())
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import hsclrl
from hsclrl import AgentOutput, Losses, Rollout, State, layer_init
from hsclrl_lab.imitation import ImitationBuffer, SuccessBuffer

IMITATION_BATCH_SIZE = 48


def build_zero_layer(input_size: int, output_size: int) -> nn.Linear:
    """Its output is initially 0: a uniform policy, or no baseline."""
    layer = nn.Linear(input_size, output_size)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class StandardizedModel(hsclrl.LanguageModel):
    """L without the texts' common component, which makes a claim and its negation look alike."""

    def forward(self, tokens: Tensor) -> Tensor:
        t = super().forward(tokens)
        t = t - t.mean(0)
        return 0.2 * t / (t.square().mean(0) + 1e-12).sqrt()


class ActorCriticHead(nn.Module):
    """pi's head with a critic: s -> logits [B, A], and the expected return from s [B].

    With `soft_mask`, pi is multiplied by exp(-L_HSCL) of each action's claim.
    """

    def __init__(self, input_size: int, width: int, action_count: int, soft_mask: bool) -> None:
        super().__init__()
        self.hidden_layers = nn.Sequential(
            layer_init(nn.Linear(input_size, width)), nn.LayerNorm(width), nn.ReLU()
        )
        self.actor = build_zero_layer(width, action_count)
        self.critic = build_zero_layer(width, 1)
        self.soft_mask = soft_mask

    def forward(self, s: Tensor, state: State, action_losses: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.hidden_layers(s)
        return self.actor(hidden) - self.soft_mask * action_losses, self.critic(hidden)[:, 0]


def build_agent(
    statements: Sequence[str],
    claims: Sequence[tuple[str, str]],
    actions: int,
    size: int | tuple[int, int],
    patch: int,
    channels: int = 16,
    width: int = 256,
    tau: float = 0.1,
    *,
    soft_mask: bool = True,
    center_texts: bool = True,
) -> hsclrl.Agent:
    """Return an hsclrl.Agent with an ActorCriticHead. `center_texts` standardizes L."""
    head = ActorCriticHead(2 * width, width, actions, soft_mask)
    arguments = statements, claims, actions, size, patch, channels, width, tau
    model_type = StandardizedModel if center_texts else hsclrl.LanguageModel
    return hsclrl.Agent(*arguments, language_model_type=model_type, policy_head=head)


def compute_gae(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: float,
    gae_lambda: float,
) -> Tensor:
    """Generalized advantage estimation (GAE), from value(s) and value(s'): [N, B] each.

    delta_k = r_k + gamma * value(s'_k) - value(s_k), and the advantage is their sum, discounted
    by gamma * gae_lambda. A truncated episode bootstraps from value(s'); a terminated one does not.
    """
    deltas = rewards + gamma * next_values * ~terminated - values
    return hsclrl.discounted_returns(deltas, terminated | truncated, gamma * gae_lambda)


@torch.no_grad()
def predict_next_values(agent: Any, rollout: Rollout, values: Tensor) -> Tensor:
    """value(s') is the next step's value(s), but for the last step and truncations: [N, B]."""
    needs_bootstrap = rollout.truncated.to("cpu", copy=True)
    needs_bootstrap[-1] = True
    indices = needs_bootstrap.flatten().nonzero()[:, 0].to(values.device, non_blocking=True)
    next_states = hsclrl.flatten_states(rollout.next_states)
    output = agent({name: x.index_select(0, indices) for name, x in next_states.items()})
    return values.roll(-1, 0).flatten().index_copy(0, indices, output.values).view_as(values)


@dataclass(kw_only=True)
class ActorCriticConfig:
    gae_lambda: float = 0.7  # at 1, Monte Carlo returns; less bootstraps from the critic
    hscl_weight: float = 1.0  # weight of line 7 in the loss
    value_weight: float = 0.5  # weight of the value loss
    entropy_weight: float = 0.01  # weight of the entropy bonus
    barrier_weight: float = 0.0  # weight of the log barrier
    max_grad_norm: float = 0.5  # the gradient's norm is clipped to this
    imitation_weight: float = 0.0  # weight of the self-imitation loss
    imitation_threshold: float = 6.0  # the steps before a greater reward are imitated
    replayed_successes: int = 0  # of each claim, for line 7; states must have label_weights


class ActorCriticUpdater:
    """An `update_fn` for hsclrl.train: hsclrl.update, with GAE and further losses."""

    def __init__(self, config: ActorCriticConfig | None = None) -> None:
        self.config = config or ActorCriticConfig()
        self.imitation_buffer = ImitationBuffer(self.config.imitation_threshold)
        self.success_buffer = SuccessBuffer()
        self.loss_weights = {
            "hscl_loss": self.config.hscl_weight,
            "replay_loss": self.config.hscl_weight,
            "value_loss": self.config.value_weight,
            "entropy": -self.config.entropy_weight,
            "log_barrier": self.config.barrier_weight,
            "imitation_loss": self.config.imitation_weight,
        }

    def __call__(self, agent: Any, *args: Any) -> hsclrl.Log:
        log = hsclrl.update(
            agent,
            *args,
            advantage_fn=partial(self.estimate_advantages, agent),
            loss_fn=partial(self.compute_losses, agent),
            loss_weights=self.loss_weights,
            max_grad_norm=self.config.max_grad_norm,
        )
        return log | {"explained_variance": 1 - log["value_loss"]}

    def estimate_advantages(
        self, agent: Any, rollout: Rollout, settings: hsclrl.Settings, output: AgentOutput
    ) -> tuple[Tensor, Losses]:
        """Return the normalized advantages [N, B], and the loss that trains the critic."""
        values = output.values.view_as(rollout.rewards)
        baseline = values.detach()
        advantages = compute_gae(
            rollout.rewards,
            baseline,
            predict_next_values(agent, rollout, baseline),
            rollout.terminated.to(values.device, non_blocking=True),
            rollout.truncated.to(values.device, non_blocking=True),
            settings.gamma,
            self.config.gae_lambda,
        )
        returns = baseline + advantages
        # Relative to the returns' variance, so that value_weight suits any reward scale.
        value_loss = (values - returns).square().mean() / (returns.var(correction=0) + 1e-2)
        return hsclrl.normalize_advantages(advantages, baseline), {"value_loss": value_loss}

    def compute_losses(self, agent: Any, rollout: Rollout, output: AgentOutput) -> Losses:
        """The entropy, and on replayed steps, self-imitation's cross-entropy and line 7.

        The log barrier, -log pi of each action that claims nothing, keeps every one of them in use.
        Unlike the entropy's, its gradient does not vanish as a probability falls to 0.
        """
        policy = hsclrl.categorical(output.logits)
        losses = {"entropy": policy.entropy().mean()}
        if self.config.barrier_weight:
            losses["log_barrier"] = -policy.logits[:, : -output.claim_losses.shape[1]].mean()
        samples = []
        if self.config.imitation_weight:
            self.imitation_buffer.store_rollout(rollout)
        if len(self.imitation_buffer):
            samples.append(self.imitation_buffer.sample(IMITATION_BATCH_SIZE))
        imitated_rows = slice(IMITATION_BATCH_SIZE * len(samples))
        if self.config.replayed_successes:
            self.success_buffer.store_rollout(rollout)
            samples.append(self.success_buffer.sample(self.config.replayed_successes))
        if samples:
            steps = {name: torch.cat([sample[name] for sample in samples]) for name in samples[0]}
            log_probs, losses["replay_loss"], _ = agent.evaluate_actions(steps, steps["action"])
            losses["imitation_loss"] = -log_probs[imitated_rows].sum() / IMITATION_BATCH_SIZE
        return losses

    def state_dict(self) -> dict[str, Any]:
        return self.imitation_buffer.state_dict() | {"successes": vars(self.success_buffer)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.imitation_buffer.load_state_dict(state_dict)
        vars(self.success_buffer).update(state_dict["successes"])
