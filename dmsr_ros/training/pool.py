"""A ring buffer of recent crops on the training device. Each is used several times."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Protocol

import numpy as np
import torch

from dmsr_ros.training.data import Batch

CPU_CHUNK_SIZE, CPU_CHUNK_COUNT, CPU_REUSE = 2, 768, 12  # crops; chunks; uses of a crop
GPU_CHUNK_SIZE, MAX_GPU_CHUNK_COUNT = 48, 512
INITIAL_CHUNK_COUNT = 16


class Generator(Protocol):
    device: torch.device

    def generate_batch(self, count: int, seed: list[int]) -> Batch: ...


class CropPool:
    """Chunk `i` depends only on `seed` and `i`, so a run on the CPU resumes exactly.

    On a CPU, `advance` generates chunks in step with training. On a GPU, a thread generates them
    as fast as it can, while `generate_in_background` is open.
    """

    def __init__(self, generator: Generator, batch_size: int, seed: int, step: int) -> None:
        self._generator, self._batch_size, self._seed = generator, batch_size, seed
        self.device, self._is_cuda = generator.device, generator.device.type == "cuda"
        self._chunk_size = GPU_CHUNK_SIZE if self._is_cuda else CPU_CHUNK_SIZE
        example, self._capacity = generator.generate_batch(self._chunk_size, [0]), CPU_CHUNK_COUNT
        if self._is_cuda:  # at most an eighth of the free memory
            fitting = torch.cuda.mem_get_info()[0] // 8 // sum(x.nbytes for x in example.values())
            self._capacity = min(MAX_GPU_CHUNK_COUNT, max(fitting, 1))
        size = self._capacity * self._chunk_size
        self._crops = {name: x.new_empty((size, *x.shape[1:])) for name, x in example.items()}
        end = self._get_chunk_count(step)
        self._first = max(0, end - (INITIAL_CHUNK_COUNT if self._is_cuda else self._capacity))
        self.chunk_count = self._first
        while self.chunk_count < end:
            self._add_chunk()
        start = self._first % self._capacity * self._chunk_size
        self._indices = torch.full((batch_size,), start, device=generator.device)

    def advance(self, step: int) -> None:
        """Select the crops of training step `step`. Re-raises an error of the thread."""
        while not self._is_cuda and self.chunk_count < self._get_chunk_count(step):
            self._add_chunk()
        if self._is_cuda and self._producer.done():
            self._producer.result()
        # The oldest chunks are left out, because the thread overwrites them.
        first = max(self._first, self.chunk_count - self._capacity * 7 // 8) * self._chunk_size
        rng = np.random.default_rng([self._seed, step, 1])
        indices = rng.integers(first, self.chunk_count * self._chunk_size, self._batch_size)
        selected = torch.from_numpy(indices % (self._capacity * self._chunk_size))
        self._indices.copy_(selected.pin_memory() if self._is_cuda else selected, non_blocking=True)

    def get_batch(self) -> Batch:
        """Return the selected crops. This can be captured in a CUDA graph."""
        return {name: crops[self._indices] for name, crops in self._crops.items()}

    @contextmanager
    def generate_in_background(self) -> Iterator[None]:
        stop = threading.Event()

        def produce() -> None:
            while self._is_cuda and not stop.is_set():
                self._add_chunk()

        with ThreadPoolExecutor(1) as executor:
            self._producer = executor.submit(produce)
            try:
                yield
            finally:
                stop.set()

    def _get_chunk_count(self, step: int) -> int:
        return INITIAL_CHUNK_COUNT + step * self._batch_size // (CPU_REUSE * CPU_CHUNK_SIZE)

    def _add_chunk(self) -> None:
        batch = self._generator.generate_batch(self._chunk_size, [self._seed, self.chunk_count])
        start = self.chunk_count % self._capacity * self._chunk_size
        for name, values in batch.items():
            self._crops[name][start : start + self._chunk_size] = values
        if self._is_cuda:
            torch.cuda.current_stream().synchronize()
        self.chunk_count += 1
