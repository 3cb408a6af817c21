"""A disk cache of a frozen model's outputs, one compressed JSON file for each input."""

import gzip
import hashlib
import json
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from hsclrl_lab.files import atomic_write


class Cache:
    """Entries belong to `model`'s weights and to `context`. Without `root`, nothing is stored."""

    def __init__(
        self, root: Path | None, model: torch.nn.Module, context: Iterable[Any] = ()
    ) -> None:
        self.directory = None
        if root:
            digest = hashlib.sha256(repr(list(context)).encode())
            for weight in model.parameters():
                digest.update(weight.detach().cpu().flatten().view(torch.uint8).numpy().data)
            self.directory = root / digest.hexdigest()[:16]

    def get_values[Key](
        self, keys: Iterable[Key], compute: Callable[[list[Key]], Iterable[tuple[Key, Any]]]
    ) -> dict[Key, Any]:
        """Return each key's value. `compute` yields (key, value) for missing or corrupt entries."""
        values = {key: self.read_entry(key) for key in keys}
        for key, value in compute([key for key, value in values.items() if value is None]):
            values[key] = value
            if self.directory:
                with atomic_write(self.directory / get_file_name(key)) as file:
                    file.write(gzip.compress(json.dumps(value).encode()))
        return values

    def read_entry(self, key: object) -> Any:
        if not self.directory:
            return None
        try:  # gzip verifies a checksum
            return json.loads(gzip.decompress((self.directory / get_file_name(key)).read_bytes()))
        except (FileNotFoundError, gzip.BadGzipFile, EOFError, zlib.error, ValueError):
            return None


def get_file_name(key: object) -> str:
    return f"{hashlib.sha256(str(key).encode()).hexdigest()[:32]}.json.gz"
