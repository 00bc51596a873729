"""PQN on Atari: Pong, or another game with `--env Breakout-v5`."""

from jaxrl.cli import experiment

if __name__ == "__main__":
    experiment("pqn", "Pong-v5")
