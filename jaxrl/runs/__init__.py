"""The run folder: config, logs, checkpoints and saved policies."""
