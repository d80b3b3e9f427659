"""Parses numbers and booleans as people type them. CARLA itself reads "1/30" as 1 and "abc" as
0."""

import math
import re

from carla_sync.files.config import shown

_NUMBER = re.compile(r"[+-]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def number(value: object) -> float:
    text = str(value).strip()
    if _NUMBER.fullmatch(text) and math.isfinite(float(text)):
        return float(text)
    raise ValueError(f"{shown(value)} is not a number; write one like 2.5 or 1e6, with no unit")


def integer(value: object) -> int:
    parsed = number(value)
    if not parsed.is_integer():
        raise ValueError(f"{shown(value)} is not a whole number")
    return int(parsed)


def boolean(value: object) -> bool:
    try:
        return _BOOLEANS[str(value).strip().lower()]
    except KeyError:
        raise ValueError(f"{shown(value)} is neither true nor false") from None


def shutter_speed(value: object) -> float:
    """Parses a shutter speed into CARLA's unit of 1/s, so that a photographer's "1/30" is 30."""
    one, slash, denominator = str(value).partition("/")
    per_second = number(denominator) if slash and one.strip() == "1" else number(value)
    if per_second < 1:
        raise ValueError(
            f"{shown(value)} would be an exposure of over a second, because CARLA's unit is 1/s; "
            'for a thirtieth of a second write 30 or "1/30"'
        )
    return per_second
