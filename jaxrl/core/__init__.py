"""The data and the protocols that envs, algorithms and the trainer share."""
