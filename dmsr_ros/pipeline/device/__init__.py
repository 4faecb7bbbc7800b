"""The dense stages on a GPU: the same kernels as on the host, replayed as one CUDA graph."""
