"""Time each command and each Python entry point on a small and a large input, from a clone."""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, product
from pathlib import Path
from time import perf_counter
from typing import Any

import crafter
import numpy as np
import torch
from PIL import Image

import hsclrl
from hsclrl_lab.game import play
from hsclrl_lab.game.gym_env import CrafterVectorEnv
from hsclrl_lab.maintainers.rerun import RESULTS
from hsclrl_lab.mmhal.inference import load_answerer, verify_texts

PHOTO = RESULTS / "cat.jpg"
Case = tuple[str, Callable[[], Any]]  # its label, and the function to time


def run_python(*arguments: object) -> None:
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)


def list_commands(temporary: Path) -> Iterator[Case]:
    Image.open(PHOTO).resize((6000, 4000)).save(temporary / "large.jpg")
    crafter_script = partial(run_python, "train_crafter.py", "--out")
    yield "`python hsclrl.py`", partial(run_python, "hsclrl.py")
    module = "hsclrl_lab.exercises"
    yield f"`python -m {module}`", partial(run_python, "-m", module, temporary / "exercises")
    for script in ("train_crafter.py", "train_mmhal.py"):
        yield f"`{script} --help`", partial(run_python, script, "--help")
    options = "--steps 2048 --eval-episodes 2"
    for label in (f"`train_crafter.py {options}`", "The same again, for its stored result"):
        yield label, partial(crafter_script, temporary / "run", *options.split())
    for count in (2, 500):
        arguments = "--evaluate", RESULTS / "agent", "--eval-episodes", count
        label = f"`--evaluate`, {count} episodes"
        yield label, partial(crafter_script, temporary / f"eval{count}", *arguments)
    for pattern in ("crafter-100k-*", "crafter-*"):
        paths = sorted(RESULTS.glob(pattern))
        label = f"`--compare`, {len(paths)} summaries"
        yield label, partial(crafter_script, temporary, "--compare", *paths)
    for label, path in {"small": PHOTO, "24-megapixel": temporary / "large.jpg"}.items():
        request = "--out", RESULTS / "answerer", "--ask", path, "What color is the cat?"
        yield f"`--ask`, a {label} photo", partial(run_python, "train_mmhal.py", *request)


def step_env(env: Any, actions: Any, step_count: int) -> None:
    env.reset()
    for _ in range(step_count):
        env.step(actions)


def play_moves(player: play.Player, move_count: int) -> None:
    env = crafter.Env(seed=0)
    image = env.reset()
    for _ in range(move_count):
        player.move(env, image)


def list_functions() -> Iterator[Case]:
    for count in (64, 65_536):
        label = f"`hscl_loss`, {count:,} vectors of 512"
        v_proj, t, t_h = torch.randn(3, count, 512)
        yield label, partial(hsclrl.hscl_loss, v_proj, t, t_h, tau=0.1)
    for count in (16, 10_000):
        label = f"`discounted_returns`, {count:,} steps of 64 episodes"
        rewards, dones = torch.zeros(2, count, 64)
        yield label, partial(hsclrl.discounted_returns, rewards, dones, gamma=0.99)
    step_env(CrafterVectorEnv(1), np.zeros(1, int), 1)  # load the compiled game
    for count in (1, 256):
        label = f"`CrafterVectorEnv({count})`, a reset and 100 steps"
        yield label, partial(step_env, CrafterVectorEnv(count), np.zeros(count, int), 100)
    yield "`play.load`", partial(play.load, RESULTS / "agent")
    player = play.load(RESULTS / "agent", calibrated=False)
    for count in (1, 1000):
        yield f"A stock reset, and {count:,} of `move`", partial(play_moves, player, count)

    yield "`load_answerer`, with its imports", partial(load_answerer, RESULTS / "answerer")
    answerer = load_answerer(RESULTS / "answerer")
    photos = [Image.open(PHOTO).rotate(angle) for angle in range(32)]
    questions = [f"What color is the {word}?" for word in ("cat", "dog", "nose", "fur")]
    for pairs in ([(photos[-1], questions[0])], list(product(photos[:8], questions))):
        yield f"`answer_questions`, {len(pairs)}", partial(answerer.answer_questions, pairs)
    for count, repeats in ((1, 1), (32, 1), (1, 5000)):
        pairs = [(photo, "A cat and a dog. " * repeats) for photo in photos[:count]]
        label = f"`verify_texts`, {count} of {len(pairs[0][1]):,} characters"
        yield label, partial(verify_texts, pairs)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("| | Seconds |\n| --- | --- |")
    with tempfile.TemporaryDirectory() as temporary:
        for label, function in chain(list_commands(Path(temporary)), list_functions()):
            start_time = perf_counter()
            function()
            print(f"| {label} | {perf_counter() - start_time:.3g} |", flush=True)


if __name__ == "__main__":
    main()
