"""Time train_crafter.py beside Stable-Baselines3 PPO. Run it on an idle machine."""

import argparse
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from time import perf_counter
from typing import Any

import crafter
import numpy as np

from hsclrl_lab import hardware
from hsclrl_lab.files import UserError, read_json
from hsclrl_lab.game.games import GameBatch
from hsclrl_lab.runs import cli


def run_train_crafter(steps: int, device: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as run_directory:
        options = ["--steps", str(steps), "--device", device, "--out", run_directory]
        subprocess.run(
            [sys.executable, "-m", "train_crafter", *options], check=True, stdout=subprocess.DEVNULL
        )
        return read_json(Path(run_directory) / "results.json")


def measure_ppo_speed(device: str, steps: int) -> float:
    """CnnPolicy with its defaults, on two worker processes of stock Crafter."""
    import gymnasium
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import SubprocVecEnv

    class GymCrafter(gymnasium.Env):
        def __init__(self) -> None:
            self.game = crafter.Env()
            self.observation_space = gymnasium.spaces.Box(0, 255, (64, 64, 3), np.uint8)
            self.action_space = gymnasium.spaces.Discrete(17)

        def reset(self, *, seed: Any = None, options: Any = None) -> tuple:
            return self.game.reset(), {}

        def step(self, action: int) -> tuple:
            image, reward, done, _ = self.game.step(action)
            return image, reward, bool(done), False, {}

    envs = SubprocVecEnv([GymCrafter, GymCrafter])
    envs.reset()
    model = PPO("CnnPolicy", envs, device=device)
    start_time = perf_counter()
    model.learn(steps)
    speed = model.num_timesteps / (perf_counter() - start_time)
    envs.close()
    return speed


@cli.report_errors()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--steps", type=cli.build_number_parser(int, 10_000, 10**8), default=200_000
    )
    parser.add_argument("--device", default="auto", choices=hardware.DEVICES)
    args = parser.parse_args()
    if not find_spec("stable_baselines3"):
        raise UserError('this needs Stable-Baselines3: run pip install ".[benchmark]" in hsclrl')
    GameBatch([0]).step(np.array([0]))  # fill the numba cache, so that compilation is not timed
    results = run_train_crafter(args.steps, args.device)
    ppo = measure_ppo_speed(args.device, args.steps // 25)
    training = results["steps_per_second"]
    print(f"Steps per second on {results['hardware']}")
    print(f"training {training:,.0f}, which is {training / ppo:.1f} times PPO's {ppo:,.0f}")
    print(f"evaluation {results['eval_steps_per_second']:,.0f}")


if __name__ == "__main__":
    main()
