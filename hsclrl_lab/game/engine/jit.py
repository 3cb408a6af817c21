"""numba.njit with an on-disk cache that any edit to the engine invalidates.

numba compiles global constants and callees into a function, but checks only that function's own
file for changes. So the name of its cache has a digest of every file that they come from.
"""

import inspect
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
    return compute_digest(
        b"".join(path.read_bytes() for path in [*paths, constants.root / "data.yaml"])
    )


def jit(function: Callable) -> Any:
    """The compiled function releases the GIL. It may call the engine, and its own package."""
    function.__qualname__ += f"_{hash_sources(Path(inspect.getfile(function)).parent)}"
    try:
        return numba.njit(function, cache=True, nogil=True)
    except RuntimeError:  # numba found no writable directory, so each process compiles
        return numba.njit(function, nogil=True)
