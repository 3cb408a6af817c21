"""Write the exercises to a directory: hsclrl.py with six bodies removed, and their spec."""

import argparse
import ast
from collections.abc import Sequence
from pathlib import Path

import hsclrl
from hsclrl_lab.files import UserError
from hsclrl_lab.runs.cli import report_errors

EXERCISES = (
    "cosine_similarity hscl_loss hscl_reward discounted_returns reinforce_loss update".split()
)
PYTEST_INI = "[pytest]\naddopts = --verbose --tb=line\npythonpath = .\n"


def build_starter(source: str) -> str:
    """Replace the body of each of EXERCISES, and keep its signature and docstring."""
    lines = source.splitlines(keepends=True)
    for node in reversed(ast.parse(source).body):
        if isinstance(node, ast.FunctionDef) and node.name in EXERCISES:
            exercise_number = EXERCISES.index(node.name) + 1
            body = f'    raise NotImplementedError("exercise {exercise_number}")\n'
            lines[node.body[0].end_lineno : node.end_lineno] = [body]
    return "".join(lines)


@report_errors()
def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m hsclrl_lab.exercises", description=__doc__)
    parser.add_argument("output_directory", type=Path, metavar="DIR")
    output_directory = parser.parse_args(argv).output_directory
    contents = {
        output_directory / "hsclrl.py": build_starter(Path(hsclrl.__file__).read_text("utf-8")),
        output_directory / "test_exercises.py": Path(__file__)
        .with_name("spec.py")
        .read_text("utf-8"),
        output_directory / "pytest.ini": PYTEST_INI,
    }
    for path in contents:
        if path.exists():
            raise UserError(f"{path} exists already; choose another directory")
    output_directory.mkdir(parents=True, exist_ok=True)
    for path, text in contents.items():
        path.write_text(text, "utf-8")
    print(f"Write {', '.join(EXERCISES)} in {output_directory / 'hsclrl.py'}.")
    print(f"To grade them, run pytest in {output_directory}.")


if __name__ == "__main__":
    main()
