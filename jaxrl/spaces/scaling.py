"""Between a policy's continuous actions, which are near 0, and those in an env's own units.

An entry with two bounds goes from one to the other as the policy's goes from -1 to 1. Any other
declares no scale, so it grows exponentially, and a policy reaches each order of magnitude in equal
steps. The methods take NumPy or JAX arrays with any batch axes.
"""

from typing import Any

import numpy as np

ENDLESS = 1e30
STAND_IN = 1e8  # envs write bounds such as 1e9 where they mean infinity
_MAX_GROWTH = 30.0  # e^30 is still far from float32's end


class Scale:
    """That of actions from `low` to `high`. If they are `squashed`, tanh keeps them inside.

    A bound beyond `far` counts as none, unless the other one lies out there too.
    """

    def __init__(self, low: np.ndarray, high: np.ndarray, squashed: bool, far: float) -> None:
        has_low = (low > -ENDLESS) & ((low > -far) | (high < -far))
        has_high = (high < ENDLESS) & ((high < far) | (low > far))
        low, high = np.where(has_low, low, 0), np.where(has_high, high, 0)
        bounded, edge = has_low & has_high, low + high
        self._squashed, self._all_bounded = squashed, bool(bounded.all())
        self._parts = (
            bounded,
            np.where(bounded, edge / 2, edge).astype(np.float32),
            np.where(bounded, (high - low) / 2, abs(edge) + (edge == 0)).astype(np.float32),
            has_low.astype(np.float32) - has_high,
        )

    def to_env(self, action: Any) -> Any:
        """It is not clipped yet."""
        xp = action.__array_namespace__()
        bounded, origin, unit, side = self._like(action)
        share = xp.tanh(action) if self._squashed else action
        if not self._all_bounded:
            power = action.clip(-_MAX_GROWTH, _MAX_GROWTH)
            grown = xp.where(side == 0, xp.sinh(power), side * xp.exp(side * power))
            share = xp.where(bounded, share, grown)
        return origin + unit * share

    def from_env(self, action: Any, margin: float) -> Any:
        """The inverse of `to_env`. It stays `margin` away from a bound that is never reached."""
        xp = action.__array_namespace__()
        bounded, origin, unit, side = self._like(action)
        share = (action - origin) / np.where(unit > 0, unit, 1)
        inside = xp.arctanh(share.clip(margin - 1, 1 - margin)) if self._squashed else share
        power = xp.where(side == 0, xp.arcsinh(share), side * xp.log((side * share).clip(margin)))
        return xp.where(bounded, inside, power)

    def log_slope(self, action: Any) -> Any:
        """The log of how fast the env's action grows with the policy's, or with its tanh."""
        xp = action.__array_namespace__()
        bounded, _, unit, side = self._like(action)
        log_cosh = xp.logaddexp(action, -action) - np.float32(np.log(2))
        growth = xp.where(side == 0, log_cosh, side * action) + 2 * log_cosh * self._squashed
        return np.log(np.where(unit > 0, unit, 1)) + xp.where(bounded, 0, growth)

    def _like(self, action: Any) -> list[np.ndarray]:
        """Whether each entry is bounded, its origin and unit, and the side on which it is open."""
        return [np.broadcast_to(part, action.shape) for part in self._parts]
