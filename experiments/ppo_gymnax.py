"""PPO with envs on the device: MinAtar's Breakout, or another env with `--env CartPole-v1`."""

from jaxrl.cli import experiment

if __name__ == "__main__":
    experiment("ppo", "Breakout-MinAtar", backend="gymnax")
