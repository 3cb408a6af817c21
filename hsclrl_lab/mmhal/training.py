"""Train F by line 7, then pi by line 14, through hsclrl.train and hsclrl.update."""

from functools import partial
from pathlib import Path

import torch

import hsclrl
from hsclrl_lab.mmhal import report
from hsclrl_lab.mmhal.data import Data
from hsclrl_lab.mmhal.env import QuestionEnv
from hsclrl_lab.mmhal.inference import Answerer
from hsclrl_lab.mmhal.policy import estimate_group_advantages
from hsclrl_lab.mmhal.verifier import (
    build_verifier_data,
    list_blank_examples,
    probe_loss,
    train_verifier,
)
from hsclrl_lab.runs import plots
from hsclrl_lab.runs.directory import Results
from hsclrl_lab.runs.trainer import Trainer


def train_answerer(run_directory: Path, answerer: Answerer, data: Data, seen: set[str]) -> Results:
    """`seen` identifies every photo that the weights will have been trained on."""
    settings = answerer.settings
    agent = answerer.agent
    if not (run_directory / "checkpoint.pt").exists():  # a checkpoint holds F fully trained
        examples = data.verifier_set + list_blank_examples()
        verifier_data = build_verifier_data(examples, answerer.encoders, agent.verifier.objects)
        train_verifier(agent.verifier, verifier_data, settings)

    agent.examples = data.policy_set
    v = answerer.encoders.encode_images(data.policy_set)
    metadata = {
        "objects": agent.verifier.objects,
        "seen": sorted(seen),
        "loss_probe": probe_loss(),
        "model": settings.model,
        "model_digest": agent.vlm.compute_digest(),
    }
    env = QuestionEnv(data.policy_set, v, agent.vlm.decode, settings, metadata)
    optimizer = torch.optim.Adam(
        [parameter for parameter in agent.policy.parameters() if parameter.requires_grad],
        settings.lr,
    )
    update_fn = partial(hsclrl.update, advantage_fn=estimate_group_advantages, max_grad_norm=1.0)
    trainer = Trainer(run_directory, agent, env, optimizer, settings, update_fn)
    results = {}
    if settings.reinforce:
        agent.scale_adapters(1.0)
        trainer.train(settings.steps, settings.num_envs, lambda: ({}, ""))
        agent.scale_adapters(settings.adapter_scale)
        curves = report.compute_curves(trainer.read_log("log.jsonl"))
        plots.draw_curves({"": curves}, run_directory / "curves.png", settings.TITLES)
        results = {"curves": curves, "training_seconds": trainer.seconds}
    else:
        trainer.save_checkpoint(finished=True)
    agent.save_adapter(run_directory)
    return results
