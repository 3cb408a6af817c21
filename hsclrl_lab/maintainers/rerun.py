"""Run each experiment of docs/results.md that data/results/ lacks, one run per core."""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path

from hsclrl_lab import hardware
from hsclrl_lab.files import UserError, read_json, write_jsonl
from hsclrl_lab.runs import cli

RESULTS = Path("data/results")
SEEDS = (0, 1, 2)
DATA_SETS = ("coco", "vqa", "mmhal", "chair")
MMHAL = {
    "default": "Adapter",
    "no-hscl": "Without L_HSCL",
    "supervised": "Fine-tuned on references",
}
# Each addition, in the order of the table, with the options that remove it from the default.
ADDITIONS = {
    "actor-critic": "",  # --preset paper removes it, and the rest
    "tile-encoder": "--no-tile-encoder",
    "muon": "--preset no-muon",
    "standardized-texts": "--no-standardize",
    "soft-mask": "--no-soft-mask",
    "replayed-successes": "--successes 0",
    "action-features": "--no-action-features",
    "log-barrier": "--barrier-weight 0",
    "self-imitation": "--imitation 0",
}
CAPTION_ABLATIONS = {
    "default": "",
    "reinforce": "--preset reinforce",
    "no-hscl": "--preset no-hscl",
    "no-hscl-reward": "--beta 0",
    "no-mask": "--mask none",
    "random-negatives": "--negatives random",
    "no-imitation": "--imitation 0",
    "no-routes": "--no-routes",
    "no-rotation": "--no-egocentric",
    "no-cues": "--no-cues",
    "no-claim-cues": "--no-claim-cues",
    "no-bonus": "--preset no-bonus",
    "true-mask": "--mask true",
    "long-rollouts": "--preset long-rollouts",
    "no-baseline": "--preset no-baseline",
    "no-centring": "--no-centring",
    "no-own-vectors": "--no-own-vectors",
    "f-reads-v": "--no-f-reads-s",
    "no-muon": "--no-muon",
}


def list_addition_rows() -> dict[str, str]:
    """Return the options of each row of 1M steps. An addition's row lacks the later ones."""
    removals = list(ADDITIONS.values())
    names = [*list(ADDITIONS)[:-1], "default"]
    rows = {name: " ".join(removals[index + 1 :]) for index, name in enumerate(names)}
    ablations = {name: f"--preset {name}" for name in ("no-hscl", "no-bonus")}
    return {"paper": "--preset paper"} | rows | ablations


def list_commands(data: list[str]) -> dict[str, list[str]]:
    """Return each run's script and options, by the name of its summary."""
    options = {f"crafter-1M-{name}": flags for name, flags in list_addition_rows().items()}
    options["crafter-5M-default"] = "--steps 5e6"
    options["crafter-100k-default"] = "--steps 1e5"  # for the assignment in docs/walkthrough.md
    for name, flags in CAPTION_ABLATIONS.items():
        options[f"caption/crafter-1M-{name}"] = f"--preset caption {flags}"
    options["caption/crafter-5M-default"] = "--preset caption --steps 5e6"

    rows = {"mmhal-default": ["train_mmhal", *data]}
    rows |= {name: ["train_crafter", "--workers=0", *x.split()] for name, x in options.items()}
    selected = [(row, seed) for seed in SEEDS for row in rows]
    for preset in list(MMHAL)[1:]:  # the ablations have one seed, and only the short answers
        flags = f"--preset {preset} --descriptions 0 --bench-questions 0"
        rows[f"mmhal-{preset}"] = ["train_mmhal", *flags.split(), *data]
        selected.append((f"mmhal-{preset}", 0))
    for row in ("crafter-1M-default", "caption/crafter-1M-default"):
        selected += [(row, seed) for seed in range(len(SEEDS), 10)]
    return {f"{row}-seed{seed}": [*rows[row], f"--seed={seed}"] for row, seed in selected}


@cli.report_errors()
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="*", help="a pattern of names, such as 'crafter-1M-*'")
    parser.add_argument(
        "--jobs", type=cli.build_number_parser(int, 1, 256), default=hardware.get_cpu_count()
    )
    parser.add_argument("--device", default="auto", choices=hardware.DEVICES)
    for name in DATA_SETS:
        parser.add_argument(f"--{name}", metavar="PATH", help="a local copy, for train_mmhal.py")
    args = parser.parse_args(argv)
    data = [f"--{name}={getattr(args, name)}" for name in DATA_SETS if getattr(args, name)]
    selected = {
        name: command for name, command in list_commands(data).items() if fnmatch(name, args.only)
    }
    if not selected:
        raise UserError(f"no run name matches {args.only}")

    def execute_command(name: str) -> bool:
        """Return whether the run has a summary afterwards."""
        run_directory = Path("runs") / name
        summary_path = RESULTS / f"{name}.json"
        if not summary_path.exists():
            options = f"--out={run_directory}", "--device", args.device
            command = [sys.executable, "-m", *selected[name], *options]
            if subprocess.call(command, env=os.environ | {"OMP_NUM_THREADS": "1"}):
                return False
            summary = read_json(run_directory / "results.json")
            write_jsonl(summary_path, [summary])  # one line keeps it small
        return True

    with ThreadPoolExecutor(args.jobs) as executor:
        finished = dict(zip(selected, executor.map(execute_command, selected), strict=True))
    failed = [name for name in finished if not finished[name]]
    if failed:
        raise UserError(f"these runs did not finish: {', '.join(failed)}")


if __name__ == "__main__":
    main()
