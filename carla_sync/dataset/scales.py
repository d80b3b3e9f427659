"""Chooses one scale for all of a sensor's values, where an export format has less range than the
sensor, as for 16-bit images that are saved in 8 bits."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import TypeVar

import cv2
import numpy as np

from carla_sync.dataset.cameras.image_display import as_bgr
from carla_sync.dataset.catalogue import Stream
from carla_sync.dataset.lidars.sweeps import INTENSITY_FIELDS, Sweep, first_field
from carla_sync.dataset.sources.frames import AlignedFrames
from carla_sync.errors import BadInputError, Note
from carla_sync.geometry.transforms import Array

# No driver counts this far, and one such value would scale all the others to zero.
_ABSURD_INTENSITY = np.float32(2**24)


@dataclass(frozen=True)
class ImageScale:
    """Scales images to 8 bits, so that `low` becomes 0 and `high` becomes 255 in every channel."""

    low: float = 0
    high: float = 255
    notes: tuple[Note, ...] = ()

    def as_bgr(self, image: Array) -> Array:
        if image.dtype == np.uint8:
            return as_bgr(image)
        levels = (_finite(image) - self.low) * (255 / (self.high - self.low or 1))
        return as_bgr(np.rint(levels).clip(0, 255).astype(np.uint8))


@dataclass(frozen=True)
class IntensityScale:
    """Scales LiDAR intensities to the range 0 to 1. Drivers count to 1, to 255 or beyond, or in
    decibels from below 0."""

    low: float = 0
    full: float = 1
    notes: tuple[Note, ...] = ()

    def shares(self, sweep: Sweep) -> Array:
        """Returns each point's intensity from 0 to 1, or zeros if the cloud has no intensity."""
        field = sweep.field(*INTENSITY_FIELDS)
        if field is None:
            return np.zeros(len(sweep.xyz), np.float32)
        return ((_plausible(field) - self.low) / (self.full - self.low)).clip(0, 1)


_Scale = TypeVar("_Scale")


class Scales:
    """Finds and caches how each sensor's pixel values or LiDAR intensities are scaled in an export.
    One scale must suit all the bags, so `later` returns those that are still to be exported. It is
    called only if a scale depends on their values."""

    def __init__(self, later: Callable[[], Iterable[AlignedFrames]]) -> None:
        self._later = later
        self._images: dict[Hashable, ImageScale] = {}
        self._intensities: dict[Hashable, IntensityScale] = {}

    def image(self, frames: AlignedFrames, stream: Stream) -> ImageScale:
        return self._scale(frames, stream, self._images, _image_scale)

    def intensity(self, frames: AlignedFrames, stream: Stream) -> IntensityScale:
        return self._scale(frames, stream, self._intensities, _intensity_scale)

    def _scale(
        self,
        frames: AlignedFrames,
        stream: Stream,
        known: dict[Hashable, _Scale],
        measure: Callable[[Stream, Iterable[Array]], _Scale],
    ) -> _Scale:
        if (sensor := _sensor_of(frames, stream)) not in known:
            values = chain(_loaded(frames, stream), self._later_values(str(stream), sensor))
            known[sensor] = measure(stream, values)
        return known[sensor]

    def _later_values(self, topic: str, sensor: Hashable) -> Iterator[Array]:
        for frames in self._later():
            for stream in frames.streams.values():
                if str(stream) == topic and _sensor_of(frames, stream) == sensor:
                    yield from _loaded(frames, stream)


def _sensor_of(frames: AlignedFrames, stream: Stream) -> Hashable:
    """Returns a key that is equal for the same sensor in several bags. Another driver may use the
    same topic with another scale, and then has other fields or another frame."""
    first = next((values for values in _loaded(frames, stream) if values.size), np.zeros(0))
    return stream.topic, stream.frame_id, stream.is_simulated, first.dtype, first.shape[2:]


def _image_scale(stream: Stream, images: Iterable[Array]) -> ImageScale:
    """Chooses how to scale a camera's images to 8 bits, by reading them all unless they are 8-bit
    already. For colour, 0 stays 0, so that hues do not change. Grey is stretched from its lowest
    value to its highest, since a thermal camera uses little of its range."""
    low, high, is_colour = np.inf, -np.inf, False
    for image in images:
        if image.dtype == np.uint8:
            return ImageScale()
        is_colour = np.atleast_3d(image).shape[2] >= 3
        values = _finite(image[..., :3] if is_colour else image)
        least, most, *_ = cv2.minMaxLoc(values.reshape(len(values), -1))
        low, high = min(low, least), max(high, most)
    if low > high:
        return ImageScale()
    if is_colour or low == high:
        low, high = 0, _full_count(high)
    sentence = f"{stream.name}: values from {low:g} to {high:g} are scaled to 8 bits, linearly."
    return ImageScale(low, high, (Note("image-scale", sentence),))


def _intensity_scale(stream: Stream, clouds: Iterable[Array]) -> IntensityScale:
    """Finds a stream's intensity scale by reading all its clouds, unless the first cloud already
    shows the scale."""
    low = top = 0.0
    for cloud in clouds:
        if cloud.size:
            if (field := first_field(cloud.reshape(-1), INTENSITY_FIELDS)) is None:
                break
            values = _plausible(field)
            top = max(top, float(values.max()))
            # A single negative value is a driver's mark for no reading.
            if len(below := values[values < 0]) and np.ptp(below):
                low = min(low, float(np.floor(below.min())))
            if top and (stream.is_simulated or (field.dtype == np.uint8 and top > 1)):
                break
    if low == top:
        return IntensityScale()
    full = 1 if top <= 1 else 255 if top <= 255 else 2 ** int(top).bit_length()
    sentence = (
        f"{stream.name}: intensities from {low:g} to {full:g} are scaled to the output format's "
        "full range."
    )
    return IntensityScale(low, full, (Note("intensity-scale", sentence),))


def has_colour(frames: AlignedFrames, stream: Stream) -> bool:
    """Says whether a camera gives colour images. A compressed topic's format need not say so."""
    return any(np.atleast_3d(image).shape[2] >= 3 for image in islice(_loaded(frames, stream), 1))


def _loaded(frames: AlignedFrames, stream: Stream) -> Iterator[Array]:
    for capture in frames.captures(stream.name):
        with suppress(BadInputError):  # counted when a frame needs it
            yield capture.load()


def _full_count(top: float) -> float:
    """Returns the full-scale value for the largest pixel seen, such as 4095 for a 12-bit sensor."""
    return 1 if top <= 1 else 2 ** max(int(top).bit_length(), 8) - 1


def _finite(image: Array) -> Array:
    return np.nan_to_num(image.astype(np.float32), copy=False, posinf=0, neginf=0)


def _plausible(intensity: Array) -> Array:
    is_real = (intensity > -_ABSURD_INTENSITY) & (intensity < _ABSURD_INTENSITY)
    return np.where(is_real, intensity, 0).astype(np.float32)
