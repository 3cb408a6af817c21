"""Regenerate the tables in README.md and docs/results.md, and their figures, from data/results/."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hsclrl_lab.files import read_json
from hsclrl_lab.game.report import COLUMNS, PAPER
from hsclrl_lab.game.settings import Settings
from hsclrl_lab.maintainers.rerun import MMHAL, RESULTS
from hsclrl_lab.mmhal import bench
from hsclrl_lab.mmhal.evaluation import FILTERS
from hsclrl_lab.mmhal.metrics import format_interval
from hsclrl_lab.mmhal.report import draw_price_curves
from hsclrl_lab.runs import cli, plots

OFFICIAL = "train_score_1m"
BASELINES = FILTERS | {"confidence": "abstaining by confidence", "random": "abstaining at random"}


def load_runs(row: str) -> list[dict[str, Any]]:
    runs = map(read_json, RESULTS.glob(f"{row}-seed*.json"))
    return sorted(runs, key=lambda run: run["settings"]["seed"])


def format_spread(values: Sequence[float], digits: int = 1) -> str:
    """The mean, and the sample standard deviation if there are several values."""
    deviation = f" ± {np.std(values, ddof=1):.{digits}f}" if len(values) > 1 else ""
    return f"{np.mean(values):.{digits}f}{deviation}"


def format_markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def get_values(runs: Sequence[dict[str, Any]], name: str, scale: float = 1) -> list[float]:
    return [scale * run[name] for run in runs]


def format_headline(paper_rows: Iterable[str]) -> str:
    ours = {
        "**Ours, 5M steps**": load_runs("crafter-5M-default"),
        "**Ours, 1M steps**": load_runs("crafter-1M-default"),
        "Ours from pixels alone, 5M steps": load_runs("crafter-5M-no-caption"),
        "Ours from pixels alone, 1M steps": load_runs("crafter-1M-no-caption"),
    }
    rows = []
    for label, runs in ours.items():
        if runs:
            score, reward, official = (
                format_spread(get_values(runs, n)) for n in ("score", "reward", OFFICIAL)
            )
            ranges = (
                {min(x), max(x)}
                for x in (get_values(runs, "achievements"), get_values(runs, "depth"))
            )
            reached = [" to ".join(map(str, sorted(ends))) for ends in ranges]
            rows.append([label, str(len(runs)), score, reward, *reached, official])
    rows += [[f"Paper: {name}", "", *PAPER[name], ""] for name in paper_rows]
    return format_markdown(["", "Seeds", *COLUMNS, "Official"], rows)


def format_difference(ours: Sequence[float], theirs: Sequence[float]) -> str:
    """The difference of the means, with Student's 95% interval on the pooled variance."""
    difference = np.mean(ours) - np.mean(theirs)
    degrees_of_freedom = len(ours) + len(theirs) - 2
    variance = sum(len(row) * np.var(row) for row in (ours, theirs)) / degrees_of_freedom
    error = np.sqrt(variance / len(ours) + variance / len(theirs))
    t = np.linspace(0, 1000, 10**6)
    cdf = np.cumsum(
        (1 + t**2 / degrees_of_freedom) ** (-(degrees_of_freedom + 1) / 2)
    )  # of Student's density, up to t
    margin = t[np.searchsorted(cdf, 0.95 * cdf[-1])] * error
    return f"{difference:+.1f} [{difference - margin:+.1f}, {difference + margin:+.1f}]"


