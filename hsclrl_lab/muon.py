"""Muon for the hidden weight matrices, and Adam for the other parameters.

torch.optim.Muon always computes in bf16, which is 50 times slower on a CPU that emulates it.
"""

from collections.abc import Sequence
from typing import Any

import torch

from hsclrl_lab import hardware
from hsclrl_lab.parallel import ThreadPool

MOMENTUM = 0.7  # low, since older gradients are off-policy


def orthogonalize(matrix: torch.Tensor) -> torch.Tensor:
    """Move the larger singular values to about 1, by three Newton-Schulz iterations."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize(matrix.T).T  # for the smaller Gram matrix
    x = (matrix / (matrix.norm() + 1e-12)).to(hardware.get_compute_dtype(matrix.device))
    for _ in range(3):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class Muon(torch.optim.Adam):
    """`matrices` are the parameters of `model` that Muon updates. Only they decay."""

    def __init__(
        self,
        model: torch.nn.Module,
        matrices: Sequence[torch.Tensor],
        lr: float,
        weight_decay: float,
        pool: ThreadPool,
    ) -> None:
        others = [x for x in model.parameters() if all(x is not matrix for matrix in matrices)]
        groups: list[dict[str, Any]] = [{"params": matrices}, {"params": others}]
        super().__init__(groups, lr, betas=(MOMENTUM, 0.99), eps=1e-6, fused=True)
        self.weight_decay = weight_decay
        self.pool = pool

    def step(self, closure: Any = None) -> Any:
        matrices = self.param_groups[0]["params"]
        self.pool.parallel_map(self.update_matrix, matrices, [self.state[x] for x in matrices])
        super().step()

    @torch.no_grad()
    def update_matrix(self, weight: Any, state: dict[str, torch.Tensor]) -> None:
        if not state:
            state.update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
        momentum = state["momentum"].lerp_(weight.grad, 1 - MOMENTUM)
        nesterov = weight.grad.lerp(momentum, MOMENTUM)
        scale = 0.2 * max(weight.shape) ** 0.5  # matches the RMS of Adam's update
        lr = self.param_groups[0]["lr"]
        weight.mul_(1 - lr * self.weight_decay).sub_(orthogonalize(nesterov), alpha=lr * scale)
        weight.grad = None  # so that Adam skips it
