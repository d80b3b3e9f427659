"""What a camera's rays met, as CARLA's BGRA buffers."""

import cv2
import numpy as np

from carla_sync.geometry.transforms import Array
from carla_sync.rig.attributes import SensorType
from carla_sync.simulation.builtin import ground
from carla_sync.simulation.builtin.rays import SKY, Hits
from carla_sync.simulation.protocol import DEPTH_FAR_M, DEPTH_STEPS

_FACE_SHADES = (0.72, 0.88, 1.0)
_GLASS_BGR = (120, 95, 75)
_ZENITH_BGR, _HORIZON_BGR = (225, 165, 105), (245, 230, 215)
_STOREY_M = 3.2


def render(kind: SensorType, hits: Hits) -> Array:
    if kind is SensorType.RGB:
        return _as_bgra(_colours(hits))
    if kind is SensorType.DEPTH:
        steps = np.rint(hits.length * np.float32(DEPTH_STEPS / DEPTH_FAR_M))
        return _from_packed_rgb(np.minimum(steps, DEPTH_STEPS).astype(np.uint32))
    packed = hits.tags.astype(np.uint32)
    if kind is SensorType.INSTANCE:
        ids = [body.actor_id or index + 1 for index, body in enumerate(hits.world.bodies)]
        packed |= hits.by_body(np.array(ids, np.uint32) & 0xFFFF) << 8
    return _from_packed_rgb(packed)


def _as_bgra(packed: Array) -> Array:
    packed |= np.uint32(0xFF000000)
    return packed.view(np.uint8).reshape(*packed.shape, 4)


def _from_packed_rgb(packed: Array) -> Array:
    return cv2.cvtColor(_as_bgra(packed), cv2.COLOR_RGBA2BGRA)


def _packed(colours_bgr: Array) -> Array:
    return colours_bgr.astype(np.uint32) @ np.array([1, 1 << 8, 1 << 16], np.uint32)


def _colours(hits: Hits) -> Array:
    height = len(hits.surface)
    palette = _packed(np.array([_ZENITH_BGR, *ground.COLOURS_BGR]))
    sky = _packed(np.linspace(_ZENITH_BGR, _HORIZON_BGR, height))
    image = np.where(hits.surface == SKY, sky[:, None], palette.take(hits.surface, mode="clip"))
    for face in hits.faces():
        block = hits.world.blocks[face.block]
        if block.print_bgr:
            image[face.window][face.mask] = _packed(block.print_bgr(face.points_m))
            continue
        shades = _packed(np.array([*np.outer(_FACE_SHADES, block.colour_bgr), _GLASS_BGR]))
        shade = face.axis
        if block.tag == "Buildings":
            x_m, y_m, z_m = face.points_m
            across = np.where(face.axis == 0, y_m, x_m) / _STOREY_M
            up = (z_m + block.half_size_m[2]) / _STOREY_M - 0.55
            glass = (abs(across - np.rint(across)) < 0.22) & (abs(up - np.rint(up)) < 0.22)
            shade = np.where(glass, np.uint8(3), shade)
        image[face.window][face.mask] = shades.take(shade)
    return image
