"""Checks of arguments that several entry points share."""

import math
import numbers


def whole(name: str, value: object, least: int, otherwise: str = "") -> int:
    """`otherwise` names what else the argument may be, for the message."""
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} is {value!r}; expected a whole number from {least}{otherwise}")
    return int(value)


def whole_or_none(name: str, value: object, least: int) -> int | None:
    return None if value is None else whole(name, value, least, ", or None")


def real(name: str, value: object, least: float, most: float, expected: str) -> float:
    number = float(value) if isinstance(value, numbers.Real) else math.nan
    if not least <= number <= most:
        raise ValueError(f"{name} is {value!r}; expected {expected}")
    return number
