"""hsclrl.train for a long run: a learning rate schedule, a log, and checkpoints to resume from."""

import copy
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from tqdm import tqdm

import hsclrl
from hsclrl_lab.files import UserError, encode_json_lines, read_jsonl, report_malformed
from hsclrl_lab.runs import checkpoints
from hsclrl_lab.runs.directory import OUTPUT_FILES
from hsclrl_lab.runs.formats import FORMAT
from hsclrl_lab.runs.settings import RunSettings

CHECKPOINT_SECONDS = 60
LOG_FILES = ("log.jsonl", "stats.jsonl")
STOP_SIGNALS = [
    member for member in signal.Signals if member.name in ("SIGINT", "SIGTERM", "SIGHUP")
]
# tqdm's default lock starts multiprocessing's resource tracker, a process that SIGHUP would kill.
tqdm.set_lock(threading.RLock())


@contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Yield a list that collects STOP_SIGNALS, except one that is ignored, as under nohup."""
    received: list[int] = []
    handlers = {}
    if threading.current_thread() is threading.main_thread():  # no other thread may set a handler
        for signal_number in STOP_SIGNALS:
            if signal.getsignal(signal_number) not in (signal.SIG_IGN, None):
                handlers[signal_number] = signal.signal(
                    signal_number, lambda x, _: received.append(x)
                )
    try:
        yield received
    finally:
        for signal_number, handler in handlers.items():
            signal.signal(signal_number, handler)


class Trainer:
    """`env` is an hsclrl.VectorEnv with a state_dict. `update_fn` may have one too."""

    def __init__(
        self,
        run_directory: Path,
        agent: Any,
        env: Any,
        optimizer: torch.optim.Optimizer,
        settings: RunSettings,
        update_fn: Any = hsclrl.update,
    ) -> None:
        self.run_directory = run_directory
        self.checkpoint_path = run_directory / "checkpoint.pt"
        self.agent = agent
        self.env = env
        self.optimizer = optimizer
        self.settings = settings
        self.scheduled_settings = copy.copy(settings)
        self.update_fn = update_fn
        self.buffer = hsclrl.build_buffer(settings)
        self.device = next(agent.parameters()).device
        self.initial_lrs = [group["lr"] for group in optimizer.param_groups]
        self.step = 0  # time steps so far
        self.seconds = 0.0
        self.initial_steps = 0  # environment steps that the weights had before this run, by --from

    def append_log(self, name: str, rows: Iterable[dict[str, Any]]) -> None:
        with (self.run_directory / name).open("ab") as file:
            file.writelines(encode_json_lines(rows))

    def read_log(self, name: str) -> list[dict[str, Any]]:
        return [row for _, row in read_jsonl(self.run_directory / name)]

    def train(self, steps: int, num_envs: int, on_update: Callable[[], tuple[dict, str]]) -> None:
        """Resume from the checkpoint, and train until time step `steps`.

        After each update, `on_update` returns more fields for the log and a text for the bar.
        """
        self.load_checkpoint()
        self.apply_schedules(steps, num_envs)
        arguments = self.agent, self.env, self.optimizer, self.scheduled_settings, steps - self.step
        logs = hsclrl.train(*arguments, self.buffer, self.update_fn)
        style = {"unit": " steps", "unit_scale": True, "smoothing": 0.02, "mininterval": 1}
        bar = tqdm(total=steps * num_envs, initial=self.step * num_envs, **style)
        save_time = time.perf_counter()
        start_time = save_time - self.seconds
        try:
            with defer_signals() as signals:  # so that the run stops between two updates
                for log in logs:
                    self.step = min(self.step + self.settings.rollout, steps)
                    self.apply_schedules(steps, num_envs)
                    fields, text = on_update()
                    self.append_log("log.jsonl", [{"steps": self.step * num_envs, **log, **fields}])
                    with suppress(OSError):  # stderr may be closed
                        bar.set_postfix_str(text, refresh=False)
                        bar.update(self.step * num_envs - bar.n)
                    now = time.perf_counter()
                    self.seconds = now - start_time
                    interrupted = bool(signals)
                    if interrupted or self.step == steps or now - save_time > CHECKPOINT_SECONDS:
                        self.save_checkpoint(finished=self.step == steps)
                        save_time = now
                    if interrupted:
                        raise KeyboardInterrupt
        except FloatingPointError as error:
            note = "; the last checkpoint is kept" if self.checkpoint_path.exists() else ""
            raise UserError(f"{error}{note}") from error
        finally:
            with suppress(OSError):
                bar.close()

    def apply_schedules(self, steps: int, num_envs: int) -> None:
        """Set gamma, and the learning rate, which is constant and then decays linearly to 0."""
        step_count = self.initial_steps + self.step * num_envs
        self.scheduled_settings.gamma = self.settings.get_gamma(step_count)
        progress = self.step / steps
        for group, initial_lr in zip(self.optimizer.param_groups, self.initial_lrs, strict=True):
            group["lr"] = initial_lr * min(1, (1 - progress) / self.settings.decay)

    def save_checkpoint(self, finished: bool) -> None:
        weights = checkpoints.get_trainable_weights(self.agent)
        if not all(weight.isfinite().all() for weight in weights.values()):
            raise FloatingPointError("the weights are not finite")
        log_sizes = {}
        for name in LOG_FILES:
            if (self.run_directory / name).exists():
                with (self.run_directory / name).open("ab") as file:
                    os.fsync(file.fileno())
                    log_sizes[name] = file.tell()
        checkpoint = {
            "format": FORMAT,
            "step": self.step,
            "initial_steps": self.initial_steps,
            "seconds": self.seconds,
            "agent": weights,
            "optimizer": checkpoints.get_optimizer_state(self.optimizer, self.agent),
            "task": self.env.state_dict(),
            "rng": torch.get_rng_state(),
            "cuda_rng": torch.cuda.get_rng_state() if self.device.type == "cuda" else None,
            "log_sizes": log_sizes,
        }
        # These two are large, and only resuming needs them.
        if hasattr(self.update_fn, "state_dict") and not finished:
            checkpoint["updater"] = self.update_fn.state_dict()
        if self.settings.replay and not finished:
            checkpoint["buffer"] = self.buffer.transitions
        checkpoints.write_tensors(self.checkpoint_path, checkpoint)

    def load_checkpoint(self) -> None:
        """Load the checkpoint if there is one, and truncate the logs to what it covers."""
        log_sizes = {}
        if self.checkpoint_path.exists():
            checkpoint = checkpoints.read_checkpoint(self.run_directory)
            with report_malformed(self.checkpoint_path):
                self.load_state(checkpoint)
                log_sizes = checkpoint["log_sizes"]
        for name, size in log_sizes.items():
            if (self.run_directory / name).stat().st_size < size:
                raise UserError(
                    f"{self.run_directory / name} is shorter than its checkpoint records"
                )
        for name in LOG_FILES:
            if (self.run_directory / name).exists():
                os.truncate(self.run_directory / name, log_sizes.get(name, 0))
        for name in OUTPUT_FILES:
            for temporary_path in self.run_directory.glob(f"{name}.*.partial"):
                temporary_path.unlink()

    def load_state(self, checkpoint: checkpoints.Checkpoint) -> None:
        def move_to_device(value: Any) -> Any:
            return tree_map_only(torch.Tensor, lambda x: x.to(self.device), value)

        self.step = checkpoint["step"]
        self.initial_steps = self.initial_steps or checkpoint["initial_steps"]
        self.seconds = checkpoint["seconds"]
        checkpoints.load_weights(self.agent, checkpoint["agent"])
        checkpoints.load_optimizer_state(self.optimizer, self.agent, checkpoint["optimizer"])
        self.env.load_state_dict(checkpoint["task"])
        if "updater" in checkpoint:
            self.update_fn.load_state_dict(move_to_device(checkpoint["updater"]))
        for *fields, terminated, truncated in checkpoint.get("buffer", []):
            self.buffer.add(*move_to_device(fields), terminated, truncated)
        torch.set_rng_state(checkpoint["rng"])
        if checkpoint["cuda_rng"] is not None and torch.cuda.is_available():
            torch.cuda.set_rng_state(checkpoint["cuda_rng"])
