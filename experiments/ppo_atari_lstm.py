"""Recurrent PPO on Atari. It sees one frame at a time, so it must remember how things move."""

from jaxrl.cli import experiment

if __name__ == "__main__":
    experiment("ppo", "Pong-v5", core="lstm", frame_stack=1, steps="10M", eval_every="500k")
