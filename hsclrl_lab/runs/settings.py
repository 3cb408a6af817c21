"""The settings that both experiments share, and how a setting declares its help and its range."""

from collections.abc import Sequence
from dataclasses import Field, dataclass, field, fields, replace
from typing import Any, ClassVar, Literal, NamedTuple, Self, get_args

import torch

import hsclrl
from hsclrl_lab.files import UserError
from hsclrl_lab.hardware import DTYPES

Presets = dict[str, tuple[str, dict[str, Any]]]  # name -> its description, and its settings by key


class Option(NamedTuple):
    help: str = ""  # empty if the setting is not a command-line option
    low: float = 0
    high: float = 1000
    key: str = ""  # its name in settings.json and on the command line, if not the field's


SHARED_OPTIONS = {  # each experiment gives these a default of its own
    "decay": Option("final fraction of the run, over which the learning rate decays", 1e-3, 1),
    "rollout": Option("time steps between updates", 1, 4096),
    "gamma": Option("discount factor", 0, 1),
    "beta": Option("weight of -L_HSCL in the reward"),
    "replay": Option("time steps that line 7 samples from the buffer; 0 uses the rollout", 0, 4096),
    "capacity": Option("time steps that the buffer keeps for --replay", 1, 4096),
}


def option(default: Any, text: str, low: float = 0, high: float = 1000, key: str = "") -> Any:
    """Declare a setting, as dataclasses.field does."""
    return field(default=default, metadata={"option": Option(text, low, high, key)})


def get_option(setting: Field) -> Option:
    return setting.metadata.get("option") or SHARED_OPTIONS.get(setting.name, Option())


@dataclass(kw_only=True)
class RunSettings(hsclrl.Settings):
    EXPERIMENT: ClassVar[str]  # in the header of a run, where it selects the settings' type
    DIRECTORY_PREFIX: ClassVar[str]
    TRAINING_CODE: ClassVar[list[str]]  # patterns of the files whose digest a run records
    COMMON_KEYS: ClassVar[list[str]]  # the settings that --help lists first
    BASE_PRESET: ClassVar = "default"  # every run of this type has it
    PRESETS: ClassVar[Presets]
    TITLES: ClassVar = {"hscl_loss": "L_HSCL", "reward": "mean reward r"}  # of the curves

    # Both experiments have rollouts of one length.
    max_rollout: int = field(default=0, init=False)
    normalize_returns: bool = field(default=False, init=False)

    preset: str = option("default", "a named group of settings, listed below; repeat it to combine")
    seed: int = option(0, "seed of the weights, the actions and the episodes", 0, 999_999)
    steps: int = option(1, "training steps", 1, 10**9)
    decay: float = 0.5
    tau: float = option(0.1, "temperature of L_HSCL", 1e-4, 100)
    dtype: Literal["fp32", "bf16"] = option("fp32", "bf16 is faster, on hardware that has it")
    # Digests of the checkpoints of --evaluate and --from. A different one makes a different run.
    evaluated_digest: str = option("", "", key="agent")
    initial_digest: str = option("", "", key="start")

    def __post_init__(self) -> None:
        """Validate types and ranges, since settings.json can hold anything."""
        for key, setting in self.get_fields().items():
            value = getattr(self, setting.name)
            default_type = type(setting.default)
            is_valid = type(value) in ((int, float) if setting.type is float else (default_type,))
            if is_valid and setting.type in (int, float):
                is_valid = get_option(setting).low <= value <= get_option(setting).high
            elif is_valid and default_type is str:
                is_valid = value in (get_args(setting.type) or [value])
            if not is_valid:
                raise UserError(f"the setting {key} cannot be {value!r}")

    @classmethod
    def get_fields(cls) -> dict[str, Field]:
        """Return the stored settings, by key."""
        return {
            get_option(setting).key or setting.name: setting
            for setting in fields(cls)
            if setting.init
        }

    def to_dict(self) -> dict[str, Any]:
        return {key: getattr(self, setting.name) for key, setting in self.get_fields().items()}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        settings = cls.get_fields()
        return cls(**{settings[key].name: value for key, value in values.items()})

    @classmethod
    def from_options(cls, options: dict[str, Any], base: Self | None = None) -> Self:
        """Start from `base` or the defaults, apply the presets in `options`, then `options`."""
        values = base.to_dict() if base else {}
        if "preset" in options and base:  # undo the base's presets
            undone = cls.expand_presets(base.preset)
            values = {key: x for key, x in values.items() if key not in undone}
        return cls.from_dict(values | cls.expand_presets(options.get("preset", "")) | options)

    @classmethod
    def join_presets(cls, names: Sequence[str]) -> str:
        """Return the stored form of the --preset options: "no-hscl+no-bonus"."""
        others = [name for name in dict.fromkeys(names) if name not in ("default", cls.BASE_PRESET)]
        if cls.BASE_PRESET == "default" and others:
            return "+".join(others)
        return "+".join([cls.BASE_PRESET, *others])

    @classmethod
    def expand_presets(cls, joined_names: str) -> dict[str, Any]:
        """Return their settings, by key. A later preset overrides an earlier one."""
        presets = [cls.PRESETS[name][1] for name in joined_names.split("+") if name in cls.PRESETS]
        return {key: value for preset in presets for key, value in preset.items()}

    def get_dtype(self) -> torch.dtype:
        return DTYPES[self.dtype]

    def get_inherited(self) -> "RunSettings":
        """Return the settings that a run begins with, if it starts --from this one."""
        return replace(self, steps=type(self).steps)

    def get_gamma(self, step_count: int) -> float:
        """Return the discount factor after `step_count` environment steps."""
        return self.gamma

    def extract_config[Config](self, config_type: type[Config]) -> Config:
        """Build the dataclass `config_type` from the settings that its fields name."""
        names = {setting.name for setting in fields(config_type)}  # type: ignore[arg-type]
        names &= {setting.name for setting in fields(self)}
        return config_type(**{name: getattr(self, name) for name in names})

    def format_label(self) -> str:
        """Return the preset, the seed and what differs from it: "no-mask seed=0 tau=0.2"."""
        defaults = self.from_dict(
            self.expand_presets(self.preset) | {"preset": self.preset}
        ).to_dict()
        changes = {key: value for key, value in self.to_dict().items() if value != defaults[key]}
        pairs = ({"seed": self.seed} | changes).items()
        return " ".join([self.preset, *(f"{key}={value}" for key, value in pairs)])
