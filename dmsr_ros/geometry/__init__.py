"""Cameras, rigs, registration and clouds, as arrays."""
