"""Our additions to Algorithm 1 that suit any environment, numbered as in docs/method.md.

Advantage actor-critic (A2C) replaces REINFORCE. It runs in the paper's loop:

    hsclrl.train(build_agent(...), env, optimizer, settings, steps, update_fn=ActorCriticUpdater())
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Categorical

import hsclrl
from hsclrl import State, hscl_loss
from hsclrl_lab.imitation import ImitationBuffer
from hsclrl_lab.parallel import ThreadPool, run_data_parallel

IMITATION_BATCH_SIZE = 64
ORACLE_LOSS = 20.0  # stands in for L_HSCL of a claim that the labels say is false


def build_zero_init_head(width: int, output_size: int) -> nn.Sequential:
    """[B, W] -> [B, output_size], initially 0: a uniform policy, or no baseline."""
    layer = nn.Linear(width, output_size)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return nn.Sequential(nn.ReLU(), layer)


class CaptionSum(nn.Module):
    """The sum of the embeddings [S, W] of the statements that hold [B, S] -> [B, W]."""

    def forward(self, caption: Tensor, statements: Tensor) -> Tensor:
        return caption.float() @ statements


class PolicyHead(nn.Sequential):
    """11. Soft action masking: pi is multiplied by exp(-L_HSCL) of each action's claim."""

    def __init__(self, width: int, action_count: int, soft_mask: bool = True) -> None:
        super().__init__(*build_zero_init_head(width, action_count))
        self.action_count = action_count
        self.soft_mask = soft_mask

    def forward(self, s: Tensor, state: State, action_losses: Tensor) -> Tensor:  # type: ignore[override]
        logits = super().forward(s)  # [B, A]
        return logits - action_losses if self.soft_mask else logits


class ActorCriticOutput(NamedTuple):
    logits: Tensor  # of pi(. | s), [B, A]
    values: Tensor  # the critic's, [B]
    v_proj: Tensor  # v', [B, 1, W]
    action_losses: Tensor  # L_HSCL of each action's claim, detached, [B, A]


