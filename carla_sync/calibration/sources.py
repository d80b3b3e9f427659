"""Opens the one camera that is to be calibrated, alone or with a LiDAR."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from carla_sync.bags.bag import Bag
from carla_sync.dataset.bag_frames import BagFrames
from carla_sync.dataset.data_files import IMAGE_SUFFIXES, load_image
from carla_sync.dataset.folder_frames import FolderFrames, is_unpacked_folder
from carla_sync.dataset.frames import AlignedFrame, AlignedFrames, Capture, Stream
from carla_sync.dataset.selection import Matching, lidars
from carla_sync.dataset.source import source_warnings
from carla_sync.dataset.transform_buffer import TransformBuffer
from carla_sync.errors import BadInputError, CarlaSyncError
from carla_sync.messages.kinds import Kind

_SHOWS_NO_PRINT = re.compile("depth|semantic|instance", re.IGNORECASE)
_HOLDS = {"camera": "images", "lidar": "point clouds", "imu": "IMU readings"}


@contextmanager
def open_camera(
    path: Path, camera: str | None
) -> Iterator[tuple[list[AlignedFrame], Stream, list[str]]]:
    """The frames, the camera and the source's warnings. `path` may be a plain folder of images."""
    if is_unpacked_folder(path):
        frames = FolderFrames(path)
        stream = _stream(path, frames, Kind.IMAGE, camera)
        seen = [frame for frame in frames if stream.name in frame.captures]
        yield seen, stream, source_warnings(frames)
    elif files := _images_in(path):
        stream = Stream(camera or path.resolve().name, Kind.IMAGE)
        captures = (Capture(stream, None, file, partial(load_image, file)) for file in files)
        named = zip(files, captures, strict=True)
        yield [AlignedFrame(file.name, {stream.name: c}) for file, c in named], stream, []
    else:
        with Bag(path) as bag:
            in_bag = _matched(bag, [_camera_topic(bag, camera)])
            yield list(in_bag), in_bag.streams[in_bag.reference], source_warnings(in_bag)


@contextmanager
def open_pair(
    path: Path, camera: str | None, lidar: str | None
) -> Iterator[tuple[AlignedFrames, Stream, Stream]]:
    """The frames, the camera and the LiDAR."""
    frames: AlignedFrames
    if is_unpacked_folder(path):
        frames = FolderFrames(path)
        seeing = _stream(path, frames, Kind.IMAGE, camera)
        yield frames, seeing, _stream(path, frames, Kind.CLOUD, lidar)
    elif _images_in(path):
        raise BadInputError(
            f"{path} holds loose images; put them in {path / 'image'}, and clouds of the same "
            f"names in {path / 'pointcloud'}."
        )
    else:
        with Bag(path) as bag:
            clouds = {t.name: t.name for t in lidars(bag, bag.of_kind(Kind.CLOUD))}
            topics = [one_sensor(path, "lidar", clouds, lidar), _camera_topic(bag, camera)]
            frames = _matched(bag, topics)
            scanning, seeing = frames.streams.values()
            yield frames, seeing, scanning


def is_mounted(tree: TransformBuffer, sensor: Stream, lidar: Stream) -> bool:
    """Drivers that give two sensors one frame say nothing of where they are."""
    return sensor.frame_id != lidar.frame_id and tree.connects(sensor.frame_id, lidar.frame_id)


def _matched(bag: Bag, topics: Sequence[str]) -> BagFrames:
    try:
        return BagFrames(bag, Matching(reference=topics[0], topics=topics))
    except CarlaSyncError as error:
        # Its advice names the options of `unpack`.
        raise type(error)(
            f"{str(error).removesuffix('.')} (with `carla-sync unpack`, then calibrate its folder)."
        ) from None


def _images_in(path: Path) -> Sequence[Path]:
    files = sorted(path.glob("[!.]*")) if path.is_dir() else []
    if any(file.suffix in (".mcap", ".db3", ".zstd") for file in files):
        return []
    return [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]


def _camera_topic(bag: Bag, wanted: str | None) -> str:
    return one_sensor(bag.path, "camera", {t.name: t.name for t in bag.of_kind(Kind.IMAGE)}, wanted)


def _stream(path: Path, frames: AlignedFrames, kind: Kind, wanted: str | None) -> Stream:
    topics = {name: stream.topic for name, stream in frames.streams.items() if stream.kind is kind}
    return frames.streams[
        one_sensor(path, "camera" if kind is Kind.IMAGE else "lidar", topics, wanted)
    ]


def one_sensor(path: Path, option: str, topics: Mapping[str, str], wanted: str | None) -> str:
    """A sensor goes by its name, its topic, or a part of the topic such as its id."""
    if not topics:
        raise BadInputError(f"{path} has no {_HOLDS[option]}; give a source that has them.")
    if wanted is None:
        found = [name for name in topics if not _SHOWS_NO_PRINT.search(name)] or list(topics)
    else:
        bare = wanted.strip("/")
        found = [name for name, topic in topics.items() if bare in (name, topic.strip("/"))]
        found = found or [name for name, topic in topics.items() if f"/{bare}/" in f"/{topic}/"]
    if len(found) != 1:
        cause = f"more than one {option}" if found else f"no {option} {wanted}"
        raise BadInputError(
            f"{path} has {cause}; give --{option} with one of {', '.join(found or topics)}."
        )
    return found[0]
