"""numba.njit with an on-disk cache that any edit to the engine invalidates.

numba compiles global constants and callees into a function, but checks only that function's own
file for changes. So the cache directory is named after a digest of every file that they come from.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from crafter import constants

from hsclrl_lab.files import compute_digest

ENGINE = Path(__file__).parent
SOURCES = [*sorted(ENGINE.glob("*.py")), constants.root / "data.yaml"]
DIGEST = compute_digest(b"".join(path.read_bytes() for path in SOURCES))


def set_thread_count(count: int) -> None:
    """Set the number of threads of numba.prange, up to the number of cores."""
    config: Any = numba.config
    if config.THREADING_LAYER == "default":  # OpenMP busy-waits, and resets PyTorch's thread count
        config.THREADING_LAYER = "workqueue"
    numba.set_num_threads(min(count, config.NUMBA_NUM_THREADS))


def jit(function: Callable, parallel: bool = False) -> Any:
    """The compiled function releases the GIL. With `parallel`, its numba.prange uses threads."""
    config: Any = numba.config
    user_directory = config.CACHE_DIR  # from NUMBA_CACHE_DIR
    config.CACHE_DIR = os.path.join(user_directory or ENGINE / "__pycache__", DIGEST)
    try:
        return numba.njit(function, cache=True, nogil=True, parallel=parallel)
    finally:
        config.CACHE_DIR = user_directory