class ActorCriticAgent(nn.Module):
    """V, L, F, pi and a critic. States and claims are as for hsclrl.Agent.

    visual_encoder     images -> [B, W]
    language_model     tokens -> [texts, W], with a `tokenize` method
    caption_encoder    caption [B, S] and statement embeddings [S, W] -> [B, W]
    policy_head        s, state and action losses -> logits, with an `action_count` attribute
    feature_extractor  optional: state -> the state that the parts above read
    """

    def __init__(
        self,
        statements: Sequence[str],
        claims: Sequence[tuple[str, str]],
        visual_encoder: nn.Module,
        language_model: Any,
        caption_encoder: nn.Module,
        policy_head: Any,
        width: int,
        tau: float = 0.1,
        *,
        feature_extractor: nn.Module | None = None,
        center_texts: bool = True,
        project_state: bool = True,
        oracle_losses: bool = False,
        compute_dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        texts = hsclrl.list_texts(statements, claims, policy_head.action_count)
        self.feature_extractor = feature_extractor or nn.Identity()
        self.visual_encoder = visual_encoder
        self.language_model = language_model
        self.caption_encoder = caption_encoder
        self.block = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width)
        )
        self.norm = nn.LayerNorm(width)
        self.projection_head = hsclrl.ProjectionHead(width, width)
        self.policy_head = policy_head
        self.value_head = build_zero_init_head(width, 1)
        self.tokens = nn.Buffer(language_model.tokenize(texts))
        self.split_sizes = [len(statements), len(claims), len(claims)]
        self.tau = tau
        self.center_texts = center_texts
        self.project_state = project_state
        self.oracle_losses = oracle_losses  # an ablation: act on the labels, not on L_HSCL
        self.compute_dtype = compute_dtype

    def autocast(self) -> torch.autocast:
        enabled = self.compute_dtype == torch.bfloat16
        return torch.autocast(self.tokens.device.type, torch.bfloat16, enabled)

    def encode_texts(self) -> Tensor:
        """Lines 3 and 4: L of the statements, the claims and their negations, [S + 2 K, W].

        14. Standardizing removes the texts' common component, which would dominate a caption's sum.
        """
        with self.autocast():
            t = self.language_model(self.tokens).float()
        if not self.center_texts:
            return t
        t = t - t.mean(0)
        variance = t.square().sum(0) / (len(t) - 1)  # as t.var(0), but faster
        return 0.2 * t / (variance + 1e-12).sqrt()

    def encode_state(self, state: State, texts: Tensor) -> tuple[State, Tensor, Tensor]:
        """Lines 2 and 8: the features, v, and s = v + the caption, through a residual block."""
        with self.autocast():
            features = self.feature_extractor(state)
            v = self.visual_encoder(features["image"])  # [B, W]
            s = v + self.caption_encoder(features["caption"], texts[: self.split_sizes[0]])
            s = self.norm(s + self.block(s))
        return features, v.float(), s.float()

    def forward(self, state: State, texts: Tensor | None = None) -> ActorCriticOutput:
        """Lines 2-8. `texts` is the result of `encode_texts`, if the caller has it already."""
        if texts is None:
            texts = self.encode_texts()
        _, t, t_h = texts.split(self.split_sizes)
        features, v, s = self.encode_state(state, texts)
        # 13. F reads s and not v alone, since a claim may depend on the caption.
        v_proj = self.projection_head(s if self.project_state else v)[:, None]
        if self.oracle_losses:
            claim_losses = ORACLE_LOSS * state["truth"].logical_not()
        else:
            claim_losses = hscl_loss(v_proj.detach(), t.detach(), t_h.detach(), self.tau)
        action_losses = hsclrl.compute_action_losses(claim_losses, self.policy_head.action_count)
        logits = self.policy_head(s, features, action_losses)
        return ActorCriticOutput(logits, self.value_head(s)[:, 0], v_proj, action_losses)

    @torch.no_grad()
    def act(self, state: State, texts: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Line 11: return the actions [B], and L_HSCL of each one's claim [B]."""
        output = self(state, texts)
        actions = sample_actions(output.logits)
        return actions, output.action_losses.gather(1, actions[:, None])[:, 0]

    @torch.no_grad()
    def predict_values(self, state: State, texts: Tensor) -> Tensor:
        """9. The critic: the expected return from each state, [B]."""
        _, _, s = self.encode_state(state, texts)
        return self.value_head(s)[:, 0]


def sample_actions(logits: Tensor) -> Tensor:
    """The Gumbel-max trick, as torch.multinomial does it, without its checks: [B, A] -> [B]."""
    return (logits.softmax(-1) / torch.empty_like(logits).exponential_()).argmax(-1)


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
    project_state: bool = True,
) -> ActorCriticAgent:
    """Return an ActorCriticAgent with the paper's V and L, from the arguments of hsclrl.Agent."""
    return ActorCriticAgent(
        statements,
        claims,
        hsclrl.VisualEncoder(size, patch, channels, width),
        hsclrl.LanguageModel(hsclrl.list_texts(statements, claims, actions), width),
        CaptionSum(),
        PolicyHead(width, actions, soft_mask),
        width,
        tau,
        center_texts=center_texts,
        project_state=project_state,
    )


def compute_gae(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: float,
    gae_lambda: float,
) -> Tensor:
    """9. Generalized advantage estimation (GAE), from value(s) and value(s'): [N, B] each.

    delta_k = r_k + gamma * value(s'_k) - value(s_k), and the advantage is their sum, discounted
    by gamma * gae_lambda. A truncated episode bootstraps from value(s'); a terminated one does not.
    """
    deltas = rewards + gamma * next_values * ~terminated - values
    return hsclrl.discounted_returns(deltas, terminated | truncated, gamma * gae_lambda)


def compute_class_weights(labels: Tensor) -> Tensor:
    """10. 1 / sqrt(the frequency of each positive label in the batch): [B, K] -> [K]."""
    return (labels.float().mean(0) + 1e-3).rsqrt()


@dataclass(kw_only=True)
class ActorCriticConfig:
    gae_lambda: float = 0.7  # 1 gives Monte Carlo returns; less bootstraps from the critic
    hscl_weight: float = 1.0  # weight of line 7 in the loss
    value_weight: float = 0.5  # weight of the value loss
    entropy_weight: float = 0.01  # weight of the entropy bonus
    max_grad_norm: float = 0.5  # the gradient's norm is clipped to this
    imitation_weight: float = 0.0  # 12. weight of the self-imitation loss
    imitation_threshold: float = 6.0  # the steps before a greater reward are imitated
    random_negatives: bool = False  # an ablation: T_h is the false text of a random pair


