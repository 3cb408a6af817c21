"""Compare finished runs: a table with a row for each group of seeds, and their curves."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from hsclrl_lab.files import read_json, report_malformed
from hsclrl_lab.runs import plots
from hsclrl_lab.runs.directory import Results, format_results, parse_settings, read_settings
from hsclrl_lab.runs.formats import upgrade_contents
from hsclrl_lab.runs.settings import RunSettings


def compute_t_quantile(degrees_of_freedom: int) -> float:
    """Return Student's t for a two-sided 95% interval, by integrating its density."""
    t = np.linspace(0, 5000, 2 * 10**6)
    cdf = np.cumsum((1 + t**2 / degrees_of_freedom) ** (-(degrees_of_freedom + 1) / 2))
    return float(t[np.searchsorted(cdf, 0.95 * cdf[-1])])


def format_mean(values: Sequence[float]) -> str:
    """The mean over seeds, and its 95% interval if there are several."""
    mean = np.mean(values)
    digits = 1 if abs(mean) >= 1 else 3
    if len(values) == 1:
        return f"{mean:.{digits}f}"
    margin = compute_t_quantile(len(values) - 1) * np.std(values, ddof=1) / len(values) ** 0.5
    return f"{mean:.{digits}f} [{mean - margin:.{digits}f}, {mean + margin:.{digits}f}]"


def read_run(path: Path, settings_type: type[RunSettings]) -> tuple[RunSettings, Results]:
    """`path` is a run directory, or a copy of its results.json, as those in data/results/ are."""
    if not path.is_file():
        return read_settings(path, settings_type), format_results(path, dict)
    contents = read_json(path)
    results = upgrade_contents(contents, path, "results.json")
    return parse_settings(contents, path, settings_type), results


def average_curves(runs: Sequence[Results]) -> dict[str, list]:
    """Return the mean of each curve, at the steps of the first run that has any."""
    curves = [run["curves"] for run in runs if run.get("curves")]
    return {
        name: np.mean(
            [
                np.interp(curves[0]["steps"], run_curves["steps"], run_curves[name])
                for run_curves in curves
            ],
            0,
        ).tolist()
        for name in (curves[0] if curves else [])
    }


def compare_runs(
    paths: Sequence[Path],
    settings_type: type[RunSettings],
    compute_summary: Callable[[Results], dict[str, float]],
    output_directory: Path | None,
) -> str:
    """Runs that differ only in their seeds form a group. A repeated seed gets a row of its own."""
    figure_path = (output_directory or Path("runs")) / "compare.png"
    groups: dict[tuple[str, str], dict[int, Results]] = {}
    for path in paths:
        if path.name == figure_path.name and len(paths) > 1:  # runs/* has it
            continue
        settings, results = read_run(path, settings_type)
        with report_malformed(path):
            results["summary"] = compute_summary(results)
        label = replace(settings, seed=0).format_label().replace(" seed=0", "")
        if type(settings) is not settings_type:  # another agent may have a preset of the same name
            label = f"{settings.EXPERIMENT}: {label}"
        key = label, results.get("code") or "unknown"
        if settings.seed in groups.get(key, {}):
            key = f"{label} ({path})", key[1]
        groups.setdefault(key, {})[settings.seed] = results

    names = dict.fromkeys(
        name for runs in groups.values() for run in runs.values() for name in run["summary"]
    )
    rows = [["", "Code", "Seeds", *names]]
    curves = {}
    for (label, code), runs in groups.items():
        columns = [
            [run["summary"][name] for run in runs.values() if name in run["summary"]]
            for name in names
        ]
        cells = [format_mean(values) if values else "-" for values in columns]
        rows.append([label, code, ",".join(map(str, sorted(runs))), *cells])
        curves[f"{label}, code {code}"] = average_curves(list(runs.values()))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    figure_path.parent.mkdir(parents=True, exist_ok=True)
    has_curves = plots.draw_curves(curves, figure_path, settings_type.TITLES)
    note = f"Curves: {figure_path}" if has_curves else "No run has curves."
    return "\n".join([*lines, f"Each cell is a mean over seeds, with its 95% interval. {note}"])
