"""Detects whether a camera has drifted from its calibration, and since when. It works over a
sliding window for the monitor, and over a whole bag for `inspect`."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from itertools import groupby, islice
from typing import Final, Literal

import numpy as np
from pydantic import Field

from carla_sync.alignment.camera_frames import CameraFrames, is_suspect
from carla_sync.alignment.camera_poses import AS_GIVEN, angle_deg
from carla_sync.alignment.pairing import match_pairs, only_topics
from carla_sync.alignment.score import COARSE_DEG, Observation, Score
from carla_sync.alignment.search import LEAST_FRAMES, LEAST_ROTATION_DEG
from carla_sync.alignment.verdict import (
    TIMING,
    UNDETERMINED,
    Judgement,
    Verdict,
    judge,
    unproven_delay_s,
)
from carla_sync.dataset.cameras.projection import ProjectionOptions, Projector
from carla_sync.dataset.catalogue import Catalogue, Role, Stream, find_stream
from carla_sync.dataset.matching_options import Matching, select
from carla_sync.dataset.sources.bag_frames import BagFrames
from carla_sync.dataset.sources.frames import spread
from carla_sync.dataset.streams import candidates
from carla_sync.errors import BadInputError, CarlaSyncError
from carla_sync.messages.kinds import Kind
from carla_sync.results import Result

MountState = Literal["aligned", "misaligned", "unknown"]
ALIGNED: Final = "aligned"
MISALIGNED: Final = "misaligned"
UNKNOWN: Final = "unknown"

EVERY_NS, WINDOW = 500_000_000, LEAST_FRAMES
_PROBES, _SHOWING_FRAMES = 6, 2
# This many suspect frames in a row are more than a lorry that passes.
_LASTING_FRAMES = 3
_TOO_EARLY = Judgement(
    UNDETERMINED,
    f"The check needs {WINDOW} frames with edges in both the point cloud and the image.",
)
_MIXED = Judgement(
    UNDETERMINED, "The data cannot tell: the calibration fits some frames, and not others."
)


class MountDrift(Result):
    """Describes how far a camera is off its calibration, and since when."""

    # None for a transform that is inverted, or lacks the optical rotation.
    turn_deg: float | None
    camera_late_ms: float | None
    # The first bad frame's stamp, and in a bag its seconds from the start.
    since_ns: int
    at_s: float | None = None
    # If not, the vehicle's motion between sweep and exposure may be the cause.
    motion_compensated: bool = Field(exclude=True)


class MountCheck(Result):
    """Holds the result of checking one camera's calibration against a LiDAR."""

    state: MountState = UNKNOWN
    verdict: Verdict = UNDETERMINED
    lidar: str | None = None
    reason: str
    # This is set only if the camera is misaligned.
    drift: MountDrift | None = Field(default=None, exclude=True)


NOT_CHECKED = MountCheck(reason="The calibration was not checked, as asked.")


def _check_of(
    judgement: Judgement,
    bad: Sequence[Observation] = (),
    since: str = "",
    since_ns: int = 0,
    at_s: float | None = None,
) -> MountCheck:
    """Converts the verdict on a camera's calibration to a `MountCheck`. For a misaligned camera,
    `bad` holds some of the frames that show the error."""
    verdict, reason = judgement.verdict, judgement.reason
    if not judgement.is_off:
        state: MountState = UNKNOWN if verdict == UNDETERMINED else ALIGNED
        return MountCheck(state=state, verdict=verdict, reason=reason)
    advice = "check the mount and the stamps, then calibrate the camera"
    if verdict == TIMING and not judgement.is_moved:
        advice = "`carla-sync overlay` gives the offset that corrects a bag's stamps"
    reason += f" The error is present {since}; {advice}."
    # A few frames without poses, as at a bag's ends, do not explain what the others show.
    causes = [one.uncompensated for one in bad if one.uncompensated]
    is_shown = len(bad) - len(causes) >= min(len(causes), _SHOWING_FRAMES)
    if uncompensated := "" if is_shown else causes[0]:
        reason += (
            " The vehicle's motion between the LiDAR's sweep and the camera's exposure may be the "
            f"cause, as {uncompensated}."
        )
    drift = MountDrift(
        turn_deg=round(angle_deg(judgement.correction), 2) if judgement.search else None,
        camera_late_ms=judgement.camera_late_ms,
        motion_compensated=not uncompensated,
        since_ns=since_ns,
        at_s=at_s,
    )
    return MountCheck(state=MISALIGNED, verdict=verdict, reason=reason, drift=drift)


