"""Generate answers, and compute their log-probabilities, with each image's prefix computed once.

`model.generate` would compute an image's tokens again for every question and every sample. Here
answers share every token that they have in common, and nothing is padded.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import batched
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint

from hsclrl_lab import hardware
from hsclrl_lab.mmhal import unbatched
from hsclrl_lab.mmhal.vlm import VLM, Prefix, Row, normalize_logits

CPU_BATCH_BYTES = 1e9  # of a batch's keys and values; on a GPU, a third of its free memory
FIRST_PASS_TOKENS = 256  # most answers are shorter, so a batch need not reserve memory for more
MAX_IMAGE_ROWS = 32  # answers that share one computation of a prefix
MAX_STORED_TOKENS = 1000  # whose activations compute_log_probs keeps; later ones are recomputed
Batch = list[tuple[Prefix, tuple[Row, ...]]]  # its prefixes have one length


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


@torch.no_grad()
def generate_rows(
    vlm: VLM,
    rows: Sequence[Row],
    max_tokens: int,
    sample: bool = False,
    is_finished: Callable[[list[int]], bool] = lambda answer: False,
) -> Iterator[Row]:
    """Fill in each row's answer, and yield the row. An answer includes its EOS token."""

    def is_complete(answer: list[int]) -> bool:
        return answer[-1] in vlm.eos_ids or len(answer) == max_tokens or is_finished(answer)

    if not vlm.can_share_prefix:
        for row in rows:
            yield unbatched.generate_row(vlm, row, max_tokens, sample, is_complete)
        return
    for token_limit in (min(FIRST_PASS_TOKENS, max_tokens), max_tokens):
        incomplete = []
        for batch in build_batches(vlm, rows, token_limit):
            for row in decode_batch(vlm, batch, token_limit, sample, is_complete):
                if is_complete(row.answer):
                    yield row
                else:
                    incomplete.append(row)
            hardware.release_free_memory()
        rows = incomplete


def build_batches(vlm: VLM, rows: Sequence[Row], max_tokens: int) -> Iterator[Batch]:
    max_bytes = CPU_BATCH_BYTES
    if vlm.device.type == "cuda":
        max_bytes = torch.cuda.mem_get_info(vlm.device)[0] / 3
    batches: dict[int, Batch] = defaultdict(list)  # by the length of the prefix
    byte_count = 0.0
    groups = group_rows(rows)
    for group in groups:
        prefix = vlm.run_prefix(group[0].example)
        batches[prefix.length].append((prefix, group))
        tensors = tree_leaves([vars(layer) for layer in prefix.kv_cache.layers])
        token_bytes = sum(x.nbytes for x in tensors if isinstance(x, Tensor)) / prefix.length
        byte_count += token_bytes * sum(
            prefix.length + len(row.prompt) + max_tokens / 2 for row in group
        )
        if byte_count > max_bytes or group is groups[-1]:
            while batches:
                yield batches.popitem()[1]
            byte_count = 0


def decode_batch(
    vlm: VLM,
    batch: Batch,
    max_tokens: int,
    sample: bool,
    is_complete: Callable[[list[int]], bool],
) -> Iterator[Row]:
    """All rows advance together: one with a longer prompt reads it while the others generate.

    A sequence is an image's index and then token ids. Rows share it until their tokens differ.
    """
    kv_cache = concatenate_caches([prefix for prefix, _ in batch])
    active = {
        row: (index, *row.prompt, *row.answer)
        for index, (_, rows) in enumerate(batch)
        for row in rows
    }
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
        offsets = torch.tensor([[batch[sequence[0]][0].next_position] for sequence in sequences])
        positions = offsets + torch.arange(start - 1, end - 1)
        logits = vlm.compute_logits(kv_cache, tokens, positions, logits_to_keep=1)[:, 0]
        start = end

        rows = [row for row, sequence in active.items() if len(sequence) == end]
        log_probs = normalize_logits(logits[[cache_rows[active[row]] for row in rows]])
        selected = log_probs.exp().multinomial(1) if sample else log_probs.argmax(-1, keepdim=True)
        log_probs = log_probs.gather(1, selected)
        for row, (token,), (log_prob,) in zip(
            rows, selected.tolist(), log_probs.tolist(), strict=True
        ):
            row.answer.append(token)
            row.log_probs.append(log_prob)
            active[row] += (token,)
            if len(row.answer) == max_tokens or is_complete(row.answer):
                del active[row]
                yield row


def compute_log_probs(vlm: VLM, rows: Sequence[Row]) -> Tensor:
    """Return log pi(answer | image, question), the sum over each row's answer tokens: [rows]."""
    log_probs: dict[Row, Tensor] = {}
    stored_count = 0
    groups = group_rows(rows) if vlm.can_share_prefix else batched(rows, 1)
    compute = compute_image_log_probs if vlm.can_share_prefix else unbatched.compute_row_log_probs
    for group in groups:
        if stored_count < MAX_STORED_TOKENS:
            values, token_count = compute(vlm, group)
        else:
            values, token_count = checkpoint(compute, vlm, group, use_reentrant=False)
        stored_count += token_count
        log_probs |= dict(zip(group, values, strict=True))
    return torch.stack([log_probs[row] for row in rows])


def compute_image_log_probs(vlm: VLM, rows: Sequence[Row]) -> tuple[Tensor, int]:
    """The same for rows of one image, and the number of tokens that it computed.

    The rows form a prefix tree. Its nodes run as one sequence, each attending to its ancestors.
    """
    prefix = vlm.run_prefix(rows[0].example)
    nodes: dict[tuple, int] = {}  # each one's index, by the tokens up to it
    paths = []
    for row in rows:
        tokens = (*row.prompt, *row.answer)
        paths.append([nodes.setdefault(tokens[:end], len(nodes)) for end in range(1, len(tokens))])
    visible = torch.zeros(len(nodes), prefix.length + len(nodes), dtype=torch.bool)
    visible[:, : prefix.length] = True
    for path in map(torch.tensor, paths):
        visible[path[:, None], prefix.length + path] = path[:, None] >= path
    mask = torch.where(visible, 0.0, -torch.inf)[None, None].to(vlm.device, vlm.model.dtype)
    token_ids = torch.tensor([[node[-1] for node in nodes]])
    positions = torch.tensor([[prefix.next_position + len(node) - 1 for node in nodes]])
    logits = vlm.compute_logits(prefix.kv_cache, token_ids, positions, attention_mask=mask)[0]

    parents = [
        node for row, path in zip(rows, paths, strict=True) for node in path[-len(row.answer) :]
    ]
    log_probs = logits.log_softmax(-1)[parents, [token for row in rows for token in row.answer]]
    sums = [x.sum() for x in log_probs.split([len(row.answer) for row in rows])]
    return torch.stack(sums), prefix.length + len(nodes)
