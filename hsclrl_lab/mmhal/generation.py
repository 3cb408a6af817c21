"""Generate answers, and compute their log-probabilities, with each image's prefix computed once.

`model.generate` would compute an image's tokens again for every question and every sample. Here no
row is padded on the left or in the middle, so no attention mask is needed.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import batched
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint

from hsclrl_lab.mmhal.examples import Example
from hsclrl_lab.mmhal.vlm import VLM, Prefix

CPU_BATCH_BYTES = 1.5e9  # of a batch's keys and values; on a GPU, a third of its free memory
MAX_IMAGE_ROWS = 32  # answers that share one computation of a prefix
TRAINING_ROWS = 8  # answers in a forward pass of compute_log_probs
MAX_STORED_TOKENS = 2400  # whose activations it keeps; later ones are recomputed for the gradient


@dataclass(eq=False)
class Row:
    """One answer to `example`."""

    example: Example
    prompt: list[int]  # the token ids between the prefix and the answer
    answer: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)  # of the generated tokens


def group_rows(rows: Sequence[Row]) -> list[tuple[Row, ...]]:
    """The rows of a group have the same image."""
    groups = defaultdict(list)
    for row in rows:
        groups[row.example.image_hash].append(row)
    return [part for group in groups.values() for part in batched(group, MAX_IMAGE_ROWS)]


def concatenate_caches(prefixes: Sequence[Prefix]) -> Any:
    """Return a new KV cache with a row for each of `prefixes`, which have one length."""

    def concatenate(*values: Any) -> Any:
        is_batched = isinstance(values[0], Tensor) and values[0].dim() > 1
        return torch.cat(values) if is_batched else values[0]

    kv_cache = copy.copy(prefixes[0].kv_cache)
    kv_cache.layers = list(map(copy.copy, kv_cache.layers))
    for index, layer in enumerate(kv_cache.layers):
        layers = [vars(prefix.kv_cache.layers[index]) for prefix in prefixes]
        vars(layer).update(tree_map(concatenate, *layers))
    return kv_cache


def compute_logits(
    vlm: VLM, kv_cache: Any, tokens: Tensor, starts: list[int], count: int
) -> Tensor:
    """Append `tokens` [B, T], at positions from `starts` [B]. Return the last `count` logits."""
    positions = torch.tensor(starts)[:, None] + torch.arange(tokens.shape[1])
    inputs = {"input_ids": tokens.to(vlm.device), "position_ids": positions.to(vlm.device)}
    return vlm.model(**inputs, cache=kv_cache, use_cache=True, logits_to_keep=count).logits.float()


@torch.no_grad()
def generate_rows(
    vlm: VLM,
    rows: Sequence[Row],
    max_tokens: int,
    sample: bool = False,
    is_finished: Callable[[list[int]], bool] = lambda answer: False,
) -> Iterator[Row]:
    """Fill in each row's answer, and yield the row. An answer includes its EOS token."""
    max_bytes = CPU_BATCH_BYTES
    if vlm.device.type == "cuda":
        max_bytes = torch.cuda.mem_get_info(vlm.device)[0] / 3
    batches = defaultdict(list)  # by the length of the prefix
    byte_count = 0.0
    groups = group_rows(rows)
    for group in groups:
        prefix = vlm.run_prefix(group[0].example)
        batches[prefix.length].append((prefix, group))
        tensors = tree_leaves([vars(layer) for layer in prefix.kv_cache.layers])
        token_bytes = sum(x.nbytes for x in tensors if isinstance(x, Tensor)) / prefix.length
        byte_count += token_bytes * sum(
            prefix.length + len(x.prompt) + max_tokens / 2 for x in group
        )
        if byte_count > max_bytes or group is groups[-1]:
            while batches:
                yield from decode_batch(vlm, batches.popitem()[1], max_tokens, sample, is_finished)
            byte_count = 0


