"""The report and --ask of an MMHal run of formats 1 to 3.

Format 1 trained low-rank adapters in the model. In formats 2 and 3, V and L are the model's own
hidden states, and pi selects among its sentences or abstains.
"""

import math
import re
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from hsclrl import hscl_loss
from hsclrl_lab import hardware
from hsclrl_lab.files import UserError, report_malformed
from hsclrl_lab.migrations.selector.generator import (
    SAMPLE_COUNT,
    Decoder,
    Request,
    generate_answers,
    run_requests,
)
from hsclrl_lab.migrations.selector.settings import SelectorSettings
from hsclrl_lab.migrations.selector.tree import Node, Tree
from hsclrl_lab.migrations.selector.vlm import TreeVLM
from hsclrl_lab.mmhal import inference, report
from hsclrl_lab.mmhal.examples import Example
from hsclrl_lab.mmhal.grading import ABSTENTION, is_abstention, matches_reference
from hsclrl_lab.mmhal.objects import COCO_OBJECTS, find_objects
from hsclrl_lab.mmhal.text import get_content_words
from hsclrl_lab.mmhal.vlm import LLAVA_SYSTEM_PROMPT
from hsclrl_lab.runs import checkpoints, directory

Weights = dict[str, Tensor]


def refuse_run(*_: Any) -> NoReturn:
    raise UserError("a run of formats 1 to 3 supports only the report and --ask")


@dataclass(kw_only=True)
class LegacySettings(SelectorSettings):
    EXPERIMENT = "mmhal-legacy"
    ANSWERER: ClassVar = "hsclrl_lab.migrations.mmhal:refuse_run"

    method: str = ""  # "adapters" or "hidden-states"

    def get_inherited(self) -> NoReturn:
        refuse_run()

    @classmethod
    def open_run(cls, args: Namespace, options: dict[str, Any]) -> str:
        """Return what train_mmhal.py prints for `args`, which name such a run."""
        if args.evaluate or not (args.ask or directory.is_finished(args.out)):
            refuse_run()
        if not args.ask:
            _, settings = directory.resolve_run(cls, options, args.out, None)
            directory.execute_run(args.out, settings, refuse_run)  # it announces the stored result
            return directory.format_report(args.out, settings, report.format_tables)
        if options.keys() - {"model", "tiles", "tile_grid"}:
            raise UserError(f"for {args.out}, --ask takes only --model, --tiles and --tile-grid")
        settings = replace(directory.read_settings(args.out, cls), **options)
        (example,) = inference.read_questions([args.ask])
        device = hardware.prepare_device(args.device)
        return format_legacy_answer(args.out, settings, example, device)


@torch.no_grad()
def format_legacy_answer(
    run_directory: Path, settings: LegacySettings, example: Example, device: torch.device
) -> str:
    weights = checkpoints.read_checkpoint(run_directory)["agent"]
    vlm = TreeVLM(settings, device)
    vlm.template = vlm.template.removeprefix(LLAVA_SYSTEM_PROMPT)  # as these runs were trained
    vlm.pad_to_square = False
    with report_malformed(run_directory / "checkpoint.pt"):
        if settings.method == "adapters":
            return answer_with_adapters(vlm, weights, example)
        return answer_with_hidden_states(vlm, weights, settings, example)


def answer_with_adapters(vlm: TreeVLM, weights: Weights, example: Example) -> str:
    def generate_draft() -> str:
        return generate_answers(vlm, [example])[0]["completions"][0]["text"].strip()

    before = generate_draft()
    vlm.model.float()  # bf16 would round W + B A back toward W
    for name in weights:
        if name.startswith("vlm.text_model.") and name.endswith(".up"):
            path = name.removesuffix(".up")
            layer = vlm.text_model.get_submodule(path.removeprefix("vlm.text_model."))
            layer.weight += (weights[name] @ weights[f"{path}.down"]).to(vlm.device)
    return f"Before: {before}\nAfter:  {generate_draft()}"


