"""Data parallelism on a thread pool. The split is the same for any number of workers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hsclrl import State
from hsclrl_lab.game.engine.threads import ThreadPool


def run_data_parallel(
    pool: ThreadPool, function: Callable, batch: State, parameters: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """Return `function(batch)`, a tuple of [B, ...], computed and differentiated in two halves.

    Gradients flow to `parameters` only.
    """
    chunks = [x.chunk(2) for x in batch.values()]
    halves = [dict(zip(batch, half, strict=True)) for half in zip(*chunks, strict=True)]
    return DataParallel.apply(
        pool, function, halves, *[parameter for parameter in parameters if parameter.requires_grad]
    )


class DataParallel(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, pool: ThreadPool, function: Callable, shards: list[State], *parameters: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.pool = pool
        ctx.parameters = parameters
        ctx.shard_outputs = pool.parallel_map(torch.enable_grad()(function), shards)
        return tuple(map(torch.cat, zip(*ctx.shard_outputs, strict=True)))

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> Any:
        def differentiate_shard(outputs: Sequence[Tensor], *gradients: Tensor) -> Sequence[Tensor]:
            pairs = [pair for pair in zip(outputs, gradients, strict=True) if pair[0].requires_grad]
            outputs, gradients = zip(*pairs, strict=True)
            return torch.autograd.grad(outputs, ctx.parameters, gradients, materialize_grads=True)

        sizes = [len(outputs[0]) for outputs in ctx.shard_outputs]
        splits = [gradient.split(sizes) for gradient in grad_outputs]
        shard_gradients = ctx.pool.parallel_map(differentiate_shard, ctx.shard_outputs, *splits)
        totals = (sum(rest, first) for first, *rest in zip(*shard_gradients, strict=True))
        return None, None, None, *totals
