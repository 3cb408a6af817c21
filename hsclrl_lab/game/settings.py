"""The settings of the Crafter experiment, and its presets."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

from hsclrl_lab.files import UserError
from hsclrl_lab.runs.settings import Presets, RunSettings, option

MAX_BATCH_SIZE = 65_536  # steps in an update, and in the replay buffer

# Presets use the keys of settings.json, which are also the command-line options.
NO_HSCL = {"hscl_weight": 0.0, "beta": 0.0, "mask": "none"}
BONUSES = "achievement statement sight together repeat vital".split()
NO_BONUS = {f"{name}_bonus": 0.0 for name in BONUSES} | {"death_penalty": 0.0}
LONG_ROLLOUTS = {"games": 32, "rollout": 128}  # with no critic, a return ends with its rollout
NO_CRITIC = LONG_ROLLOUTS | {"value_weight": 0.0, "lam": 1.0, "entropy_weight": 0.0}
REINFORCE = NO_HSCL | NO_BONUS | NO_CRITIC | {"imitation": 0.0}
AS_PRINTED = LONG_ROLLOUTS | NO_BONUS | {"plain": True, "game_weight": 0.0, "beta": 1.0}
AS_PRINTED |= {"lr": 3e-4}  # at the default rate, pi saturates on an arbitrary action
PIXEL_BONUS = {"sight_bonus": 0.15, "vital_bonus": 0.1, "repeat_bonus": 0.0}
PIXEL_BONUS |= {"death_penalty": 0.0, "useless_events": True}
PIXEL_UPDATE = {"gamma": 0.99, "lam": 0.7, "weight_decay": 0.0}
PIXELS = PIXEL_BONUS | PIXEL_UPDATE | {"caption": False, "channels": 32}
# The settings that --plain does not use.
ADDITIONS = """lam hscl_weight value_weight entropy_weight max_grad_norm muon policy_gain
imitation success mask negatives centring f_reads_s caption cues claim_cues own_vectors egocentric
weight_decay""".split()


@dataclass(kw_only=True)
class Settings(RunSettings):
    EXPERIMENT = "crafter"
    TITLES = RunSettings.TITLES | {"reward": "episode return, without the bonus"}
    PRESETS: ClassVar[Presets] = {
        "default": ("the paper and every addition", {}),
        "as-printed": ("hsclrl.py alone, with r = -L_HSCL", AS_PRINTED),
        "reinforce": ("no HSCL, no bonus and no critic", REINFORCE),
        "no-hscl": ("no line 7, reward term or mask", NO_HSCL),
        "no-hscl-reward": ("no -L_HSCL in the reward", {"beta": 0.0}),
        "no-mask": ("no soft action masking", {"mask": "none"}),
        "random-negatives": ("T_h is any false text, not T's negation", {"negatives": "random"}),
        "no-imitation": ("no self-imitation", {"imitation": 0.0}),
        "no-caption": ("the agent acts on pixels alone", PIXELS),
        "no-caption-no-hscl": ("pixels alone, and no HSCL", PIXELS | NO_HSCL),
        "no-routes": ("the caption has no routes", {"routes": False}),
        "no-rotation": ("the caption is not egocentric", {"egocentric": False}),
        "no-cues": ("no cues for the moves", {"cues": False}),
        "no-claim-cues": ("no cues for the claims", {"claim_cues": False}),
        "no-bonus": ("no exploration bonus and no death penalty", NO_BONUS),
        "true-mask": ("the game's rules mask the actions", {"mask": "true"}),
        "long-rollouts": ("128 steps of 32 environments an update", LONG_ROLLOUTS),
        "no-baseline": ("long rollouts, Monte Carlo returns and no entropy bonus", NO_CRITIC),
        "no-centring": ("text embeddings are not standardized", {"centring": False}),
        "no-own-vectors": ("a statement's embedding is L's alone", {"own_vectors": False}),
        "f-reads-v": ("F reads the image alone, as in the paper", {"f_reads_s": False}),
        "no-muon": ("Adam for every parameter, without weight decay", {"muon": False}),
    }

    steps: int = option(1_000_000, "total steps, rounded down to a multiple of --games", 1, 10**9)
    eval_episodes: int = option(500, "number of evaluation episodes", 1, 10**5)
    stock_game: bool = option(False, "use the unmodified crafter.Env: slower, nondeterministic")
    num_envs: int = option(128, "number of parallel environments", 1, 1024, key="games")
    rollout: int = 8
    gamma: float = 0.996
    lr: float = option(4e-3, "learning rate of Muon and Adam")
    decay: float = 0.9
    plain: bool = option(False, "use hsclrl.Agent, hsclrl.update and Adam, without the additions")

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
    caption: bool = option(True, "give the agent the caption as well as the frame")
    routes: bool = option(True, "the caption has routes to what the player remembers")
    egocentric: bool = option(True, "rotate the caption so that the player looks up")
    move_cues: bool = option(True, "give each move the cues of its side", key="cues")
    claim_cues: bool = option(True, "give each claim its target, and whether it is new")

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
    sight_bonus: float = option(0.7, 'bonus weight of a sight, such as "facing diamond"')
    repeat_bonus: float = option(0.6, "bonus weight of placing a second, third and fifth plant")
    together_bonus: float = option(0.03, "bonus weight of a set of supplies and tools at hand")
    vital_bonus: float = option(0.3, "reward per point of health, food, drink or energy gained")
    death_penalty: float = option(5.0, "subtracted from the reward when the player dies")
    useless_events: bool = option(False, "also give the bonus for surplus items and facing hazards")

    @property
    def random_negatives(self) -> bool:
        return self.negatives == "random"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.steps < self.num_envs:
            raise UserError(f"--steps must be at least --games = {self.num_envs}, got {self.steps}")
        time_steps = max(self.rollout, self.replay, self.capacity if self.replay else 0)
        if self.num_envs * time_steps > MAX_BATCH_SIZE:
            options = "--rollout, --replay or --capacity"
            raise UserError(f"--games times {options} must be at most {MAX_BATCH_SIZE:,}")

    @classmethod
    def from_options(cls, options: dict[str, Any], base: Self | None = None) -> Self:
        settings = super().from_options(options, base)
        values = settings.to_dict()
        defaults = (base or cls()).to_dict()
        for key in ADDITIONS:
            if settings.plain and values[key] != defaults[key]:
                raise UserError(f"--plain uses hsclrl.py alone, which has no setting {key}")
        return settings
