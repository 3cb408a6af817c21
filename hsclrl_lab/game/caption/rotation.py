"""The egocentric caption: it is rotated so that the player always looks up."""

import re
from collections.abc import Sequence

import torch
from crafter import constants
from torch import nn

from hsclrl import State
from hsclrl_lab.game.caption.statements import LOOKING, SIDES

CLOCKWISE = ["above", "right", "below", "left"]
AXES = ["same column", "same row"]
MOVE_SIDES = dict(zip(constants.actions[1:], SIDES, strict=False))


def rotate_text(text: str, turns: int) -> str:
    """Rotate each direction in `text` clockwise, by `turns` quarter turns."""
    names = {x: xs[(i + turns) % len(xs)] for xs in (CLOCKWISE, AXES) for i, x in enumerate(xs)}
    return re.sub("|".join(names), lambda match: names[match[0]], text)


def build_permutations(texts: Sequence[str], sign: int) -> torch.Tensor:
    """For each of SIDES, the index of each text after a rotation: [4, texts].

    With `sign` 1 the rotation takes "above" to that side, and with -1 that side to "above".
    """
    indices = {text: index for index, text in enumerate(texts)}
    all_turns = [sign * CLOCKWISE.index(side) for side in SIDES]
    return torch.tensor(
        [[indices[rotate_text(text, turns)] for text in texts] for turns in all_turns]
    )


class CaptionRotation(nn.Module):
    """A zombie behind the player is then one statement, whichever way the player looks."""

    def __init__(self, statements: Sequence[str]) -> None:
        super().__init__()
        actions = [MOVE_SIDES.get(action, action) for action in constants.actions]
        self.statement_indices = nn.Buffer(build_permutations(statements, 1))
        self.action_indices = nn.Buffer(build_permutations(actions, -1))

    def forward(self, state: State) -> State:
        """Add "rotated_actions" [B, A]: what each of the game's actions is in the rotated world."""
        facing = state["caption"][:, LOOKING : LOOKING + len(SIDES)].byte().argmax(1)
        return state | {
            "caption": state["caption"].gather(1, self.statement_indices.index_select(0, facing)),
            "rotated_actions": self.action_indices.index_select(0, facing),
        }
