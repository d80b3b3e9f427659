"""Stamps and poses in a folder made by hand: `timestamps.txt`, and `poses.txt` in TUM's format."""

import re
from collections.abc import Iterator, Mapping
from datetime import datetime, timezone
from decimal import Decimal
from pathlib import Path

import numpy as np

from carla_sync.dataset.links import PoseTrack
from carla_sync.dataset.matching_options import DEFAULT_THRESHOLD_NS
from carla_sync.errors import BadInputError
from carla_sync.sync.synchroniser import NO_MATCH, match

STAMPS_FILE, POSES_FILE = "timestamps.txt", "poses.txt"
# Files of one name that lie further apart in time are not of one frame.
_ONE_FRAME_NS = 100_000_000
# As KITTI writes them. They are taken as UTC.
_DATE = re.compile(r"(\d{4}-\d\d-\d\d)[ T](\d\d:\d\d:\d\d)(\.\d+)?Z?")
# A number from this size on is a date in that many nanoseconds, and a smaller one is seconds.
_UNITS_NS = {10**17: 1, 10**14: 10**3, 10**11: 10**6, 0: 10**9}


def read_stamps(path: Path, files: Mapping[str, Path]) -> dict[str, int]:
    """By frame name. A line has a stamp for the next of `files`, or for the file that it names."""
    rows = list(_rows(path))
    names = {key: name for name, file in files.items() for key in (name, file.name)}
    if all(len(words) == 1 for _, words in rows):
        if len(rows) != len(files):
            raise BadInputError(
                f"{path} has {len(rows):,} stamps for {len(files):,} files; give one line for each "
                "file, in the order of their names."
            )
        return {n: _stamp_ns(w[0], where) for n, (where, w) in zip(files, rows, strict=True)}
    stamps_ns = {}
    for where, words in rows:
        if len(words) != 2:
            raise BadInputError(
                f"{where} has {len(words)} values; give a stamp, or that and a file."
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
    return stamps_ns


def paired_by_time(reference_ns: Mapping[str, int], own_ns: Mapping[str, int]) -> dict[str, str]:
    """By the reference's frame, the name of a stream's file. Stamps go by name, and equal names
    pair unless the stamps show that they mean nothing."""
    shared = [name for name in reference_ns if name in own_ns]
    is_near = all(abs(own_ns[name] - reference_ns[name]) <= _ONE_FRAME_NS for name in shared)
    is_alike = 2 * len(shared) > min(len(own_ns), len(reference_ns))
    if own_ns.keys() == reference_ns.keys() or (is_alike and is_near):
        return {name: name for name in shared}
    both = {"reference": reference_ns, "own": own_ns}
    times_ns = {key: np.array(list(stamps_ns.values())) for key, stamps_ns in both.items()}
    chosen = match(times_ns, "reference", DEFAULT_THRESHOLD_NS)
    frames, names = list(reference_ns), list(own_ns)
    pairs = zip(chosen["reference"], chosen["own"], strict=True)
    return {frames[at]: names[own] for at, own in pairs if own != NO_MATCH}


def read_poses(path: Path, frame_id: str) -> PoseTrack:
    stamps_ns, poses = [], []
    for where, (stamp, *numbers) in _rows(path):
        try:
            pose = np.array(numbers, float).reshape(7)
        except ValueError:
            pose = np.zeros(7)
        if not (np.isfinite(pose).all() and abs(np.linalg.norm(pose[3:]) - 1) < 0.05):
            raise BadInputError(
                f"{where} is not a pose in TUM's format; give eight numbers: the stamp, x, y, z, "
                "and a unit quaternion as qx, qy, qz and qw."
            )
        stamps_ns.append(_stamp_ns(stamp, where))
        poses.append(pose)
    order = np.argsort(stamps_ns, kind="stable")
    samples = np.array(stamps_ns, np.int64)[order], np.array(poses).reshape(-1, 7)[order]
    return PoseTrack("world", frame_id, POSES_FILE, *samples)


def _rows(path: Path) -> Iterator[tuple[str, list[str]]]:
    """Each with its place, for a message. Comments and a line of column names are left out."""
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise BadInputError(f"{path} is not UTF-8 text; save it as UTF-8.") from None
    for number, line in enumerate(lines, 1):
        words = re.findall(r"[^\s,;\"]+", _DATE.sub(r"\1T\2\3", line.partition("#")[0]))
        if words and (number > 1 or re.search(r"\d", "".join(words))):
            yield f"{path}, line {number}", words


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