def _gain(observation: Observation, judgement: Judgement) -> float:
    """Returns how much the judgement's correction raises one frame's edge-alignment score."""
    before, after = (Score([observation], c) for c in (AS_GIVEN, judgement.correction))
    return float((after.at_centre(COARSE_DEG) - before.at_centre(COARSE_DEG)).sum())


def _latest_run(gains: Sequence[float]) -> int:
    """Estimates how many of the newest frames show the misalignment. `gains` says how much the
    correction improves each frame, and the result is the n for which the last n gains have the
    largest sum."""
    return int(np.cumsum(gains[::-1]).argmax()) + 1


def _judge_window(window: Sequence[Observation]) -> Judgement:
    """Judges a camera's calibration on a few consecutive frames. A misalignment must show in all
    but one of them, so that a passing lorry cannot raise an alarm."""
    if len(window) < WINDOW:
        return _TOO_EARLY
    judgement = judge(window)
    if judgement.is_off and sum(_gain(one, judgement) > 0 for one in window) < WINDOW - 1:
        return _MIXED
    return judgement


def _observe(camera: CameraFrames, place: int) -> Observation | None:
    return next(iter(camera.observe([camera.indices[place]]).values()), None)


def _window_from(
    place: int, camera: CameraFrames, observe: Callable[[int], Observation | None]
) -> list[Observation]:
    """Loads WINDOW frames with edges, from the camera's frame number `place` on, about EVERY_NS
    apart as in the live monitor. Near the end of the drive, earlier frames make up the number."""
    source, indices = camera.frames, camera.indices
    frames = (source[index] for index in indices[max(place - 10, 0) : place + 10])
    stamps_ns = [frame.captures[source.reference].stamp_ns or 0 for frame in frames]
    # A slow camera's frames come in bursts, which a median would mistake for its rate.
    period_ns = max(float(np.diff(stamps_ns).clip(0, EVERY_NS).mean()), 1)
    step = min(max(round(EVERY_NS / period_ns), 1), (len(indices) - 1) // (WINDOW - 1))
    places = [*range(place, len(indices), step), *range(place - step, -1, -step)]
    return list(islice(filter(None, map(observe, places[: 2 * WINDOW])), WINDOW))


def check_worst_stretch(
    camera: CameraFrames, whole: Judgement, judged: Mapping[int, Observation]
) -> Judgement:
    """Overrules a verdict of `aligned` if the longest run of suspect frames is misaligned when
    judged alone. The good frames of a drive would otherwise outvote the frames after the camera
    moved."""
    if whole.verdict != ALIGNED or len(camera.indices) < WINDOW:
        return whole
    groups = groupby(sorted(judged), key=lambda index: is_suspect(judged[index]))
    run = max([list(own) for is_bad, own in groups if is_bad][::-1], key=len, default=[])
    if not run:
        return whole
    place = camera.indices.index(run[0])
    part = _judge_window(_window_from(place, camera, partial(_observe, camera)))
    where = f"around frame {camera.frames[run[0]].name}, though other parts of the drive fit"
    # One correction would not suit the whole drive, so the result suggests none.
    if part.is_off:
        return replace(
            whole, verdict=part.verdict, reason=f"{part.reason} The error is present {where}."
        )
    if len(run) >= _LASTING_FRAMES and not part.is_clear:
        reason = f"The data cannot tell: the LiDAR's edges miss the image's {where}."
        return replace(whole, verdict=UNDETERMINED, reason=reason)
    return whole


class DriftWatch:
    """Watches one camera for drift, given a frame about every `EVERY_NS`. An alarm stays raised
    until the LiDAR's edges line up with the image's again."""

    def __init__(self) -> None:
        self.check = _check_of(_TOO_EARLY)
        # The judgement of the newest frames, whether or not it changed the check.
        self.judgement = _TOO_EARLY
        self._window: deque[Observation] = deque(maxlen=WINDOW)

    @property
    def window(self) -> list[Observation]:
        return list(self._window)

    def add(self, new: Observation) -> MountCheck:
        if self._window and _stamp_ns(new) < _stamp_ns(self._window[-1]):
            self._window.clear()
            self.check = _check_of(_TOO_EARLY)
        self._window.append(new)
        self.judgement = judgement = _judge_window(self.window)
        alarm = self.check.drift
        if judgement.is_off:
            bad = self.window[-_latest_run([_gain(one, judgement) for one in self._window]) :]
            since_ns = alarm.since_ns if alarm else _stamp_ns(bad[0])
            since = f"since stamp {since_ns / 1e9:.1f}"
            self.check = _check_of(judgement, bad, since, since_ns=since_ns)
        elif not alarm or _agrees_within(judgement, LEAST_ROTATION_DEG):
            self.check = _check_of(judgement)
        return self.check


def _stamp_ns(observation: Observation) -> int:
    return observation.exposure.sweep_ns or 0


def _agrees_within(judgement: Judgement, limit_deg: float) -> bool:
    found = judgement.search
    return judgement.verdict == ALIGNED and bool(
        found and angle_deg(found.best.correction) < limit_deg
    )


def check_mounts(
    catalogue: Catalogue,
    matching: Matching,
    options: ProjectionOptions,
    start_ns: int,
    *,
    skip: bool = False,
) -> dict[str, MountCheck]:
    """Checks the calibration of the cameras that are named, or else of all but depth and
    segmentation cameras, and gives the results by image topic. With `skip`, each result is
    `NOT_CHECKED`."""
    known = catalogue.streams.values()
    named = [find_stream(known, name, Kind.IMAGE) for name in options.cameras]
    cameras = [camera.topic for camera in named or catalogue.sensors(Role.COLOUR)]
    if skip:
        return dict.fromkeys(cameras, NOT_CHECKED)
    if (lidar := _lidar(catalogue, matching)) is None:
        reason = "The bag has no LiDAR to check this camera against."
        return dict.fromkeys(cameras, MountCheck(reason=reason))
    checks = {}
    for camera in cameras:
        try:
            match_pairs(catalogue, only_topics(known, matching, [lidar, camera]))
        except CarlaSyncError as error:
            reason = f"This camera's images cannot be synchronised with {lidar}. {error.sentence}"
            checks[camera] = MountCheck(reason=reason)
    if paired := [camera for camera in cameras if camera not in checks]:
        # All cameras are opened together, so that the poses are read once.
        together = only_topics(known, matching, [lidar, *paired])
        frames = match_pairs(catalogue, replace(together, optional=paired))
        for stream in list(frames.streams.values())[1:]:
            checks[stream.topic] = _check_mount(frames, stream, options, start_ns)
    return {camera: checks[camera].model_copy(update={"lidar": lidar}) for camera in cameras}


def _lidar(catalogue: Catalogue, matching: Matching) -> str | None:
    """Returns the topic of the LiDAR to check against: the reference, as every command chooses it,
    or the first LiDAR if the reference is ambiguous or is another sensor."""
    lidars = [stream.topic for stream in candidates(catalogue.streams.values(), Role.LIDAR)]
    with suppress(BadInputError):
        matching = Matching(matching.reference, matching.topics or lidars)
        reference = select(catalogue, matching).choices[0]
        if reference.stream.role is Role.LIDAR:
            return reference.stream.topic
    return next(iter(lidars), None)


def _check_mount(
    frames: BagFrames, camera: Stream, options: ProjectionOptions, start_ns: int
) -> MountCheck:
    if camera.intrinsics is None:
        return MountCheck(reason="This camera has no calibrated camera_info.")
    try:
        # A file of extrinsics is for one camera, and the others keep their recorded mounts.
        projector = Projector(frames, options) if options.extrinsics else None
        if not projector or camera.name not in projector.cameras:
            projector = Projector(frames, replace(options, cameras=[camera.name], extrinsics=()))
    except CarlaSyncError as error:
        return MountCheck(reason=error.sentence)
    return _BagCamera(frames, projector, camera.name, start_ns).check()


class _BagCamera:
    """Checks one camera over a whole bag. It probes a few frames, and reads more only if they are
    inconclusive. A frame's `place` is its index among those that have this camera."""

    def __init__(self, frames: BagFrames, projector: Projector, name: str, start_ns: int) -> None:
        self._frames, self._name, self._start_ns = frames, name, start_ns
        self._camera = CameraFrames(frames, projector, name)
        self._indices = self._camera.indices
        self._probes = spread(list(range(len(self._indices))), _PROBES)
        self._observe = lru_cache(_PROBES + WINDOW)(partial(_observe, self._camera))

    def check(self) -> MountCheck:
        """Checks whether the LiDAR's edges land on the camera's. If they miss in a sampled frame,
        the camera counts as aligned only if they do land in the frames around that one."""
        probed = [one for one in map(self._observe, self._probes) if one]
        suspects = [place for place in self._probes if self._is_suspect(place)]
        if not suspects:
            quick = judge(probed)
            if _agrees_within(quick, LEAST_ROTATION_DEG / 2) and not unproven_delay_s(quick.search):
                return _check_of(quick)
        whole = self._camera.judge()[0]
        if whole.is_off and not (whole.search and self._first_bad(whole, self._probes)):
            return self._misaligned(whole, 0)
        is_cleared = True
        # A camera that has moved stays moved, so the latest suspect frames are the likeliest to
        # show it.
        for suspect in suspects[::-1] if len(self._indices) >= WINDOW else ():
            part = _judge_window(_window_from(suspect, self._camera, self._observe))
            if part.is_off:
                probes = [place for place in self._probes if place <= suspect]
                return self._misaligned(part, self._first_bad(part, probes))
            is_cleared &= part.is_clear
        if whole.is_off:
            return self._misaligned(whole, self._first_bad(whole, self._probes))
        if whole.verdict == UNDETERMINED and self._camera.problem:
            return MountCheck(reason=self._camera.problem.sentence)
        return _check_of(whole if is_cleared or whole.verdict != ALIGNED else _MIXED)

    def _is_suspect(self, place: int) -> bool:
        return not (observation := self._observe(place)) or is_suspect(observation)

    def _from(self, place: int) -> Observation | None:
        """Loads the camera's frame number `place`, or a later frame if that one has too few edges.
        The steps double, as a stretch with no edges may be long."""
        strides = range((len(self._indices) - place).bit_length())
        return next(filter(None, (self._observe(place + 2**power - 1) for power in strides)), None)

    def _first_bad(self, judgement: Judgement, probes: list[int]) -> int:
        """Finds by bisection the first frame that the judgement's correction improves."""

        def gain(place: int) -> float:
            return _gain(one, judgement) if (one := self._from(place)) else 0.0

        run = _latest_run([gain(place) for place in probes])
        good, bad = [-1, *probes][-run - 1], probes[-run]
        while bad - good > 1:
            middle = (good + bad) // 2
            good, bad = (good, middle) if gain(middle) > 0 else (middle, bad)
        return bad

    def _misaligned(self, judgement: Judgement, first: int) -> MountCheck:
        topic = self._frames.bag.topics[self._frames.streams[self._name].topic]
        number = self._frames.messages(self._indices[first])[self._name]
        at_s = round((int(topic.arrival_ns[number]) - self._start_ns) / 1e9, 3)
        # The first frames often have no pose, and then cannot show a delay.
        is_later = first and at_s * 1e9 > EVERY_NS
        since = f"from {at_s:.1f} s on" if is_later else "from the start"
        since_ns = int(topic.timing.stamps_ns[number])
        places = spread(list(range(first, len(self._indices))), _PROBES)
        bad = list(filter(None, map(self._from, places)))
        return _check_of(judgement, bad, since, since_ns=since_ns, at_s=at_s)
