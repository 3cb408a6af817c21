"""Reading and writing checkpoint.pt, and the weights and optimizer state in it."""

import io
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hsclrl_lab.files import UserError, atomic_write, compute_digest, report_malformed
from hsclrl_lab.runs.formats import upgrade_contents
from hsclrl_lab.runs.settings import RunSettings

Checkpoint = dict[str, Any]


def read_tensors(path: Path) -> Any:
    """Return what `write_tensors` wrote, with its tensors on the CPU."""
    with path.open("rb") as file:
        try:
            if zipfile.ZipFile(file).testzip():  # torch.load does not verify the checksums
                raise zipfile.BadZipFile
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # corruption can raise almost any exception
            raise UserError(f"{path} is corrupt, or is not a checkpoint of hsclrl") from error


def read_checkpoint(run_directory: Path) -> Checkpoint:
    """Return the checkpoint in the current format."""
    path = run_directory / "checkpoint.pt"
    checkpoint = upgrade_contents(read_tensors(path), path)
    with report_malformed(path):
        is_finite = all(weight.isfinite().all() for weight in checkpoint["agent"].values())
    if not is_finite:
        raise UserError(f"{path} holds weights that are not finite")
    return checkpoint


def read_source_checkpoint(
    source_directory: Path | None, run_directory: Path, settings: RunSettings
) -> Checkpoint | None:
    """Return the checkpoint of --evaluate or --from, which a run needs until it has its own."""
    if source_directory:
        return read_checkpoint(source_directory)
    has_checkpoint = (run_directory / "checkpoint.pt").exists()
    if settings.evaluated_digest or (settings.initial_digest and not has_checkpoint):
        message = f"{run_directory} needs another run's weights: repeat its --evaluate or --from"
        raise UserError(message)
    return None


def write_tensors(path: Path, value: Any) -> None:
    serialized = io.BytesIO()  # given a file, torch.save would hide the cause of a failed write
    torch.save(value, serialized)
    with atomic_write(path) as file:
        file.write(serialized.getbuffer())


def hash_checkpoint(run_directory: Path) -> str:
    return compute_digest((run_directory / "checkpoint.pt").read_bytes())


def get_trainable_weights(agent: nn.Module) -> dict[str, Tensor]:
    return {name: weight for name, weight in agent.named_parameters() if weight.requires_grad}


def load_weights(agent: nn.Module, weights: dict[str, Tensor]) -> None:
    """A checkpoint holds the trainable weights only."""
    expected_shapes = {name: x.shape for name, x in get_trainable_weights(agent).items()}
    if {name: x.shape for name, x in weights.items()} != expected_shapes:
        raise UserError("the checkpoint does not fit the agent that the settings describe")
    agent.load_state_dict(weights, strict=False)


def get_optimizer_state(optimizer: Optimizer, agent: nn.Module) -> dict[str, dict]:
    """Return each parameter's state by name. PyTorch's own state_dict stores it by position."""
    return {
        name: optimizer.state[x] for name, x in agent.named_parameters() if x in optimizer.state
    }


def load_optimizer_state(optimizer: Optimizer, agent: nn.Module, state: dict[str, dict]) -> None:
    names = {parameter: name for name, parameter in agent.named_parameters()}
    ordered = [
        names[parameter] for group in optimizer.param_groups for parameter in group["params"]
    ]
    by_position = {index: state[name] for index, name in enumerate(ordered) if name in state}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": by_position})
