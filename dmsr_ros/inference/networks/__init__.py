"""Torch definitions and their ONNX export. Only training and the cuda backend import this."""
