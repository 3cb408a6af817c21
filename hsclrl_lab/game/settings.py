"""The settings of the Crafter experiment, and its presets."""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, ClassVar, Self

import torch

from hsclrl_lab.files import UserError
from hsclrl_lab.runs.settings import Presets, RunSettings, option

MAX_BATCH_SIZE = 65_536  # steps in an update, and in the replay buffer
GAMMA_WARMUP_STEPS = 2_000_000

# Presets use the keys of settings.json, which are also the command-line options.
NO_HSCL = {"hscl_weight": 0.0, "beta": 0.0, "soft_mask": False, "successes": 0}
BONUSES = [f"{name}_bonus" for name in "achievement supply item_set vital".split()]
NO_BONUS = dict.fromkeys([*BONUSES, "death_penalty"], 0.0)
NO_MUON = {"muon": False, "lr": 1e-3, "weight_decay": 0.0}
PARTS = "actor_critic tile_encoder standardize action_features soft_mask".split()
PAPER = dict.fromkeys(PARTS, False) | NO_MUON | {"imitation": 0.0, "successes": 0}
PAPER |= {"barrier_weight": 0.0, "hscl_weight": 1.0, "initial_gamma": 1.0}
PAPER |= {"rollout": 16, "gamma": 0.85, "tau": 1.0}
# With a higher rate, or the default's bonus, REINFORCE may settle on collecting saplings.
PAPER |= {"lr": 4e-4}
PAPER |= {"achievement_bonus": 1.0, "supply_bonus": 0.0, "vital_bonus": 0.0, "death_penalty": 0.0}
AS_PRINTED = PAPER | NO_BONUS | {"game_weight": 0.0, "beta": 1.0, "normalize_returns": False}
AS_PRINTED |= {"lr": 1e-3}
# The settings that only the actor-critic reads.
ACTOR_CRITIC_KEYS = """action_features soft_mask muon imitation success successes lam hscl_weight
value_weight entropy_weight barrier_weight max_grad_norm""".split()


@dataclass(kw_only=True)
class CrafterSettings(RunSettings):
    """What every Crafter agent has."""

    FACTORY: ClassVar[str]  # the class that builds the run's parts; it imports numba
    TRAINING_CODE: ClassVar = [
        "train_crafter.py",
        *(f"hsclrl_lab/{name}.py" for name in ("actor_critic", "imitation", "muon")),
        *(f"hsclrl_lab/game/{pattern}" for pattern in ("*.py", "engine/*.py")),
    ]
    COMMON_KEYS: ClassVar = "steps seed preset eval_episodes tau beta lr".split()
    TITLES = RunSettings.TITLES | {"reward": "episode return, without the bonus"}

    steps: int = option(1_000_000, "total steps, rounded down to a multiple of --games", 1, 10**9)
    eval_episodes: int = option(500, "number of evaluation episodes", 1, 10**5)
    stock_game: bool = option(False, "use the unmodified crafter.Env: slower, nondeterministic")
    num_envs: int = option(128, "number of parallel environments", 1, 1024, key="games")
    decay: float = 0.9

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.steps < self.num_envs:
            raise UserError(f"--steps must be at least --games = {self.num_envs}, got {self.steps}")
        time_steps = max(self.rollout, self.replay, self.capacity if self.replay else 0)
        if self.num_envs * time_steps > MAX_BATCH_SIZE:
            options = "--rollout, --replay or --capacity"
            raise UserError(f"--games times {options} must be at most {MAX_BATCH_SIZE:,}")

    def build_factory(self, device: torch.device, worker_count: int = 0) -> Any:
        return resolve_name(self.FACTORY)(self, device, worker_count)

    def list_inputs(self) -> list[str]:
        """Return what the run is trained on, for its report."""
        raise NotImplementedError


