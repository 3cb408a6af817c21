"""Atomic writes, JSON and JSON Lines, and the exception for bad input."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

MAX_LINE_BYTES = 10_000_000  # in JSON Lines


class UserError(Exception):
    """Bad input. The scripts print its message as one line, without a traceback."""


def compute_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


@contextmanager
def report_malformed(path: Path) -> Iterator[None]:
    """Turn a missing key or a wrong type in the contents of `path` into a UserError."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{path} is malformed: {error!r}") from error


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Write to a temporary file, then rename it to `path`, so a crash leaves no partial file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        with temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:  # ENOSPC does not name the file
        raise UserError(f"cannot write {path}: {error}") from error
    finally:
        temporary_path.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps(value, indent=1).encode() + b"\n")


def encode_json_lines(rows: Iterable[Any]) -> Iterator[bytes]:
    return (json.dumps(row).encode() + b"\n" for row in rows)


def write_jsonl(path: Path, rows: Iterable[Any]) -> None:
    with atomic_write(path) as file:
        file.writelines(encode_json_lines(rows))


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())  # json detects UTF-8, UTF-16 and a BOM in bytes
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from error


def read_jsonl(path: Path) -> Iterator[tuple[int, Any]]:
    """Yield the line number and the value of each line that is not blank."""
    with path.open(encoding="latin-1") as file:  # any newline; each line is decoded on its own
        lines = iter(lambda: file.readline(MAX_LINE_BYTES + 1), "")
        for line_number, line in enumerate(lines, 1):
            if len(line) > MAX_LINE_BYTES:
                raise UserError(f"{path}, line {line_number}: over {MAX_LINE_BYTES:,} bytes")
            try:
                text = line.encode("latin-1").decode("utf-8-sig").strip()
                if text:
                    yield line_number, json.loads(text)
            except (ValueError, RecursionError) as error:
                hint = "; write a backslash as / or \\\\" if "escape" in str(error) else ""
                message = f"{path}, line {line_number}: not JSON in UTF-8 ({error}){hint}"
                raise UserError(message) from error
