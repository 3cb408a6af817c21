"""Answer with a stored run: generate, verify, select."""

import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import torch

import hsclrl
from hsclrl_lab.migrations.selector.candidates import (
    KEEP,
    NEUTRAL_LOSS,
    Candidate,
    Step,
    add_features,
    build_steps,
)
from hsclrl_lab.migrations.selector.generator import SAMPLE_COUNT, Generation, generate_answers
from hsclrl_lab.migrations.selector.policy import build_policy_head, compute_logits, stack_steps
from hsclrl_lab.migrations.selector.settings import SelectorSettings
from hsclrl_lab.migrations.selector.vlm import TreeVLM
from hsclrl_lab.mmhal.encoders import Encoders
from hsclrl_lab.mmhal.examples import Example
from hsclrl_lab.mmhal.grading import ABSTENTION
from hsclrl_lab.mmhal.inference import Answer, Answerer, Decision
from hsclrl_lab.mmhal.objects import find_premises
from hsclrl_lab.mmhal.verifier import load_verifier
from hsclrl_lab.runs import checkpoints

ACTION_NAMES = {"draft": "keep", "skip": "skip", "brief": "replace", "sample": "replace"}


class Episode(NamedTuple):
    """One question's candidates, with the evidence about them."""

    example: Example
    generation: Generation
    steps: list[Step]
    object_losses: dict[str, float]  # the verifier's, for the objects that occur in it


class Selector(Answerer):
    def __init__(
        self,
        settings: SelectorSettings,
        checkpoint: checkpoints.Checkpoint,
        device: torch.device,
        cache_root: Path | None = None,
    ) -> None:
        self.settings = settings
        self.price = settings.price
        self.cache_root = cache_root
        self.vlm: TreeVLM = TreeVLM(settings, device)
        self.encoders = Encoders(settings, device, cache_root)
        self.verifier = load_verifier(checkpoint, settings.tau)
        self.verify_sentences = checkpoint["task"]["verify_sentences"]  # F was trained on triples
        weights = checkpoint["agent"]
        present_counts, absent_counts = weights["verifier.photo_counts"]
        self.prior_log_odds = (present_counts / absent_counts).log()
        head = build_policy_head()
        checkpoints.load_weights(
            head, {name: weights[f"policy_head.{name}"] for name in head.state_dict()}
        )
        self.policy_head = head if settings.reinforce else None

    @torch.no_grad()
    def answer_examples(self, examples: Sequence[Example], max_tokens: int) -> list[Answer]:
        if not examples:
            return []
        episodes = self.build_episodes(examples)
        state = stack_steps([step for episode in episodes for step in episode.steps])
        actions = iter(compute_logits(self.policy_head, state, self.price).argmax(-1).tolist())
        return [
            build_answer(episode, [step[next(actions)] for step in episode.steps])
            for episode in episodes
        ]

    def build_episodes(self, examples: Sequence[Example]) -> list[Episode]:
        generations = generate_answers(self.vlm, examples)
        v = self.encoders.encode_images(examples)
        verifier = self.verifier
        all_losses, absent_losses = verifier.compute_losses(v)
        all_likelihoods = (absent_losses - all_losses - self.prior_log_odds).sigmoid()
        indices = {name: index for index, name in enumerate(verifier.objects)}
        episodes = []
        for row, (example, generation) in enumerate(zip(examples, generations, strict=True)):
            names = [
                name for name in generation["presence"] if name in indices and self.settings.hscl
            ]
            losses = {name: all_losses[row, indices[name]].item() for name in names}
            evidence = {
                "belief": {name: math.exp(-loss) for name, loss in losses.items()},
                "likelihood": {name: all_likelihoods[row, indices[name]].item() for name in names},
                "presence": generation["presence"],
            }
            steps = build_steps(generation)
            add_features(example.question, steps, evidence)
            episodes.append(Episode(example, generation, steps, losses))
        if self.verify_sentences and self.settings.hscl:
            self.add_sentence_beliefs(episodes, v)
        return episodes

    def add_sentence_beliefs(self, episodes: Sequence[Episode], v: torch.Tensor) -> None:
        """Line 7 with each first sentence as T, and the best of the others as T_h."""
        for episode, image in zip(episodes, v, strict=True):
            candidates = episode.steps[0][KEEP:]
            if len(candidates) > 1:
                t = self.encoders.encode_texts([candidate.text for candidate in candidates])
                losses = hsclrl.hscl_loss(self.verifier(image), t[:, None], t, self.settings.tau)
                beliefs = (-losses.fill_diagonal_(0).amax(1)).exp()
                for candidate, belief in zip(candidates, beliefs.tolist(), strict=True):
                    candidate.features["sentence_belief"] = belief


def build_answer(episode: Episode, selected: Sequence[Candidate]) -> Answer:
    decisions: list[Decision] = []
    for step, candidate in zip(episode.steps, selected, strict=True):
        premises = () if decisions else find_premises(episode.example.question)
        names = step[KEEP].objects.union(premises)
        losses = {x: loss for x, loss in episode.object_losses.items() if x in names}
        presence = {name: episode.generation["presence"][name] for name in sorted(names)}
        reason = "" if candidate is step[KEEP] else explain_edit(step, losses, presence)
        text = "" if candidate.source == "skip" else candidate.text
        decisions.append(
            Decision(step[KEEP].text, ACTION_NAMES[candidate.source], text, losses, reason)
        )
        if not candidate.continues:
            break
    draft = episode.generation["completions"][0]
    before = draft["text"].strip()
    after = " ".join(decision.text for decision in decisions if decision.text) or ABSTENTION
    if draft["is_complete"] and all(decision.action == "keep" for decision in decisions):
        after = before or ABSTENTION
    kept = [x for x, decision in zip(selected, decisions, strict=False) if decision.text]
    log_probs = [log_prob for candidate in kept for log_prob in candidate.log_probs]
    return Answer(before, after, decisions, after, math.exp(fmean(log_probs or [-math.inf])))


def explain_edit(step: Step, losses: dict[str, float], presence: dict[str, float]) -> str:
    """pi weighs all the evidence. This names the first kind that is against the draft."""
    name = max(losses, key=losses.__getitem__, default="")
    if name and losses[name] > NEUTRAL_LOSS:
        return f'the verifier rejects "{name}": L_HSCL {losses[name]:.2f}, above {NEUTRAL_LOSS:.2f}'
    name = min(presence, key=presence.__getitem__, default="")
    if name and presence[name] < 0.5:
        return f'the generator itself gives "{name}" a probability of {presence[name]:.2f}'
    features = step[KEEP].features
    reason = f"the generator's least likely token has probability {features['least_token']:.2f}"
    if len(step) > KEEP + 1:
        count = round(features["sample_agreement"] * (SAMPLE_COUNT + 1) - 0.5)
        reason += f", and {count} of {SAMPLE_COUNT} samples agree"
    return reason
