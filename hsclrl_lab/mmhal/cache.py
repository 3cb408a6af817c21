"""A cache of a frozen model's outputs, one file for each input."""

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from hsclrl_lab.files import UserError
from hsclrl_lab.runs.checkpoints import read_tensors, write_tensors

MEMORY_ENTRIES = 128


def hash_weights(weights: Iterable[torch.Tensor], context: Iterable[Any] = ()) -> str:
    digest = hashlib.sha256(repr(list(context)).encode())
    for weight in weights:
        digest.update(weight.detach().cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


class Cache:
    """Entries belong to `model`'s weights and to `context`.

    Without `root`, the newest MEMORY_ENTRIES are kept in memory.
    """

    def __init__(
        self, root: Path | None, model: torch.nn.Module, context: Iterable[Any] = ()
    ) -> None:
        self.directory = root and root / hash_weights(model.parameters(), context)
        self.entries: dict[Any, Any] = {}

    def get_values[Key](
        self, keys: Iterable[Key], compute: Callable[[list[Key]], Iterable[tuple[Key, Any]]]
    ) -> dict[Key, Any]:
        """Return each key's value. `compute` yields (key, value) for missing or corrupt entries."""
        values = {key: self.read_entry(key) for key in keys}
        for key, value in compute([key for key, value in values.items() if value is None]):
            values[key] = value
            self.write_entry(key, value)
        return values

    def read_entry(self, key: object) -> Any:
        if not self.directory:
            return self.entries.get(key)
        try:
            return read_tensors(self.directory / get_file_name(key))
        except (FileNotFoundError, UserError):
            return None

    def write_entry(self, key: object, value: Any) -> None:
        if self.directory:
            return write_tensors(self.directory / get_file_name(key), value)
        self.entries[key] = value
        if len(self.entries) > MEMORY_ENTRIES:
            del self.entries[next(iter(self.entries))]


def get_file_name(key: object) -> str:
    return f"{hashlib.sha256(str(key).encode()).hexdigest()[:32]}.pt"
