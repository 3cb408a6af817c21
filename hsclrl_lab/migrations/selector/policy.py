"""Select: pi scores each candidate from the verifier's and the generator's evidence."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from hsclrl import State
from hsclrl_lab.migrations.selector.candidates import ACTION_COUNT, KEEP, NEUTRAL_LOSS, SKIP, Step

# The inputs of pi, from candidates.py. Stored weights depend on this order.
PROBABILITIES = """belief likelihood presence premise_belief premise_likelihood premise_presence
sentence_belief mean_token least_token all_tokens sample_agreement brief_agreement length
new_objects draft_least_token draft_sample_agreement draft_length""".split()
FLAGS = """is_denial is_draft is_brief is_first is_one_sentence is_counting has_objects has_premise
says_yes says_no abstains""".split()
FEATURES = PROBABILITIES + FLAGS
HIDDEN_WIDTH = 32


def stack_steps(steps: Sequence[Step]) -> State:
    """Return features [steps, A, features], losses [steps, A] and action_mask [steps, A]."""
    features = torch.zeros(len(steps), ACTION_COUNT, len(FEATURES))
    losses = torch.zeros(len(steps), ACTION_COUNT)
    for index, step in enumerate(steps):
        rows = [[float(candidate.features[name]) for name in FEATURES] for candidate in step[KEEP:]]
        features[index, KEEP : len(step)] = torch.tensor(rows)
        losses[index, : len(step)] = torch.tensor([candidate.loss for candidate in step])
    probabilities = features[..., : len(PROBABILITIES)]
    probabilities.copy_(probabilities.logit(eps=0.005) / 2)
    action_mask = torch.arange(ACTION_COUNT) < torch.tensor([[len(step)] for step in steps])
    return {"features": features, "losses": losses, "action_mask": action_mask}


def build_policy_head() -> nn.Module:
    return nn.Sequential(
        nn.Linear(len(FEATURES) + 1, HIDDEN_WIDTH), nn.ReLU(), nn.Linear(HIDDEN_WIDTH, 2)
    )


def compute_logits(policy_head: nn.Module | None, state: State, price: float) -> Tensor:
    """Return pi's logits, [steps, A]. Without a head it keeps what the verifier accepts."""
    features = state["features"]
    if policy_head:
        log_price = torch.full((*features.shape[:2], 1), price).log()
        logits = policy_head(torch.cat([features, log_price], -1))[..., 0]
    else:
        is_draft = features[..., FEATURES.index("is_draft")] > 0
        logits = torch.where((state["losses"] < NEUTRAL_LOSS) & is_draft, 1.0, -1.0)
    logits[:, SKIP] = 0
    return logits.masked_fill(~state["action_mask"], -torch.inf)
