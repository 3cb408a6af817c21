"""The policy head: the caption gives each action features, whose weights the actions share."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from crafter import constants
from torch import Tensor, nn

from hsclrl import State
from hsclrl_lab.game.caption.agent import build_zero_init_head
from hsclrl_lab.game.caption.statements import (
    ACTION_ACHIEVEMENTS,
    FACING,
    KINDS,
    SIDES,
    STATEMENTS,
    TARGET_ACHIEVEMENTS,
    list_action_features,
)
from hsclrl_lab.game.engine.rules import DO

MOVES = slice(1, 1 + len(SIDES))  # among the actions
NOVELTY_BIAS = 3.0  # the initial logit of a claim that would unlock an achievement


def get_statement_indices(statements: Iterable[str]) -> Tensor:
    return nn.Buffer(torch.tensor([STATEMENTS.index(statement) for statement in statements]))


class NoveltyHead(nn.Sequential):
    """One logit for any claim that would unlock an achievement, one for the rest: [B, K].

    So a new tool is made at the first opportunity, because making the others was rewarded.
    """

    def __init__(self, width: int, soft_mask: bool) -> None:
        super().__init__(*build_zero_init_head(width, 2))
        self.soft_mask = soft_mask

    def forward(self, s: Tensor, is_new: Tensor, claim_losses: Tensor) -> Tensor:  # type: ignore[override]
        repeat_logit, new_logit = super().forward(s).split(1, 1)
        beliefs = (-claim_losses).exp() if self.soft_mask else 1
        return beliefs * torch.lerp(repeat_logit, new_logit + NOVELTY_BIAS, is_new)


class FeaturePolicyHead(nn.Module):
    """Logits from s, less L_HSCL, plus those of the action features that a subclass reads.

    s is scaled by `gain`, which slows pi's learning relative to the other layers.
    """

    action_count = len(constants.actions)

    def __init__(
        self, width: int, gain: float, soft_mask: bool, move_features: bool, claim_features: bool
    ) -> None:
        super().__init__()
        self.gain = gain
        self.soft_mask = soft_mask
        self.move_features = move_features
        self.claim_features = claim_features
        self.base_head = build_zero_init_head(width, self.action_count)

    def forward(self, s: Tensor, state: State, action_losses: Tensor) -> Tensor:
        s = self.gain * s
        logits = self.base_head(s)  # [B, A]
        if self.soft_mask:
            logits = logits - action_losses
        if self.move_features:
            self.add_move_logits(logits, s, state)
        if self.claim_features:
            self.add_claim_logits(logits, s, state, action_losses)
        if "rotated_actions" in state:  # rotate the moves back
            logits = logits.gather(1, state["rotated_actions"])
        return logits

    def add_move_logits(self, logits: Tensor, s: Tensor, state: State) -> None:
        raise NotImplementedError

    def add_claim_logits(self, logits: Tensor, s: Tensor, state: State, losses: Tensor) -> None:
        raise NotImplementedError


class CaptionPolicyHead(FeaturePolicyHead):
    """pi on a state whose caption has `statements`, the first of STATEMENTS."""

    def __init__(self, statements: Sequence[str], width: int, **options: Any) -> None:
        super().__init__(width, **options)
        pairs = [
            pair for side in SIDES for pair in list_action_features(side) if pair[0] in statements
        ]
        action_features = [
            action_feature for _, action_feature in pairs[: len(pairs) // len(SIDES)]
        ]  # the same for every side
        feature_names = sorted(set(action_features))
        self.action_feature_head = build_zero_init_head(width, len(feature_names))
        self.target_head = build_zero_init_head(width, len(KINDS))
        self.novelty_head = NoveltyHead(width, self.soft_mask)
        self.feature_indices = nn.Buffer(
            torch.tensor(
                [feature_names.index(action_feature) for action_feature in action_features]
            )
        )
        self.feature_statements = get_statement_indices(statement for statement, _ in pairs)
        self.facing_target = get_statement_indices(f"facing {name}" for name in TARGET_ACHIEVEMENTS)
        self.target_unlocked = get_statement_indices(
            f"unlocked {name}" for name in TARGET_ACHIEVEMENTS.values()
        )
        self.action_unlocked = get_statement_indices(
            f"unlocked {name}" for name in ACTION_ACHIEVEMENTS
        )

    def add_move_logits(self, logits: Tensor, s: Tensor, state: State) -> None:
        """Each feature, such as "toward water", adds one logit to every move that has it.

        So what the policy learns moving left also applies to moving up.
        """
        has_feature = state["caption"].gather(1, self.feature_statements.expand(len(s), -1))
        feature_logits = self.action_feature_head(s).index_select(1, self.feature_indices)[:, None]
        logits[:, MOVES] += (has_feature.view(len(s), len(SIDES), -1) * feature_logits).sum(-1)

    def add_claim_logits(self, logits: Tensor, s: Tensor, state: State, losses: Tensor) -> None:
        """What `do` is aimed at, and which claims, if true, would unlock an achievement."""
        caption = state["caption"]
        facing = caption[:, FACING : FACING + len(KINDS)]
        logits[:, DO] += 2 * (facing * self.target_head(s)).sum(-1)
        is_new_target = caption[:, self.facing_target] & ~caption[:, self.target_unlocked]
        is_new = torch.cat([is_new_target.any(1, True), ~caption[:, self.action_unlocked]], 1)
        logits[:, DO:] += self.novelty_head(s, is_new.float(), losses[:, DO:])
