"""Reads a hand-made folder's `timestamps.txt`, and its `poses.txt` in TUM's format."""

import math
import re
from collections.abc import Collection, Mapping
from datetime import datetime, timezone
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

import numpy as np

from carla_sync.dataset.formats.file_formats import numbers_in
from carla_sync.dataset.matching_options import DEFAULT_THRESHOLD_NS
from carla_sync.dataset.transforms.links import PoseTrack
from carla_sync.errors import BadInputError
from carla_sync.files.config import shown
from carla_sync.files.text import counted
from carla_sync.sync.synchroniser import NO_MATCH, match

STAMPS_FILE, POSES_FILE = "timestamps.txt", "poses.txt"
# Files of one name that lie further apart in time are not of one frame.
_ONE_FRAME_NS = 100_000_000
# As KITTI writes them. They are taken as UTC.
_DATE = re.compile(r"(\d{4}-\d\d-\d\d)[ T](\d\d:\d\d:\d\d)(\.\d+)?Z?")
# A number from this size on is a date in that many nanoseconds, and a smaller one is seconds.
_UNITS_NS = {10**17: 1, 10**14: 10**3, 10**11: 10**6, 0: 10**9}
_WORD = re.compile(r'[^\s,;"]+')
# What a header has beside its names.
_UNIT = re.compile(r"\[.*?]|\(.*?\)|^.*:|#")
_TUM = ("stamp", "x", "y", "z", "qx", "qy", "qz", "qw")
# Columns as TUM, EuRoC and exports of ROS messages name them, in lower case.
_COLUMNS = {
    "stamp": r".*(time|stamp).*|t|ts",
    **{axis: rf"(t|p|p_.*|(.*\W)?pos(ition)?[._]?)?{axis}" for axis in "xyz"},
    **{f"q{axis}": rf"(q|q_.*|quat.*|.*orientation[._]){axis}" for axis in "xyzw"},
}


class _Table(NamedTuple):
    # The lines of text above the numbers, comments too, without units.
    headers: list[list[str]]
    # Each row has its file and line number, for error messages, and then its words.
    rows: list[tuple[str, list[str]]]


def read_stamps(path: Path, files: Mapping[str, Path]) -> dict[str, int]:
    """Reads a timestamps.txt, and returns the stamps by file name, in the order of the frames. A
    line holds either a stamp and a file name, or only a stamp, in which case the lines follow the
    order of the files."""
    stamps_ns = _stamps_by_name(path, files)
    _require_distinct(path, stamps_ns.values())
    return stamps_ns


def _stamps_by_name(path: Path, files: Mapping[str, Path]) -> dict[str, int]:
    rows = _table(path).rows
    names = {key: name for name, file in files.items() for key in (name, file.name)}
    if all(len(words) == 1 for _, words in rows):
        if len(rows) != len(files):
            raise BadInputError(
                f"{path} has {counted(len(rows), 'stamp')} for {counted(len(files), 'file')}; "
                "give one line for each file, in the order of their names."
            )
        lines_ns = [_stamp_ns(words[0], where) for where, words in rows]
        return _lines_by_name(path, list(files), lines_ns)
    stamps_ns = {}
    for where, words in rows:
        if len(words) != 2:
            raise BadInputError(
                f"{where} has {counted(len(words), 'value')}; give a stamp, or a stamp and a file "
                "name."
            )
        for stamp, file in (words, words[::-1]):
            if name := names.get(file.rpartition("/")[2]):
                stamps_ns[name] = _stamp_ns(stamp, where)
                break
    if missing := [file.name for name, file in files.items() if name not in stamps_ns]:
        raise BadInputError(
            f"{path} has no stamp for {missing[0]}; give each line a stamp with a decimal point, "
            "and then the file's name or nothing."
        )
    return {name: stamps_ns[name] for name in sorted(files, key=stamps_ns.__getitem__)}


