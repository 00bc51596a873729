"""Pure JAX functions from which algorithms are built, one for each equation.

| Module | Holds |
|---|---|
| `returns` | a rollout's transitions, GAE, Retrace and n-step returns |
| `losses` | PPO's losses and some diagnostics |
| `distributions` | distributions over actions |
| `moments` | running means and variances |
| `minibatches` | shuffling, minibatches and gradient accumulation |
| `trust_regions` | conjugate gradient, a line search and ACER's projection |

Shapes use T for the length of a rollout, N for the number of envs, P for the number of agents, B
for the size of a batch and A for the number of discrete actions.
"""

from jaxrl.ops import distributions, losses, minibatches, moments, returns, trust_regions

__all__ = ["distributions", "losses", "minibatches", "moments", "returns", "trust_regions"]
