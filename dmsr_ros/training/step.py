"""One training step. On a GPU it is a CUDA graph: its kernels take longer to launch than to run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from dmsr_ros.training.data import Batch
from dmsr_ros.training.optimizer import Optimizer
from dmsr_ros.training.pool import CropPool

STEPS_PER_SYNC = 8  # how far the host may run ahead of a GPU
TrainingStep = Callable[[int, float], Tensor]  # from its index and rate fraction to the loss


@contextmanager
def open_training_step(
    compute_loss: Callable[[Batch], Tensor], optimizer: Optimizer, pool: CropPool
) -> Iterator[TrainingStep]:
    """Yield the step, while `pool` generates its data."""
    rate_fraction = torch.zeros((), device=pool.device)
    loss, graph, stream = rate_fraction.clone(), None, None

    def update_weights() -> None:
        value = compute_loss(pool.get_batch())
        value.backward()  # type: ignore[no-untyped-call]
        optimizer.step(rate_fraction)
        loss.copy_(value.detach())

    def run_step(index: int, fraction: float) -> Tensor:
        pool.advance(index)
        rate_fraction.fill_(fraction)
        (graph.replay if graph else update_weights)()
        return loss

    if loss.is_cuda:  # training gets its own stream, and leaves the default one to the pool
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
            with torch.cuda.stream(stream):
                for _ in range(3):
                    update_weights()
            with torch.cuda.graph(graph, stream=stream):
                update_weights()
    with torch.cuda.stream(stream), pool.generate_in_background():
        yield run_step
