"""Figures, rendered to files without a display."""

__lazy_modules__ = ["matplotlib.figure"]  # slow to import, and only the end of a run needs it

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from matplotlib.figure import Figure

LINE_STYLES = ("-", "--", ":", "-.")  # one for each cycle of the ten colors


@contextmanager
def create_figure(
    path: Path, size: tuple[float, float], rows: int = 1, columns: int = 1
) -> Iterator[list]:
    """Yield the list of axes, then save the figure to `path`."""
    figure = Figure(figsize=size, layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False).flat)
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
    yield axes
    figure.savefig(path, dpi=100)


def draw_curves(runs: dict[str, dict[str, list]], path: Path, titles: dict[str, str]) -> bool:
    """Draw a subplot for each metric, with a line for each run. Return whether there was any."""
    names = list({name: 0 for curves in runs.values() for name in curves if name != "steps"})
    if not names:
        return False
    rows = -(-len(names) // 3)
    lines = {}
    with create_figure(path, (11, 3 * rows + 0.2 * len(runs)), rows, min(len(names), 3)) as axes:
        for ax, name in zip(axes, names, strict=False):
            for index, (label, curves) in enumerate(runs.items()):
                if name in curves:
                    style = {"color": f"C{index}", "linestyle": LINE_STYLES[index // 10 % 4]}
                    (lines[label],) = ax.plot(curves["steps"], curves[name], marker=".", **style)
            ylabel = name.replace("_", " ")
            ax.set(title=titles.get(name, f"{ylabel} in training"), xlabel="steps", ylabel=ylabel)
            ax.locator_params("x", nbins=5)
            ax.grid(alpha=0.3)
        for ax in axes[len(names) :]:
            ax.axis("off")
        if any(lines):
            legend = axes[0].figure.legend(lines.values(), lines, loc="outside lower left")
            for text in legend.get_texts():
                text.set_parse_math(False)
    return True
