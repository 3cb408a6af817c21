"""A run directory: one set of settings, one process at a time, and its results."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock

from hsclrl_lab.files import UserError, compute_digest, read_json, report_malformed, write_json
from hsclrl_lab.runs.code import hash_code
from hsclrl_lab.runs.formats import FORMAT, get_settings_type, upgrade_contents
from hsclrl_lab.runs.settings import RunSettings

OUTPUT_FILES = """settings.json checkpoint.pt results.json log.jsonl stats.jsonl eval/episodes.jsonl
curves.png success_rates.png episode.gif responses.json responses_before.json held_out.json
answers.png adapter_config.json adapter_model.safetensors""".split()
Results = dict[str, Any]


def read_settings[S: RunSettings](run_directory: Path, settings_type: type[S]) -> S:
    path = run_directory / "settings.json"
    if not path.exists():
        raise UserError(f"{run_directory} is not a run directory: it has no settings.json")
    return parse_settings(read_json(path), path, settings_type)


def parse_settings[S: RunSettings](contents: Any, path: Path, settings_type: type[S]) -> S:
    """The header in `path` selects their type: `settings_type`, or another of its script."""
    header = upgrade_contents(contents, path, "settings.json")
    with report_malformed(path):
        stored_type = get_settings_type(header["experiment"])
        stored_script, script = (
            kind.EXPERIMENT.split("-")[0] for kind in (stored_type, settings_type)
        )
        if stored_script != script:
            raise UserError(f"{path} is from a run of {stored_script}, not of {script}")
        values = header["settings"]
        for key in sorted(values.keys() ^ stored_type.get_fields().keys()):
            problem = "unknown" if key in values else "missing"
            raise UserError(f"{path}: the setting {key} is {problem}")
        return stored_type.from_dict(values)


def resolve_run[S: RunSettings](
    settings_type: type[S], options: dict[str, Any], run_directory: Path | None, base: S | None
) -> tuple[Path, S]:
    """Return a run's directory and settings. `options` must agree with those of a stored run."""
    if not (run_directory and (run_directory / "settings.json").exists()):
        settings = settings_type.from_options(options, base)
        run_directory = run_directory or get_default_directory(settings)
        if not (run_directory / "settings.json").exists():
            return run_directory, settings
    settings = read_settings(run_directory, settings_type)
    if type(settings) is not settings_type:
        raise UserError(f"{run_directory} holds a run of another agent. Choose another --out")
    stored = settings.to_dict()
    conflicts = [
        f"{key} {stored[key]!r}, not {x!r}" for key, x in options.items() if stored[key] != x
    ]
    if conflicts:
        message = f"{run_directory} holds a run with {'; '.join(conflicts)}. Choose another --out"
        raise UserError(message)
    return run_directory, settings


def get_default_directory(settings: RunSettings) -> Path:
    """Other settings or other code give another directory."""
    code = hash_code(settings.TRAINING_CODE)
    name = f"{settings.DIRECTORY_PREFIX} {settings.format_label()} code={code}".replace(" ", "-")
    safe_name = re.sub(r"[^\w.=+-]", "_", name)[:150]
    return Path(
        "runs", name if safe_name == name else f"{safe_name}-{compute_digest(name.encode())}"
    )


def is_finished(run_directory: Path) -> bool:
    return (run_directory / "settings.json").exists() and (run_directory / "results.json").exists()


def execute_run(
    run_directory: Path, settings: RunSettings, experiment: Callable[[], Results]
) -> None:
    """Lock the directory, call `experiment` and write its results, unless the run is finished."""
    settings_path = run_directory / "settings.json"
    code = hash_code(settings.TRAINING_CODE)
    # A run of formats 1 to 6 records no code, and its code was another.
    stored_code = (
        read_json(settings_path).get("code", "unknown") if settings_path.exists() else code
    )
    if stored_code != code:
        print(f"The code has changed since this run began: it was {stored_code}, and is {code}.")
        code = f"{stored_code}+{code}"
    if is_finished(run_directory):  # it may be read-only
        return print(
            f"This is the stored result of {run_directory}. Nothing was trained or evaluated now."
        )
    existing = [name for name in OUTPUT_FILES if (run_directory / name).exists()]
    if existing and not settings_path.exists():
        message = f"{run_directory} is not a run directory, and a run would overwrite its"
        raise UserError(f"{message} {existing[0]}")
    run_directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(run_directory / ".lock").acquire(timeout=0)
    except filelock.Timeout:
        raise UserError(f"{run_directory} is in use by another process") from None
    with lock:
        header = {
            "format": FORMAT,
            "experiment": settings.EXPERIMENT,
            "code": code,
            "settings": settings.to_dict(),
        }
        is_new = not settings_path.exists()
        if is_new:
            write_json(settings_path, header)
        elif read_settings(run_directory, type(settings)) != settings:
            raise UserError(f"another process has just started a different run in {run_directory}")
        try:
            write_json(run_directory / "results.json", header | experiment())  # marks it finished
        except Exception:
            if is_new and not (run_directory / "checkpoint.pt").exists():
                for name in OUTPUT_FILES:  # so that a corrected command can use the directory
                    (run_directory / name).unlink(missing_ok=True)
            raise


def format_results[T](run_directory: Path, formatter: Callable[[Results], T]) -> T:
    """Apply `formatter` to a finished run's results.json."""
    path = run_directory / "results.json"
    if not path.exists():
        raise UserError(f"{run_directory} holds no finished run: it has no results.json")
    results = upgrade_contents(read_json(path), path)
    with report_malformed(path):
        return formatter(results)


def format_report(
    run_directory: Path, settings: RunSettings, formatter: Callable[[Results], str]
) -> str:
    """Return what a script prints for a finished run."""
    tables = format_results(run_directory, formatter)
    return f"{tables}\nSettings: {settings.format_label()}\nRun directory: {run_directory}"
