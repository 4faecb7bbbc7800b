"""The patch method: example-based super-resolution of depth, without colour or a runtime.

Bicubic interpolation doubles log depth. For each patch, a nearest-neighbour search on the mid
frequency band then predicts the missing high band from a dictionary.
"""
