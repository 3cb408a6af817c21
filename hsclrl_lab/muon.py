"""Muon for the hidden weight matrices, and Adam for the other parameters.

torch.optim.Muon always computes in bf16, which is 50 times slower on a CPU that emulates it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

MOMENTUM = 0.7  # low, since older gradients are off-policy


def orthogonalize(matrix: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Move the larger singular values to about 1, by three Newton-Schulz iterations."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize(matrix.T, dtype).T  # for the smaller Gram matrix
    x = matrix / (matrix.norm() + 1e-12)
    # An inactive unit's momentum decays to subnormal numbers, which are slow on Intel's CPUs.
    x = nn.functional.hardshrink(x, 1e-8).to(dtype)
    for _ in range(3):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class Muon(torch.optim.Adam):
    """Muon updates the matrix of each nn.Linear in `hidden`, which are parts of `model`.

    Only those decay. `map_fn` may be a thread pool's. An update's spectral norm is lr * `scale`.
    """

    def __init__(
        self,
        model: nn.Module,
        hidden: Sequence[nn.Module],
        lr: float,
        weight_decay: float,
        map_fn: Callable = map,
        scale: float | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        matrices = [
            layer.weight
            for layer in nn.ModuleList(hidden).modules()
            if isinstance(layer, nn.Linear)
        ]
        others = [
            parameter
            for parameter in model.parameters()
            if all(parameter is not matrix for matrix in matrices)
        ]
        groups: list[dict[str, Any]] = [{"params": matrices}, {"params": others}]
        super().__init__(groups, lr, betas=(MOMENTUM, 0.99), eps=1e-6, fused=True)
        self.weight_decay = weight_decay
        self.map_fn = map_fn
        self.scale = scale
        self.dtype = dtype  # of the orthogonalization

    def step(self, closure: Any = None) -> Any:
        matrices = self.param_groups[0]["params"]
        list(self.map_fn(self.update_matrix, matrices, [self.state[matrix] for matrix in matrices]))
        super().step()

    @torch.no_grad()
    def update_matrix(self, weight: Any, state: dict[str, torch.Tensor]) -> None:
        if not state:
            state.update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
        momentum = state["momentum"].lerp_(weight.grad, 1 - MOMENTUM)
        nesterov = weight.grad.lerp(momentum, MOMENTUM)
        scale = self.scale or 0.2 * max(weight.shape) ** 0.5  # matches the RMS of Adam's update
        lr = self.param_groups[0]["lr"]
        weight.mul_(1 - lr * self.weight_decay)
        weight.sub_(orthogonalize(nesterov, self.dtype), alpha=lr * scale)
        weight.grad = None  # so that Adam skips it
