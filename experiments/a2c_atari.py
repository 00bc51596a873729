"""A2C on Atari, from pixels: Breakout, or another game with `--env Pong-v5`."""

from jaxrl.cli import experiment

if __name__ == "__main__":
    experiment("a2c", "Breakout-v5")
