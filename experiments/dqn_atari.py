"""Dueling DQN with prioritised replay on Atari: Breakout, or another game with `--env`."""

from jaxrl.cli import experiment

if __name__ == "__main__":
    experiment(
        "dqn",
        "Breakout-v5",
        dueling=True,
        hidden=(),
        actor_hidden=512,
        critic_hidden=512,
        prioritized=True,
        priority_alpha=0.6,
        lr=1e-4,
        buffer_size=10_000,
        epsilon_schedule="linear:0.01@10%",
        train_freq=4,
        learning_starts=10_000,
        target_period=1000,
    )
