"""The thread pool, and data parallelism on it."""

import pytest
import torch
from torch.testing import assert_close

from hsclrl_lab.game.caption.parallel import run_data_parallel
from hsclrl_lab.game.engine.threads import ThreadPool


@pytest.mark.parametrize("worker_count", [0, 3])
def test_parallel_map_keeps_the_order_and_raises_errors(worker_count):
    pool = ThreadPool(worker_count)
    assert pool.parallel_map(pow, range(9), [2] * 9) == [n**2 for n in range(9)]
    assert pool.parallel_map(pow, [], []) == []
    with pytest.raises(ZeroDivisionError):
        pool.parallel_map(divmod, [1, 1, 1], [0, 1, 1])


@pytest.mark.parametrize("worker_count", [0, 3])
@pytest.mark.parametrize("batch_size", [1, 5])
def test_data_parallel_gives_the_same_outputs_and_gradient(worker_count, batch_size):
    def function(batch):
        return (batch["x"] @ weight).sin(), 2 * batch["x"]  # the second has no gradient

    weight = torch.randn(3, 2, requires_grad=True)
    batch = {"x": torch.randn(batch_size, 3)}
    outputs = run_data_parallel(ThreadPool(worker_count), function, batch, [weight])
    expected = function(batch)
    assert_close(outputs, expected)
    gradient = torch.randn(batch_size, 2)
    assert_close(*(torch.autograd.grad(y[0], weight, gradient) for y in (outputs, expected)))
