"""Checks of arguments that several entry points share."""

import numbers


def whole(name: str, value: object, least: int, otherwise: str = "") -> int:
    """`otherwise` names what else the argument may be, for the message."""
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} is {value!r}; expected a whole number from {least}{otherwise}")
    return int(value)
