"""Where a bag departs from ROS's conventions for cameras, transforms and clouds. The readers
resolve or refuse each of these, and other tools may not, so it is best mended at the source."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from carla_sync.dataset.cameras.projection import (
    ProjectionOptions,
    Projector,
    camera_model_of,
    misnamed_notes,
)
from carla_sync.dataset.catalogue import Catalogue, Role, Stream
from carla_sync.dataset.lidars.sweep_reader import SweepReader
from carla_sync.dataset.lidars.sweeps import Deskewing
from carla_sync.dataset.matching_options import Matching
from carla_sync.dataset.sources.bag_frames import BagFrames
from carla_sync.errors import BadInputError, CarlaSyncError, Note
from carla_sync.inspection.report import Finding, error, info, warning
from carla_sync.messages.kinds import Kind


def convention_findings(catalogue: Catalogue, matching: Matching) -> list[Finding]:
    """Each camera and LiDAR is taken as recorded, and alone where it does not pair."""
    if catalogue.is_simulated:
        return []
    sensors = [
        s for s in catalogue.of_kind(Kind.IMAGE, Kind.CLOUD) if s.topic not in catalogue.undecodable
    ]
    found = [finding for stream in sensors for finding in _of_stream(catalogue, stream)]
    lidars = catalogue.of_role(Role.LIDAR)
    cameras = [stream.topic for stream in sensors if stream.intrinsics]
    for reference in lidars or sensors[:1]:
        others = cameras if reference in lidars[:1] else []
        alone = Matching(
            reference.topic,
            [reference.topic],
            base_frame=matching.base_frame,
            world_frame=matching.world_frame,
        )
        trusted = {reference.topic: 0}
        with suppress(CarlaSyncError):  # the findings on stamps and decoding say why
            frames = BagFrames(catalogue, replace(alone, optional=others, offsets_ns=trusted))
            found += [*_of_transforms(frames), *_of_placement(frames)]
    return list({(one.code, one.topic, one.message): one for one in found}.values())


def _of_stream(catalogue: Catalogue, stream: Stream) -> Iterator[Finding]:
    topic = stream.topic
    if len(frame_ids := list(filter(None, catalogue.bag.topics[topic].frame_ids))) > 1:
        message = (
            f"Its messages name {len(frame_ids):,} frames, such as {frame_ids[0]} and "
            f"{frame_ids[1]}. Each is placed by its own, but give every sensor its own topic."
        )
        yield warning("mixed-frames", topic, message, count=len(frame_ids))
    if (history := catalogue.cameras.get(topic)) is None:
        return
    if history.doubt:
        message = f"It has no intrinsics, as {history.doubt}; record one camera_info beside it."
        yield error("camera-info", topic, message)
    elif stream.intrinsics:
        try:
            camera_model_of(stream)
        except BadInputError as problem:
            yield error("camera-info", topic, problem.sentence)
        if history.misfit:
            message = f"Its {history.misfit}; set binning or roi there, or calibrate at this size."
            yield warning("camera-info", topic, message)
    if (changes := len(history.models) - max(len(frame_ids), 1)) > 0:
        message = (
            f"Its camera_info takes {changes + 1:,} values. Each image gets its own, but most "
            "tools read only the first; fix the zoom and the calibration while recording."
        )
        yield info("camera-info-changes", topic, message, count=changes)
    yield from (_warning(note, topic) for note in misnamed_notes(stream))


def _of_transforms(frames: BagFrames) -> Iterator[Finding]:
    links = frames.transform_buffer(frames.streams[frames.reference].frame_id).links
    for link in links.recorded:
        if link.dispute:
            yield error(link.dispute.code, None, link.dispute.sentence)
    disputed = {link.child for link in links.recorded if link.dispute}
    for child in dict.fromkeys(link.child for link in links.recorded):
        if child not in disputed and len(parents := links.parents_of(child)) > 1:
            message = (
                f"{child} has two parents, {' and '.join(parents)}. That is resolved here, but tf2 "
                "keeps only the last; publish one of them."
            )
            yield warning("two-parents", None, message)
    for parent, child in {(t.parent, t.child): t for t in frames.static_transforms if t.since_ns}:
        message = (
            f"{parent} -> {child} changes on /tf_static. Each message gets the value of its time, "
            "but tf2 applies the last to all; publish a link that moves on /tf."
        )
        yield warning("static-changes", None, message)
    for topic, count in frames.transforms.ignored.items():
        if count:
            message = (
                f"{count:,} of its poses are ignored, as tf2 would: they lack a frame, link one to "
                "itself or hold no valid numbers; correct their publisher."
            )
            yield warning("invalid-transforms", topic, message, count=count)


def _of_placement(frames: BagFrames) -> Iterator[Finding]:
    lidar, *cameras = frames.streams.values()
    if lidar.role is not Role.LIDAR:
        return
    for note in SweepReader(frames, lidar, Deskewing()).notes:
        found = info if note.code == "cloud-in-world" else warning
        yield found(note.code, lidar.topic, note.sentence, *note.options)
    for camera in cameras:
        if any(camera.baseline_in_frame_m or ()):
            message = (
                f"Both its P and its frame {camera.frame_id} hold the stereo baseline. It is "
                "applied once here, but twice by image_geometry; name the first camera's frame."
            )
            yield warning("baseline-twice", camera.topic, message)
        with suppress(CarlaSyncError):  # its mount's check says why
            notes = Projector(frames, ProjectionOptions([camera.topic])).notes
            yield from (_warning(n, camera.topic) for n in notes if n.code == "not-optical")


def _warning(note: Note, topic: str) -> Finding:
    return warning(note.code, topic, note.sentence, *note.options)
