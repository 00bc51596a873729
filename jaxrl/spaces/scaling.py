"""Maps a policy's continuous actions, which lie near 0, to actions in an env's own units."""

from typing import Any, NamedTuple

import numpy as np

INFINITE_BOUND = 1e30  # A bound beyond this always counts as infinite.
LARGE_BOUND = 1e8  # Envs write bounds such as 1e9 where they mean infinity.
_MAX_EXPONENT = 30.0  # e^30 is still far from the largest float32.


class _Coefficients(NamedTuple):
    bounded: np.ndarray  # Whether the entry has both bounds.
    origin: np.ndarray
    unit: np.ndarray
    direction: np.ndarray  # 1 with only a lower bound, -1 with only an upper one, and else 0.


class Scale:
    """The map from a policy action u to an env action, entry by entry.

    An entry with two bounds goes from one to the other as u goes from -1 to 1. Any other entry has
    no natural scale, so it grows exponentially and the policy reaches each order of magnitude in
    equal steps. With one bound b it is b ± |b| exp(±u), and with none it is sinh(u).

    The methods take NumPy or JAX arrays `[..., *shape]`, and return arrays of the same shape.

    Args:
        low: The lower bounds, of the action's shape.
        high: The upper bounds, of the action's shape.
        squashed: Whether an entry with two bounds uses tanh(u) in place of u.
        large: A bound beyond this counts as infinite, unless both bounds lie beyond it on one side.
    """

    def __init__(self, low: np.ndarray, high: np.ndarray, squashed: bool, large: float) -> None:
        has_low = (low > -INFINITE_BOUND) & ((low > -large) | (high < -large))
        has_high = (high < INFINITE_BOUND) & ((high < large) | (low > large))
        low = np.where(has_low, low, 0)
        high = np.where(has_high, high, 0)
        bounded = has_low & has_high
        bound_sum = low + high  # With only one bound, this is that bound.
        open_unit = np.where(bound_sum == 0, 1, abs(bound_sum))
        self._squashed = squashed
        self._all_bounded = bool(bounded.all())
        self._coefficients = _Coefficients(
            bounded=bounded,
            origin=np.where(bounded, bound_sum / 2, bound_sum).astype(np.float32),
            unit=np.where(bounded, (high - low) / 2, open_unit).astype(np.float32),
            direction=has_low.astype(np.float32) - has_high,
        )

    def to_env(self, action: Any) -> Any:
        """Converts policy actions to the env's units, without clipping them to the bounds."""
        xp = action.__array_namespace__()
        bounded, origin, unit, direction = self._broadcast_to(action)
        units = xp.tanh(action) if self._squashed else action
        if not self._all_bounded:
            power = action.clip(-_MAX_EXPONENT, _MAX_EXPONENT)
            grown = xp.where(direction == 0, xp.sinh(power), direction * xp.exp(direction * power))
            units = xp.where(bounded, units, grown)
        return origin + unit * units

    def from_env(self, action: Any, margin: float) -> Any:
        """Inverts `to_env`, staying `margin` away from a bound that tanh or exp never reaches."""
        xp = action.__array_namespace__()
        bounded, origin, unit, direction = self._broadcast_to(action)
        units = (action - origin) / np.where(unit > 0, unit, 1)
        inside = xp.arctanh(units.clip(margin - 1, 1 - margin)) if self._squashed else units
        power = xp.where(
            direction == 0, xp.arcsinh(units), direction * xp.log((direction * units).clip(margin))
        )
        return xp.where(bounded, inside, power)

    def log_slope(self, action: Any) -> Any:
        """Returns log |da / du| for the env action a, or log |da / d tanh(u)| if it is squashed."""
        xp = action.__array_namespace__()
        bounded, _, unit, direction = self._broadcast_to(action)
        log_cosh = xp.logaddexp(action, -action) - np.float32(np.log(2))
        growth = xp.where(direction == 0, log_cosh, direction * action)
        if self._squashed:
            growth = growth + 2 * log_cosh
        return np.log(np.where(unit > 0, unit, 1)) + xp.where(bounded, 0, growth)

    def _broadcast_to(self, action: Any) -> _Coefficients:
        return _Coefficients(*(np.broadcast_to(x, action.shape) for x in self._coefficients))
