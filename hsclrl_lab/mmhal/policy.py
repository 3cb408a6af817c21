"""pi: the vision-language model with LoRA adapters. An action is the first sentence of an answer.

This is REINFORCE with the mean reward of a question's samples as the baseline. It differs from the
paper in one way: the last sample of a group may be the verifier's correction, or a given T.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from hsclrl import Rollout, State
from hsclrl_lab.files import atomic_write
from hsclrl_lab.mmhal.examples import Example
from hsclrl_lab.mmhal.generation import compute_log_probs, generate_rows
from hsclrl_lab.mmhal.grading import find_denied_objects, is_abstention
from hsclrl_lab.mmhal.objects import find_objects, find_premises, format_denial
from hsclrl_lab.mmhal.settings import Settings
from hsclrl_lab.mmhal.text import find_sentence_ends, split_sentences
from hsclrl_lab.mmhal.verifier import ObjectLosses, Verifier
from hsclrl_lab.mmhal.vlm import VLM, Row, import_extra

MAX_ACTION_TOKENS = 24
PADDING = -1  # of an action's token ids
MAX_OBJECT_LOSS = 4.0  # so that one error of the verifier cannot outweigh the task reward
LORA_ALPHA = 16
ADAPTED_FRACTION = 0.625  # of the language model's layers, from the top


def add_adapters(model: Any, rank: int) -> Any:
    """Add LoRA to the linear layers of the top of the language model. Return the PeftModel."""
    peft = import_extra("peft")
    layers = model.get_decoder().layers
    adapted = set(layers[-round(ADAPTED_FRACTION * len(layers)) :].modules())
    names = [name for name, x in model.named_modules() if x in adapted and isinstance(x, nn.Linear)]
    return peft.get_peft_model(
        model, peft.LoraConfig(r=rank, lora_alpha=LORA_ALPHA, target_modules=names)
    )


def compute_text_loss(losses: dict[str, ObjectLosses], example: Example, answer: str) -> float:
    """L_HSCL of an answer: the sum over the objects that it asserts, presupposes or denies."""
    if example.kind == "general" or is_abstention(answer):  # it claims nothing about the image
        return 0.0
    denied = find_denied_objects(example.question, answer)
    asserted = find_objects(answer).union(find_premises(example.question)) - denied
    terms = [losses[name].present for name in sorted(asserted & losses.keys())]
    terms += [losses[name].absent for name in sorted(denied & losses.keys())]
    return sum(min(term, MAX_OBJECT_LOSS) for term in terms)


def estimate_group_advantages(rollout: Rollout, settings: Settings) -> tuple[Tensor, dict]:
    """The advantage of an answer is its reward minus the mean of its question's group."""
    if settings.supervised:  # with a constant advantage, line 14 is maximum likelihood
        return torch.ones_like(rollout.rewards), {}
    rewards = rollout.rewards.view(-1, settings.group_size)  # [questions, samples]
    return rewards - rewards.mean(1, keepdim=True), {}


class Agent(nn.Module):
    """F and pi. A state holds "index", into `examples` [B], and "v", V of the image [B, W].

    Each question has `group_size` consecutive rows. F is trained first, and is then frozen.
    """

    def __init__(self, vlm: VLM, verifier: Verifier, settings: Settings) -> None:
        super().__init__()
        self.verifier = verifier
        self.policy = add_adapters(vlm.model, settings.rank)  # this changes vlm.model in place
        self.vlm = vlm
        self.settings = settings
        self.examples: Sequence[Example] = []

    @torch.no_grad()
    def act(self, state: State) -> tuple[Tensor, Tensor]:
        """Line 11, a ~ pi(a | s): return token ids [B, T], and L_HSCL of each answer [B]."""
        rows = self.build_rows(state)
        object_losses = self.verifier.list_losses(state["v"])
        size = self.settings.group_size
        for row, losses in zip(
            rows[size - 1 :: size], object_losses[size - 1 :: size], strict=True
        ):
            row.answer = self.encode_answer(row, self.get_correction(row.example, losses))
        sampled = [row for row in rows if not row.answer]
        for row in generate_rows(self.vlm, sampled, MAX_ACTION_TOKENS, True, self.has_sentence):
            if self.has_sentence(row.answer):
                row.answer.pop()  # whether the answer continues is not part of the action
        actions = pad_sequence([torch.tensor(row.answer) for row in rows], True, PADDING)
        return actions.to(self.vlm.device), self.compute_losses(rows, object_losses)

    def evaluate_actions(self, state: State, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Return log pi(a | s) for line 14 [B], and the mean L_HSCL, which has no gradient."""
        rows = self.build_rows(state)
        for row, answer in zip(rows, remove_padding(actions), strict=True):
            row.answer = answer
        losses = self.compute_losses(rows, self.verifier.list_losses(state["v"]))
        return compute_log_probs(self.vlm, rows), losses.mean()

    def build_rows(self, state: State) -> list[Row]:
        examples = [self.examples[index] for index in state["index"].tolist()]
        return [Row(example, self.vlm.encode_prompt(example.question)) for example in examples]

    def compute_losses(self, rows: Sequence[Row], object_losses: Sequence[dict]) -> Tensor:
        text_losses = [
            compute_text_loss(losses, row.example, self.vlm.decode(row.answer))
            for row, losses in zip(rows, object_losses, strict=True)
        ]
        return torch.tensor(text_losses, dtype=torch.float32, device=self.vlm.device)

    def get_correction(self, example: Example, losses: dict[str, ObjectLosses]) -> str:
        """Return the text that replaces a group's last sample, or "". Its reward may be low."""
        if example.kind in ("own", "general") or self.settings.supervised:
            return split_sentences(example.answer)[0]
        for name, word in find_premises(example.question).items():
            if self.settings.hscl and name in losses and losses[name].get_margin() > 0:
                return format_denial(word)
        return ""

    def encode_answer(self, row: Row, text: str) -> list[int]:
        tokens = self.vlm.encode_prompt(row.example.question, text)[len(row.prompt) :]
        needs_eos = text and not text.endswith((".", "!", "?"))
        return (tokens + self.vlm.eos_ids[:1] if needs_eos else tokens)[:MAX_ACTION_TOKENS]

    def has_sentence(self, answer: list[int]) -> bool:
        """Whether the last token of `answer` follows a complete sentence."""
        text = self.vlm.decode(answer).lstrip() + " " * (answer[-1] in self.vlm.eos_ids)
        return len(answer) > 1 and bool(find_sentence_ends(text))

    def scale_adapters(self, scale: float) -> None:
        """Interpolate the weights between the base model's, at 0, and the trained ones, at 1."""
        self.policy.active_peft_config.lora_alpha = scale * LORA_ALPHA  # for `save_adapter`
        for module in self.policy.modules():
            if hasattr(module, "set_scale"):
                module.set_scale(self.policy.active_adapter, scale)

    def get_adapter_weights(self) -> dict[str, Tensor]:
        peft = import_extra("peft")
        weights = peft.get_peft_model_state_dict(self.policy, save_embedding_layers=False)
        return {name: weight.cpu() for name, weight in weights.items()}

    def save_adapter(self, output_directory: Path) -> None:
        """Write PEFT's two files. Its `save_pretrained` would also rewrite any README.md there."""
        with atomic_write(output_directory / "adapter_model.safetensors") as file:
            file.write(import_extra("safetensors.torch").save(self.get_adapter_weights()))
        self.policy.active_peft_config.save_pretrained(output_directory)


def remove_padding(actions: Tensor) -> list[list[int]]:
    return [[token for token in row if token != PADDING] for row in actions.tolist()]
