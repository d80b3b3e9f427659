"""Finds the camera_info message that belongs to each image of a bag."""

import re
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from carla_sync.bags.bag import Bag, Topic
from carla_sync.dataset.cameras.intrinsics import Intrinsics
from carla_sync.messages.cdr import DecodeError, frame_name
from carla_sync.messages.kinds import Kind
from carla_sync.messages.topics import uncompressed
from carla_sync.sync import clocks
from carla_sync.sync.clocks import SAME_CLOCK_NS, Times

# A serialised message starts with this many bytes of CDR header and stamp.
_STAMP_BYTES = 12
# Models that take turns more often than this come from two publishers.
_MOST_RETURNS = 5
_VIDEO = re.compile("/(ffmpeg|foxglove|h26[45]|video)$")
_SIDES = {"left", "right"}
_COMMON_WORDS = {"camera", "info", "image", "raw", "compressed"}


class _Source(NamedTuple):
    """Holds the camera_info messages of one topic that have the same `frame_id`, without those of
    an uncalibrated camera."""

    topic: Topic
    frame_id: str
    # Each distinct message, less its stamp.
    messages: list[Any]
    # For each message in turn: its number on the topic, and its place among the distinct ones.
    numbers: list[int]
    places: list[int]


class CameraHistory(NamedTuple):
    """Holds the intrinsics of each image of one topic, which may change during the bag."""

    models: list[Intrinsics]
    # For each image, its place in `models`, or -1 if it has none.
    places: Times
    # If several camera_infos conflict and none is used, this clause says why.
    camera_info_conflict: str = ""
    # How the first image's size differs from that of all its intrinsics, as a clause.
    misfit: str = ""
    # The frame that the camera_info names, for images that name none.
    frame_id: str = ""
    # The topic and frame of each camera_info that could be the images' own.
    sources: tuple[tuple[str, str], ...] = ()

    def at(self, number: int) -> Intrinsics | None:
        return self.models[self.places[number]] if self.places[number] >= 0 else None


class CameraInfos:
    """Reads a bag's camera_info topics, and pairs them with its image topics."""

    def __init__(self, bag: Bag) -> None:
        self._images = bag.of_kind(Kind.IMAGE, Kind.VIDEO)
        self._sources = [s for topic in bag.of_kind(Kind.INTRINSICS) for s in _sources(bag, topic)]

    def history(self, images: Topic, first_size: tuple[int, int]) -> CameraHistory:
        """Returns the intrinsics of a topic's images. `first_size` is the first image's size."""
        models: list[Intrinsics] = []
        named, sources = "", list[tuple[str, str]]()
        places, camera_info_conflict = np.full(len(images), -1), ""
        for which, frame_id in enumerate(images.frame_ids):
            found = self._candidates(images, frame_id, first_size)
            sources += [(source.topic.name, source.frame_id) for source in found]
            own = [_models(source, first_size) for source in found]
            if len({tuple(model.numbers for model in each) for each in own}) > 1:
                topics = " and ".join(source.topic.name for source in found)
                camera_info_conflict = f"both {topics} could be its camera_info, and they differ"
            elif found and _has_two_publishers(found[0], images):
                camera_info_conflict = f"two publishers on {found[0].topic.name} disagree"
            elif found:
                in_frame = images.frame_numbers == which
                places[in_frame] = len(models) + _places_in_time(found[0], images)[in_frame]
                models += own[0]
                named = found[0].frame_id
        misfit = ""
        if models and all(model.size != first_size for model in models):
            sizes = (" x ".join(map(str, size)) for size in (first_size, models[0].size))
            misfit = "images are {}, but its camera_info is for {}".format(*sizes)
        return CameraHistory(
            models, places, "" if models else camera_info_conflict, misfit, named, tuple(sources)
        )

    def _candidates(self, images: Topic, frame_id: str, size: tuple[int, int]) -> list[_Source]:
        """Returns the camera_info topics that best fit an image topic. They are ranked by image
        size, then by sharing its namespace, then by `frame_id`, and then by name."""
        words = _words(images.name)
        claimed = {frame for other in self._images for frame in other.frame_ids} - {frame_id, ""}
        ranks = {}
        for at, source in enumerate(self._sources):
            own_words = _words(source.topic.name)
            in_frame = bool(frame_id) and source.frame_id == frame_id
            nearness = _nearness(images.name, source.topic.name)
            # Both cameras of a stereo pair may name the left one's frame.
            is_other_side = {*(words - own_words) & _SIDES, *(own_words - words) & _SIDES} == _SIDES
            is_anothers = bool(frame_id) and source.frame_id in claimed
            is_shared = sum(bool(_nearness(t.name, source.topic.name)) for t in self._images) > 1
            is_shared |= len(images.frame_ids) > 1
            fits = any(model.size == size for model in _models(source, size))
            is_beside = nearness > 0 and not (is_anothers and is_shared)
            if not is_other_side and (is_beside or (in_frame and fits)):
                shared = len(words & own_words) - len(own_words - words) / 10
                ranks[at] = fits, is_beside, in_frame, nearness == 2, shared
        return [self._sources[at] for at, rank in ranks.items() if rank == max(ranks.values())]


