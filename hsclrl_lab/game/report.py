"""The report of a Crafter run: its table beside the paper's, its curves and its figures."""

__lazy_modules__ = ["hsclrl_lab.game.animation"]  # it imports numba

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hsclrl_lab.game import scores
from hsclrl_lab.game.animation import draw_episode as draw_episode
from hsclrl_lab.runs import plots

# The paper's Tables 2 and 3: score, reward, achievements, depth.
PAPER = {
    "HSCL-RL, 5M steps": ("30.5 ± 1.5", "13.5 ± 1.0", "22", "8"),
    "HSCL-RL, 1M steps": ("17.2 ± 1.3", "13.0 ± 1.2", "", ""),
    "Reflexion (GPT-4)": ("11.7 ± 1.4", "9.1 ± 0.8", "17", "5"),
    "DreamerV3": ("14.5 ± 1.6", "11.8 ± 1.9", "19", "6"),
    "PPO": ("4.8 ± 0.3", "4.1 ± 1.2", "", ""),
    "SPRING (+prior)": ("27.3 ± 1.4", "12.3 ± 0.9", "", ""),
    "Human experts": ("50.5 ± 6.8", "14.3 ± 2.3", "", ""),
    "Random": ("1.8 ± 0.0", "2.1 ± 1.5", "", ""),
}
COLUMNS = ("Score (%)", "Reward", "Achievements", "Depth")


def format_progress(episodes: Sequence[dict[str, Any]]) -> str:
    if not episodes:
        return ""
    score = scores.compute_score([episode["stats"] for episode in episodes])
    rates = scores.compute_claim_rates([episode["counts"] for episode in episodes])
    return f"score {score:.1f}, false claims {rates['false_claim_rate']:.1%}"


def compute_summary(results: dict[str, Any]) -> dict[str, float]:
    """Return the columns of --compare. An evaluation has no official score."""
    summary = {"Score (%)": results["score"]}
    if "train_score_1m" in results:
        summary["Official (%)"] = results["train_score_1m"]
    return summary | {
        "Reward": results["reward"],
        "False claims (%)": 100 * results["false_claim_rate"],
    }


def format_steps(results: dict[str, Any]) -> str:
    """After --from, the steps of the earlier runs come first: "5,000,000 + 256 steps"."""
    counts = results.get("initial_steps", 0), results["steps"]
    return f"{' + '.join(f'{count:,}' for count in counts if count)} steps"


def format_table(results: dict[str, Any], inputs: Sequence[str]) -> str:
    """`inputs` are what the run was trained on."""
    cells = "{score:.1f} {reward:.1f} {achievements} {depth}".format_map(results).split()
    rows = [("", *COLUMNS), (f"Ours, {format_steps(results)}", *cells)]
    rows += [(f"Paper: {name}", *row) for name, row in PAPER.items()]
    notes = [
        "\nOurs: {settings[eval_episodes]} episodes in unseen worlds; the score's 95% interval is "
        "{score_interval[0]:.1f} to {score_interval[1]:.1f}.",
        "Of its waking actions {claim_rate:.1%} make a claim, {false_claim_rate:.1%} a false one.",
    ]
    notes.append(f"It was trained on: {', '.join(inputs)}.")
    if results["settings"]["stock_game"]:
        notes.append("The game was the unmodified crafter.Env.")
    if "train_score" in results:
        notes.append("All training episodes: {train_score:.1f}, at {steps_per_second:.0f} steps/s.")
    if results.get("train_score_1m") and results["steps"] >= 990_000:
        notes.append("Official score, of those within 1M steps: {train_score_1m:.1f}.")
    width = max(26, len(rows[1][0]))
    lines = [f"{row[0]:{width}}" + "".join(f"{cell:>14}" for cell in row[1:]) for row in rows]
    return "\n".join(lines + [note.format_map(results) for note in notes])


def compute_curves(
    episodes: Sequence[dict[str, Any]], logs: Sequence[dict[str, Any]]
) -> dict[str, list]:
    """Return up to 25 points a curve. A log holds the counts of the episodes that it finished."""
    points = []
    start = 0
    for indices in np.array_split(np.arange(len(logs)), min(25, len(logs))):
        window = [logs[i] for i in indices.tolist()]
        counts = [counts for log in window for counts in log["episodes"]]
        finished = episodes[start : start + len(counts)]
        start += len(counts)
        if finished:
            point = {"steps": window[-1]["steps"], "score": scores.compute_score(finished)}
            point["reward"] = np.mean([episode["reward"] for episode in finished])
            point |= scores.compute_claim_rates(counts)
            logged = [name for name in ("hscl_loss", "entropy") if name in window[0]]
            point |= {name: np.mean([log[name] for log in window]) for name in logged}
            points.append(point)
    return {name: [round(point[name], 4) for point in points] for name in (points or [{}])[0]}


def draw_success_rates(rates: dict[str, float], path: Path) -> None:
    names = sorted(rates, key=rates.__getitem__)
    with plots.create_figure(path, size=(7, 6)) as (axes,):
        bars = axes.barh(
            [name.replace("_", " ") for name in names], [rates[name] for name in names]
        )
        axes.bar_label(bars, fmt="%.1f", padding=3)
        axes.set(xlim=(0, 110), xlabel="evaluation episodes that unlock it (%)", ymargin=0.01)
        axes.set(title="Success rate of each achievement", ylabel="achievement")
