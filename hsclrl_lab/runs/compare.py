"""Compare finished runs: a table, and their curves in one figure."""

from collections.abc import Callable, Sequence
from pathlib import Path

from hsclrl_lab.files import UserError
from hsclrl_lab.runs import plots
from hsclrl_lab.runs.directory import Results, format_results, read_settings
from hsclrl_lab.runs.settings import RunSettings


def compare_runs(
    run_directories: Sequence[Path],
    settings_type: type[RunSettings],
    format_summary: Callable[[Results], dict[str, str]],
    output_directory: Path | None,
) -> str:
    """Each run is labeled by its settings, and also by its directory if they are not unique."""
    run_directories = [x for x in run_directories if not x.is_file()]  # runs/* has compare.png
    if not run_directories:
        raise UserError("--compare needs run directories, and got only files")
    labels = [read_settings(path, settings_type).format_label() for path in run_directories]
    rows = {}
    curves = {}
    for label, path in zip(labels, run_directories, strict=True):
        name = label if labels.count(label) == 1 else f"{label} ({path})"
        rows[name] = format_results(path, format_summary)
        curves[name] = format_results(path, lambda results: results.get("curves", {}))
    figure_path = (output_directory or Path("runs")) / "compare.png"
    figure_path.parent.mkdir(parents=True, exist_ok=True)
    has_curves = plots.draw_curves(curves, figure_path, settings_type.TITLES)
    width = max(map(len, rows))
    columns = dict.fromkeys(column for row in rows.values() for column in row)
    lines = [
        f"{name:{width}}" + "".join(f"{row.get(c, '-'):>{max(len(c), 12) + 2}}" for c in columns)
        for name, row in ({"": {c: c for c in columns}} | rows).items()
    ]
    return "\n".join([*lines, f"Curves: {figure_path}" if has_curves else "No run has curves."])