def _sources(bag: Bag, topic: Topic) -> list[_Source]:
    """Groups the messages of a camera_info topic by `frame_id`, leaving out uncalibrated ones. Each
    distinct message is decoded only once."""
    by_frame: dict[str, _Source] = {}
    known: dict[bytes, tuple[_Source, int] | None] = {}
    for number, payload in enumerate(bag.messages(topic.name)):
        content = bytes(payload.data[_STAMP_BYTES:])
        if content not in known:
            known[content] = None
            with suppress(DecodeError):
                if Intrinsics.of_message(info := payload.message()):
                    frame_id = frame_name(info.header.frame_id)
                    source = by_frame.setdefault(frame_id, _Source(topic, frame_id, [], [], []))
                    known[content] = source, len(source.messages)
                    source.messages.append(info)
        if found := known[content]:
            found[0].numbers.append(number)
            found[0].places.append(found[1])
    return list(by_frame.values())


def _models(source: _Source, first_size: tuple[int, int]) -> list[Intrinsics]:
    """Returns the intrinsics of each distinct camera_info message. The size of the camera's first
    image shows whether binning and ROI are already applied, but only for messages with the same
    size, binning and ROI as the first message."""
    first, *later = source.messages
    models = [Intrinsics.of_message(first, first_size)]
    models += [
        Intrinsics.of_message(info, first_size if _layout(info) == _layout(first) else None)
        for info in later
    ]
    return list(filter(None, models))


def _layout(info: Any) -> tuple[object, ...]:
    return info.width, info.height, info.binning_x, info.binning_y, info.roi


def _has_two_publishers(source: _Source, images: Topic) -> bool:
    """Says whether two publishers alternate on a camera_info topic. One camera that switches
    between two settings would still send one message for each image."""
    changes = np.count_nonzero(np.diff(source.places))
    returns = changes - (len(source.messages) - 1)
    return bool(returns > _MOST_RETURNS and len(source.places) != len(images))


def _places_in_time(source: _Source, images: Topic) -> Times:
    """Returns the index of the distinct camera_info that applies to each image. A message applies
    from slightly before its stamp, since some drivers stamp it just after its image."""
    places, info = np.array(source.places), source.topic
    if len(source.messages) == 1:
        return np.zeros(len(images), int)
    own_ns = clocks.as_times(info.timing.stamps_ns)[source.numbers]
    image_ns = images.timing.stamps_ns
    is_one_clock = abs(clocks.offset_ns(info.timing, images.timing)) < SAME_CLOCK_NS
    if not is_one_clock or (np.diff(own_ns) <= 0).any():
        own_ns, image_ns = info.arrival_ns[source.numbers], images.arrival_ns
    early_ns = np.minimum(np.diff(own_ns), clocks.period_ns(image_ns) or 0) // 2
    return places[np.searchsorted(own_ns[1:] - early_ns, image_ns, "right")]


def _nearness(image_topic: str, info_topic: str) -> int:
    """Returns 2 if a camera_info topic is nested under the image topic's name, 1 if both are in the
    same namespace, and otherwise 0."""
    base, folder = _VIDEO.sub("", uncompressed(image_topic)), info_topic.rpartition("/")[0]
    return 2 if folder == base else int(folder == base.rpartition("/")[0])


def _words(topic: str) -> set[str]:
    return set(re.findall("[a-z]+|[0-9]+", topic.lower())) - _COMMON_WORDS
