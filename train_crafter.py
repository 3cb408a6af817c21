"""Train HSCL-RL on Crafter, then evaluate it in worlds that training never uses."""

__lazy_modules__ = [  # they import numba, which --help and --compare do not need
    "hsclrl_lab.game.engine.env",
    "hsclrl_lab.game.evaluation",
]

from collections import deque
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING

import torch
from tqdm import tqdm

import hsclrl
from hsclrl_lab import hardware
from hsclrl_lab.files import write_jsonl
from hsclrl_lab.game import report, scores
from hsclrl_lab.game.engine.env import CrafterEnv
from hsclrl_lab.game.evaluation import evaluate_agent, finish_episodes
from hsclrl_lab.game.settings import Settings
from hsclrl_lab.runs import checkpoints, cli, directory, plots
from hsclrl_lab.runs.compare import compare_runs
from hsclrl_lab.runs.directory import Results
from hsclrl_lab.runs.trainer import Trainer

if TYPE_CHECKING:
    from hsclrl_lab.game.factory import Factory


def count_steps(checkpoint: checkpoints.Checkpoint) -> Results:
    """Return the environment steps of its own run, and of the runs that it started from."""
    steps = checkpoint["step"] * len(checkpoint["task"]["actions"])
    return {"steps": steps, "initial_steps": checkpoint["initial_steps"]}


def run_training(
    run_directory: Path,
    agent: hsclrl.Agent,
    factory: "Factory",
    source: checkpoints.Checkpoint | None,
) -> Results:
    settings = factory.settings
    recent_episodes: deque[dict] = deque(maxlen=100)
    new_episodes: list[dict] = []  # since the last update

    def on_update() -> tuple[dict, str]:
        trainer.append_log("stats.jsonl", (episode["stats"] for episode in new_episodes))
        fields = {"episodes": [episode["counts"] for episode in new_episodes]}
        recent_episodes.extend(new_episodes)
        new_episodes.clear()
        return fields, report.format_progress(recent_episodes)

    games = factory.build_games(range(settings.num_envs), evaluation=False)
    env = factory.build_env(CrafterEnv(games, settings.seed, on_episode=new_episodes.append))
    if source:  # otherwise every event that the agent has mastered would be rewarded as rare
        env.load_rates(source["task"])
    update_fn = factory.build_updater() or hsclrl.update
    trainer = Trainer(
        run_directory, agent, env, factory.build_optimizer(agent), settings, update_fn
    )
    trainer.initial_steps = sum(count_steps(source).values()) if source else 0
    trainer.train(settings.steps // settings.num_envs, settings.num_envs, on_update)
    # Crafter's protocol counts finished episodes only, up to the budget of steps.
    last_episodes = finish_episodes(agent, games, env.observer)
    trainer.append_log("stats.jsonl", (episode["stats"] for episode in last_episodes))

    episodes = trainer.read_log("stats.jsonl")
    curves = report.compute_curves(episodes, trainer.read_log("log.jsonl"))
    plots.draw_curves({"": curves}, run_directory / "curves.png", settings.TITLES)
    steps = trainer.step * settings.num_envs
    return {
        "steps": steps,
        "initial_steps": trainer.initial_steps,
        "train_score": scores.compute_score(episodes),
        "train_score_1m": scores.compute_official_score(episodes),
        "steps_per_second": steps / trainer.seconds,
        "curves": curves,
    }


def run_evaluation(run_directory: Path, agent: hsclrl.Agent, factory: "Factory") -> Results:
    start_time = perf_counter()
    total = factory.settings.eval_episodes
    episodes = list(tqdm(evaluate_agent(agent, factory), "evaluating", total, unit=" episodes"))
    stats = [episode["stats"] for episode in episodes]
    speed = sum(row["length"] for row in stats) / (perf_counter() - start_time)
    write_jsonl(run_directory / "eval" / "episodes.jsonl", stats)
    results = scores.summarize_episodes(stats)
    results |= scores.compute_claim_rates([episode["counts"] for episode in episodes])
    report.draw_success_rates(results["success_rates"], run_directory / "success_rates.png")
    return results | {"eval_steps_per_second": speed}


def run_experiment(
    run_directory: Path, factory: "Factory", source_directory: Path | None
) -> Results:
    """`source_directory` is the run whose weights are evaluated or trained further."""
    settings = factory.settings
    torch.manual_seed(settings.seed)
    agent = factory.build_agent()  # an hsclrl.Agent, from hsclrl_lab/game/agent.py
    source = checkpoints.read_source_checkpoint(source_directory, run_directory, settings)
    if source:
        checkpoints.load_weights(agent, source["agent"])
    if source and settings.evaluated_digest:
        results = count_steps(source)
    else:
        results = run_training(run_directory, agent, factory, source)
    results |= run_evaluation(run_directory, agent, factory)
    players = {f"After {report.format_steps(results)}": factory.build_player(agent)}
    report.draw_episode(players, run_directory / "episode.gif")
    return results | {"hardware": hardware.describe_device(factory.device)}


@cli.report_errors()
def main(argv: Sequence[str] | None = None) -> None:
    settings_type = cli.find_settings_type(argv, Settings, caption="crafter-caption")
    parser = cli.Parser(__doc__, settings_type)
    workers = min(hardware.get_cpu_count() - 1, 64)
    parser.add_count("--workers", 0, workers, "extra threads for the games and the updates")
    # A second PyTorch thread would busy-wait between operations, on a core that a worker needs.
    parser.add_count("--threads", 1, 1, "PyTorch's threads; more help only with idle cores")
    args = parser.parse_args(argv)
    if args.compare:
        return print(compare_runs(args.compare, Settings, report.compute_summary, args.out))
    device = hardware.prepare_device(args.device)
    torch.set_num_threads(args.threads)
    options, source_directory, base = parser.read_request(
        args, "eval_episodes", "seed", "stock_game"
    )
    run_directory, settings = directory.resolve_run(settings_type, options, args.out, base)

    def experiment() -> Results:
        factory = settings.build_factory(device, args.workers)
        return run_experiment(run_directory, factory, source_directory)

    directory.execute_run(run_directory, settings, experiment)
    format_table = partial(report.format_table, inputs=settings.list_inputs())
    print(directory.format_report(run_directory, settings, format_table))


if __name__ == "__main__":
    main()