@dataclass(kw_only=True)
class Settings(CrafterSettings):
    EXPERIMENT = "crafter-pixels"
    DIRECTORY_PREFIX = "crafter-pixels"
    FACTORY = "hsclrl_lab.game.factory:Factory"
    PRESETS: ClassVar[Presets] = {
        "default": ("hsclrl.py with every addition", {}),
        "paper": ("hsclrl.py's agent and update, with no part replaced", PAPER),
        "as-printed": ("the same, with r = -L_HSCL alone and no baseline", AS_PRINTED),
        "no-hscl": ("no line 7, reward term or soft mask", NO_HSCL),
        "no-bonus": ("the game's reward, without a bonus", NO_BONUS),
        "no-muon": ("Adam for every parameter, at a lower learning rate", NO_MUON),
        "caption": ("another agent, which reads game state; it has its own --help", {}),
    }

    rollout: int = 8
    gamma: float = 0.99
    initial_gamma: float = option(0.97, "if less than --gamma, it rises to that in 2M steps", 0, 1)
    lr: float = option(6e-3, "learning rate")
    normalize_returns: bool = option(True, "without the actor-critic, normalize the returns")

    # The agent
    channels: int = option(16, "channels of the visual encoder", 1, 256)
    width: int = option(128, "embedding width of v and t", 1, 4096)
    tile_encoder: bool = option(True, "V pools tile embeddings on each side of the player")
    standardize: bool = option(True, "standardize L's embeddings")
    action_features: bool = option(True, "similar actions share the weights of their features")
    soft_mask: bool = option(True, "multiply pi by exp(-L_HSCL) of each action's claim")

    # The update
    actor_critic: bool = option(True, "use a critic, GAE, an entropy bonus and gradient clipping")
    muon: bool = option(True, "use Muon for the hidden weight matrices")
    weight_decay: float = option(0.05, "decoupled weight decay of Muon's matrices", 0, 1)
    gae_lambda: float = option(0.75, "lambda of GAE; 1 gives Monte Carlo returns", 0, 1, key="lam")
    hscl_weight: float = option(0.1, "weight of line 7 in the loss")
    value_weight: float = option(0.5, "weight of the value loss")
    entropy_weight: float = option(0.004, "weight of the entropy bonus")
    barrier_weight: float = option(0.004, "weight of the log barrier, which keeps actions in use")
    max_grad_norm: float = option(0.5, "the gradient's norm is clipped to this")
    imitation_weight: float = option(0.1, "weight of the self-imitation loss", key="imitation")
    imitation_threshold: float = option(9.0, "imitate the steps to a greater reward", key="success")
    replayed_successes: int = option(
        2, "past successes of each claim that line 7 replays in an update", 0, 64, key="successes"
    )

    # The reward
    game_weight: float = option(1.0, "weight of the game's own reward")
    achievement_bonus: float = option(2.0, "bonus weight of a reward for an achievement")
    supply_bonus: float = option(0.25, "bonus weight of new pixels in a supply's slot")
    item_set_bonus: float = option(0.08, "bonus weight of a set of materials and stations at hand")
    vital_bonus: float = option(0.2, "reward per point of food, drink or energy gained")
    death_penalty: float = option(2.0, "subtracted from the reward when the player dies")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.action_features and not self.tile_encoder:
            raise UserError("--no-tile-encoder needs --no-action-features")
        if "caption" in self.preset.split("+"):
            raise UserError("--preset caption is another agent, which --from cannot switch to")

    @classmethod
    def from_options(cls, options: dict[str, Any], base: Self | None = None) -> Self:
        """Refuse a setting that would have no effect."""
        settings = super().from_options(options, base)
        paper = cls.from_dict(PAPER).to_dict()
        for key in [] if settings.actor_critic else ACTOR_CRITIC_KEYS:
            if settings.to_dict()[key] != paper[key]:
                raise UserError(f"without --actor-critic, the setting {key} must be {paper[key]}")
        return settings

    def get_gamma(self, step_count: int) -> float:
        """A short horizon is quicker to learn, and a long one learns more in the end."""
        remaining = max(0, 1 - step_count / GAMMA_WARMUP_STEPS)
        return self.gamma - remaining * max(0, self.gamma - self.initial_gamma)

    def list_inputs(self) -> list[str]:
        inputs = ["frames"]
        if self.hscl_weight:
            inputs.append("labels from the inventory's pixels")
        if self.game_weight:
            inputs.append("the game's reward")
        if any(getattr(self, name) for name in NO_BONUS):
            inputs.append("a bonus from frames and rewards")
        return inputs
