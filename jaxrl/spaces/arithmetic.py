"""Arithmetic on the sizes of arrays."""


def ceil_div(numerator: int, denominator: int) -> int:
    """Divides two integers and rounds up, without the rounding errors of floats."""
    return -(-numerator // denominator)
