"""Train F by line 7, then pi by REINFORCE through hsclrl.train."""

from pathlib import Path
from typing import Any

import torch

from hsclrl_lab.mmhal import report
from hsclrl_lab.mmhal.data import Data
from hsclrl_lab.mmhal.env import QuestionEnv
from hsclrl_lab.mmhal.inference import Answerer
from hsclrl_lab.mmhal.verifier import VerifierData, train_verifier
from hsclrl_lab.runs import plots
from hsclrl_lab.runs.directory import Results
from hsclrl_lab.runs.trainer import Trainer


def train_answerer(
    run_directory: Path,
    answerer: Answerer,
    verifier_data: VerifierData,
    data: Data,
    metadata: dict[str, Any],
) -> Results:
    settings = answerer.settings
    agent = answerer.agent
    if not (run_directory / "checkpoint.pt").exists():  # a checkpoint holds F fully trained
        train_verifier(
            agent.verifier,
            verifier_data,
            settings.verifier_steps,
            settings.matrix_lr,
            settings.bias_lr,
        )
    examples = data.policy_set if settings.reinforce else data.policy_set[:1]
    episodes = [episode.steps for episode in answerer.build_episodes(examples)]
    env = QuestionEnv(examples, episodes, settings.num_envs, metadata)
    optimizer = torch.optim.Adam(agent.policy_head.parameters(), settings.lr)
    trainer = Trainer(run_directory, agent, env, optimizer, settings)
    if not settings.reinforce:
        trainer.save_checkpoint(finished=True)
        return {}
    trainer.train(settings.steps * settings.rollout, settings.num_envs, lambda: ({}, ""))
    curves = report.compute_curves(trainer.read_log("log.jsonl"))
    plots.draw_curves({"": curves}, run_directory / "curves.png", settings.TITLES)
    return {"curves": curves, "training_seconds": trainer.seconds}
