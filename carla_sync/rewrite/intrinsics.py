"""Turns intrinsics files into new camera_info messages."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from carla_sync.dataset.cameras.intrinsics import Intrinsics, Size
from carla_sync.dataset.catalogue import Catalogue, Role, Stream, streams_named
from carla_sync.dataset.formats.intrinsics_files import is_multi_camera_file, read_intrinsics
from carla_sync.errors import BadInputError
from carla_sync.files.config import read_document
from carla_sync.messages import cdr
from carla_sync.messages.cdr import DecodeError
from carla_sync.messages.images import decode_image, encode_calibration
from carla_sync.messages.kinds import Kind
from carla_sync.messages.topics import camera_info_beside, uncompressed


class NewIntrinsics(NamedTuple):
    """Holds the new intrinsics of one camera, and the file that they came from."""

    path: Path
    camera: Stream
    intrinsics: Intrinsics

    def message(self, stamp_ns: int, frame_id: str) -> bytes:
        new = self.intrinsics
        distortion = new.distortion_model, new.d
        return encode_calibration(stamp_ns, frame_id, new.size, distortion, (new.k, new.r, new.p))

    def applied_to(self, data: bytes) -> bytes:
        header = cdr.deserialise(data, cdr.CAMERA_INFO).header
        return self.message(cdr.stamp_ns_of(header), header.frame_id)


def info_sources(catalogue: Catalogue, camera: Stream) -> list[tuple[str, str | None]]:
    """Returns the topic and `frame_id` of each source of a camera's camera_info. If it has no
    calibrated one, the result is the usual camera_info topic for its images, even if the bag lacks
    that topic, with None for any `frame_id`."""
    history = catalogue.cameras.get(camera.topic)
    if history and history.sources:
        return list(history.sources)
    beside = camera_info_beside(camera.topic)
    others = (s for s in catalogue.of_kind(Kind.IMAGE) if s.frame_id != camera.frame_id)
    is_shared = any(camera_info_beside(other.topic) == beside for other in others)
    return [(f"{uncompressed(camera.topic)}/camera_info" if is_shared else beside, None)]


def read_new_intrinsics(
    catalogue: Catalogue, paths: Sequence[Path]
) -> dict[tuple[str, str | None], NewIntrinsics]:
    """Reads intrinsics files, and returns them keyed by the topic and `frame_id` of the camera_info
    messages that each replaces."""
    lenses: dict[tuple[str, str | None], NewIntrinsics] = {}
    sizes = {}
    for camera in catalogue.of_kind(Kind.IMAGE) if paths else ():
        for number in range(len(catalogue.bag.topics[camera.topic])):
            with suppress(DecodeError):
                sizes[camera] = (
                    decode_image(catalogue.read(camera.topic, number)).pixels().shape[1::-1]
                )
                break
    for path in paths:
        found = _for_a_rig(path, sizes) if is_multi_camera_file(path) else _for_one(path, sizes)
        for lens in found:
            if (size := sizes[lens.camera]) != lens.intrinsics.size:
                raise BadInputError(
                    f"{path} is for {' x '.join(map(str, lens.intrinsics.size))}, but the images "
                    f"of {lens.camera} are {' x '.join(map(str, size))}; calibrate at this size."
                )
            for source in info_sources(catalogue, lens.camera):
                if lenses.setdefault(source, _with_stereo(lens)).path != path:
                    raise BadInputError(
                        f"{lenses[source].path} and {path} are both for {source[0]}; give one."
                    )
    return lenses


def _for_one(path: Path, sizes: dict[Stream, Size]) -> list[NewIntrinsics]:
    """Finds a file's camera from its camera_name or file name, or else from its image size."""
    stated = ""
    with suppress(BadInputError, AttributeError):  # OpenCV's files are not plain YAML
        stated = str(read_document(path).content.get("camera_name") or "")
    by_frame = [camera for camera in sizes if stated and camera.frame_id == stated]
    named = streams_named(sizes, stated) or by_frame or streams_named(sizes, path.stem)
    among = named or list(sizes)
    among = [camera for camera in among if camera.role is Role.COLOUR] or among
    lenses = [
        NewIntrinsics(path, camera, read_intrinsics(path, size=sizes[camera])) for camera in among
    ]
    lenses = [lens for lens in lenses if lens.intrinsics.size == sizes[lens.camera]] or lenses
    if len({uncompressed(lens.camera.topic) for lens in lenses}) != 1:
        raise BadInputError(
            f"Cannot tell which camera {path} is for; set its camera_name, or name the file, as "
            f"one of: {', '.join(camera.name for camera in sizes) or 'none, as the bag has none'}."
        )
    return lenses[:1]


def _for_a_rig(path: Path, sizes: dict[Stream, Size]) -> list[NewIntrinsics]:
    lenses, problems = [], []
    for camera, size in sizes.items():
        try:
            lenses.append(NewIntrinsics(path, camera, read_intrinsics(path, camera.name, size)))
        except BadInputError as error:
            problems.append(error)
    if not lenses:
        raise next(iter(problems), BadInputError(f"The bag has no camera that {path} is for."))
    cameras = {uncompressed(lens.camera.topic) for lens in lenses}
    # A file with one camera fits every name.
    is_single = len({lens.intrinsics.numbers for lens in lenses}) == 1 < len(cameras)
    return _for_one(path, sizes) if is_single else lenses


def _with_stereo(lens: NewIntrinsics) -> NewIntrinsics:
    """Returns the new intrinsics with the stereo rotation and baseline of the recorded camera_info,
    which a file from calibrating a single camera lacks."""
    old, new = lens.camera.intrinsics, lens.intrinsics
    if old is None or new.baseline_m.any() or not np.array_equal(new.r, np.eye(3)):
        return lens
    p = np.column_stack([new.p[:, :3], new.p[:, :3] @ old.baseline_m])
    return lens._replace(intrinsics=replace(new, r=old.r, p=p))
