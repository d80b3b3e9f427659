"""Pairs a LiDAR's sweeps with images, even if a camera is stamped too late for the usual
threshold."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from carla_sync.alignment.fitting import MAX_DELAY_S
from carla_sync.bags.bag import Bag
from carla_sync.dataset.catalogue import Catalogue, Role, Stream, find_stream, streams_named
from carla_sync.dataset.matching_options import Matching, Usage, threshold_ns
from carla_sync.dataset.sources.bag_frames import BagFrames
from carla_sync.dataset.sources.folder_frames import is_unpacked_folder, loose_images
from carla_sync.dataset.sources.frames import AlignedFrames, Needs
from carla_sync.dataset.sources.opening import open_frames
from carla_sync.dataset.streams import CAMERA_ROLES
from carla_sync.errors import Note, Option
from carla_sync.files.output import require_finished
from carla_sync.runtime import Progress

_WIDE_NS = round(MAX_DELAY_S * 1e9)


def for_drawing(matching: Matching, cameras: Sequence[str]) -> Matching:
    """Returns synchronisation options that use only a LiDAR and the cameras to draw its points on:
    the named ones, or else any."""
    return replace(matching, usage=Usage(CAMERA_ROLES, cameras=cameras, needs_lidar=True))


def open_pairs(
    source: Path,
    matching: Matching | None,
    needs: Needs | None = None,
    on_progress: Progress = lambda _: None,
) -> AlignedFrames:
    """Opens a source as `open_frames` does, but widens the threshold for a late camera."""
    require_finished(source)
    matching = matching or Matching()
    if is_unpacked_folder(source) or loose_images(source):
        return open_frames(source, matching, needs)
    with ExitStack() as on_failure:
        bag = on_failure.enter_context(Bag(source, on_progress=on_progress, window=matching.window))
        frames = match_pairs(Catalogue(bag), matching, needs)
        on_failure.pop_all()
    return frames


def match_pairs(catalogue: Catalogue, matching: Matching, needs: Needs | None = None) -> BagFrames:
    """Pairs a bag's sweeps and images by timestamp. If most images miss the default threshold, it
    is widened to the longest delay that the search covers. A threshold that the user set is
    kept."""
    usual_ns = threshold_ns(catalogue, matching)
    if matching.threshold_ns is None and usual_ns < _WIDE_NS:
        wide = BagFrames(catalogue, replace(matching, threshold_ns=_WIDE_NS), needs)
        late_ns = {
            stream.topic: gap_ns
            for stream in _cameras_in_use(wide, matching)
            if (gap_ns := _usual_gap_ns(wide, stream.name)) > usual_ns
        }
        if late_ns:
            sentence = (
                f"The images of {', '.join(late_ns)} are stamped up to about "
                f"{max(late_ns.values()) / 1e6:.0f} ms from the nearest message of "
                f"{wide.streams[wide.reference]}, so the threshold is widened to "
                f"{_WIDE_NS / 1e6:g} ms."
            )
            wide.warnings.append(Note("wide-pairs", sentence, (Option("threshold_ns"),)))
            return wide
    return BagFrames(catalogue, matching, needs)


def _cameras_in_use(frames: BagFrames, matching: Matching) -> list[Stream]:
    """Lists the colour cameras. If the user named some, it lists only those and any others that
    every frame must have."""
    colour = [stream for stream in frames.streams.values() if stream.role is Role.COLOUR]
    if not (names := matching.usage.cameras if matching.usage else ()):
        return colour
    named = [stream for name in names for stream in streams_named(colour, name)]
    return [
        stream
        for stream in colour
        if stream in named
        or not (stream.optional or frames.timelines[stream.name].choice.is_undecided)
    ]


def _usual_gap_ns(frames: BagFrames, camera: str) -> float:
    """Returns the 75th percentile of the time from each image to its nearest sweep."""
    if not (is_paired := frames.matched[camera] >= 0).any():
        return 0.0
    images = frames.matched[camera][is_paired]
    sweeps = frames.matched[frames.reference][is_paired]
    keys_ns = frames.timelines[camera].keys_ns, frames.timelines[frames.reference].keys_ns
    gaps_ns = abs(keys_ns[0][images] - keys_ns[1][sweeps])
    # A slow camera's image serves several sweeps, of which only the nearest counts.
    order = np.argsort(gaps_ns)
    return float(np.percentile(gaps_ns[order][np.unique(images[order], return_index=True)[1]], 75))


def only_topics(streams: Iterable[Stream], matching: Matching, topics: Sequence[str]) -> Matching:
    """Narrows the synchronisation options to these topics, of which the first is the reference."""
    known = list(streams)

    def is_kept(name: str) -> bool:
        kept = [stream for stream in streams_named(known, name) if stream.topic in topics]
        # A name that fits a sensor's main stream also goes for another of its topics.
        meant = find_stream(known, name).topic
        return any(meant in (stream.topic, *stream.made_from) for stream in kept)

    return replace(
        matching,
        reference=topics[0],
        topics=topics,
        optional=(),
        offsets_ns={name: ns for name, ns in matching.offsets_ns.items() if is_kept(name)},
        receive_time=list(filter(is_kept, matching.receive_time)),
        encodings={name: text for name, text in matching.encodings.items() if is_kept(name)},
    )
