"""A thread pool. The compiled game and PyTorch release the GIL, so threads run in parallel.

Results never depend on the number of workers.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch

MIN_CHUNK_SIZE = 16  # fewer games take less time than waking a thread


class ThreadPool:
    """`worker_count` threads beside the caller's. With 0, every job runs in the caller's."""

    def __init__(self, worker_count: int = 0) -> None:
        self.worker_count = worker_count
        self.executor = ThreadPoolExecutor(
            max(worker_count, 1),
            initializer=torch.set_num_threads,
            initargs=(torch.get_num_threads(),),
        )

    def submit_job(self, function: Callable, *args: Any) -> Callable[[], Any]:
        """Submit `function(*args)` and return a callable that blocks for the result.

        If no worker has started the job by then, that callable runs it.
        """
        job = partial(function, *args)
        if not self.worker_count:
            return job
        future = self.executor.submit(job)
        return lambda: job() if future.cancel() else future.result()

    def parallel_map(self, function: Callable, *iterables: Sequence) -> list:
        """list(map(function, *iterables)). Workers start at the front, the caller at the back."""
        rows = list(zip(*iterables, strict=True))
        jobs = [self.submit_job(function, *row) for row in rows[:-1]]
        jobs += [partial(function, *row) for row in rows[-1:]]
        return [job() for job in reversed(jobs)][::-1]

    def map_chunks(self, function: Callable, *arrays: np.ndarray) -> list:
        """Split the rows of `arrays` among the threads, and return each chunk's result."""
        row_count = len(arrays[0])
        size = max(-(-row_count // (self.worker_count + 1)), MIN_CHUNK_SIZE)
        chunks = ([x[start : start + size] for start in range(0, row_count, size)] for x in arrays)
        return self.parallel_map(function, *chunks)
