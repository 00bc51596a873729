"""An imagination-augmented agent on Atari: MsPacman, or another game with `--env Pong-v5`."""

from jaxrl.cli import experiment

if __name__ == "__main__":
    experiment("i2a", "MsPacman-v5")
