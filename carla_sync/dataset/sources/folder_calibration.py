"""Finds which file in a folder's `calibration` holds the intrinsics of each image."""

from bisect import bisect_right
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from carla_sync.dataset.cameras.intrinsics import Intrinsics
from carla_sync.dataset.cameras.rectification import looks_rectified
from carla_sync.dataset.catalogue import Role, Stream
from carla_sync.dataset.formats.file_formats import (
    CALIBRATION,
    files_in,
    in_name_order,
    load_image,
    name_of,
)
from carla_sync.dataset.formats.intrinsics_files import (
    INTRINSICS_SUFFIXES,
    is_multi_camera_file,
    mentions_intrinsics,
    read_intrinsics,
)
from carla_sync.errors import BadInputError
from carla_sync.geometry.transforms import Array

# By frame name.
Files = Mapping[str, Path]


class FolderCalibration:
    """Finds and reads the intrinsics files of a folder's cameras."""

    def __init__(self, folder: Path, images: Mapping[str, Files], *, is_by_hand: bool) -> None:
        """Lists the calibration files. `images` holds each camera's image files."""
        self._images = dict(images)
        self._named, self._unknown = files_in(folder / CALIBRATION, INTRINSICS_SUFFIXES)
        # In a folder made by hand, a file may be named after no camera.
        self._spare = [p for name, p in self._named.items() if is_by_hand and name not in images]
        self._used: set[Path] = set()
        # By camera, the files that hold from a frame on, and the names of those frames.
        self._later: dict[str, tuple[list[Path], list[str]]] = {}
        self._read: dict[Path, Intrinsics] = {}
        for camera in images:
            later, skipped = files_in(folder / CALIBRATION / camera, INTRINSICS_SUFFIXES)
            self._later[camera] = list(later.values()), list(later)
            self._unknown += skipped

    @property
    def skipped(self) -> list[Path]:
        """Lists the files in `calibration` that no camera uses."""
        return [*self._unknown, *(path for path in self._spare if path not in self._used)]

    def first(self, camera: Stream) -> Stream:
        """Returns a copy of the camera's stream with the intrinsics of its first image, or the
        stream itself if the folder has no calibration file for it."""
        if not (path := self._file_of(camera.name)):
            return camera
        self._used.add(path)
        pixels = _pixels(next(iter(self._images[camera.name].values())), camera)
        info, verdict = _intrinsics(path, camera, pixels), camera.looks_rectified
        if verdict is None and camera.role is Role.COLOUR and pixels is not None:
            verdict = looks_rectified(info, pixels)
        return replace(camera, intrinsics=info, looks_rectified=verdict)

    def at(self, stream: Stream, file: Path) -> Stream:
        """Returns the stream with the intrinsics that apply to one image file."""
        paths, starts = self._later.get(stream.name, ([], []))
        if not (passed := bisect_right(starts, in_name_order(name_of(file)), key=in_name_order)):
            return stream
        if (path := paths[passed - 1]) not in self._read:
            image = self._images[stream.name].get(starts[passed - 1], file)
            self._read[path] = _intrinsics(path, stream, _pixels(image, stream))
        return replace(stream, intrinsics=self._read[path])

    def _file_of(self, camera: str) -> Path | None:
        if own := self._named.get(camera) or next(iter(self._later[camera][0]), None):
            return own
        if len(self._images) > 1:
            found = list(filter(is_multi_camera_file, self._spare))
        else:
            found = self._spare
            found = found if len(found) == 1 else list(filter(mentions_intrinsics, found))
        return found[0] if len(found) == 1 else None


def _pixels(file: Path, camera: Stream) -> Array | None:
    with suppress(BadInputError):  # raised again when a frame needs the file
        return load_image(file, camera.encoding)
    return None


def _intrinsics(path: Path, camera: Stream, pixels: Array | None) -> Intrinsics:
    size = None if pixels is None or pixels.ndim < 2 else (pixels.shape[1], pixels.shape[0])
    return read_intrinsics(path, camera.name, size)
