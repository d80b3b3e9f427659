"""Choosing the frames in which a board is whole, still and in a new place."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from carla_sync.calibration.pattern import Pattern, as_grey, find_corners
from carla_sync.dataset.frames import AlignedFrame
from carla_sync.errors import BadInputError, CarlaSyncError
from carla_sync.geometry.transforms import Array

MIN_VIEWS = 3

_LOOK_EVERY_NS = 250_000_000
# Frames further apart are separate snapshots, which say nothing about motion.
_SNAPSHOT_GAP_NS = 900_000_000
_STILL_SQUARES = 0.1
_DISTINCT_SQUARES = 0.4
# Names for each reason. A file that named every frame of a long bag would be too large to read.
_MOST_WRITTEN, _MOST_PRINTED = 200, 6


class View(NamedTuple):
    frame: AlignedFrame
    corners_px: Array
    # Width and height.
    image_size: tuple[int, int]
    # The frames through which the board stayed there, nearest first, starting with `frame`.
    still: Sequence[AlignedFrame]

    @property
    def name(self) -> str:
        return self.frame.name


@dataclass
class Ledger:
    """Every frame that is not used, with the reason, and what else the user should know."""

    left_out: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def by_reason(self) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        for name in sorted(self.left_out, key=lambda name: (len(name), name)):
            names.setdefault(self.left_out[name], []).append(name)
        return names

    def entries(self) -> dict[str, Any]:
        reasons = self.by_reason().items()
        return {
            "left_out": {why: names[:_MOST_WRITTEN] for why, names in reasons},
            "left_out_counts": {why: len(names) for why, names in reasons},
            "warnings": self.warnings,
        }

    def lines(self) -> list[str]:
        return [f"Left out, as {why}: {_brief(names)}" for why, names in self.by_reason().items()]

    def require(self, usable: int, fix: str) -> None:
        if usable < MIN_VIEWS:
            reasons = "; ".join(f"{_brief(n)}: {why}" for why, n in self.by_reason().items())
            raise CarlaSyncError(
                f"Calibration needs {MIN_VIEWS} usable views and has {usable}"
                f"{f' ({reasons})' if reasons else ''}; {fix}."
            )


def _brief(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_PRINTED:,} more" if len(names) > _MOST_PRINTED else ""
    return ", ".join(names[:_MOST_PRINTED]) + more


def choose_views(
    frames: Sequence[AlignedFrame],
    camera: str,
    pattern: Pattern,
    ledger: Ledger,
    show: Callable[[float], None],
    *,
    must_be_still: bool,
) -> list[View]:
    """One view from each stretch in which the board is still. Unless it must be still, a frame
    in which it moves is a view too."""
    stamps_ns = [frame.captures[camera].stamp_ns for frame in frames]
    stretches: list[dict[int, View]] = []
    previous = -1
    for index in _to_look_at(stamps_ns):
        show(index / len(frames))
        if view := _look(frames[index], camera, pattern, ledger):
            follows = stretches and previous in stretches[-1]
            if follows and _is_still(pattern, view, stretches[-1]):
                stretches[-1][index] = view
            else:
                stretches.append({index: view})
        previous = index
    still = [s for s in stretches if len(s) > 1 or _is_snapshot(stamps_ns, min(s))]
    if must_be_still and still:
        moving = (view for s in stretches if len(s) == 1 for view in s.values())
        ledger.left_out |= {view.name: "the board is moving" for view in moving}
        stretches = still
    elif must_be_still and stretches:
        ledger.warnings.append(
            "The board is never seen still, so any error in the sensors' timing is in the result; "
            "hold each pose for a second."
        )
    views = _distinct(pattern, [_middle(frames, stretch) for stretch in stretches], ledger)
    for frame in frames:
        ledger.left_out.setdefault(frame.name, "it is close in time to a frame that was examined")
    for view in views:
        del ledger.left_out[view.name]
    ledger.require(
        len(views),
        f"show the whole board in more poses, and check that --board {pattern} counts its inner "
        "corners, not its squares",
    )
    return views


def _to_look_at(stamps_ns: Sequence[int | None]) -> list[int]:
    """Every frame of a short series, which its maker has probably picked."""
    if len(stamps_ns) <= 60:
        return list(range(len(stamps_ns)))
    chosen, last_ns = [], None
    for index, stamp_ns in enumerate(stamps_ns):
        if stamp_ns is None or last_ns is None or not 0 < stamp_ns - last_ns < _LOOK_EVERY_NS:
            chosen.append(index)
            last_ns = stamp_ns
    return chosen


def _is_snapshot(stamps_ns: Sequence[int | None], index: int) -> bool:
    if (own_ns := stamps_ns[index]) is None:
        return True
    around = stamps_ns[max(index - 1, 0) : index + 2]
    return not any(0 < abs(ns - own_ns) < _SNAPSHOT_GAP_NS for ns in around if ns is not None)


def _look(frame: AlignedFrame, camera: str, pattern: Pattern, ledger: Ledger) -> View | None:
    try:
        grey = as_grey(frame.captures[camera].load())
    except BadInputError:
        ledger.left_out[frame.name] = "the image cannot be read"
        return None
    if (corners_px := find_corners(grey, pattern)) is None:
        ledger.left_out[frame.name] = f"the image shows no whole {pattern} board"
        return None
    return View(frame, corners_px, (grey.shape[1], grey.shape[0]), [frame])


def _is_still(pattern: Pattern, view: View, stretch: dict[int, View]) -> bool:
    first_px = stretch[min(stretch)].corners_px
    return bool(pattern.movements(view.corners_px, [first_px])[0] < _STILL_SQUARES)


def _middle(frames: Sequence[AlignedFrame], stretch: dict[int, View]) -> View:
    middle = list(stretch)[len(stretch) // 2]
    # The first frame's sweep may have begun before the board came to rest.
    after_first = np.arange(min(min(stretch) + 1, middle), max(stretch) + 1)
    nearest_first = after_first[np.argsort(abs(after_first - middle), kind="stable")]
    return stretch[middle]._replace(still=[frames[i] for i in nearest_first])


def _distinct(pattern: Pattern, views: Sequence[View], ledger: Ledger) -> list[View]:
    """Of views that are alike, the one that was held longest stays."""
    kept: list[View] = []
    for view in sorted(views, key=lambda view: -len(view.still)):
        moves = pattern.movements(view.corners_px, [other.corners_px for other in kept])
        if (moves >= _DISTINCT_SQUARES).all():
            kept.append(view)
        ledger.left_out |= {
            frame.name: "it repeats the pose of another view" for frame in view.still
        }
    names = {view.name for view in kept}
    return [view for view in views if view.name in names]
