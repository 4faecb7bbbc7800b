"""Training of the networks, and of the patch method's dictionary."""