def _lines_by_name(path: Path, names: list[str], lines_ns: list[int]) -> dict[str, int]:
    """Assigns the stamps of a timestamps.txt that names no files to the files, and returns them by
    file name. The lines are taken to follow `names`, which are in natural order. If the names could
    as well be sorted another way, the stamps decide."""
    if (np.diff(lines_ns) < 0).any():
        # The lines may follow a plain sort, in which 10 comes before 9.
        other = sorted(names)
        by_name = dict(zip(other, lines_ns, strict=True))
        if (np.diff([by_name[name] for name in names]) >= 0).all():
            return {name: by_name[name] for name in names}
    else:
        # `left_2` may come after `right_1`, and `1.50` may be 1 s and 50 ns.
        is_decimal = any(re.search(r"[0-9]\.0[0-9]", name) for name in names)
        numbers = {name: numbers_in(name, is_decimal=is_decimal) for name in names}
        are_numbered = len(set(numbers.values())) == len(names)
        other = sorted(names, key=numbers.__getitem__) if are_numbered else names
    fits = (
        [names]
        if other == names
        else [o for o in (names, other) if _names_hold_stamps(o, lines_ns)]
    )
    if len(fits) == 1:
        return dict(zip(fits[0], lines_ns, strict=True))
    one, another = next(pair for pair in zip(names, other, strict=True) if pair[0] != pair[1])
    raise BadInputError(
        f"{path} lists stamps in the order of the files, but the file names do not show whether "
        f"{one} or {another} comes first; put each file's name after its stamp, or pad the names' "
        "numbers with zeros and put them first."
    )


def _names_hold_stamps(names: list[str], lines_ns: list[int]) -> bool:
    """Says whether each name holds its line's stamp, in seconds or as seconds and nanoseconds."""
    for name, stamp_ns in zip(names, lines_ns, strict=True):
        is_split = numbers_in(name, is_decimal=False)[-2:] == divmod(Decimal(stamp_ns), 10**9)
        seconds = numbers_in(name, is_decimal=True)
        if not is_split and not any(abs(s * 10**9 - stamp_ns) < 10**6 for s in seconds):
            return False
    return True


def paired_by_time(reference_ns: Mapping[str, int], own_ns: Mapping[str, int]) -> dict[str, str]:
    """Returns the name of one sensor's file for each file of the reference sensor, given both
    sensors' stamps by file name. Files are paired by name if both have the same names, or mostly
    the same names with close stamps, and otherwise by the nearest stamp."""
    shared = [name for name in reference_ns if name in own_ns]
    is_near = all(abs(own_ns[name] - reference_ns[name]) <= _ONE_FRAME_NS for name in shared)
    is_alike = 2 * len(shared) > min(len(own_ns), len(reference_ns))
    if own_ns.keys() == reference_ns.keys() or (is_alike and is_near):
        return {name: name for name in shared}
    return nearest_in_time(reference_ns, own_ns, DEFAULT_THRESHOLD_NS)


def nearest_in_time(
    reference_ns: Mapping[str, int], own_ns: Mapping[str, int], threshold_ns: int
) -> dict[str, str]:
    """Returns, for each file of the reference sensor, the other sensor's file with the nearest
    timestamp, if that is within the threshold."""
    both = {"reference": reference_ns, "own": own_ns}
    times_ns = {key: np.fromiter(stamps_ns.values(), np.int64) for key, stamps_ns in both.items()}
    chosen = match(times_ns, "reference", threshold_ns)
    frames, names = list(reference_ns), list(own_ns)
    pairs = zip(chosen["reference"], chosen["own"], strict=True)
    return {frames[at]: names[own] for at, own in pairs if own != NO_MATCH}


