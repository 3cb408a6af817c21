"""numba.njit with an on-disk cache that any edit to the engine invalidates.

numba compiles global constants and callees into a function, but checks only that function's own
file for changes. So the cache directory is named after a digest of every file that they come from.
"""

import inspect
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
from crafter import constants

from hsclrl_lab.files import compute_digest

ENGINE = Path(__file__).parent


@cache
def hash_sources(package_directory: Path) -> str:
    paths = sorted({*ENGINE.glob("*.py"), *package_directory.glob("*.py")})
    return compute_digest(b"".join(x.read_bytes() for x in [*paths, constants.root / "data.yaml"]))


def jit(function: Callable) -> Any:
    """The compiled function releases the GIL. It may call the engine, and its own package."""
    config: Any = numba.config
    user_directory = config.CACHE_DIR  # from NUMBA_CACHE_DIR
    digest = hash_sources(Path(inspect.getfile(function)).parent)
    config.CACHE_DIR = os.path.join(user_directory or ENGINE / "__pycache__", digest)
    try:
        return numba.njit(function, cache=True, nogil=True)
    finally:
        config.CACHE_DIR = user_directory