def format_ablations(caption: bool) -> str:
    """The presets with or without the caption, as differences from the first of them."""
    presets = [
        x for x in Settings.PRESETS if Settings.from_options({"preset": x}).caption == caption
    ]
    baseline = load_runs(f"crafter-1M-{presets[0]}")
    rows = []
    for preset in presets:
        text, _ = Settings.PRESETS[preset]
        runs = load_runs(f"crafter-1M-{preset}")
        if runs:
            row = [f"`{preset}`: {text}", ", ".join(f"{x:.1f}" for x in get_values(runs, "score"))]
            for name in ("score", OFFICIAL):
                ours = get_values(runs, name)
                theirs = get_values(baseline, name)
                row.append(
                    format_spread(ours) if runs == baseline else format_difference(ours, theirs)
                )
            shares = [
                format_spread(get_values(runs, name, 100))
                for name in ("false_claim_rate", "claim_rate")
            ]
            rows.append([*row, str(min(get_values(runs, "depth"))), *shares])
    names = "Each seed", "Score", "Official", "Least depth", "False claims (%)", "Claims (%)"
    return format_markdown(["", *names], rows)


def load_systems(questions: str) -> tuple[dict[str, list[dict]], list[int]]:
    """Return each row's per-question metrics for each seed, and each question's photo."""
    rows: dict[str, list[dict]] = {}
    for preset, label in reversed(MMHAL.items()):
        for run in load_runs(f"mmhal-{preset}"):
            sections = [x for x in run["sections"] if x["name"].startswith(f"{questions}/")]
            rows.setdefault("Base model", [sections[0]["systems"]["before"]])
            for section in sections if preset == "default" else []:
                baseline = BASELINES[section["name"].partition("/")[2]]
                rows.setdefault(baseline[0].upper() + baseline[1:], []).append(
                    section["systems"]["baseline"]
                )
            rows.setdefault(label, []).append(sections[0]["systems"]["after"])
    rows[MMHAL["default"]] = rows.pop(MMHAL["default"])  # last
    return rows, sections[0]["photos"]


def format_mmhal_table(*question_sets: str) -> str:
    """Each row's mean, then each seed, then the paired difference of the full method from it."""
    columns = {}
    for questions in question_sets:
        rows, photos = load_systems(questions)
        for metric in rows["Base model"][0]:
            values = {label: np.array([x[metric] for x in runs]) for label, runs in rows.items()}
            ours = values[MMHAL["default"]].mean(0)
            cells = [format_seeds(x.mean(1).tolist()) for x in values.values()]
            cells += [format_interval(ours - x.mean(0), photos) for x in list(values.values())[:-1]]
            suffix = f", {questions.replace('-', ' ')}" if len(question_sets) > 1 else ""
            columns[metric + suffix] = cells
    labels = [*rows, *(f"Full minus: {label}" for label in list(rows)[:-1])]
    return format_markdown(["", *columns], zip(labels, *columns.values(), strict=True))


def format_seeds(means: Sequence[float]) -> str:
    seeds = f" ({', '.join(f'{mean:.3f}' for mean in means)})" if len(means) > 1 else ""
    return f"{np.mean(means):.3f}{seeds}"


def format_aurocs() -> str:
    aurocs = [run["auroc"] for run in load_runs("mmhal-default")]
    labels = FILTERS | {"truncated": "the sentence's position", "trained": "F"}
    rows = [[labels[name], format_seeds([x[name] for x in aurocs])] for name in aurocs[0]]
    return format_markdown(["Score of a sentence", "AUROC"], rows)


def format_table1() -> str:
    full = load_runs("mmhal-default")
    columns = {"Base model": (full[:1], "before"), "Always abstaining": (full[:1], "abstain")}
    columns |= {label: (load_runs(f"mmhal-{preset}"), "after") for preset, label in MMHAL.items()}
    figures = [[run["systems"][s]["table1"] for run in runs] for runs, s in columns.values()]
    rows = [
        [row, *(format_spread(get_values(runs, row), 2) for runs in figures)] for row in bench.ROWS
    ]
    return format_markdown(["By the proxy judge", *columns], rows)


