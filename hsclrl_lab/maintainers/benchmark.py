"""Time training beside Stable-Baselines3 PPO, and the game beside the stock one, when idle."""

import argparse
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from statistics import harmonic_mean
from time import perf_counter
from typing import Any

import crafter
import numpy as np

from hsclrl_lab import hardware
from hsclrl_lab.files import UserError, read_json
from hsclrl_lab.runs import cli

PPO_ITERATIONS = 4  # of 4,096 steps each


def run_train_crafter(steps: int, device: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as run_directory:
        options = ["--steps", str(steps), "--device", device, "--out", run_directory]
        subprocess.run(
            [sys.executable, "-m", "train_crafter", *options], check=True, stdout=subprocess.DEVNULL
        )
        return read_json(Path(run_directory) / "results.json")


def measure_game_speeds() -> tuple[float, float]:
    """Return the steps a second of CrafterVectorEnv and of crafter.Env, on random actions.

    Each runs on one core, and its resets are timed too.
    """
    from hsclrl_lab.game.gym_env import CrafterVectorEnv

    rng = np.random.default_rng(0)
    envs = CrafterVectorEnv(64)
    stock = crafter.Env(seed=0)
    envs.reset(seed=0)  # both compile on their first calls
    envs.step(np.zeros(64, int))
    stock.reset()

    start_time = perf_counter()
    envs.reset(seed=0)
    for actions in rng.integers(17, size=(2000, 64)):
        envs.step(actions)
    speed = 2000 * 64 / (perf_counter() - start_time)

    start_time = perf_counter()
    done = True
    for action in rng.integers(17, size=4000):
        if done:
            stock.reset()
        _, _, done, _ = stock.step(action)
    return speed, 4000 / (perf_counter() - start_time)


def measure_ppo_speeds(device: str) -> list[float]:
    """Return each iteration's: CnnPolicy with its defaults, on two processes of stock Crafter."""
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
    model = PPO("CnnPolicy", envs, device=device)
    model.learn(0)  # this resets the games, which compiles them
    speeds = []
    for _ in range(PPO_ITERATIONS):
        start_time = perf_counter()
        model.learn(4096, reset_num_timesteps=False)
        speeds.append(4096 / (perf_counter() - start_time))
    envs.close()
    return speeds


@cli.report_errors()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--steps", type=cli.build_number_parser(int, 10_000, 10**8), default=250_000
    )
    parser.add_argument("--device", default="auto", choices=hardware.DEVICES)
    args = parser.parse_args()
    if not find_spec("stable_baselines3"):
        raise UserError('this needs Stable-Baselines3: run pip install ".[benchmark]" in hsclrl')
    game, stock_game = measure_game_speeds()  # first, as it fills numba's cache
    results = run_train_crafter(args.steps, args.device)
    ppo_speeds = measure_ppo_speeds(args.device)
    ppo = harmonic_mean(ppo_speeds)
    training = results["steps_per_second"]
    print(f"Steps per second on {results['hardware']}")
    print(f"training {training:,.0f}, which is {training / ppo:.1f} times PPO's {ppo:,.0f}")
    print(f"PPO's iterations: {', '.join(f'{speed:,.0f}' for speed in ppo_speeds)}")
    print(f"evaluation {results['eval_steps_per_second']:,.0f}")
    print(f"game {game:,.0f}, which is {game / stock_game:.0f} times stock's {stock_game:,.0f}")
    print(f"{results['steps'] / training:.0f} s of training scored {results['score']:.1f}")


if __name__ == "__main__":
    main()
