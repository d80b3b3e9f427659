"""Splits data into training and validation. No drive is in both, and a single bag is cut in two
with a gap between the parts."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from scipy.spatial import KDTree

from carla_sync.dataset.driven_paths import NEAR_M
from carla_sync.dataset.drives import SOME_SHARE, Drives
from carla_sync.dataset.lidars.sweeps import time_ns_of
from carla_sync.dataset.sources.frames import AlignedFrames
from carla_sync.errors import BadInputError, Note, Option
from carla_sync.files.text import counted
from carla_sync.geometry.transforms import Array
from carla_sync.recording.manifest import is_campaign, read_manifest
from carla_sync.results import Result

DEFAULT_SHARE = 0.2
NO_VALIDATION, PATHS_OVERLAP = "no-validation", "paths-overlap"
_GAP_SHARE, _LEAST_GAP_S, _MOST_GAP_S = 0.05, 1.0, 10.0
# Nearer than this, two frames show one view: at a red light, or a lap later.
_SAME_PLACE_M = 2.0
# For files that have no stamps.
_USUAL_PERIOD_NS = 100_000_000

Side = Literal["train", "val"]
SIDES: tuple[Side, ...] = ("train", "val")


class FrameSides(NamedTuple):
    """Says whether each frame of a bag is for training or for validation."""

    # There is an entry for each frame, which is None in the gap between the two sides.
    sides: list[Side | None]
    notes: list[Note]


class Overlap(Result):
    """Says how much of the validation path was also driven in training, or None if that is
    unknown."""

    within_m: float = NEAR_M
    share: float | None
    # The same for each of validation's bags.
    bags: dict[str, float | None]


class Split:
    """Assigns bags to training or validation. A campaign's folder stands for its finished runs."""

    def __init__(self, paths: Sequence[Path], share: float = DEFAULT_SHARE) -> None:
        if not 0 <= share < 1:
            sentence = (
                "The share of the data for validation must be at least 0 and less than 1; got "
                f"{share:g}."
            )
            raise BadInputError(sentence, Option("val_share"))
        self.share = share
        self.warnings: list[Note] = []
        runs = (self._finished_runs(path) if is_campaign(path) else [path] for path in paths)
        bags = [bag for found in runs for bag in found]
        grouped = Drives(bags, share)
        drives = grouped.groups
        held = grouped.best_for_validation()[: held_out(len(drives), share)]
        training = [number for drive in drives if drive not in held for number in drive]
        validation = [number for drive in drives if drive in held for number in drive]
        # Training first.
        self.bags: list[tuple[Path, Side]] = [
            *((bags[number], "train") for number in training),
            *((bags[number], "val") for number in validation),
        ]
        # None unless there are whole bags on both sides.
        self.overlap: Overlap | None = None
        if validation:
            self.overlap = Overlap(
                share=_rounded(grouped.overlap(validation, training)),
                bags={str(bags[n]): _rounded(grouped.overlap([n], training)) for n in validation},
            )
        if self.overlap and (near := self.overlap.share or 0) >= SOME_SHARE:
            sentence = (
                f"{near:.0%} of the validation drives' path is within {NEAR_M:g} m of a training "
                "drive's, so validation scores will be too optimistic; add a drive in another "
                "place."
            )
            self.warnings.append(Note(PATHS_OVERLAP, sentence))
        if share and len(drives) == 1 and len(self.bags) > 1:
            sentence = (
                f"There is no validation set: all {len(self.bags)} bags show the same drive. "
                "Add another drive, seed, spawn point, route or map; or, if they are the parts of "
                "one bag, give the folder that holds them."
            )
            self.warnings.append(Note(NO_VALIDATION, sentence))

    def frame_sides(self, frames: AlignedFrames, side: Side) -> FrameSides:
        """Returns whether each frame of a bag is for training or validation. All frames get the
        bag's own `side`, unless it is the only bag, which is cut in two instead."""
        if len(self.bags) > 1 or not self.share:
            return FrameSides([side] * len(frames), [])
        return _cut(frames, self.share)

    def _finished_runs(self, folder: Path) -> list[Path]:
        runs = [folder / run.name for run in read_manifest(folder).runs]
        finished = [run for run in runs if run.is_dir()]
        if not finished:
            raise BadInputError(f"{folder} has no finished run; run the campaign to its end first.")
        if missing := len(runs) - len(finished):
            sentence = f"{folder}: left out {counted(missing, 'unfinished run')} of {len(runs)}."
            self.warnings.append(Note("unfinished-runs", sentence))
        return finished


def _rounded(share: float | None) -> float | None:
    return None if share is None else round(share, 3)


def held_out(count: int, share: float) -> int:
    """Returns how many of the last drives or frames are for validation. Neighbouring frames look
    alike, so a random choice would put near copies of validation data into training. Training keeps
    at least one."""
    return min(max(round(count * share), share > 0), count - 1)


def _cut(frames: AlignedFrames, share: float) -> FrameSides:
    """Splits a single bag's frames into training and validation. The last `share` of them are for
    validation. The earlier ones are for training, except those just before the validation frames or
    on the same stretch of road."""
    stamps_ns = [time_ns_of(frame.captures[frames.reference]) for frame in frames]
    times_ns = np.array(
        [i * _USUAL_PERIOD_NS if ns is None else ns for i, ns in enumerate(stamps_ns)]
    )
    # A clock that jumps back adds no time.
    elapsed_s = np.diff(times_ns, prepend=times_ns[0]).clip(min=0).cumsum() / 1e9
    first = len(frames) - max(held_out(len(frames), share), 1)
    gap_s = np.clip(_GAP_SHARE * elapsed_s[-1], _LEAST_GAP_S, _MOST_GAP_S)
    is_training = elapsed_s[:first] <= elapsed_s[first] - gap_s + 1e-9
    cause = f"the only bag is too short to leave {gap_s:g} s between training and validation"
    if is_training.any() and None not in stamps_ns:
        is_training &= ~_on_the_path(frames, times_ns[:first], times_ns[first:])
        cause = (
            "the vehicle covers too little ground: all frames that could be used for training are "
            f"within {_SAME_PLACE_M:g} m of the last frames, which would be used for validation"
        )
    if not is_training.any():
        sentence = f"There is no validation set, as {cause}. Record for longer, or add a drive."
        return FrameSides(["train"] * len(frames), [Note(NO_VALIDATION, sentence)])
    sides: list[Side | None] = ["train" if kept else None for kept in is_training]
    return FrameSides([*sides, *[SIDES[1]] * (len(frames) - first)], [])


def _on_the_path(frames: AlignedFrames, times_ns: Array, path_times_ns: Array) -> Array:
    """Says, for each of `times_ns`, whether the vehicle was on the path that it drove during
    `path_times_ns`."""
    sensor = frames.streams[frames.reference].frame_id
    track = frames.transform_buffer(sensor).track
    if track is None:
        return np.zeros(len(times_ns), bool)
    order = np.argsort(track.stamps_ns, kind="stable")
    stamps_ns, xyz = track.stamps_ns[order], track.xyz_xyzw[order, :3]
    between_ns = stamps_ns[(stamps_ns > path_times_ns.min()) & (stamps_ns < path_times_ns.max())]
    places, path = (
        np.column_stack([np.interp(at - stamps_ns[0], stamps_ns - stamps_ns[0], v) for v in xyz.T])
        for at in (times_ns, np.append(path_times_ns, between_ns))
    )
    return KDTree(path).query(places)[0] < _SAME_PLACE_M
