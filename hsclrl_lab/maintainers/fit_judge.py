"""Refit the proxy judge to a GPT judge's ratings, and measure how well the two agree."""

import argparse
import json
from pathlib import Path
from statistics import mode
from typing import Any

import numpy as np

from hsclrl_lab.files import UserError, read_jsonl, write_json
from hsclrl_lab.hardware import prepare_device
from hsclrl_lab.mmhal.bench import read_benchmark
from hsclrl_lab.mmhal.judge import compute_features, predict_ratings
from hsclrl_lab.runs.cli import report_errors


def fit_weights(x: np.ndarray, ratings: np.ndarray) -> dict[str, list[float]]:
    """In the rubric 0-2 hallucinate and 3-6 do not; within each, higher is more informative."""
    ridge = np.eye(x.shape[1])
    weights = np.zeros(x.shape[1])
    for _ in range(25):  # logistic regression by Newton's method
        p = 1 / (1 + np.exp(-x @ weights))
        weights -= np.linalg.solve(
            x.T * p * (1 - p) @ x + ridge, x.T @ (p - (ratings < 3)) + weights
        )
    level = np.linalg.solve(x.T @ x + ridge, x.T @ (np.minimum(ratings, 5) % 3))
    return {"hallucination": weights.tolist(), "informativeness": level.tolist()}


def compute_agreement(x: np.ndarray, ratings: np.ndarray, *groups: np.ndarray) -> dict[str, Any]:
    """Each answer is rated by a fit that saw neither its model's family nor its question."""
    families, questions, runs = groups
    predictions = np.zeros(len(x))
    folds = questions // 8 % 6  # every fold has all eight types
    for family, fold in set(zip(families, folds, strict=True)):
        test_mask = (families == family) & (folds == fold)
        train_mask = (families != family) & (folds != fold)
        predictions[test_mask] = predict_ratings(
            x[test_mask], fit_weights(x[train_mask], ratings[train_mask])
        )
    predicted = predictions < 3
    expected = ratings < 3
    agree = np.mean(predicted == expected)
    chance = predicted.mean() * expected.mean() + (~predicted).mean() * (~expected).mean()
    # Near-copies of one model can outnumber the rest, so also count each family's largest run only.
    largest = np.isin(runs, [mode(runs[families == family]) for family in set(families)])
    return {
        "answers": len(x),
        "answers_one_run_a_family": int(largest.sum()),
        "agreement_one_run_a_family": np.mean((predicted == expected)[largest]),
        "agreement": agree,
        "kappa": (agree - chance) / (1 - chance),
        "majority": max(expected.mean(), 1 - expected.mean()),
        "informativeness_correlation": np.corrcoef(predictions % 3, np.minimum(ratings, 5) % 3)[
            0, 1
        ],
        "rate_error": {
            f: predicted[families == f].mean() - expected[families == f].mean()
            for f in sorted(set(families))
        },
    }


@report_errors()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratings", type=Path, help="see docs/results.md")
    parser.add_argument("mmhal", type=Path, help="MMHal-Bench in its official layout")
    parser.add_argument("--out", type=Path, default=Path("judge.json"), help="output file")
    args = parser.parse_args()
    records, _ = read_benchmark(args.mmhal)
    cases = []
    labels = []
    for line_number, row in read_jsonl(args.ratings):
        try:
            record = records[row["index"]]
            cases.append((record["question"], record["gt_answer"], row["model_answer"]))
            labels.append((row["rating"], row["family"], row["index"], row["run"]))
        except (LookupError, TypeError) as error:
            raise UserError(f"{args.ratings}, line {line_number}: {error!r}") from error
    if len({family for _, family, *_ in labels}) < 2:
        raise UserError("holding a family out needs answers from at least two")
    x = compute_features(cases, prepare_device("auto"))
    ratings, *groups = map(np.array, zip(*labels, strict=True))
    held_out = compute_agreement(x, ratings, *groups)
    write_json(args.out, fit_weights(x, ratings) | {"held_out": held_out})
    print("Against the GPT flag, held out:", json.dumps(held_out, indent=1))


if __name__ == "__main__":
    main()