def draw_crafter(path: Path) -> None:
    with plots.create_figure(path, (13, 5), 1, 3) as (score_ax, false_claim_ax, ablation_ax):
        colors = {"default": "C0", "no-caption": "C1", "no-caption-no-hscl": "C2"}
        lines = {}
        for preset, color in colors.items():
            for curves in (run["curves"] for run in load_runs(f"crafter-1M-{preset}")):
                millions = np.divide(curves["steps"], 1e6)
                style = {"color": color, "lw": 1}
                (lines[preset],) = score_ax.plot(millions, curves["score"], **style)
                false_claim_ax.plot(millions, np.multiply(curves["false_claim_rate"], 100), **style)
        for name, dashes in (("Human experts", ":"), ("HSCL-RL, 1M steps", "--")):
            level = float(PAPER[name][0].split()[0])
            lines[f"Paper: {name}"] = score_ax.axhline(level, color="grey", ls=dashes)
        score_ax.set(title="Score while training, a line a seed", xlabel="million steps", ylim=0)
        score_ax.set(ylabel="score (%)")
        false_claim_ax.set(
            title="False claims while training",
            ylabel="% of actions while awake",
            xlabel="million steps",
            ylim=0,
        )
        note = "Labels, the bonus and the default's caption come from game state: not like for like"
        score_ax.figure.legend(
            lines.values(), lines, loc="outside lower center", ncols=5, title=note
        )
        for preset in reversed(Settings.PRESETS):
            scores = get_values(load_runs(f"crafter-1M-{preset}"), "score")
            if scores:
                ablation_ax.barh(preset, np.mean(scores), color=colors.get(preset, "lightgrey"))
                ablation_ax.plot(scores, [preset] * len(scores), "k.", clip_on=False)
        ablation_ax.set(title="Each seed at 1M", ymargin=0.01)
        ablation_ax.set(xlabel="score (%)", ylabel="preset")


def draw_learning_curve(path: Path) -> None:
    labels = {
        "crafter-5M-default": "Ours",
        "crafter-5M-no-caption": "Ours from pixels alone",
    }
    with plots.create_figure(path, (7, 4)) as (ax,):
        for index, (row, label) in enumerate(labels.items()):
            for seed, run in enumerate(load_runs(row)):
                millions = np.divide(run["curves"]["steps"], 1e6)
                style = {"color": f"C{index}", "lw": 1, "label": None if seed else label}
                ax.plot(millions, run["curves"]["score"], **style)
        for name, dashes in (("Human experts", ":"), ("HSCL-RL, 5M steps", "--")):
            level = float(PAPER[name][0].split()[0])
            ax.axhline(level, color="grey", ls=dashes, label=f"Paper: {name}")
        ax.set(title="Crafter score of recent training episodes, a line a seed", xlim=0, ylim=0)
        ax.set(xlabel="million steps", ylabel="score (%)")
        ax.figure.legend(loc="outside lower center", ncols=2)


@cli.report_errors()
def main() -> None:
    pages = {path: path.read_text("utf-8") for path in (Path("README.md"), Path("docs/results.md"))}
    tables = {
        "ablations": format_ablations(caption=True),
        "pixels": format_ablations(caption=False),
    }
    tables["table1"] = format_table1()
    tables |= {
        name: format_mmhal_table(name) for name in ("questions", "descriptions", "benchmark")
    }
    tables["premises"] = format_mmhal_table("false-premises", "true-premises")
    tables["auroc"] = format_aurocs()
    tables["crafter"] = format_headline(PAPER)
    tables["headline"] = format_headline(
        ["HSCL-RL, 5M steps", "HSCL-RL, 1M steps", "Human experts"]
    )
    for path, text in pages.items():
        text = re.sub(r"(<!-- (\S+) -->\n)(\|.*\n)*", lambda m: f"{m[1]}{tables[m[2]]}\n", text)
        path.write_text(text, "utf-8")
    draw_crafter(RESULTS / "crafter.png")
    draw_learning_curve(RESULTS / "learning_curve.png")
    draw_price_curves(
        RESULTS / "price.png", [x["price_curves"] for x in load_runs("mmhal-default")]
    )


if __name__ == "__main__":
    main()
