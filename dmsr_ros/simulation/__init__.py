"""Synthetic scenes and sensors, for training and for the demo. Only `sensors` needs torch."""
