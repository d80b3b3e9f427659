"""Works out which image topics show the same camera, and which show no camera at all."""

from collections.abc import Mapping, Sequence

import cv2
import numpy as np

from carla_sync.dataset.cameras.camera_info import CameraHistory
from carla_sync.dataset.cameras.image_display import as_bgr
from carla_sync.dataset.sensors.recorded import Origins, RecordedTopic, is_incomplete
from carla_sync.dataset.streams import Origin, Role
from carla_sync.geometry.transforms import Array
from carla_sync.messages import cdr

# What image_transport's plugins add to a topic's name.
_TRANSPORTS = ("compressed", "compressedDepth", "zstd", "ffmpeg", "foxglove", "h264", "h265")
# Words for the form of an image, which do not say which camera took it.
_FORMS = (
    "image|img|raw|rect(ified)?|undist(ort(ed)?)?|colou?r|rgb|mono|gr[ae]y|debayer(ed)?|compressed"
    "|jpe?g|png|resized?|small|half|(down)?scaled|downsampled|throttled?|relay|republished"
)
_DEBUG = "debug|dbg|annotated|overlay|visuali[sz]ation|vi[sz]|rviz|rendered"
# A real camera may be named for what it is used for, so these need more evidence.
_RESULTS = r"detect\w*|track\w*|results?|markers?|features?|projected|map|bev|birdview|yolo\w*"
# The correlation of two thumbnails from which they show one exposure.
_ALIKE = 0.9
_THUMBNAIL_PX = (32, 24)
# The beams and columns of Ouster's LiDARs.
_BEAMS, _COLUMNS = (16, 32, 64, 128), (512, 1024, 2048, 4096)


def group_images(
    images: Sequence[RecordedTopic],
    clouds: Sequence[RecordedTopic],
    histories: Mapping[str, CameraHistory],
) -> Origins:
    """Finds the image topics that are not a camera's main topic, such as compressed copies and
    visualisations."""
    found: Origins = {}
    bases = {_base(image): image for image in sorted(images, key=_rank, reverse=True)}
    for image in bases.values():
        others = [other for other in bases.values() if other is not image]
        if (lidars := _lidars_behind(image, clouds)) is not None:
            found[image] = Origin.PANORAMA, lidars
        elif not _has_own_info(image, histories) and _is_visualisation(image, others):
            found[image] = Origin.VISUALISATION, []
    cameras: list[list[RecordedTopic]] = []
    for base, image in bases.items():
        transports = [other for other in images if _base(other) == base]
        if image in found:
            origin = Origin.COPY if found[image][0] is Origin.PANORAMA else found[image][0]
            found |= {other: (origin, [image]) for other in transports if other is not image}
            continue
        same = [camera for camera in cameras if any(_is_same_camera(image, o) for o in camera)]
        cameras = [camera for camera in cameras if camera not in same]
        cameras.append([*transports, *(topic for camera in same for topic in camera)])
    for camera in (camera for camera in cameras if len(camera) > 1):
        main = min(camera, key=lambda image: _rank_among(image, camera))
        found |= {image: (Origin.COPY, [main]) for image in camera if image is not main}
    return found


def _base(image: RecordedTopic) -> str:
    """Returns the topic's name without its image_transport suffix, such as `/compressed`."""
    folder, _, leaf = image.name.rpartition("/")
    is_transport = leaf in _TRANSPORTS and image.stream.type != cdr.IMAGE
    return folder if is_transport else image.name


def _rank(image: RecordedTopic) -> tuple[bool, bool]:
    """Returns a sort key for the raw and compressed topics of one camera. Topics whose encoding is
    known come first, and among those the raw one."""
    return not image.stream.encoding, image.stream.type != cdr.IMAGE


def _rank_among(image: RecordedTopic, camera: Sequence[RecordedTopic]) -> tuple[object, ...]:
    """Returns a sort key that puts first the best of one camera's topics. It prefers one that is
    calibrated, complete, large and raw."""
    stream, pixels = image.stream, image.first
    return (
        pixels is None,
        # Lossy compression turns depths and classes into something like a photo.
        stream.role is Role.COLOUR,
        stream.intrinsics is None,
        is_incomplete(image, [other for other in camera if other.first is not None] or camera),
        0 if pixels is None else -pixels.shape[0] * pixels.shape[1] * min(pixels.ndim, 3),
        stream.type != cdr.IMAGE,
        stream.is_rectified,
        not image.says("left|right"),
        len(image.name),
    )


