"""Answer questions about images with a trained run: generate, verify, select."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image

from hsclrl_lab import hardware
from hsclrl_lab.files import UserError, report_malformed
from hsclrl_lab.mmhal.candidates import (
    KEEP,
    NEUTRAL_LOSS,
    Candidate,
    Step,
    add_features,
    build_steps,
)
from hsclrl_lab.mmhal.encoders import Encoders
from hsclrl_lab.mmhal.examples import Example, clean_text
from hsclrl_lab.mmhal.generator import SAMPLE_COUNT, Generation, generate_answers
from hsclrl_lab.mmhal.grading import ABSTENTION
from hsclrl_lab.mmhal.images import hash_image, open_image
from hsclrl_lab.mmhal.objects import find_premises
from hsclrl_lab.mmhal.policy import Agent, stack_steps
from hsclrl_lab.mmhal.settings import Settings
from hsclrl_lab.mmhal.verifier import Verifier
from hsclrl_lab.mmhal.vlm import VLM
from hsclrl_lab.runs import checkpoints, directory

ACTION_NAMES = {
    "draft": "keep",
    "skip": "skip",
    "brief": "replace",
    "sample": "replace",
    "denial": "deny",
}


class Decision(NamedTuple):
    sentence: str  # the draft's
    action: str  # "keep", "skip", "replace" or "deny"
    text: str  # what the answer has in its place; empty if skipped
    losses: dict[str, float]  # the verifier's L_HSCL of each object that it names or presupposes
    reason: str  # the strongest evidence against the sentence; empty if kept


class Answer(NamedTuple):
    before: str  # the generator's draft
    after: str
    decisions: list[Decision]  # for each sentence, until one ends the answer


class Episode(NamedTuple):
    """One question's candidates, with the evidence about them."""

    example: Example
    generation: Generation
    steps: list[Step]
    object_losses: dict[str, float]  # the verifier's, for the objects that occur in it


@dataclass
class Answerer:
    settings: Settings
    vlm: VLM
    encoders: Encoders
    agent: Agent
    verify_sentences: bool = False  # F was trained on whole sentences, from a user's triples
    cache_root: Path | None = None

    def answer_questions(
        self, questions: Iterable[tuple[str | Path | Image.Image, str]], price: float | None = None
    ) -> list[Answer]:
        """Answer each (image, question), in batches. A higher `price` makes pi more cautious."""
        settings = self.settings if price is None else replace(self.settings, price=price)
        return self.select_answers(self.build_episodes(read_questions(questions)), settings.price)

    @torch.no_grad()
    def build_episodes(self, examples: Sequence[Example]) -> list[Episode]:
        if not examples:
            return []
        generations = generate_answers(self.vlm, examples, self.cache_root)
        v = self.encoders.encode_images(examples)
        verifier = self.agent.verifier
        all_losses, _ = verifier.compute_losses(v)
        all_likelihoods = verifier.compute_likelihoods(v)
        indices = {name: index for index, name in enumerate(verifier.objects)}
        episodes = []
        for row, (example, generation) in enumerate(zip(examples, generations, strict=True)):
            names = [x for x in generation["presence"] if x in indices and self.settings.hscl]
            losses = {name: all_losses[row, indices[name]].item() for name in names}
            evidence = {
                "belief": {name: math.exp(-loss) for name, loss in losses.items()},
                "likelihood": {name: all_likelihoods[row, indices[name]].item() for name in names},
                "presence": generation["presence"],
            }
            steps = build_steps(example.question, generation)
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
                beliefs = (-self.agent.verifier.compute_rival_losses(image, t)).exp()
                for candidate, belief in zip(candidates, beliefs.tolist(), strict=True):
                    candidate.features["sentence_belief"] = belief

    def select_answers(self, episodes: Sequence[Episode], price: float) -> list[Answer]:
        if not episodes:
            return []
        state = stack_steps([step for episode in episodes for step in episode.steps])
        actions = iter(self.agent.select_actions(state, price))
        return [build_answer(x, [step[next(actions)] for step in x.steps]) for x in episodes]


def build_answer(episode: Episode, selected: Sequence[Candidate]) -> Answer:
    decisions: list[Decision] = []
    for step, candidate in zip(episode.steps, selected, strict=True):
        premises = () if decisions else find_premises(episode.example.question)
        names = (
            candidate.objects
            if candidate.source == "denial"
            else step[KEEP].objects.union(premises)
        )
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
    if draft["is_complete"] and all(decision.action == "keep" for decision in decisions):
        return Answer(draft["text"].strip(), draft["text"].strip() or ABSTENTION, decisions)
    after = " ".join(decision.text for decision in decisions if decision.text)
    return Answer(draft["text"].strip(), after or ABSTENTION, decisions)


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


def read_questions(questions: Iterable[tuple[str | Path | Image.Image, str]]) -> list[Example]:
    """Validate every image and question, before any is answered."""
    examples = []
    for image, question in questions:
        question = clean_text(question, "the question")
        if isinstance(image, Image.Image):
            examples.append(Example(image, f"object {id(image)}", question))
        else:
            open_image(Path(image), max_side=64)
            examples.append(Example(Path(image), hash_image(Path(image)), question))
    return examples


def load_models(
    settings: Settings, device: torch.device, cache_root: Path | None
) -> tuple[VLM, Encoders]:
    vlm = VLM(settings.model, settings.tile_grid if settings.tiles else 0, device)
    return vlm, Encoders(settings.verifier, device, cache_root)


def load_agent(run_directory: Path, settings: Settings) -> tuple[Agent, dict[str, Any]]:
    """Return the trained F and pi, and the metadata of their training."""
    checkpoint = checkpoints.read_checkpoint(run_directory)
    with report_malformed(run_directory / "checkpoint.pt"), torch.random.fork_rng([]):
        metadata = {key: checkpoint["task"][key] for key in ("objects", "seen", "verify_sentences")}
        verifier = Verifier(
            metadata["objects"], checkpoint["agent"]["verifier.texts"], settings.tau
        )
        agent = Agent(verifier, settings.reinforce)
    checkpoints.load_weights(agent, checkpoint["agent"])
    return agent, metadata


def load_answerer(run: str | Path, device: str = "auto", **overrides: Any) -> Answerer:
    """Load the run in the directory `run`. `overrides` are settings, such as `model` or `price`."""
    settings = replace(directory.read_settings(Path(run), Settings), **overrides)
    if type(settings) is not Settings:
        raise UserError(f"{run} has a format from 1 to 3, which supports only the report and --ask")
    agent, metadata = load_agent(Path(run), settings)
    vlm, encoders = load_models(settings, hardware.prepare_device(device), cache_root=None)
    return Answerer(settings, vlm, encoders, agent, metadata["verify_sentences"])
