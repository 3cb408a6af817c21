"""Regenerate the tables in README.md and docs/, and their figures, from data/results/."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hsclrl_lab.files import read_json
from hsclrl_lab.game.report import COLUMNS, PAPER
from hsclrl_lab.maintainers.rerun import (
    ADDITIONS,
    CAPTION_ABLATIONS,
    MMHAL,
    RESULTS,
    list_addition_rows,
)
from hsclrl_lab.mmhal import bench
from hsclrl_lab.mmhal.metrics import format_interval
from hsclrl_lab.runs import cli, plots
from hsclrl_lab.runs.compare import compute_t_quantile

OFFICIAL = "train_score_1m"
PAGES = ("README.md", "docs/results.md", "data/results/README.md")
PUBLISHED = {  # the official score, the trained agent's, and the protocol
    "Achievement Distillation": ("21.8 ± 1.4", "", "1M steps; listed as using external knowledge"),
    "Curious Replay": ("19.4 ± 1.6", "", "1M steps"),
    "EMERALD": ("", "58.1", "10M steps, 256 episodes"),
}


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
    """Only a run of 1M steps has an official score: a longer one decays its learning rate later."""
    project_rows = {
        "**Ours, 1M steps**": "crafter-1M-default",
        "**Ours, 5M steps**": "crafter-5M-default",
    }
    rows = []
    for label, name in project_rows.items():
        runs = load_runs(name)
        official, score, reward = (
            format_spread(get_values(runs, key)) for key in (OFFICIAL, "score", "reward")
        )
        reached = [format_range(get_values(runs, key)) for key in ("achievements", "depth")]
        official = official if "1M" in name else ""
        rows.append([label, official, score, reward, *reached, f"{len(runs)} seeds, 500 episodes"])
    for name, (official, score, protocol) in PUBLISHED.items():
        rows.append([name, official, score, "", "", "", protocol])
    rows += [[f"Paper: {name}", "", *PAPER[name], "its Tables 2 and 3"] for name in paper_rows]
    return format_markdown(["", "Official (%)", *COLUMNS, "Protocol"], rows)


def format_range(values: Sequence[float]) -> str:
    return " to ".join(map(str, sorted({min(values), max(values)})))


def format_difference(scores: Sequence[float], baseline_scores: Sequence[float]) -> str:
    """The difference of the means, with Student's 95% interval on the pooled variance."""
    difference = np.mean(scores) - np.mean(baseline_scores)
    degrees_of_freedom = len(scores) + len(baseline_scores) - 2
    variance = sum(len(row) * np.var(row) for row in (scores, baseline_scores)) / degrees_of_freedom
    error = np.sqrt(variance / len(scores) + variance / len(baseline_scores))
    margin = compute_t_quantile(degrees_of_freedom) * error
    return f"{difference:+.1f} [{difference - margin:+.1f}, {difference + margin:+.1f}]"


def format_ablations(rows: dict[str, tuple[str, str]]) -> str:
    """`rows` gives, by label, the names of its runs and of their baseline, which may be empty."""
    cells = []
    for label, (name, baseline_name) in rows.items():
        runs = load_runs(name)
        scores = get_values(runs, "score")
        baseline_scores = get_values(load_runs(baseline_name), "score")
        cells.append(
            [
                label,
                ", ".join(f"{x:.1f}" for x in scores),
                format_spread(scores),
                format_difference(scores, baseline_scores) if baseline_name else "",
                format_spread(get_values(runs, OFFICIAL)),
                format_spread(get_values(runs, "false_claim_rate", 100)),
                format_spread(get_values(runs, "claim_rate", 100)),
            ]
        )
    names = "Each seed", "Score", "Difference", "In training", "False claims (%)", "Claims (%)"
    return format_markdown(["", *names], cells)


def format_additions() -> str:
    """The rows that have been run. Each is compared with the last addition above it."""
    labels = {name: f"+ {name.replace('-', ' ')}" for name in ADDITIONS}
    labels["default"] = "+ self imitation: the default"
    rows = {}
    baseline = ""
    for name in list_addition_rows():
        row = f"crafter-1M-{name}"
        if load_runs(row):
            rows[labels.get(name, f"`--preset {name}`")] = row, baseline
            baseline = baseline if name.startswith("no-") else row
    return format_ablations(rows)


def format_caption_ablations() -> str:
    default = "caption/crafter-1M-default"
    rows = {"5M steps": ("caption/crafter-5M-default", ""), "1M steps": (default, "")}
    for name, options in CAPTION_ABLATIONS.items():
        if options:
            rows[f"`{options}`"] = f"caption/crafter-1M-{name}", default
    return format_ablations(rows)


def load_section(name: str) -> tuple[dict[str, list[dict]], list[int]]:
    """Return each row's per-question metrics for each seed, and each question's photo."""
    rows: dict[str, list[dict]] = {}
    photos = []
    for preset, label in MMHAL.items():
        runs = load_runs(f"mmhal-{preset}")
        for section in (x for run in runs for x in run["sections"] if x["name"] == name):
            systems = section["systems"]
            photos = section["photos"]
            rows.setdefault("Base model", [systems["before"]])
            rows.setdefault(label, []).append(systems["adapter"])
            if preset == "default" and name in ("descriptions", "benchmark"):
                rows.setdefault("Adapter and threshold", []).append(systems["after"])
    if name == "benchmark":
        rows["Abstaining as often at random"] = [
            abstain_at_random(rows["Base model"][0], np.mean(metrics["Abstained"]))
            for metrics in rows["Adapter and threshold"]
        ]
    return rows, photos


