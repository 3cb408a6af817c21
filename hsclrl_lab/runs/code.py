"""A digest of the code that trains a run, so that an edit makes another run."""

import ast
from collections.abc import Iterable
from pathlib import Path

import hsclrl
import hsclrl_lab
from hsclrl_lab.files import compute_digest

SHARED_CODE = ["hsclrl_lab/runs/trainer.py"]
UNHASHED_FILES = ("report.py", "animation.py", "play.py", "gym_env.py", "sb3_env.py")


def normalize_source(path: Path) -> str:
    """Return the file's syntax tree as text, which has no comments, docstrings or formatting."""
    tree = ast.parse(path.read_bytes())
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(
            node
        ):
            del node.body[0]
    return ast.unparse(tree)


def hash_code(patterns: Iterable[str]) -> str:
    """Hash hsclrl.py, SHARED_CODE and the files that match `patterns`."""
    root = Path(hsclrl_lab.__file__).parents[1]
    paths = [path for pattern in [*SHARED_CODE, *patterns] for path in sorted(root.glob(pattern))]
    paths = [Path(hsclrl.__file__), *(path for path in paths if path.name not in UNHASHED_FILES)]
    return compute_digest("\n".join(map(normalize_source, paths)).encode())[:8]