class HiddenStateTree(Tree):
    """It also keeps each node's input to the layer that is three quarters of the way up."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.states: dict[Node, Tensor] = {}

    def run_nodes(self, nodes: list[Node]) -> None:
        def store_states(_: nn.Module, inputs: tuple[Tensor]) -> None:
            self.states.update(zip(nodes, inputs[0][0].cpu(), strict=True))

        layers = self.text_model.layers
        with layers[int(0.75 * len(layers))].register_forward_pre_hook(store_states):
            super().run_nodes(nodes)

    def embed_nodes(self, nodes: Sequence[Node]) -> Tensor:
        """L: the mean state over a sentence, then its last."""
        states = torch.stack([self.states[node] for node in nodes])
        return torch.cat([states.mean(0), states[-1]]).float()


@dataclass
class LegacyDecoder(Decoder):
    """A sentence ends at any punctuation mark that whitespace follows."""

    ends: list[int] = field(default_factory=list)  # of the complete sentences, in tokens

    def has_sentence(self, vlm: TreeVLM, token_id: int, text: str) -> bool:
        last = vlm.decode([*(node.token_id for node in self.nodes[-1:]), token_id]).lstrip(" ")
        if self.nodes and (token_id in vlm.eos_ids or re.match(r"\S*[.!?][\"')]?\s|\S+\n", last)):
            self.ends.append(len(self.nodes))
        return bool(self.ends)


class LegacyRequest(Request):
    decoder_type = LegacyDecoder

    def format_check(self, name: str) -> str:
        return f"Yes or no: is there a {name}?"


class Sentence(NamedTuple):
    source: str
    text: str
    nodes: list[Node]
    log_probs: list[float]


def answer_with_hidden_states(
    vlm: TreeVLM, weights: Weights, settings: SelectorSettings, example: Example
) -> str:
    tree = HiddenStateTree(vlm.text_model, vlm.model.lm_head, [vlm.embed_image(example.image)])
    request: Any = LegacyRequest(vlm, tree, tree.roots[0], example.question)
    run_requests(vlm, tree, [request])
    draft = request.draft
    abstention_nodes = tree.insert(tree.roots[0], vlm.encode_prompt(example.question, ABSTENTION))
    tree.predict([])
    abstention = tree.embed_nodes(abstention_nodes[len(draft.prompt.path) :])

    def get_sentence(decoder: Decoder, start: int, end: int) -> Sentence:
        nodes = decoder.nodes[start:end]
        text = vlm.decode([node.token_id for node in nodes]).strip()
        return Sentence(decoder.source, text, nodes, decoder.log_probs[start:end])

    spans = list(pairwise([0, *(draft.ends or [len(draft.nodes)])]))
    lines = [f"Before: {draft.text.strip()}", "  doubt  (L_HSCL against silence)"]
    answer = []
    for index, (start, end) in enumerate(spans):
        sentences = [get_sentence(draft, start, end)] if end else []
        if index == 0:
            sentences += [
                get_sentence(decoder, 0, decoder.ends[0])
                for decoder in request.alternatives
                if decoder.ends
            ]
        texts = [sentence.text for sentence in sentences]
        unique = [sentences[texts.index(text)] for text in dict.fromkeys(texts)]
        v = tree.states[draft.nodes[start - 1] if start else draft.prompt].float()
        t = torch.stack([abstention, *(tree.embed_nodes(sentence.nodes) for sentence in unique)])
        signals = [[0.0] * 13] + [
            compute_signals(request, sentence, sentences, index, len(spans)) for sentence in unique
        ]
        losses, logits = run_legacy_policy(weights, settings, v, t, torch.tensor(signals))
        action = int(logits.argmax())
        for row, text in enumerate(["(silence)", *(sentence.text for sentence in unique)]):
            lines.append(
                f"{'*' if row == action else ' '} {losses[row]:5.2f}  {' '.join(text.split())}"
            )
        lines.append("")
        answer += [unique[action - 1].text] if action else []
        if action > 1 or (action == 0 and len(sentences) > 1):
            break
    return "\n".join([*lines, f"After:  {' '.join(answer) or ABSTENTION}"])


def compute_signals(
    request: Request, sentence: Sentence, sentences: list[Sentence], index: int, step_count: int
) -> list[float]:
    def get_presence(text: str) -> float:
        names = find_objects(text) & COCO_OBJECTS & request.checks.keys()
        return min(map(request.compute_presence, names), default=1.0)

    text = sentence.text
    agreeing = [
        other for other in sentences if matches_reference(request.question, other.text, text)
    ]
    return [
        *(math.exp(summary(sentence.log_probs)) for summary in (fmean, min, sum)),
        sum(candidate.source == "sample" for candidate in agreeing) / SAMPLE_COUNT,
        sum(
            math.exp(min(candidate.log_probs))
            for candidate in agreeing
            if candidate.source == "brief"
        ),
        get_presence(text),
        get_presence(request.question),
        sentence.source == "draft",
        index == 0,
        step_count == 1,
        "yes" in get_content_words(text),
        "no" in get_content_words(text),
        is_abstention(text),
    ]


def run_legacy_policy(
    weights: Weights, settings: SelectorSettings, v: Tensor, t: Tensor, signals: Tensor
) -> tuple[Tensor, Tensor]:
    """Return each action's L_HSCL against abstaining, which is action 0, and pi's logits."""

    def standardize(name: str, x: Tensor) -> Tensor:
        if x.shape[-1] != len(weights[f"{name}.mean"]):
            raise ValueError("its weights do not fit the width of --model")
        return (x - weights[f"{name}.mean"]) / weights[f"{name}.deviation"]

    def apply_linear(name: str, x: Tensor) -> Tensor:
        return nn.functional.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    v_proj = apply_linear("projection_head", standardize("visual_encoder", v))
    t = standardize("language_model", t)
    losses = hscl_loss(v_proj, t, t[0] if settings.hscl else t, settings.tau)
    if not settings.reinforce:
        return losses, -losses
    inputs = torch.cat([(-losses).exp()[:, None], signals], 1).logit(eps=0.02) / 2
    scores = apply_linear("policy_head.2", apply_linear("policy_head.0", inputs).relu())[:, 0]
    logits = 4 * nn.functional.softsign(scores)
    logits[0] = 0
    return losses, logits
