"""The settings of the MMHal-Bench experiment, and its presets."""

from dataclasses import dataclass, field
from typing import ClassVar, Literal

from hsclrl_lab.files import UserError
from hsclrl_lab.runs.settings import Presets, RunSettings, option

QUICK = {"photos": 20, "bench_questions": 16, "steps": 200}
MAX_BATCH_SIZE = 16_384  # sentences in an update
MIN_PRICE = 0.05  # pi is trained on this range
MAX_PRICE = 4.0


@dataclass(kw_only=True)
class Settings(RunSettings):
    EXPERIMENT = "mmhal"
    DIRECTORY_PREFIX = "mmhal"
    TITLES: ClassVar = {
        "hscl_loss": "L_HSCL of the selection",
        "reward": "r, relative to the draft",
    }
    PRESETS: ClassVar[Presets] = {
        "default": ("line 7 trains F, and REINFORCE trains pi", {}),
        "no-hscl": ("no verifier: pi has only the generator's signals", {"hscl": False}),
        "no-reinforce": ("no pi: drop or deny what the verifier rejects", {"reinforce": False}),
    }

    model: str = option("HuggingFaceTB/SmolVLM-256M-Instruct", "SmolVLM, SmolVLM2 or LLaVA-1.5")
    tiles: bool = option(False, "also show a SmolVLM the photo in tiles: much slower")
    tile_grid: int = option(4, "tiles along the longer side, with --tiles; 4 as published", 1, 4)
    verifier: str = option("google/siglip2-base-patch16-224", "the SigLIP that is V and L")
    photos: int = option(1000, "number of COCO photos", 1, 5000)
    policy_photos: int = option(128, "the most photos to train pi on; F takes the rest", 1, 10**5)
    split: Literal["test", "validation"] = option("test", "to tune, use validation: no MMHal-Bench")
    bench_questions: int = option(96, "the most MMHal-Bench questions to ask", 0, 96)
    price: float = option(
        0.33, "cost of an incorrect answer, where a correct one earns 1", MIN_PRICE, MAX_PRICE
    )

    # F
    hscl: bool = option(True, "give pi the verifier's losses")
    tau: float = option(0.01, "temperature of L_HSCL", 1e-4, 100)
    verifier_steps: int = option(300, "gradient steps of line 7", 0, 10**6)
    matrix_lr: float = option(5e-5, "Adam's learning rate for F's matrix")
    bias_lr: float = option(5e-4, "Adam's learning rate for F's bias")

    # pi
    reinforce: bool = option(True, "train pi by line 14")
    steps: int = option(800, "gradient steps of line 14", 1, 10**6)
    num_envs: int = option(256, "questions that are answered in parallel", 1, 1024, key="questions")
    lr: float = option(3e-3, "Adam's learning rate for pi")
    rollout: int = 2
    gamma: float = 0.0  # a selection does not change the later candidates, so more only adds noise
    beta: float = 0.02
    replay: int = field(default=0, init=False)  # line 7 runs first, on photos of its own
    capacity: int = field(default=1, init=False)
    data_digest: str = option("", "", key="data")  # of the questions and photos

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_envs * self.rollout > MAX_BATCH_SIZE:
            raise UserError(f"--questions times --rollout must be at most {MAX_BATCH_SIZE:,}")
