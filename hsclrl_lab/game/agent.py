"""hsclrl.Agent fitted to Crafter: the caption gives cues to its actions."""

from collections.abc import Iterable

import torch
from crafter import constants
from torch import nn

import hsclrl
from hsclrl import State
from hsclrl_lab.game.captions import CLAIMS, EARNS, FACING, KINDS, SIDES, STATEMENTS, YIELDS, cues
from hsclrl_lab.game.drawing import TILE
from hsclrl_lab.game.fast import FastAgent
from hsclrl_lab.game.rules import DO
from hsclrl_lab.game.settings import Settings

MOVES = slice(1, 1 + len(SIDES))  # among the actions
OPTIMISM = 3.0  # the logit that a new claim starts ahead by
GAME = STATEMENTS, CLAIMS, len(constants.actions), 64, TILE  # an agent's first five arguments


def places(statements: Iterable[str]) -> torch.Tensor:
    """Where they are in a caption."""
    return nn.Buffer(torch.tensor([STATEMENTS.index(statement) for statement in statements]))


class CrafterAgent(FastAgent):
    def __init__(self, s: Settings) -> None:
        super().__init__(
            *GAME,
            s.channels,
            s.width,
            s.tau,
            focus=s.focus,
            imitation=s.imitation,
            success=s.success,
            soft_mask=s.mask != "none",
            centring=s.centring,
            f_reads_s=s.f_reads_s,
        )
        self.settings = s
        if s.own_vectors:  # through L alone, a rare statement is slow to differ from its like
            self.own_vectors = nn.Parameter(torch.zeros(len(STATEMENTS), s.width))
        # The policy says how much it wants each topic ("toward water"), and every move that has
        # the topic gains that much. What it learns going left then also serves going up.
        topics = sorted({topic for _, topic in cues("left")})
        self.cues = places(statement for side in SIDES for statement, _ in cues(side))
        self.topics = nn.Buffer(torch.tensor([topics.index(topic) for _, topic in cues("left")]))
        self.wants = hsclrl.blank_head(s.width, len(topics))
        if s.claim_cues:
            # Likewise for `do` on each kind of thing, and for any claim that it believes: one want
            # if that would unlock something new, and one if not. So a new tool is made at the
            # first chance, because making the others paid.
            self.wants_do = hsclrl.blank_head(s.width, len(KINDS))
            self.wants_new = hsclrl.blank_head(s.width, 2)
            self.targets = places(f"facing {kind}" for kind in YIELDS)
            self.yields = places(f"unlocked {name}" for name in YIELDS.values())
            self.earns = places(f"unlocked {name}" for name in EARNS)

    def add_up(self, caption: torch.Tensor, statements: torch.Tensor) -> torch.Tensor:
        own = self.settings.own_vectors
        return super().add_up(caption, statements + self.own_vectors if own else statements)

    def logits(self, state: State, s: torch.Tensor, doubts: torch.Tensor) -> torch.Tensor:
        s = self.settings.policy_gain * s
        logits, caption = super().logits(state, s, doubts), state["caption"].float()
        if self.settings.caption and self.settings.cues:
            told = caption.index_select(1, self.cues).view(len(s), len(SIDES), -1)
            logits[:, MOVES] += (told * self.wants(s).index_select(1, self.topics)[:, None]).sum(-1)
        if self.settings.caption and self.settings.claim_cues:
            facing = caption[:, FACING : FACING + len(KINDS)]
            logits[:, DO] += 2 * (facing * self.wants_do(s)).sum(-1)
            new_target = (caption[:, self.targets] * (1 - caption[:, self.yields])).sum(1, True)
            new = torch.cat([new_target, 1 - caption[:, self.earns]], 1)
            again, anew = self.wants_new(s).split(1, 1)
            beliefs = (-doubts[:, DO:]).exp() if self.soft_mask else 1
            logits[:, DO:] += beliefs * torch.lerp(again, anew + OPTIMISM, new)
        return logits
