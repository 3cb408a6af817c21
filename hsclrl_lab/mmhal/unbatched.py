"""Generation and log-probabilities, one answer at a time, as transformers itself computes them.

generation.py shares a prefix through its own masks, so it needs full attention in every layer. This
is for Gemma 3 (a sliding window), Qwen3.5 (linear attention), Llama 3.2 (cross-attention) and such.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hsclrl_lab.mmhal.images import open_image
from hsclrl_lab.mmhal.vlm import VLM, Row, import_transformers, normalize_logits


def build_inputs(vlm: VLM, row: Row) -> dict[str, Any]:
    """Return the model's inputs for the prompt of `row`, and then its answer so far."""
    inputs = vlm.preprocess(open_image(row.example.image), vlm.format_prompt(row.example.question))
    length = inputs["input_ids"].shape[1]
    # In the masks and the token types, an answer's token is like the prompt's last one.
    indices = [*range(length), *[length - 1] * len(row.answer)]
    for name, x in inputs.items():
        if name.endswith(("input_ids", "attention_mask", "type_ids")) and "pixel" not in name:
            inputs[name] = x[:, indices]
    inputs["input_ids"][0, length:] = torch.tensor(row.answer)
    return inputs


def generate_row(
    vlm: VLM, row: Row, max_tokens: int, sample: bool, is_complete: Callable[[list[int]], bool]
) -> Row:
    inputs = build_inputs(vlm, row)
    length = inputs["input_ids"].shape[1]

    def should_stop(token_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        return torch.tensor([is_complete(token_ids[0, length:].tolist())], device=vlm.device)

    # The publisher's temperature, top-k and penalties would make the samples differ from pi.
    vlm.model.generation_config = import_transformers().GenerationConfig(
        do_sample=sample, top_k=0 if sample else None, eos_token_id=vlm.eos_ids
    )
    output = vlm.model.generate(
        **inputs,
        max_new_tokens=max_tokens,
        stopping_criteria=[should_stop],
        output_logits=True,
        return_dict_in_generate=True,
    )
    row.answer = output.sequences[0, length:].tolist()
    row.log_probs = select_log_probs(torch.cat(output.logits), row).tolist()
    return row


def compute_row_log_probs(vlm: VLM, rows: Sequence[Row]) -> tuple[Tensor, int]:
    """Return log pi(answer | image, question) [rows], and the number of tokens computed."""
    (row,) = rows
    inputs = build_inputs(vlm, row)
    logits = vlm.model(**inputs, use_cache=False).logits[0, -len(row.answer) - 1 : -1]
    return select_log_probs(logits, row).sum()[None], inputs["input_ids"].shape[1]


def select_log_probs(logits: Tensor, row: Row) -> Tensor:
    """[T, vocabulary] -> [T], for the T tokens of the answer."""
    return normalize_logits(logits)[range(len(row.answer)), row.answer]