def _has_own_info(image: RecordedTopic, histories: Mapping[str, CameraHistory]) -> bool:
    """Says whether an image topic has a camera_info in its namespace. That does not count if the
    last part of the topic's name marks it as a debug image."""
    sources = histories[image.name].sources if image.name in histories else ()
    folders = (topic.rpartition("/")[0] for topic, _ in sources)
    base = _base(image)
    in_leaf = {word for word in image.says(_DEBUG) if word in base.rpartition("/")[2].lower()}
    return not in_leaf and any(folder in (base, base.rpartition("/")[0]) for folder in folders)


def _lidars_behind(
    image: RecordedTopic, clouds: Sequence[RecordedTopic]
) -> list[RecordedTopic] | None:
    """Returns a list with the LiDAR whose panorama this image is, which is empty if that LiDAR was
    not recorded. Returns None for a camera's image."""
    if image.first is None or image.first.ndim != 2:
        return None
    height, width = image.first.shape
    if width < 4 * height:
        return None
    for cloud in image.nearest(clouds):
        is_same_grid = cloud.first is not None and cloud.first.shape == (height, width)
        is_same_frame = bool(image.frame_id) and image.frame_id == cloud.frame_id
        if is_same_grid or (is_same_frame and not image.stream.intrinsics):
            return [cloud]
    is_ouster = height in _BEAMS and width in _COLUMNS and not image.stream.intrinsics
    return image.nearest(clouds)[:1] if is_ouster else None


def _is_visualisation(image: RecordedTopic, others: Sequence[RecordedTopic]) -> bool:
    """Says whether a topic without its own camera_info is a visualisation. A bag's only image topic
    never is."""
    cameras = [other for other in others if not other.says(f"{_DEBUG}|{_RESULTS}")]
    if not cameras or image.stream.role is not Role.COLOUR:
        return bool(cameras and image.says(_DEBUG))
    is_borrowed = image.frame_id in ("", "map", "odom", *(other.frame_id for other in cameras))
    sizes = [other.stream.intrinsics.size for other in cameras if other.stream.intrinsics]
    is_unlike = bool(sizes) and not image.stream.intrinsics and not image.says(r"\w*cam(era)?")
    if image.says(_DEBUG) or ((is_borrowed or is_unlike) and image.says(_RESULTS)):
        return True
    # A stereo camera may also send its two images side by side.
    shape = None if image.first is None or image.stream.intrinsics else image.first.shape[:2]
    return bool(image.says("stereo")) and any(shape == (h, 2 * w) for w, h in sizes)


def _is_same_camera(one: RecordedTopic, other: RecordedTopic) -> bool:
    """Says whether two topics show the same camera. Sharing a tf frame is not enough, since a
    stereo pair shares one, and so do cameras whose drivers were left at their default."""
    if one.frame_id != other.frame_id or one.stream.role is not other.stream.role:
        return False
    lenses = one.stream.intrinsics, other.stream.intrinsics
    if lenses[0] and lenses[1] and abs(lenses[0].baseline_m - lenses[1].baseline_m).max() > 1e-3:
        return False
    if one.is_named_apart_from(other) or "right" in one.words ^ other.words:
        return False
    pair = one.with_same_stamp(other)
    likeness = _likeness(*pair) if pair else None
    differing = one.words ^ other.words
    if not differing or differing - one.says(_FORMS) - other.says(_FORMS):
        return likeness is not None and likeness > _ALIKE
    # Rectifying a wide lens moves much of the picture, but then both have one calibration.
    has_same_intrinsics = bool(lenses[0] and lenses[1] and lenses[0].numbers == lenses[1].numbers)
    return has_same_intrinsics or likeness is None or likeness > _ALIKE / 2


def _likeness(one: Array, other: Array) -> float | None:
    """Returns the correlation of two images' thumbnails, or None if either is blank."""
    small = [
        cv2.resize(as_bgr(pixels), _THUMBNAIL_PX, interpolation=cv2.INTER_AREA).mean(axis=2).ravel()
        for pixels in (one, other)
    ]
    return float(np.corrcoef(small)[0, 1]) if all(np.ptp(grey) > 0 for grey in small) else None
