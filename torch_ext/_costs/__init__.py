"""What a model or a training step costs, measured in one process."""