class Batch(NamedTuple):
    """Stored steps, followed by IMITATION_BATCH_SIZE steps to imitate if there are any."""

    states: State
    actions: Tensor
    negative_indices: Tensor | None  # for each claim, the pair that supplies its T_h, [K]


class Rollout(NamedTuple):
    """The inputs of GAE."""

    rewards: Tensor  # [N, B]
    terminated: Tensor  # [N, B]
    truncated: Tensor  # [N, B]
    bootstrap_indices: Tensor  # into [N * B]: the last time step, and every truncation
    bootstrap_states: State  # s' at those indices


class ActorCriticUpdater:
    """An `update_fn` for hsclrl.train: one gradient step of A2C and of line 7.

    On a CPU, `pool` computes two halves of the batch in parallel.
    """

    def __init__(
        self, config: ActorCriticConfig | None = None, pool: ThreadPool | None = None
    ) -> None:
        self.config = config or ActorCriticConfig()
        self.pool = pool
        self.submit_job = (pool or ThreadPool()).submit_job
        self.imitation_buffer = ImitationBuffer(self.config.imitation_threshold)

    def __call__(
        self,
        agent: ActorCriticAgent,
        optimizer: torch.optim.Optimizer,
        settings: hsclrl.Settings,
        buffer: hsclrl.ReplayBuffer,
        n: int,
    ) -> hsclrl.Log:
        get_texts = self.submit_job(agent.encode_texts)
        states, actions, rewards, next_states, terminated, truncated = buffer.newest(n)
        if self.config.imitation_weight:
            steps = states | {"action": actions}
            self.imitation_buffer.store_trajectories(steps, rewards, terminated | truncated)
        rollout = build_rollout(rewards, next_states, terminated, truncated)
        batch = self.build_batch(states, actions)
        replay_batch = None
        if settings.replay:
            replay_batch = self.build_batch(*buffer.sample(settings.replay)[:2])

        loss, metrics = self.compute_loss(
            agent, get_texts(), settings.gamma, rollout, batch, replay_batch
        )
        hsclrl.descend(loss, optimizer, self.config.max_grad_norm)
        return dict(zip(metrics, torch.stack(list(metrics.values())).tolist(), strict=True))

    def build_batch(self, states: State, actions: Tensor) -> Batch:
        """Flatten [N, B, ...], and append the steps to imitate: a second pass would be slower."""
        steps = hsclrl.flatten_states(states | {"action": actions})
        if len(self.imitation_buffer):
            sample = self.imitation_buffer.sample(IMITATION_BATCH_SIZE)
            steps = {name: torch.cat([x, sample[name]]) for name, x in steps.items()}
        negative_indices = None
        if self.config.random_negatives:
            negative_indices = torch.randperm(steps["truth"].shape[1], device=actions.device)
        actions = steps.pop("action")
        return Batch(steps, actions, negative_indices)

    def compute_loss(
        self,
        agent: ActorCriticAgent,
        texts: Tensor,
        gamma: float,
        rollout: Rollout,
        batch: Batch,
        replay_batch: Batch | None,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the loss, and the metrics to log. It never synchronizes with the device."""
        config = self.config
        rollout_size = rollout.rewards.numel()
        output = self.run_agent(agent, batch.states, texts)
        get_bootstrap_values = self.submit_job(
            agent.predict_values, rollout.bootstrap_states, texts
        )
        if replay_batch is None:
            contrastive_loss = self.compute_contrastive_loss(agent, batch, output.v_proj, texts)
        else:
            v_proj = self.run_agent(agent, replay_batch.states, texts).v_proj
            contrastive_loss = self.compute_contrastive_loss(agent, replay_batch, v_proj, texts)
        policy = Categorical(logits=output.logits, validate_args=False)
        log_probs = policy.log_prob(batch.actions)
        entropy = policy.entropy().mean()

        # value(s') is the next step's value(s), except at the bootstrap indices.
        values = output.values[:rollout_size].view_as(rollout.rewards)  # [N, B]
        baseline = values.detach()
        next_values = baseline.roll(-1, 0)
        next_values.view(-1).index_copy_(0, rollout.bootstrap_indices, get_bootstrap_values())
        advantages = compute_gae(
            rollout.rewards,
            baseline,
            next_values,
            rollout.terminated,
            rollout.truncated,
            gamma,
            config.gae_lambda,
        )
        returns = baseline + advantages
        # Relative to the returns' variance, so that value_weight suits any reward scale.
        value_loss = (values - returns).square().mean() / (returns.var(correction=0) + 1e-2)
        advantages = hsclrl.normalize_advantages(advantages, baseline).flatten()

        loss = (
            hsclrl.reinforce_loss(log_probs[:rollout_size], advantages)
            + config.hscl_weight * contrastive_loss
            + config.value_weight * value_loss
            - config.entropy_weight * entropy
            + self.compute_auxiliary_loss(output, log_probs, rollout_size)
        )
        return loss, {
            "reward": rollout.rewards.mean(),
            "hscl_loss": contrastive_loss,
            "entropy": entropy,
            "explained_variance": 1 - value_loss,
        }

    def run_agent(self, agent: ActorCriticAgent, states: State, texts: Tensor) -> ActorCriticOutput:
        if self.pool is None or not texts.is_cpu:
            return agent(states, texts)
        # L's gradient flows through `texts`, once and not once a half.
        inputs = [x for name, x in agent.named_parameters() if "language_model" not in name]
        outputs = run_data_parallel(self.pool, lambda x: agent(x, texts), states, [texts, *inputs])
        return ActorCriticOutput(*outputs)

    def compute_contrastive_loss(
        self, agent: ActorCriticAgent, batch: Batch, v_proj: Tensor, texts: Tensor
    ) -> Tensor:
        """Line 7 on the labels. 10. A true claim has more weight if it is rare."""
        _, t, t_h = texts.split(agent.split_sizes)
        truth = batch.states["truth"].bool()
        if batch.negative_indices is None:
            claim_losses = hscl_loss(v_proj, t, t_h, agent.tau)
            negation_losses = hscl_loss(v_proj, t_h, t, agent.tau)
        else:  # both cases for the whole batch: faster than gathering an embedding per sample
            other = batch.negative_indices
            claim_losses, negation_losses = (
                torch.where(
                    truth[:, other],
                    hscl_loss(v_proj, positive, t_h[other], agent.tau),
                    hscl_loss(v_proj, positive, t[other], agent.tau),
                )
                for positive in (t, t_h)
            )
        losses = hsclrl.compute_label_losses(claim_losses, negation_losses, batch.states["truth"])
        return (losses * torch.where(truth, self.compute_label_weights(truth, losses), 1)).mean()

    def compute_label_weights(self, truth: Tensor, losses: Tensor) -> Tensor:
        return compute_class_weights(truth)

    def compute_auxiliary_loss(
        self, output: ActorCriticOutput, log_probs: Tensor, rollout_size: int
    ) -> Tensor:
        """12. Self-imitation: the cross-entropy of the steps that follow the rollout's."""
        return -self.config.imitation_weight * log_probs[rollout_size:].sum() / IMITATION_BATCH_SIZE

    def state_dict(self) -> dict[str, Any]:
        return self.imitation_buffer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.imitation_buffer.load_state_dict(state_dict)


def build_rollout(
    rewards: Tensor, next_states: State, terminated: Tensor, truncated: Tensor
) -> Rollout:
    """`terminated` and `truncated` may be on the CPU, which spares a synchronization."""
    needs_bootstrap = truncated.to("cpu", copy=True)
    needs_bootstrap[-1] = True
    indices = needs_bootstrap.flatten().nonzero()[:, 0].to(rewards.device, non_blocking=True)
    next_states = hsclrl.flatten_states(next_states)
    return Rollout(
        rewards,
        terminated.to(rewards.device, non_blocking=True),
        truncated.to(rewards.device, non_blocking=True),
        indices,
        {name: x.index_select(0, indices) for name, x in next_states.items()},
    )
