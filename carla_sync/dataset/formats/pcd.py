"""Reads any PCD file that PCL does: text, binary or compressed, with or without the keys that
later versions added."""

import io
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from carla_sync.geometry.transforms import Array

_KEYS = "VERSION FIELDS COLUMNS SIZE TYPE COUNT WIDTH HEIGHT VIEWPOINT POINTS DATA"
_LONGEST_HEADER = 1 << 16
_NUMBERS = {"f4", "f8", *(f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8))}
# LZF's best case is 264 bytes from 3.
_MOST_LZF_GAIN = 88
_PADDING = "_"


def parse_pcd(data: bytes) -> Array:
    """Parses a PCD file into a structured array, H x W if organised. Raises ValueError with a
    clause that says what is wrong. Sizes in the header are checked against the file's length."""
    header, body = _split(data)
    layout, kept = _layout(header)
    width, height = _count(header, "WIDTH", 0), _count(header, "HEIGHT", 1)
    count = _count(header, "POINTS", width * height)
    form = "".join(header["DATA"][:1]).lower()
    readers = {"ascii": _from_text, "binary": _from_binary, "binary_compressed": _from_lzf}
    if form not in readers:
        raise ValueError(f"its DATA is {form!r}, not one of {', '.join(readers)}")
    points = readers[form](body, layout, count) if count else np.zeros(0, layout)
    if len(points) < count:
        raise ValueError(f"it has {len(points):,} of its {count:,} points")
    points = points[kept].astype([(name, layout[name]) for name in kept])
    return points.reshape(height, width) if height > 1 and height * width == count else points


def _split(data: bytes) -> tuple[dict[str, list[str]], memoryview]:
    header: dict[str, list[str]] = {}
    lines = io.BytesIO(data[:_LONGEST_HEADER])
    while "DATA" not in header:
        if not (line := lines.readline()):
            raise ValueError("it has no PCD header that ends in a DATA line")
        key, *values = line.decode("utf-8-sig", "replace").split() or [""]
        if key.upper() in _KEYS.split():
            header[key.upper()] = values
    return header, memoryview(data)[lines.tell() :]


def _count(header: dict[str, list[str]], key: str, default: int) -> int:
    if key not in header:
        return default
    if len(header[key]) != 1 or not header[key][0].isdecimal():
        raise ValueError(f"its {key} is not a whole number")
    return int(header[key][0])


def _layout(header: dict[str, list[str]]) -> tuple["np.dtype[Any]", list[str]]:
    """Returns the dtype of a point, and the names of its fields that are not padding."""
    names = header.get("FIELDS") or header.get("COLUMNS") or []
    sizes, kinds, counts = (
        header.get(key, [default] * len(names))
        for key, default in (("SIZE", "4"), ("TYPE", "F"), ("COUNT", "1"))
    )
    if not len(names) == len(sizes) == len(kinds) == len(counts):
        raise ValueError("its FIELDS, SIZE, TYPE and COUNT differ in length")
    fields: dict[str, tuple[str, tuple[int, ...]]] = {}
    for at, (name, size, kind, count) in enumerate(zip(names, sizes, kinds, counts, strict=True)):
        number = f"{kind.lower()}{size}"
        if number not in _NUMBERS or not count.isdecimal() or int(count) > _LONGEST_HEADER:
            raise ValueError(f"its field {name} has TYPE {kind}, SIZE {size} and COUNT {count}")
        # No field's own name has a space.
        name = f"{_PADDING} {at}" if name == _PADDING else name
        while name in fields:
            name += "_"
        if int(count):
            fields[name] = f"<{number}", (int(count),) if int(count) > 1 else ()
    if not (kept := [name for name in fields if " " not in name]):
        raise ValueError("it has no FIELDS")
    return np.dtype([(name, *field) for name, field in fields.items()]), kept


def _from_binary(body: memoryview, layout: "np.dtype[Any]", count: int) -> Array:
    return np.frombuffer(body, layout, min(count, len(body) // layout.itemsize))


def _from_lzf(body: memoryview, layout: "np.dtype[Any]", count: int) -> Array:
    """Reads binary_compressed data, which is stored field by field. PCL leaves the padding out."""
    import lzf

    packed, size = struct.unpack("<II", body[:8].tobytes().ljust(8, b"\0"))
    names: Sequence[str] = layout.names or ()
    if size != count * layout.itemsize:
        names = [name for name in names if " " not in name]
    if size != count * sum(layout[name].itemsize for name in names):
        raise ValueError(f"its {count:,} points are not the {size:,} bytes that it unpacks to")
    is_whole = packed <= len(body) - 8 and size <= _MOST_LZF_GAIN * packed
    data = lzf.decompress(body[8 : 8 + packed].tobytes(), size) if is_whole else None
    if data is None or len(data) != size:
        raise ValueError("its compressed data is cut off or damaged")
    points, at = np.zeros(count, layout), 0
    for name in names:
        points[name] = np.frombuffer(data, layout[name], count, at)
        at += count * layout[name].itemsize
    return points


def _from_text(body: memoryview, layout: "np.dtype[Any]", count: int) -> Array:
    rows = [line for line in body.tobytes().splitlines() if line.strip()][:count]
    widths = {
        name: layout[name].itemsize // layout[name].base.itemsize for name in layout.names or ()
    }
    # PCL writes no padding as text, but reads it.
    if rows and len(rows[0].split()) != sum(widths.values()):
        widths = {name: width for name, width in widths.items() if " " not in name}
    words = b" ".join(rows).split()
    if len(words) != len(rows) * (step := sum(widths.values())):
        raise ValueError(f"not all of its rows have {step:,} values")
    points, at = np.zeros(len(rows), layout), 0
    for name, width in widths.items() if rows else ():
        columns = [_values(words[at + i :: step], name, layout[name].base) for i in range(width)]
        points[name] = np.column_stack(columns).reshape(points[name].shape)
        at += width
    return points


def _values(words: list[bytes], name: str, number: "np.dtype[Any]") -> Array:
    try:
        with np.errstate(over="ignore", invalid="ignore"):
            # A 64-bit count of nanoseconds is too long for a float.
            if number.kind != "f" and all(word.lstrip(b"-").isdigit() for word in words):
                return np.array(list(map(int, words)), number)
            return np.array(list(map(float, words))).astype(number)
    except (ValueError, OverflowError):
        raise ValueError(f"a value of its field {name} is not a number of its type") from None
