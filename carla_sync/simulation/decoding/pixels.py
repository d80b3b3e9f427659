"""CARLA's BGRA buffers to colours, metres, class ids and object ids."""

from collections.abc import Sequence

import cv2
import numpy as np

from carla_sync.geometry.transforms import Array
from carla_sync.simulation.decoding.objects import FIRST_PARKED_ID, FIRST_SCENERY_ID, Objects
from carla_sync.simulation.protocol import DEPTH_FAR_M, DEPTH_STEPS

# Several passes over this many rows stay in the cache.
_BAND_ROWS = 48
_RIDDEN = ("Bicycle", "Motorcycle")


def colours_bgr(bgra: Array) -> Array:
    return cv2.cvtColor(bgra, cv2.COLOR_BGRA2BGR)


def _packed_rgb(bgra: Array) -> Array:
    """R + 256 G + 65536 B of each pixel."""
    packed = cv2.cvtColor(bgra, cv2.COLOR_BGRA2RGBA).view("<i4")[..., 0]
    packed &= 0xFFFFFF
    return packed


def depth_m(bgra: Array) -> Array:
    """Distance along the optical axis. The sky is at 1000 m."""
    metres = np.empty(bgra.shape[:2], np.float32)
    for top in range(0, len(bgra), _BAND_ROWS):
        band = metres[top : top + _BAND_ROWS]
        band[:] = _packed_rgb(bgra[top : top + _BAND_ROWS])
        band *= np.float32(DEPTH_FAR_M / DEPTH_STEPS)
    return metres


def class_ids(bgra: Array, class_by_tag: Array) -> Array:
    return cv2.LUT(cv2.extractChannel(bgra, 2), class_by_tag)


def object_ids(bgra: Array, tag_names: Sequence[str], actors: Objects | None) -> Array:
    """An actor's own id where CARLA draws it, a scenery id that holds the tag elsewhere, and 0
    where there is no instance. `actors` is None on releases that do not draw actors' ids."""
    packed = _packed_rgb(bgra)
    tags, drawn = packed & 0xFF, packed >> 8
    ids = np.where(drawn > 0, FIRST_SCENERY_ID + (tags << 16) + drawn, 0).astype(np.int32)
    if actors is None:
        return ids
    # Ids are drawn with 16 bits, which scenery can share with an actor, so the tag must agree.
    known = {
        FIRST_SCENERY_ID + (tag_names.index(name) << 16) + (actor_id & 0xFFFF): actor_id
        for actor_id, tag in zip(actors.ids.tolist(), actors.tags, strict=True)
        for name in ((tag, "Rider") if tag in _RIDDEN else (tag,))
        if actor_id < FIRST_PARKED_ID
    }
    keys, actor_ids = np.array(sorted(known.items())).T
    candidates = (ids >= keys[0]) & (ids <= keys[-1])
    found = ids[candidates]
    index = np.searchsorted(keys, found)
    ids[candidates] = np.where(keys[index] == found, actor_ids[index], found)
    return ids
