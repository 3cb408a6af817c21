"""The caption agent's update: the actor-critic's, with the steps to imitate in the same batch."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import hsclrl
from hsclrl import Losses, Rollout, State, hscl_loss
from hsclrl_lab.actor_critic import ActorCriticConfig, ActorCriticUpdater
from hsclrl_lab.game.caption.agent import CaptionAgent, CaptionOutput
from hsclrl_lab.game.caption.parallel import run_data_parallel
from hsclrl_lab.game.engine.threads import ThreadPool

IMITATION_BATCH_SIZE = 64


def compute_class_weights(labels: Tensor) -> Tensor:
    """Return 1 / sqrt(the frequency of each positive label in the batch): [B, K] -> [K]."""
    return (labels.float().mean(0) + 1e-3).rsqrt()


class CaptionUpdater(ActorCriticUpdater):
    """On a CPU, `pool` computes two halves of the batch in parallel.

    With `random_negatives`, T_h is the false text of a random pair.
    """

    def __init__(self, config: ActorCriticConfig, pool: ThreadPool, random_negatives: bool) -> None:
        super().__init__(config)
        self.pool = pool
        self.random_negatives = random_negatives

    def __call__(
        self,
        agent: CaptionAgent,
        optimizer: torch.optim.Optimizer,
        settings: hsclrl.Settings,
        buffer: hsclrl.ReplayBuffer,
        n: int,
    ) -> hsclrl.Log:
        agent.cached_texts = None
        get_texts = self.pool.submit_job(agent.encode_texts)
        if self.config.imitation_weight:
            self.imitation_buffer.store_rollout(Rollout(*buffer.newest(n)))
        evaluator = BatchEvaluator(agent, get_texts(), self)
        return super().__call__(evaluator, optimizer, settings, buffer, n)

    def compute_losses(self, agent: Any, rollout: Rollout, output: Any) -> Losses:
        """The rows of `output` that follow the rollout's are the steps to imitate."""
        policy = hsclrl.categorical(output.logits)
        log_probs = policy.log_prob(agent.actions)[rollout.actions.numel() :]
        imitation_loss = -log_probs.sum() / IMITATION_BATCH_SIZE
        return {"entropy": policy.entropy().mean(), "imitation_loss": imitation_loss}

    def compute_contrastive_loss(
        self, agent: CaptionAgent, truth: Tensor, v_proj: Tensor, texts: Tensor
    ) -> Tensor:
        """Line 7 on the labels. A true claim has more weight if it is rare."""
        _, t, t_h = texts.split(agent.split_sizes)
        if self.random_negatives:  # both cases for the whole batch: faster than gathering
            other = torch.randperm(truth.shape[1], device=truth.device)
            claim_losses, negation_losses = (
                torch.where(
                    truth[:, other],
                    hscl_loss(v_proj, positive, t_h[other], agent.tau),
                    hscl_loss(v_proj, positive, t[other], agent.tau),
                )
                for positive in (t, t_h)
            )
        else:
            claim_losses = hscl_loss(v_proj, t, t_h, agent.tau)
            negation_losses = hscl_loss(v_proj, t_h, t, agent.tau)
        return self.average_losses(
            hsclrl.compute_label_losses(claim_losses, negation_losses, truth), truth
        )

    def average_losses(self, losses: Tensor, truth: Tensor) -> Tensor:
        return (losses * torch.where(truth, compute_class_weights(truth), 1)).mean()


@dataclass
class BatchEvaluator:
    """The agent as hsclrl.update sees it during one update, in which L runs only once."""

    agent: CaptionAgent
    texts: Tensor
    updater: CaptionUpdater
    actions: Any = None  # of the first batch, which is the rollout's

    def __call__(self, states: State) -> CaptionOutput:
        return self.agent(states, self.texts)

    def evaluate_actions(self, states: State, actions: Tensor) -> tuple:
        """Append the steps to imitate, as a second pass would be slower."""
        steps = states | {"action": actions}
        if len(self.updater.imitation_buffer):
            sample = self.updater.imitation_buffer.sample(IMITATION_BATCH_SIZE)
            steps = {name: torch.cat([x, sample[name]]) for name, x in steps.items()}
        all_actions = steps.pop("action")
        if self.actions is None:
            self.actions = all_actions
        output = self.run_agent(steps)
        loss = self.updater.compute_contrastive_loss(
            self.agent, steps["truth"], output.v_proj, self.texts
        )
        rows = slice(len(actions))
        log_probs = hsclrl.categorical(output.logits[rows]).log_prob(actions)
        return log_probs, loss, output._replace(values=output.values[rows])

    def run_agent(self, states: State) -> CaptionOutput:
        if not self.texts.is_cpu:
            return self(states)
        # L's gradient flows through `texts`, once and not once a half.
        inputs = [x for name, x in self.agent.named_parameters() if "language_model" not in name]
        return CaptionOutput(
            *run_data_parallel(self.updater.pool, self, states, [self.texts, *inputs])
        )
