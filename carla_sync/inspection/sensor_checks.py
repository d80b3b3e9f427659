"""Reads each camera and LiDAR as an export would, and gathers what the checks find."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from carla_sync.alignment.pairing import only_topics
from carla_sync.dataset.cameras.projection import ProjectionOptions, Projector
from carla_sync.dataset.catalogue import Catalogue, Role, Stream
from carla_sync.dataset.checks.checklist import run_checks
from carla_sync.dataset.checks.findings import Finding
from carla_sync.dataset.checks.sensor import Sensor, Use
from carla_sync.dataset.lidars.sweep_reader import SweepReader
from carla_sync.dataset.matching_options import Matching
from carla_sync.dataset.sources.bag_frames import BagFrames
from carla_sync.dataset.streams import candidates, find_stream
from carla_sync.errors import CarlaSyncError
from carla_sync.messages.kinds import Kind


def sensor_findings(
    catalogue: Catalogue, matching: Matching, projection: ProjectionOptions
) -> list[Finding]:
    """Runs the checks of each camera and LiDAR, and returns their findings. A sensor is checked
    even if it cannot be synchronised with the others."""
    streams = catalogue.of_kind(Kind.IMAGE, Kind.CLOUD)
    streams = [stream for stream in streams if stream.topic not in catalogue.undecodable]
    named = [matching.reference or "", *matching.topics, *projection.cameras]
    wanted = [find_stream(catalogue.streams.values(), name) for name in filter(None, named)]
    wanted += candidates(streams, Role.LIDAR)
    streams = [stream for stream in streams if not stream.origin or stream in wanted]
    streams.sort(key=lambda stream: (stream.role is not Role.LIDAR, stream.origin is not None))
    found: list[Finding] = []
    checked: set[str] = set()
    for reference in streams:
        if reference.topic in checked:
            continue
        # The cameras go with the first LiDAR, so that the poses are read once for all of them.
        cameras = [s for s in streams[1:] if s.kind is Kind.IMAGE and reference is streams[0]]
        with suppress(CarlaSyncError):  # the findings on stamps and decoding say why
            frames = frames_of(catalogue, matching, reference, cameras)
            found += _findings(frames, projection)
            checked |= {stream.topic for stream in frames.streams.values()}
    return list({(one.code, one.topic, one.message): one for one in found}.values())


def frames_of(
    catalogue: Catalogue, matching: Matching, reference: Stream, cameras: list[Stream]
) -> BagFrames:
    """Pairs the cameras' images with one sensor's messages by timestamp. A wrong clock or a failed
    check does not raise here, since `inspect` reports them as findings."""
    topics = [stream.topic for stream in (reference, *cameras)]
    own = only_topics(catalogue.streams.values(), matching, topics)
    # An offset of 0 keeps a wrong clock, which has a finding of its own, from stopping the checks.
    offsets_ns = own.offsets_ns or {reference.topic: 0}
    frames = BagFrames(
        catalogue, replace(own, topics=topics[:1], optional=topics[1:], offsets_ns=offsets_ns)
    )
    frames.is_inspected = True
    return frames


def _findings(frames: BagFrames, projection: ProjectionOptions) -> Iterator[Finding]:
    reference = frames.streams[frames.reference]
    with suppress(CarlaSyncError):  # the findings on its transforms say why
        if reference.role is Role.LIDAR:
            SweepReader(frames, reference, projection.deskewing, uses_poses=True)
            with suppress(CarlaSyncError):  # the check of the mounts says why
                Projector(frames, projection).level()
            run_checks(Sensor.of(frames, reference), Use.LEVEL_VEHICLE, Use.LEVEL_WORLD)
    for stream in frames.streams.values():
        sensor = Sensor.of(frames, stream, rectified=projection.rectified)
        run_checks(sensor, Use.INTRINSICS, Use.CONVENTIONS)
    for sensor in frames.checked.values():
        for findings in sensor.findings.values():
            yield from findings
