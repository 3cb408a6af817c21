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
from hsclrl_lab.game.settings import Settings
from hsclrl_lab.runs import cli

RESULTS = Path("data/results")
SEEDS = (0, 1, 2)
DATA_SETS = ("coco", "vqa", "mmhal")
MMHAL = {
    "no-hscl": "pi without the verifier",
    "no-reinforce": "The verifier without pi",
    "default": "The full method",
}


def list_commands(data: list[str]) -> dict[str, list[str]]:
    """Return each run's script and options, by name."""
    rows = {f"mmhal-{preset}": ["train_mmhal", "--preset", preset, *data] for preset in MMHAL}
    for millions, presets in ((1, list(Settings.PRESETS)), (5, ["default", "no-caption"])):
        for preset in presets:
            options = f"train_crafter --preset {preset} --steps {millions}e6 --workers 0"
            rows[f"crafter-{millions}M-{preset}"] = options.split()
    selected = [(row, seed) for seed in SEEDS for row in rows]
    selected += [("crafter-1M-default", seed) for seed in range(len(SEEDS), 10)]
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
        parser.add_argument(f"--{name}", metavar="DIR", help="a local copy, for train_mmhal.py")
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
            write_jsonl(
                summary_path, [read_json(run_directory / "results.json")]
            )  # one line keeps it small
        return True

    with ThreadPoolExecutor(args.jobs) as executor:
        finished = dict(zip(selected, executor.map(execute_command, selected), strict=True))
    failed = [name for name in finished if not finished[name]]
    if failed:
        raise UserError(f"these runs did not finish: {', '.join(failed)}")


if __name__ == "__main__":
    main()