def abstain_at_random(metrics: dict[str, list], abstention_rate: float) -> dict[str, np.ndarray]:
    """Return the expected metrics if random answers become abstentions, up to that rate."""
    answer_rate = min((1 - abstention_rate) / (1 - np.mean(metrics["Abstained"])), 1)
    expected = {name: answer_rate * np.array(values) for name, values in metrics.items()}
    expected["Abstained"] += 1 - answer_rate
    return expected


def format_mmhal_table(*selections: tuple[str, str, str]) -> str:
    """A column for each (title, section, metric): the mean, and its difference from the base's."""
    columns = []
    for _, name, metric in selections:
        rows, photos = load_section(name)
        base, *others = (np.array([seed[metric] for seed in seeds]) for seeds in rows.values())
        cells = []
        for values in others:
            difference = format_interval(values.mean(0) - base[0], photos)
            cells.append(f"{format_seeds(values.mean(1).tolist())}; {difference}")
        columns.append([f"{base.mean():.3f}", *cells])
    return format_markdown(
        ["", *(title for title, _, _ in selections)], zip(rows, *columns, strict=True)
    )


def format_seeds(means: Sequence[float]) -> str:
    seeds = f" ({', '.join(f'{mean:.3f}' for mean in means)})" if len(means) > 1 else ""
    return f"{np.mean(means):.3f}{seeds}"


def format_table1() -> str:
    runs = load_runs("mmhal-default")
    systems = {"Base model": "before", "Always abstaining": "abstain", "Ours": "after"}
    columns = [[run["systems"][system]["table1"] for run in runs] for system in systems.values()]
    rows = [
        [row, *(format_spread(get_values(column, row), 2) for column in columns)]
        for row in bench.ROWS
    ]
    return format_markdown(["By the proxy judge", *systems], rows)


def format_mmhal_tables() -> dict[str, str]:
    tables = {
        "premises": format_mmhal_table(
            ("False premises denied", "false-premises", "Denied"),
            ("True premises denied", "true-premises", "Denied"),
            ("People's questions correct", "questions", "Correct"),
        ),
        "table1": format_table1(),
    }
    metrics = {
        "descriptions": ["CHAIRs", "CHAIRi", "Recall", "Repetition"],
        "benchmark": ["Proxy rate", "Abstained", "Informativeness"],
    }
    for section, names in metrics.items():
        tables[section] = format_mmhal_table(*((name, section, name) for name in names))
    for name, (header, *rows) in read_json(RESULTS / "controls.json").items():
        tables[name] = format_markdown(header, rows)
    return tables


def draw_curves(ax: Any, name: str, metric: str, scale: float = 1) -> None:
    for seed, run in enumerate(load_runs(name)):
        millions = np.divide(run["curves"]["steps"], 1e6)
        values = np.multiply(run["curves"][metric], scale)
        ax.plot(millions, values, color="C0", lw=1, label=None if seed else "Ours")
    ax.set(xlabel="million steps", xlim=0, ylim=0)


def draw_crafter(path: Path) -> None:
    with plots.create_figure(path, (10, 4), 1, 2) as (score_ax, false_claim_ax):
        draw_curves(score_ax, "crafter-1M-default", "score")
        score_ax.set(title="Score while training, a line a seed", ylabel="score (%)")
        draw_curves(false_claim_ax, "crafter-1M-default", "false_claim_rate", 100)
        false_claim_ax.set(title="False claims while training", ylabel="% of actions while awake")


def draw_learning_curve(path: Path) -> None:
    with plots.create_figure(path, (7, 4)) as (ax,):
        draw_curves(ax, "crafter-5M-default", "score")
        for name, dashes in (("Human experts", ":"), ("HSCL-RL, 5M steps", "--")):
            level = float(PAPER[name][0].split()[0])
            ax.axhline(level, color="grey", ls=dashes, label=f"Paper: {name}")
        ax.set(title="Crafter score of recent training episodes, a line a seed", ylabel="score (%)")
        ax.figure.legend(loc="outside lower center", ncols=3)


@cli.report_errors()
def main() -> None:
    pages = {path: path.read_text("utf-8") for path in map(Path, PAGES)}
    tables = {"additions": format_additions(), "caption": format_caption_ablations()}
    tables |= format_mmhal_tables()
    tables["crafter"] = format_headline(PAPER)
    tables["headline"] = format_headline(
        ["HSCL-RL, 5M steps", "HSCL-RL, 1M steps", "Human experts"]
    )
    for path, text in pages.items():
        text = re.sub(r"(<!-- (\S+) -->\n)(\|.*\n)*", lambda m: f"{m[1]}{tables[m[2]]}\n", text)
        path.write_text(text, "utf-8")
    draw_crafter(RESULTS / "crafter.png")
    draw_learning_curve(RESULTS / "learning_curve.png")


if __name__ == "__main__":
    main()
