"""The settings of --preset caption, and the presets that combine with it."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from hsclrl_lab.game.settings import CrafterSettings
from hsclrl_lab.runs.settings import Presets, option

NO_HSCL = {"hscl_weight": 0.0, "beta": 0.0, "mask": "none"}
BONUSES = [f"{name}_bonus" for name in "achievement statement sight together repeat vital".split()]
NO_BONUS = dict.fromkeys([*BONUSES, "death_penalty"], 0.0)
LONG_ROLLOUTS = {"games": 32, "rollout": 128}  # with no critic, a return ends with its rollout
NO_CRITIC = LONG_ROLLOUTS | {"value_weight": 0.0, "lam": 1.0, "entropy_weight": 0.0}
REINFORCE = NO_HSCL | NO_BONUS | NO_CRITIC | {"imitation": 0.0}


@dataclass(kw_only=True)
class CaptionSettings(CrafterSettings):
    EXPERIMENT = "crafter-caption"
    DIRECTORY_PREFIX = "crafter"
    BASE_PRESET: ClassVar = "caption"
    FACTORY = "hsclrl_lab.game.caption.factory:CaptionFactory"
    TRAINING_CODE: ClassVar = [*CrafterSettings.TRAINING_CODE, "hsclrl_lab/game/caption/*.py"]
    PRESETS: ClassVar[Presets] = {
        "caption": ("the agent that reads game state", {}),
        "no-hscl": ("no line 7, reward term or mask", NO_HSCL),
        "no-bonus": ("no exploration bonus and no death penalty", NO_BONUS),
        "long-rollouts": ("128 steps of 32 environments an update", LONG_ROLLOUTS),
        "no-baseline": ("long rollouts, Monte Carlo returns and no entropy bonus", NO_CRITIC),
        "reinforce": ("no HSCL, no bonus and no critic", REINFORCE),
    }

    rollout: int = 8
    gamma: float = 0.996
    lr: float = option(4e-3, "learning rate of Muon and Adam")

    # The agent
    channels: int = option(8, "channels of the visual encoder", 1, 256)
    width: int = option(256, "embedding width of v, t and s", 1, 4096)
    policy_gain: float = option(0.3, "scale of pi's input, and so of its learning speed")
    mask: Literal["soft", "none", "true"] = option("soft", "action mask: HSCL's, none, the rules'")
    center_texts: bool = option(True, "standardize the text embeddings", key="centring")
    statement_embeddings: bool = option(
        True, "add a learned embedding per statement to L's", key="own_vectors"
    )
    project_state: bool = option(True, "F reads s, which has the caption, not v", key="f_reads_s")
    routes: bool = option(True, "the caption has routes to what the player remembers")
    egocentric: bool = option(True, "rotate the caption so that the player looks up")
    move_features: bool = option(True, "give each move the features of its side", key="cues")
    claim_features: bool = option(
        True, "give each claim its target, and whether it is new", key="claim_cues"
    )

    # The update
    muon: bool = option(True, "use Muon for the hidden weight matrices")
    weight_decay: float = option(0.1, "decoupled weight decay of Muon's matrices", 0, 1)
    gae_lambda: float = option(0.8, "lambda of GAE; 1 gives Monte Carlo returns", 0, 1, key="lam")
    hscl_weight: float = option(1.0, "weight of line 7 in the loss")
    value_weight: float = option(0.5, "weight of the value loss")
    entropy_weight: float = option(0.01, "weight of the entropy bonus")
    max_grad_norm: float = option(0.5, "the gradient's norm is clipped to this")
    imitation_weight: float = option(0.1, "weight of the self-imitation loss", key="imitation")
    imitation_threshold: float = option(6.0, "imitate the steps to a greater reward", key="success")
    negatives: Literal["hard", "random"] = option("hard", "T_h is T's negation, or any false text")

    # The reward
    game_weight: float = option(1.0, "weight of the game's own reward")
    achievement_bonus: float = option(1.0, "bonus weight of an achievement")
    statement_bonus: float = option(0.15, 'bonus weight of an item count, such as "have 2 iron"')
    facing_bonus: float = option(
        0.7, 'bonus weight of a sight, such as "facing diamond"', key="sight_bonus"
    )
    repeat_bonus: float = option(0.6, "bonus weight of placing a second, third and fifth plant")
    item_set_bonus: float = option(
        0.03, "bonus weight of a set of supplies and tools at hand", key="together_bonus"
    )
    vital_bonus: float = option(0.3, "reward per point of health, food, drink or energy gained")
    death_penalty: float = option(5.0, "subtracted from the reward when the player dies")
    include_surplus_events: bool = option(
        False, "also give the bonus for surplus items and facing hazards", key="useless_events"
    )

    def list_inputs(self) -> list[str]:
        inputs = ["frames", "a caption from game state"]
        if self.mask == "true":
            inputs.append("an action mask from the game's rules")
        if self.hscl_weight:
            inputs.append("labels from the game's rules")
        if self.game_weight:
            inputs.append("the game's reward")
        if any(self.to_dict()[key] for key in NO_BONUS):
            inputs.append("a bonus from game state")
        return inputs
