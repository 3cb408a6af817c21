"""The report of an MMHal run: its tables, its files of answers and its figures."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hsclrl_lab.files import write_json
from hsclrl_lab.mmhal import bench
from hsclrl_lab.mmhal.examples import Example
from hsclrl_lab.mmhal.images import open_image
from hsclrl_lab.mmhal.inference import Answer
from hsclrl_lab.mmhal.metrics import format_interval
from hsclrl_lab.runs import plots
from hsclrl_lab.runs.directory import Results

SYSTEMS = {"before": "Before", "abstain": "Always abstain", "after": "After"}


def compute_curves(logs: Sequence[dict[str, float]]) -> dict[str, list[float]]:
    """Return up to 25 points a curve, each a mean over consecutive updates."""
    windows = np.array_split(np.array([list(log.values()) for log in logs]), min(25, len(logs)))
    means = np.array([window.mean(0) for window in windows]).round(4)
    return dict(zip(logs[0], means.T.tolist(), strict=True))


def compute_summary(results: Results) -> dict[str, float]:
    """Return each metric of each set of questions, for --compare."""
    return {
        f"{section['name'].partition('/')[0]}: {metric}": float(np.mean(values))
        for section in results["sections"]
        for metric, values in section["systems"]["after"].items()
    }


def format_tables(results: Results) -> str:
    lines = []
    for section in results["sections"][:1]:  # all have the same three systems
        middle = list(section["systems"])[1]
        header = f"{'Before':>9}{middle.capitalize():>9}{'After':>9}   {'After - before':26}"
        lines.append(f"{'':24}{header}After - {middle} [95% interval]")
    for section in results["sections"]:
        photos = section["photos"]
        lines.append(f"{section['title']}; {len(photos)} questions on {len(set(photos))} photos")
        for name in section["systems"]["after"]:
            *others, after = (np.array(metrics[name]) for metrics in section["systems"].values())
            means = "".join(f"{values.mean():9.3f}" for values in (*others, after))
            intervals = [format_interval(after - values, photos) for values in others]
            lines.append("   ".join([f"  {name:22}{means}", *intervals]))
    if not results["sections"]:
        lines = ["No held-out question has a reference. The answers are in held_out.json."]
    lines += results.get("notes", [])
    accuracy = results["projection_accuracy"]
    if accuracy is not None:
        lines.append(f"F puts {accuracy:.1%} of held-out true answers above their hallucinations.")
    if results.get("seen_count"):
        lines.append(
            f"{results['seen_count']} questions are not graded: their photos were trained on."
        )
    if results["asked"]:
        counts = f"{len(results['asked'])} of {bench.QUESTION_COUNT} questions"
        lines += [
            f"\nTable 1's layout, {counts}, by the proxy judge",
            bench.format_table(
                {name: results["systems"][x]["table1"] for x, name in SYSTEMS.items()}
            ),
            "These cannot be compared with the paper's 2.15 and 0.48, which GPT-4 judged. For",
            "official figures, give responses.json to the benchmark's script, then use --ratings.",
        ]
    return "\n".join(lines)


def format_answer(answer: Answer) -> str:
    """Return both answers, and between them the decision on each sentence, with its reason."""
    lines = [f"Before: {answer.before}", ""]
    for decision in answer.decisions:
        lines.append(f"  {decision.action:9}{' '.join(decision.sentence.split())}")
        losses = ", ".join(f"{name} {loss:.2f}" for name, loss in decision.losses.items())
        if decision.reason:
            lines.append(f"{'':11}because {decision.reason}")
        elif losses:
            lines.append(f"{'':11}L_HSCL: {losses}")
    return "\n".join(
        [*lines, "", f"After:  {answer.after}", f"Confidence: {answer.confidence:.2f}"]
    )


def save_held_out(path: Path, examples: Sequence[Example], answers: Sequence[Answer]) -> None:
    rows = [
        {
            "image": str(example.image),
            "image_hash": example.image_hash,
            "held_out": example.kind != "seen",
            "question": example.question,
            "truth": example.answer,
            **answer._asdict(),
            "decisions": [decision._asdict() for decision in answer.decisions],
        }
        for example, answer in zip(examples, answers, strict=True)
    ]
    write_json(path, rows)


def save_responses(run_directory: Path, records: list[Any], answers: dict[int, Answer]) -> None:
    """Write the benchmark's answers, by index, in its official format."""
    for name, field in (("responses_before.json", "before"), ("responses.json", "after")):
        texts = {index: getattr(answer, field) for index, answer in answers.items()}
        write_json(run_directory / name, bench.build_responses(records, texts))


def draw_answers(path: Path, examples: Sequence[Example], answers: Sequence[Answer]) -> None:
    """Draw six questions at even intervals through the set, so not selected for their answers."""
    with plots.create_figure(path, (13, 7.5), 3, 4) as axes:
        for ax in axes:
            ax.axis("off")
        axes[0].figure.suptitle("Answers before and after")
        indices = range(0, len(examples), max(len(examples) // 6, 1))
        for i, image_ax, text_ax in zip(indices, axes[::2], axes[1::2], strict=False):
            image_ax.imshow(open_image(examples[i].image, max_side=640))
            texts = (
                f"Question: {examples[i].question}",
                f"Before: {answers[i].before}",
                f"After: {answers[i].after}",
            )
            text = "\n\n".join(
                textwrap.fill(part, 42, max_lines=4, placeholder=" ...") for part in texts
            )
            text_ax.text(0, 0.5, text, va="center", fontsize=9.5, parse_math=False, in_layout=False)
