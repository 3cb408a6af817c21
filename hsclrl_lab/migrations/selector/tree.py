"""Many texts about a few images, run through a language model as a prefix tree of tokens.

Texts with a common prefix share its nodes. So an image is computed once for all its questions, and
a sample costs nothing until it diverges from the greedy answer. A node attends to its ancestors.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

TOP_K = 20  # next tokens that a node keeps


@dataclass(eq=False)
class Node:
    row: int  # the index of its image
    path: list[int]  # the indices in that row's KV cache of its text ancestors, and its own
    token_id: int = -1
    children: dict[int, "Node"] = field(default_factory=dict)
    hidden_state: Tensor = field(init=False)  # the last layer's, [width]
    next_log_probs: dict[int, float] = field(default_factory=dict)  # by token id, descending


class Tree:
    def __init__(self, text_model: Any, lm_head: nn.Module, prefixes: list[Tensor]) -> None:
        """`prefixes` are the input embeddings that each row's texts begin with, [tokens, width]."""
        self.text_model = text_model
        self.lm_head = lm_head
        self.device = prefixes[0].device
        self.roots = [Node(row, []) for row in range(len(prefixes))]
        self.prefix_lengths = np.array([len(prefix) for prefix in prefixes])
        self.cache_lengths = self.prefix_lengths.tolist()
        self.pending: list[Node] = []
        self.kv_cache: dict[int, Tensor] = {}  # by layer, [2, rows, heads, length, head width]
        rows = np.repeat(np.arange(len(prefixes)), self.prefix_lengths)
        positions = np.concatenate([np.arange(length) for length in self.prefix_lengths])
        visible = np.arange(max(self.cache_lengths)) <= positions[:, None]
        self.forward(torch.cat(prefixes), rows, positions, positions, visible)

    def insert(self, node: Node, token_ids: list[int]) -> list[Node]:
        """Return the nodes of `token_ids` after `node`. New ones are pending until `predict`."""
        nodes = []
        for token_id in token_ids:
            if token_id not in node.children:
                path = [*node.path, self.cache_lengths[node.row]]
                node.children[token_id] = Node(node.row, path, token_id)
                self.cache_lengths[node.row] += 1
                self.pending.append(node.children[token_id])
            node = node.children[token_id]
            nodes.append(node)
        return nodes

    def predict(self, leaves: list[Node]) -> None:
        """Run the pending nodes, and set next_log_probs of each of `leaves`."""
        if self.pending:
            self.run_nodes(sorted(self.pending, key=lambda node: node.row))
            self.pending = []
        leaves = [leaf for leaf in dict.fromkeys(leaves) if not leaf.next_log_probs]
        if not leaves:
            return
        logits = self.lm_head(torch.stack([leaf.hidden_state for leaf in leaves])).float()
        top = logits.log_softmax(-1).topk(TOP_K)
        if not top.values.isfinite().all():
            raise FloatingPointError("the model's probabilities are not finite")
        for leaf, ids, log_probs in zip(
            leaves, top.indices.tolist(), top.values.tolist(), strict=True
        ):
            leaf.next_log_probs = dict(zip(ids, log_probs, strict=True))

    def run_nodes(self, nodes: list[Node]) -> None:
        rows, cache_indices, depths, token_ids = np.array(
            [(node.row, node.path[-1], len(node.path), node.token_id) for node in nodes]
        ).T
        visible = np.arange(max(self.cache_lengths)) < self.prefix_lengths[rows, None]
        for index, node in enumerate(nodes):
            visible[index, node.path] = True
        inputs = self.text_model.embed_tokens(torch.tensor(token_ids, device=self.device))
        positions = self.prefix_lengths[rows] + depths - 1
        outputs = self.forward(inputs, rows, cache_indices, positions, visible)
        for node, hidden_state in zip(nodes, outputs, strict=True):
            node.hidden_state = hidden_state

    def forward(
        self,
        inputs: Tensor,
        rows: np.ndarray,
        cache_indices: np.ndarray,
        positions: np.ndarray,
        visible: np.ndarray,
    ) -> Tensor:
        """Return the last hidden states, [tokens, width]. Only attention is padded by row."""
        columns = np.arange(len(rows)) - np.searchsorted(rows, rows)
        mask = np.ones((len(self.roots), columns.max() + 1, visible.shape[1]), bool)
        mask[rows, columns] = visible
        mask = np.pad(mask, [(0, 0), (0, 0), (0, -mask.shape[2] % 32)])  # the cache seldom grows
        self.indices = [torch.tensor(x, device=self.device) for x in (rows, columns, cache_indices)]
        self.shape = mask.shape
        bias = torch.where(torch.tensor(mask, device=self.device), 0.0, -torch.inf).to(inputs.dtype)
        group_size = self.text_model.layers[0].self_attn.num_key_value_groups
        self.attention_bias = bias.repeat_interleave(group_size, 1)[:, None]
        output = self.text_model(
            inputs_embeds=inputs[None],
            position_ids=torch.tensor(positions, device=self.device)[None],
            use_cache=False,
            tree=self,
        )
        return output.last_hidden_state[0]


def attend(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, **kwargs: Any
) -> tuple[Tensor, None]:
    """An attention function for transformers: q, k and v are [1, heads, tokens, head width]."""
    tree = kwargs["tree"]
    group_size = module.num_key_value_groups
    rows, columns, cache_indices = tree.indices
    row_count, column_count, length = tree.shape
    cache = tree.kv_cache.get(
        module.layer_idx, k.new_zeros(2, row_count, k.shape[1], 0, k.shape[3])
    )
    if length > cache.shape[3]:
        cache = nn.functional.pad(cache, (0, 0, 0, length - cache.shape[3]))
        tree.kv_cache[module.layer_idx] = cache
    cache[:, rows, :, cache_indices] = torch.cat([k, v]).movedim(2, 0)
    # The query heads that share a key head become one longer sequence of queries, which is faster.
    queries = q.new_zeros(row_count, k.shape[1], column_count, group_size, q.shape[3])
    queries[rows, :, columns] = q[0].movedim(1, 0).unflatten(1, (-1, group_size))
    keys, values = cache
    # Not scaled_dot_product_attention, which is slower in bf16 on a CPU.
    scores = (kwargs["scaling"] * queries.flatten(2, 3)) @ keys.mT
    output = scores.add_(tree.attention_bias).softmax(-1) @ values
    return output.unflatten(2, (-1, group_size))[rows, :, columns].flatten(1, 2)[None], None
