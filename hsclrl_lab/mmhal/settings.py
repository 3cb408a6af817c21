"""The settings of the MMHal-Bench experiment, and its presets."""

from dataclasses import dataclass, field
from typing import ClassVar, Literal

from hsclrl_lab.files import UserError
from hsclrl_lab.runs.settings import Presets, RunSettings, option

QUICK = {
    "model": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "photos": 20,
    "descriptions": 2,
    "bench_questions": 4,
    "steps": 3,
    "questions": 12,
}
MAX_BATCH_SIZE = 2048  # answers in an update


@dataclass(kw_only=True)
class Settings(RunSettings):
    EXPERIMENT = "mmhal-lora"
    DIRECTORY_PREFIX = "mmhal-lora"
    ANSWERER: ClassVar = "hsclrl_lab.mmhal.inference:Answerer"
    TRAINING_CODE: ClassVar = ["train_mmhal.py", "hsclrl_lab/mmhal/*.py"]
    COMMON_KEYS: ClassVar = "steps seed preset model".split()
    TITLES: ClassVar = {"hscl_loss": "L_HSCL of an answer", "reward": "mean reward r"}
    PRESETS: ClassVar[Presets] = {
        "default": ("line 7 trains F, and line 14 trains pi", {}),
        "no-hscl": (
            "no L_HSCL in the reward, no corrections and no threshold",
            {"hscl": False, "beta": 0.0},
        ),
        "no-reinforce": ("pi is not trained, so only the threshold acts", {"reinforce": False}),
        "supervised": (
            "fine-tune pi on the references, without rewards",
            {"supervised": True, "group_size": 1},
        ),
    }

    model: str = option("HuggingFaceTB/SmolVLM-500M-Instruct", "the model that is pi")
    tiles: bool = option(False, "also show a SmolVLM the photo in tiles: much slower")
    tile_grid: int = option(4, "tiles along the longer side, with --tiles; 4 as published", 1, 4)
    dtype: Literal["fp32", "bf16", "fp16"] = option("fp32", "of the pretrained models")  # type: ignore[assignment]
    verifier: str = option("google/siglip2-base-patch16-224", "the SigLIP that is V and L")
    photos: int = option(1000, "number of COCO photos", 1, 5000)
    policy_photos: int = option(192, "the most COCO photos to train pi on", 1, 10**5)
    split: Literal["test", "validation"] = option("test", "to tune, use validation: no MMHal-Bench")
    descriptions: int = option(100, "the most held-out photos to describe", 0, 5000)
    bench_questions: int = option(96, "the most MMHal-Bench questions to ask", 0, 96)
    adapter_scale: float = option(0.7, "of the trained adapter; higher denies more premises", 0, 2)
    threshold: float = option(
        0.0, "drop a sentence if an object's margin exceeds this; lower drops more", -1000, 1000
    )

    # F
    hscl: bool = option(True, "use F for corrections in training, and for the threshold")
    tau: float = option(0.01, "temperature of L_HSCL", 1e-4, 100)
    verifier_steps: int = option(300, "gradient steps of line 7", 0, 10**6)
    matrix_lr: float = option(5e-5, "Adam's learning rate for F's matrix")
    bias_lr: float = option(5e-4, "Adam's learning rate for F's bias")

    # pi
    reinforce: bool = option(True, "train pi by line 14")
    supervised: bool = option(False, "train pi on the references; it needs --group-size 1")
    steps: int = option(36, "gradient steps of line 14", 1, 10**6)
    num_envs: int = option(16, "questions in an update", 1, 1024, key="questions")
    group_size: int = option(4, "answers that are sampled for each question", 1, 32)
    rank: int = option(4, "rank of the LoRA adapters", 1, 256)
    lr: float = option(4e-4, "Adam's learning rate for pi")
    beta: float = 0.25
    rollout: int = field(default=1, init=False)  # an episode takes one time step
    gamma: float = field(default=0.0, init=False)
    replay: int = field(default=0, init=False)  # line 7 runs first
    capacity: int = field(default=1, init=False)
    data_digest: str = option("", "", key="data")  # of the questions and photos

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_envs * self.group_size > MAX_BATCH_SIZE:
            raise UserError(f"--questions times --group-size must be at most {MAX_BATCH_SIZE:,}")
        if self.supervised != (self.group_size == 1):
            raise UserError("--group-size must be 1 with --supervised, and at least 2 without it")

    def check_training(self) -> None:
        """Raise a UserError if a run of this type cannot be trained."""
