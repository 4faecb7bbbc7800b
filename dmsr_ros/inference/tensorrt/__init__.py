"""TensorRT 8.6 to 11: build an FP16 engine on the target, validate it, cache it and run it."""
