"""Reads the OpenDRIVE map of a bag or an unpacked folder."""

from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING

from carla_sync.dataset.sources.bag_frames import BagFrames
from carla_sync.dataset.sources.frames import AlignedFrames
from carla_sync.dataset.transforms.buffer import TransformBuffer
from carla_sync.errors import BadInputError
from carla_sync.messages import cdr, ros_bridge, topics

if TYPE_CHECKING:
    from carla_sync.maps.vector_map import VectorMap

# An unpacked folder keeps its map in this file.
FILE_NAME = "map.xodr"


def opendrive_of(frames: AlignedFrames) -> str | None:
    """Returns the source's OpenDRIVE text, or None if it has none."""
    if not isinstance(frames, BagFrames):
        path = frames.path / FILE_NAME
        try:
            return path.read_bytes().decode("utf-8-sig") if path.exists() else None
        except (OSError, UnicodeError):
            raise BadInputError(
                f"Cannot read {path} as text; restore it, or move it away."
            ) from None
    texts = set()
    for name, topic in frames.bag.topics.items():
        # A namespace may come before the name, and each file of a split bag repeats the message.
        is_info = topic.type == ros_bridge.WORLD_INFO
        if is_info or (topic.type == cdr.STRING and name.endswith(topics.MAP)):
            try:
                messages = (payload.message() for payload in frames.bag.messages(name))
                texts |= {one.opendrive if is_info else one.data for one in messages} - {""}
            except cdr.DecodeError as error:
                raise BadInputError(f"Cannot decode the map on {name}: {error}.") from None
    if len(texts) > 1:
        raise BadInputError(
            f"The bag holds {len(texts)} different maps; record each town in a bag of its own."
        )
    return next(iter(texts), None) or None


def road_map_of(frames: AlignedFrames, tree: TransformBuffer) -> "VectorMap | None":
    """Returns the map in the world frame of `tree`'s poses, or None if the source has no map.
    Sources with the same OpenDRIVE share one object. Raises BadInputError if it cannot be used."""
    if not (text := opendrive_of(frames)):
        return None
    if not tree.track or tree.track.parent != topics.MAP_FRAME:
        raise BadInputError(
            f"The OpenDRIVE map is in the frame {topics.MAP_FRAME}, and the vehicle's poses are "
            "not; record its odometry or /tf in that frame."
        )
    return _read(text)


@lru_cache(maxsize=16)
def _read(text: str) -> "VectorMap":
    # Only a source with a map waits for these imports.
    from carla_sync.maps.opendrive import read_opendrive
    from carla_sync.simulation.builtin.roads import is_builtin_street

    found = read_opendrive(text)
    if not is_builtin_street(text):
        return found
    from carla_sync.simulation.builtin.street_map import street_features

    signalled = [
        f for f in found.features if f.layer in ("ped_crossing", "stop_line", "traffic_light")
    ]
    return replace(found, features=[*street_features(), *signalled])
