"""Upsampling methods, and the runtimes that execute a weights file."""