def decode_batch(
    vlm: VLM,
    batch: list[tuple[Prefix, tuple[Row, ...]]],
    max_tokens: int,
    sample: bool,
    is_finished: Callable[[list[int]], bool],
) -> Iterator[Row]:
    """All rows advance together: one with a longer prompt reads it while the others generate.

    A sequence is an image's index and then token ids. Rows share it until their tokens differ.
    """
    kv_cache = concatenate_caches([prefix for prefix, _ in batch])
    active = {row: (index, *row.prompt) for index, (_, rows) in enumerate(batch) for row in rows}
    cache_rows: dict[tuple, int] = {(index,): index for index in range(len(batch))}
    start = 1
    while active:
        end = min(map(len, active.values()))
        sequences = list(dict.fromkeys(sequence[:end] for sequence in active.values()))
        parents = [cache_rows[sequence[:start]] for sequence in sequences]
        if parents != list(cache_rows.values()):
            kv_cache.reorder_cache(torch.tensor(parents, device=vlm.device))
        cache_rows = {sequence: index for index, sequence in enumerate(sequences)}
        tokens = torch.tensor([sequence[start:] for sequence in sequences])
        positions = [batch[sequence[0]][0].next_position + start - 1 for sequence in sequences]
        logits = compute_logits(vlm, kv_cache, tokens, positions, 1)[:, 0]
        start = end

        rows = [row for row, sequence in active.items() if len(sequence) == end]
        log_probs = logits[[cache_rows[active[row]] for row in rows]].log_softmax(-1)
        if log_probs.isnan().any():
            raise FloatingPointError("the model's probabilities are not finite")
        selected = log_probs.exp().multinomial(1) if sample else log_probs.argmax(-1, keepdim=True)
        log_probs = log_probs.gather(1, selected)
        for row, (token,), (log_prob,) in zip(
            rows, selected.tolist(), log_probs.tolist(), strict=True
        ):
            row.answer.append(token)
            row.log_probs.append(log_prob)
            active[row] += (token,)
            if token in vlm.eos_ids or len(row.answer) == max_tokens or is_finished(row.answer):
                del active[row]
                yield row


def compute_log_probs(vlm: VLM, rows: Sequence[Row]) -> Tensor:
    """Return log pi(answer | image, question), the sum over each row's answer tokens: [rows]."""
    log_probs: dict[Row, Tensor] = {}
    token_count = 0
    for group in group_rows(rows):
        unique = {(*row.prompt, *row.answer): row for row in group}
        by_length = sorted(unique, key=len)
        arguments = vlm, [unique[tokens] for tokens in by_length]
        if token_count < MAX_STORED_TOKENS:
            values, prefix_length = compute_image_log_probs(*arguments)
        else:
            values, prefix_length = checkpoint(
                compute_image_log_probs, *arguments, use_reentrant=False
            )
        token_count += prefix_length + sum(map(len, by_length))
        log_probs |= {row: values[by_length.index((*row.prompt, *row.answer))] for row in group}
    return torch.stack([log_probs[row] for row in rows])


def compute_image_log_probs(vlm: VLM, rows: Sequence[Row]) -> tuple[Tensor, int]:
    """The same for rows of one image, and the length of its prefix."""
    prefix = vlm.run_prefix(rows[0].example)
    log_probs = []
    for batch in batched(rows, TRAINING_ROWS):
        tokens = pad_sequence([torch.tensor(x.prompt + x.answer[:-1]) for x in batch], True)
        labels = [torch.tensor([-100] * (len(x.prompt) - 1) + x.answer) for x in batch]
        count = tokens.shape[1] - min(len(x.prompt) for x in batch) + 1  # positions with a label
        targets = pad_sequence(labels, True, -100)[:, -count:].to(vlm.device)  # -100 is ignored
        kv_cache = concatenate_caches([prefix] * len(batch))
        logits = compute_logits(vlm, kv_cache, tokens, [prefix.next_position] * len(batch), count)
        losses = torch.nn.functional.cross_entropy(
            logits.flatten(0, 1), targets.flatten(), reduction="none"
        )
        log_probs.append(-losses.view_as(targets).sum(1))
    return torch.cat(log_probs), prefix.length