def read_poses(path: Path, frame_id: str) -> PoseTrack:
    headers, rows = _table(path)
    if not rows:
        raise BadInputError(f"{path} holds no pose; fill it, or move it away.")
    (columns, count), stamps_ns, poses = _pose_columns(path, headers, len(rows[0][1])), [], []
    for where, words in rows:
        try:
            if len(words) != count:
                raise ValueError(f"it has {counted(len(words), 'value')}, not {count}")
            stamp, *numbers = (words[column] for column in columns)
            poses.append(_pose(numbers))
        except ValueError as error:
            raise BadInputError(
                f"{where} is not a pose in TUM's format, as {error}; give the stamp, x, y, z, and "
                "a unit quaternion as qx, qy, qz and qw."
            ) from None
        stamps_ns.append(_stamp_ns(stamp, where))
    _require_distinct(path, stamps_ns)
    order = np.argsort(stamps_ns, kind="stable")
    samples = np.array(stamps_ns, np.int64)[order], np.array(poses)[order]
    return PoseTrack("world", frame_id, POSES_FILE, *samples)


def _pose_columns(path: Path, headers: list[list[str]], count: int) -> tuple[list[int], int]:
    """Returns the column of each of TUM's values, and the number of columns. A quaternion in
    another order is valid too, so only a header can show the order."""
    for header in (names[-count:] for names in headers if len(names) >= count):
        found = [
            [at for at, name in enumerate(header) if re.fullmatch(_COLUMNS[ours], name.lower())]
            for ours in _TUM
        ]
        if all(found):
            return [columns[0] for columns in found], count
        if count == len(_TUM) and re.fullmatch(r"(.*[q_.])?w", header[4].lower()):
            raise BadInputError(
                f"{path} has {header[4]} where TUM's format has qx; name its columns with the "
                f"words {', '.join(_TUM)}."
            )
    return list(range(len(_TUM))), len(_TUM)


def _pose(words: list[str]) -> list[float]:
    pose = []
    for word in words:
        try:
            pose.append(float(word))
        except ValueError:
            pose.append(math.nan)
        if not math.isfinite(pose[-1]):
            raise ValueError(f"{shown(word)} is not a number")
    if abs((length := math.hypot(*pose[3:])) - 1) > 0.05:
        raise ValueError(f"its quaternion has the length {length:.3g}")
    return pose


def _require_distinct(path: Path, stamps_ns: Collection[int]) -> None:
    if 2 * (distinct := len(set(stamps_ns))) <= len(stamps_ns):
        raise BadInputError(
            f"{path} has only {counted(distinct, 'distinct stamp')} in {len(stamps_ns):,} lines; "
            "write them with a decimal point and all their digits, which spreadsheets round away."
        )


def _table(path: Path) -> _Table:
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise BadInputError(f"{path} is not UTF-8 text; save it as UTF-8.") from None
    headers: list[list[str]] = []
    rows: list[tuple[str, list[str]]] = []
    for number, line in enumerate(lines, 1):
        words = _WORD.findall(_DATE.sub(r"\1T\2\3", line.partition("#")[0]))
        if words and (rows or any(re.match(r"[-+.]?\d", word) for word in words)):
            rows.append((f"{path}, line {number}", words))
        elif not rows:
            headers.append(_WORD.findall(_UNIT.sub(" ", line)))
    return _Table(headers, rows)


def _stamp_ns(text: str, where: str) -> int:
    try:
        if date := _DATE.fullmatch(text):
            whole = datetime.fromisoformat(f"{date[1]}T{date[2]}").replace(tzinfo=timezone.utc)
            return round((int(whole.timestamp()) + Decimal(date[3] or 0)) * 10**9)
        if 0 <= (value := Decimal(text)) < 2**62:
            unit_ns = next(ns for least, ns in _UNITS_NS.items() if value >= least)
            if value * unit_ns < 2**62:
                return round(value * unit_ns)
    except (ValueError, ArithmeticError):
        pass
    raise BadInputError(
        f"{where}: {text[:40]!r} is not a stamp; give seconds, nanoseconds since 1970, or a date "
        "such as 2011-09-26 13:04:32.345."
    )
