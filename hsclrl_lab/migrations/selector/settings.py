"""The settings of a stored run, with the defaults that its label is relative to."""

from dataclasses import dataclass
from typing import ClassVar

from hsclrl_lab.files import UserError
from hsclrl_lab.mmhal.settings import Settings
from hsclrl_lab.runs.settings import Presets, option


@dataclass(kw_only=True)
class SelectorSettings(Settings):
    EXPERIMENT = "mmhal"
    DIRECTORY_PREFIX = "mmhal"
    ANSWERER: ClassVar = "hsclrl_lab.migrations.selector.answerer:Selector"
    PRESETS: ClassVar[Presets] = Settings.PRESETS | {"no-hscl": ("no verifier", {"hscl": False})}

    model: str = option("HuggingFaceTB/SmolVLM-256M-Instruct", "SmolVLM, SmolVLM2 or LLaVA-1.5")
    policy_photos: int = option(128, "the most photos to train pi on", 1, 10**5)
    threshold: float = option(0.0, "")  # it has none, so that is not an option
    adapter_scale: float = option(0.0, "")
    price: float = option(0.33, "", 0.05, 4)  # of an incorrect answer; an input of pi
    steps: int = option(800, "gradient steps of line 14", 1, 10**6)
    num_envs: int = option(256, "questions in an update", 1, 1024, key="questions")
    group_size: int = option(2, "")
    lr: float = option(3e-3, "Adam's learning rate for pi")
    rollout: int = 2
    gamma: float = 0.0
    beta: float = 0.02

    def check_training(self) -> None:
        problem = "a run of formats 4 to 6 cannot be trained further"
        raise UserError(f"{problem}; --evaluate and --ask use it as it is, and --from takes its F")

    def get_inherited(self) -> Settings:
        return Settings(verifier=self.verifier, tau=self.tau)
