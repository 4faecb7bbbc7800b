"""Kernels on a CUDA device: their compiler, their memory and stream, and their launch."""
