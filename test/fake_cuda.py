"""A fake of torch's CUDA graphs, to test our own logic. It says nothing of the real ones.

Like them, it replays what was recorded on the same tensors, and runs none of our code replayed.
"""

from contextlib import nullcontext
from unittest.mock import MagicMock

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class Graph(TorchDispatchMode):
    """It also records what is enqueued on the `FakeGpu`."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu, self._tasks = gpu, []

    def __enter__(self):
        self._gpu.captured = self._tasks
        return super().__enter__()

    def __exit__(self, *error):
        self._gpu.captured = None
        return super().__exit__(*error)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert "_local_scalar_dense" not in str(operator), "a recording cannot read a value"
        result = operator(*args, **kwargs or {})
        if not operator.is_view:
            self._tasks.append((replay_operator, (operator, args, kwargs or {}, result)))
        return result

    def replay(self):
        with torch.no_grad():
            self._gpu.launch_graph(self._tasks, None)


def replay_operator(operator, args, kwargs, result):
    replayed = operator(*args, **kwargs)
    pairs = zip(result, replayed) if isinstance(result, tuple) else [(result, replayed)]  # noqa: B905
    for recorded, new in pairs:
        recorded.copy_(new)


def install_fake_cuda(monkeypatch, gpu):
    monkeypatch.setattr("dmsr_ros.inference.cuda.DEVICE", "cpu")
    monkeypatch.setattr(torch.nn.Module, "half", lambda module: module)  # slow on most CPUs
    for name, fake in {
        "is_available": lambda: True,
        "synchronize": lambda: None,
        "Stream": MagicMock,
        "stream": nullcontext,
        "ExternalStream": lambda handle: MagicMock(),
        "CUDAGraph": lambda: Graph(gpu),
        "graph": lambda graph, **_: graph,
    }.items():
        monkeypatch.setattr(torch.cuda, name, fake)
