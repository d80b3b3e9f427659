"""Chooses the frames in which a checkerboard is whole, still and in a new pose."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pydantic import computed_field, field_serializer

from carla_sync.calibration.checkerboard import Checkerboard, as_grey, find_corners
from carla_sync.dataset.sources.frames import AlignedFrame
from carla_sync.errors import BadInputError, CarlaSyncError, Note, Option
from carla_sync.geometry.transforms import Array
from carla_sync.results import Ledger, Result
from carla_sync.runtime import Progress

MIN_VIEWS = 3

_LOOK_EVERY_NS = 250_000_000
# Frames further apart are separate snapshots, which say nothing about motion.
_SNAPSHOT_GAP_NS = 900_000_000
_STILL_SQUARES = 0.1
_DISTINCT_SQUARES = 0.4
# At most this many frames are named for each reason. A file that named every frame of a long bag
# would be too large to read.
_MOST_WRITTEN, _MOST_PRINTED = 200, 6
_NOT_EXAMINED = "it is close in time to a frame that was examined"


class BoardView(NamedTuple):
    """Holds the corners of the checkerboard that were found in one frame."""

    # The frame's index in the source, and its name.
    number: int
    name: str
    corners_px: Array
    # Width and height.
    image_size: tuple[int, int]
    # The frames through which the board stayed there, nearest first, starting with this one.
    still: Sequence[int] = ()


class LeftOutFrames(Result):
    """Holds the part of a result that lists the unused frames, grouped by reason."""

    left_out: dict[str, list[str]]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def left_out_counts(self) -> dict[str, int]:
        return {why: len(names) for why, names in self.left_out.items()}

    @field_serializer("left_out")
    def _first_names(self, left_out: dict[str, list[str]]) -> dict[str, list[str]]:
        return {why: names[:_MOST_WRITTEN] for why, names in left_out.items()}


class FrameLedger(Ledger):
    """Records why each frame was not used for a calibration."""

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(len(names), [_NOT_EXAMINED])
        self._names = names

    def beside(self, in_use: Iterable[int]) -> dict[str, list[str]]:
        """Returns the names of the frames that are not in use, grouped by reason."""
        used = set(in_use)
        named = {
            why: [self._names[number] for number in numbers if number not in used]
            for why, numbers in self.left_out().items()
        }
        return {why: names for why, names in named.items() if names}

    def require(self, in_use: Sequence[int], fix: str, *options: Option) -> None:
        """Raises if too few views are in use, and says what was wrong with the others."""
        if len(in_use) < MIN_VIEWS:
            faults = (item for item in self.beside(in_use).items() if item[0] != _NOT_EXAMINED)
            reasons = "; ".join(f"{brief(names)}: {why}" for why, names in faults)
            raise CarlaSyncError(
                f"Calibration needs {MIN_VIEWS} usable views and has {len(in_use)}"
                f"{f' ({reasons})' if reasons else ''}; {fix}.",
                *options,
            )


def brief(names: Sequence[str]) -> str:
    """Joins the first few names, and says how many more there are."""
    more = f" and {len(names) - _MOST_PRINTED:,} more" if len(names) > _MOST_PRINTED else ""
    return ", ".join(names[:_MOST_PRINTED]) + more


def choose_views(
    frames: Sequence[AlignedFrame],
    camera: str,
    pattern: Checkerboard,
    on_progress: Progress,
    *,
    must_be_still: bool,
) -> tuple[list[BoardView], FrameLedger, list[Note]]:
    """Chooses one view from each stretch in which the board is still. Unless `must_be_still` is
    set, a frame in which it moves is a view too."""
    ledger, warnings = FrameLedger([frame.name for frame in frames]), []
    stamps_ns = [frame.captures[camera].stamp_ns for frame in frames]
    stretches: list[list[BoardView]] = []
    view = None
    for number in _to_look_at(stamps_ns):
        on_progress(number / len(frames))
        previous, view = view, _look(number, frames[number], camera, pattern, ledger)
        if view and previous and _is_still(pattern, view, stretches[-1][0]):
            stretches[-1].append(view)
        elif view:
            stretches.append([view])
    moving = {s[0].number for s in stretches if len(s) == 1 and _has_neighbour(stamps_ns, s[0])}
    if must_be_still and len(moving) < len(stretches):
        ledger.leave_out(list(moving), "the board is moving")
        stretches = [stretch for stretch in stretches if stretch[0].number not in moving]
    elif must_be_still:
        sentence = (
            "The board is never seen still, so a time offset between the sensors would bias the "
            "result; hold each pose for a second."
        )
        warnings.append(Note("never-still", sentence))
    views = _distinct(pattern, (_middle(one, must_be_still) for one in stretches), ledger)
    ledger.require(
        [view.number for view in views],
        f"show the whole board in more poses, and check that {pattern} counts its inner corners, "
        "not its squares",
        Option("board"),
    )
    return views, ledger, warnings


def _to_look_at(stamps_ns: Sequence[int | None]) -> list[int]:
    """Chooses the frames to search for a board: four a second, or every frame of a short series,
    whose images were probably chosen by hand."""
    if len(stamps_ns) <= 60:
        return list(range(len(stamps_ns)))
    chosen, last_ns = [], None
    for index, stamp_ns in enumerate(stamps_ns):
        if stamp_ns is None or last_ns is None or not 0 < stamp_ns - last_ns < _LOOK_EVERY_NS:
            chosen.append(index)
            last_ns = stamp_ns
    return chosen


def _has_neighbour(stamps_ns: Sequence[int | None], view: BoardView) -> bool:
    if (own_ns := stamps_ns[view.number]) is None:
        return False
    around = stamps_ns[max(view.number - 1, 0) : view.number + 2]
    return any(0 < abs(ns - own_ns) < _SNAPSHOT_GAP_NS for ns in around if ns is not None)


def _look(
    number: int, frame: AlignedFrame, camera: str, pattern: Checkerboard, ledger: FrameLedger
) -> BoardView | None:
    try:
        grey = as_grey(frame.captures[camera].load())
    except BadInputError:
        ledger.leave_out([number], "the image cannot be read")
        return None
    if (corners_px := find_corners(grey, pattern)) is None:
        ledger.leave_out([number], f"the image shows no whole {pattern} board")
        return None
    return BoardView(number, frame.name, corners_px, (grey.shape[1], grey.shape[0]))


def _is_still(pattern: Checkerboard, view: BoardView, first: BoardView) -> bool:
    return bool(pattern.movements(view.corners_px, [first.corners_px])[0] < _STILL_SQUARES)


def _middle(stretch: Sequence[BoardView], skips_first: bool) -> BoardView:
    """Returns the middle view of a stretch in which the board is still. `skips_first` leaves out
    the first frame, whose sweep may have begun before the board came to rest."""
    middle = stretch[(len(stretch) - 1 + skips_first) // 2]
    still = range(min(stretch[0].number + skips_first, middle.number), stretch[-1].number + 1)
    return middle._replace(still=sorted(still, key=lambda n: abs(n - middle.number)))


def _distinct(
    pattern: Checkerboard, views: Iterable[BoardView], ledger: FrameLedger
) -> list[BoardView]:
    """Drops views that repeat a pose, and keeps the one that was held longest."""
    kept: list[BoardView] = []
    for view in sorted(views, key=lambda view: -len(view.still)):
        moves = pattern.movements(view.corners_px, [other.corners_px for other in kept])
        if (moves >= _DISTINCT_SQUARES).all():
            kept.append(view)
        ledger.leave_out(view.still, "it repeats the pose of another view")
    return sorted(kept, key=lambda view: view.number)
