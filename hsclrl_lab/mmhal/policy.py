"""Select: pi scores each candidate from the verifier's and the generator's evidence."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

import hsclrl
from hsclrl import State
from hsclrl_lab.mmhal.candidates import ACTION_COUNT, KEEP, NEUTRAL_LOSS, SKIP, Step
from hsclrl_lab.mmhal.verifier import Verifier

# The inputs of pi, from candidates.py. Stored weights depend on this order.
PROBABILITIES = """belief likelihood presence premise_belief premise_likelihood premise_presence
sentence_belief mean_token least_token all_tokens sample_agreement brief_agreement length
new_objects draft_least_token draft_sample_agreement draft_length""".split()
FLAGS = """is_denial is_draft is_brief is_first is_one_sentence is_counting has_objects has_premise
says_yes says_no abstains""".split()
FEATURES = PROBABILITIES + FLAGS
HIDDEN_WIDTH = 32
# With this entropy bonus the optimal logits are Q / ENTROPY_WEIGHT. Without one, pi saturates on
# keeping the draft before it learns the exceptions.
ENTROPY_WEIGHT = 0.1


def stack_steps(steps: Sequence[Step]) -> State:
    """Return features [steps, A, features], losses [steps, A] and action_mask [steps, A]."""
    features = torch.zeros(len(steps), ACTION_COUNT, len(FEATURES))
    losses = torch.zeros(len(steps), ACTION_COUNT)
    for index, step in enumerate(steps):
        rows = [[float(x.features[name]) for name in FEATURES] for x in step[KEEP:]]
        features[index, KEEP : len(step)] = torch.tensor(rows)
        losses[index, : len(step)] = torch.tensor([candidate.loss for candidate in step])
    probabilities = features[..., : len(PROBABILITIES)]
    probabilities.copy_(probabilities.logit(eps=0.005) / 2)
    action_mask = torch.arange(ACTION_COUNT) < torch.tensor([[len(step)] for step in steps])
    return {"features": features, "losses": losses, "action_mask": action_mask}


class Agent(nn.Module):
    """F and pi. A state is from `stack_steps`, with a "price" [B].

    F is trained first, on other photos, so pi trains on losses like those of a new photo.
    """

    def __init__(self, verifier: Verifier, reinforce: bool) -> None:
        super().__init__()
        self.verifier = verifier
        self.reinforce = reinforce
        self.policy_head = nn.Sequential(
            nn.Linear(len(FEATURES) + 1, HIDDEN_WIDTH), nn.ReLU(), nn.Linear(HIDDEN_WIDTH, 2)
        )

    def forward(self, state: State) -> Tensor:
        """Return pi's logits, [B, A]. Skipping has logit 0."""
        features = state["features"]
        is_denial = features[..., FEATURES.index("is_denial")]
        if self.reinforce:
            log_price = state["price"].log()[:, None, None].expand(-1, ACTION_COUNT, 1)
            outputs = self.policy_head(torch.cat([features, log_price], -1))
            # Evidence against an object counts for its denial, so that has an output of its own.
            # It starts from the evidence: most premises are true, so random denials would teach
            # pi never to deny.
            evidence = features[..., [FEATURES.index(x) for x in ("likelihood", "presence")]].sum(
                -1
            )
            logits = torch.where(is_denial > 0, outputs[..., 1] - evidence, outputs[..., 0])
        else:  # a denial or else the draft, if the verifier accepts it
            priority = 2 * is_denial + features[..., FEATURES.index("is_draft")]
            logits = torch.where((state["losses"] < NEUTRAL_LOSS) & (priority > 0), priority, -1.0)
        logits[:, SKIP] = 0
        return logits.masked_fill(~state["action_mask"], -torch.inf)

    @torch.no_grad()
    def act(self, state: State) -> tuple[Tensor, Tensor]:
        """Line 11. Each loss is relative to the draft's, as the environment's reward is."""
        actions = hsclrl.categorical(self(state)).sample()
        return actions, state["losses"].gather(1, actions[:, None])[:, 0] - state["losses"][:, KEEP]

    def evaluate_actions(self, state: State, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The second value is the mean L_HSCL, for the log, with the entropy bonus's gradient."""
        policy = hsclrl.categorical(self(state))
        bonus = ENTROPY_WEIGHT * policy.entropy().mean()
        loss = state["losses"].gather(1, actions[:, None]).mean()
        return policy.log_prob(actions), loss - (bonus - bonus.detach())

    @torch.no_grad()
    def select_actions(self, state: State, price: float) -> list[int]:
        """Return the most probable action at each step."""
        prices = torch.full([len(state["losses"])], float(price))
        return self(state | {"price": prices}).argmax(-1).tolist()
