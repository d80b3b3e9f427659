"""Converts CARLA's BGRA camera buffers to colours, depths, semantic tags and object ids."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from typing import Any

import cv2
import numpy as np

from carla_sync.errors import CarlaSyncError, Note
from carla_sync.geometry.camera_model import BODY_FROM_OPTICAL
from carla_sync.geometry.transforms import Array
from carla_sync.messages import cdr, topics
from carla_sync.messages.boxes import encode_boxes_2d
from carla_sync.messages.cdr import Message
from carla_sync.messages.images import encode_calibration
from carla_sync.recording.plan import PlannedTopic
from carla_sync.rig.attributes import ATTRIBUTES, SensorType
from carla_sync.rig.labels import FIRST_PARKED_ID, FIRST_SCENERY_ID, tag_names
from carla_sync.rig.lens import camera_model_of, rendered_pinhole, rendered_view
from carla_sync.rig.model import Rig, Sensor
from carla_sync.rig.releases import traits_of
from carla_sync.simulation.distortion import Distorter
from carla_sync.simulation.ground_truth import Objects, link_instances, visible_boxes
from carla_sync.simulation.protocol import DEPTH_FAR_M, DEPTH_STEPS, SensorRequest
from carla_sync.simulation.sensors.base import (
    BOXES_BYTES,
    NOT_DELIVERED,
    Decoded,
    LeftOut,
    Prediction,
    SensorModel,
    Step,
    planned_topic,
)
from carla_sync.simulation.sensors.encoders import Link, optical_link

_LENS_DISTORTION = ("lens_circle_multiplier", "lens_k", "lens_kcube")
# Several passes over this many rows stay in the cache.
_BAND_ROWS = 96
_RIDDEN = ("Bicycle", "Motorcycle")


class Camera(SensorModel):
    topic_of = staticmethod(topics.Ego.image)
    distorted = staticmethod(Distorter.labels)
    # A depth camera of the same view, where one is needed.
    _depth: SensorRequest | None = None

    def __init__(self, sensor: Sensor, rig: Rig) -> None:
        super().__init__(sensor, rig)
        self._mount_frame = self.frame_id
        _, self.frame_id, _ = self.static_links()[-1]
        self._lens, self._rendered = camera_model_of(sensor), rendered_pinhole(sensor)
        self._distorter = Distorter(self._lens, self._rendered) if sensor.distortion else None
        self._info_topic = self.parent.camera_info(sensor.id)
        self._last_image_s: Fraction | None = None

    def request(self) -> SensorRequest:
        request = super().request()
        return replace(request, attributes={**request.attributes, **rendered_view(self.sensor)})

    def auxiliary_requests(self) -> list[SensorRequest]:
        return [self._depth] if self._depth else []

    def planned_topics(self) -> list[PlannedTopic]:
        info = planned_topic(self.rig, self._info_topic, cdr.CAMERA_INFO, self.sensor.rate_hz)
        return [*super().planned_topics(), info]

    def payload_bytes(self) -> int:
        return self._lens.width * self._lens.height * self.encoder.item_bytes

    def static_links(self) -> list[Link]:
        # A frame that the rig names is the one in the images' headers, and so is optical.
        camera_links = optical_link if self.sensor.frame_id else self.interface.camera_links
        return camera_links(self.parent.name, self._mount_frame, self.parent_from_sensor)

    def predicted(self) -> Prediction:
        return Prediction(focal_length_px=round(self._lens.focal_px, 2))

    def warnings(self) -> Iterator[Note]:
        sensor, known = self.sensor, ATTRIBUTES[self.sensor.type]
        if any(sensor.attributes[name] != known[name].default for name in _LENS_DISTORTION):
            yield Note(
                "lens_distortion",
                f"{sensor.id} has lens distortion, which camera_info and boxes cannot describe; "
                "use the sensor's distortion key in place of the lens attributes.",
            )

    @classmethod
    def from_client(cls, data: Any) -> Array:
        return np.frombuffer(data.raw_data, np.uint8).reshape(data.height, data.width, 4)

    def take(self, step: Step) -> tuple[int, Any]:
        if not self.sensor.paces_itself:
            return super().take(step)
        bgra = step.tick.measure(self.sensor.id)
        if bgra is None:
            return 0, None
        # CARLA's timer can slip by a tick. Only whole periods beyond that are missing images.
        since_s = step.elapsed_s - (self._last_image_s or step.elapsed_s)
        self._last_image_s = step.elapsed_s
        return max(1, int((since_s - step.length_s) * self.rate_hz + Fraction(1, 2))), bgra

    def encode(self, step: Step, raw: Array) -> Iterator[Decoded]:
        if raw.shape[:2] != (self._rendered.height, self._rendered.width):
            raise CarlaSyncError(
                f"{self.sensor.id} sent a {raw.shape[1]}x{raw.shape[0]} image, not "
                f"{self._rendered.width}x{self._rendered.height}; try a size that the GPU supports."
            )
        pixels = self.pixels(step, raw)
        if self._distorter:
            pixels = self.distorted(self._distorter, pixels)
        yield self.message(step, pixels)
        yield Message(self._info_topic, step.stamp_ns, cdr.with_stamp(self._info, step.stamp_ns))

    @abstractmethod
    def pixels(self, step: Step, bgra: Array, /) -> Array: ...

    @cached_property
    def _info(self) -> bytes:
        lens = self._lens
        matrices = (lens.k, np.eye(3), np.column_stack([lens.k, np.zeros(3)]))
        size = (lens.width, lens.height)
        return encode_calibration(0, self.frame_id, size, (lens.model, lens.d), matrices)

    def _world_from_optical(self, step: Step) -> Array:
        return self.world_from_sensor(step) @ BODY_FROM_OPTICAL


class RgbCamera(Camera):
    """Publishes colour images and 2D boxes. A depth camera with the same view shows what is
    occluded."""

    distorted = staticmethod(Distorter.colours)

    def __init__(self, sensor: Sensor, rig: Rig) -> None:
        super().__init__(sensor, rig)
        self._boxes_topic = self.parent.boxes(sensor.id)
        self._depth = _depth_camera_beside(sensor, rig) if rig.recording.boxes == "all" else None

    def planned_topics(self) -> list[PlannedTopic]:
        image, info = super().planned_topics()
        image.may_be_colour = True
        boxes = planned_topic(self.rig, self._boxes_topic, cdr.BOXES_2D, image.rate_hz, BOXES_BYTES)
        return [image, info, boxes] if self._depth else [image, info]

    def pixels(self, _step: Step, bgra: Array, /) -> Array:
        return bgra

    def encode(self, step: Step, raw: Array) -> Iterator[Decoded]:
        yield from super().encode(step, raw)
        if self._depth:
            yield self._boxes(step, step.tick.measure(self._depth.id))

    def _boxes(self, step: Step, depth_bgra: Array | None) -> Decoded:
        if depth_bgra is None:
            return LeftOut(self._boxes_topic, NOT_DELIVERED)
        boxes = visible_boxes(
            step.objects_near_fixed_sensors if self.sensor.is_fixed else step.nearby_objects,
            self._rendered,
            self._world_from_optical(step),
            lambda at: depth_m(depth_bgra[at]),
            self._distorter,
        )
        data = encode_boxes_2d(step.stamp_ns, self.frame_id, boxes)
        return Message(self._boxes_topic, step.stamp_ns, data)


class DepthCamera(Camera):
    distorted = staticmethod(Distorter.depth)

    def pixels(self, _step: Step, bgra: Array, /) -> Array:
        return depth_m(bgra)


class SemanticCamera(Camera):
    def pixels(self, _step: Step, bgra: Array, /) -> Array:
        return semantic_tags(bgra)


class InstanceCamera(Camera):
    def __init__(self, sensor: Sensor, rig: Rig) -> None:
        super().__init__(sensor, rig)
        self._depth = _depth_camera_beside(sensor, rig) if rig.recording.boxes != "none" else None

    def pixels(self, step: Step, bgra: Array, /) -> Array:
        release = step.world.release
        actors = step.objects if traits_of(release).draws_actor_ids else None
        ids = object_ids(bgra, tag_names(release), actors)
        if self._depth and (depth_bgra := step.tick.measure(self._depth.id)) is not None:
            view = (self._rendered, self._world_from_optical(step))
            link_instances(
                ids, tag_names(release), step.objects, *view, lambda at: depth_m(depth_bgra[at])
            )
        return ids


def _depth_camera_beside(sensor: Sensor, rig: Rig) -> SensorRequest:
    """Returns the request for a depth camera with this camera's view. Cameras with one view share
    it, and it is the rig's own depth camera if there is one."""

    def view(camera: Sensor) -> tuple[object, ...]:
        names = ATTRIBUTES[SensorType.DEPTH].keys() - {"sensor_tick"}
        lens = {name: camera.attributes[name] for name in names}
        # A camera that can be moved shares with none, since the others would stay behind.
        parent = (camera.attach_to, camera.id if rig.is_movable(camera) else None)
        return parent, camera.mount, camera.distortion, lens

    alike = [other for other in rig.sensors if other.type.is_camera and view(other) == view(sensor)]
    # Two timers could slip on different ticks.
    own = (c.id for c in alike if c.type is SensorType.DEPTH and not c.paces_itself)
    attributes = {name: sensor.attributes[name] for name in ATTRIBUTES[SensorType.DEPTH]}
    attributes |= rendered_view(sensor) | {"sensor_tick": 0.0}
    depth_id = next(own, f"{alike[0].id}.depth")
    return SensorRequest(depth_id, SensorType.DEPTH, sensor.mount, attributes, sensor.is_fixed)


def _packed_rgb(bgra: Array) -> Array:
    """Returns R + 256 G + 65536 B for each pixel."""
    packed = cv2.cvtColor(bgra, cv2.COLOR_BGRA2RGBA).view("<i4")[..., 0]
    packed &= 0xFFFFFF
    return packed


def depth_m(bgra: Array) -> Array:
    """Decodes CARLA's depth image to metres along the optical axis. The sky is at 1000 m."""
    metres = np.empty(bgra.shape[:2], np.float32)
    for top in range(0, len(bgra), _BAND_ROWS):
        band = slice(top, top + _BAND_ROWS)
        steps = _packed_rgb(bgra[band])
        np.multiply(steps, DEPTH_FAR_M / DEPTH_STEPS, out=metres[band], dtype=np.float32)
    return metres


def semantic_tags(bgra: Array) -> Array:
    # Each word from the first red byte on starts with a tag. A cast is thrice as fast as a stride.
    flat, tags = bgra.reshape(-1), np.empty(bgra.shape[:2], np.uint8)
    tags.reshape(-1)[:-1], tags[-1, -1] = np.ascontiguousarray(flat)[2:-2].view("<u4"), flat[-2]
    return tags


def object_ids(bgra: Array, tag_names: Sequence[str], actors: Objects | None) -> Array:
    """Decodes CARLA's instance segmentation image to an id for each pixel. A vehicle's or walker's
    pixels get its actor id, any other instance gets an id made from its semantic tag and its
    instance number, and the rest get 0. `actors` is None on releases that do not draw actors'
    ids."""
    packed = _packed_rgb(bgra)
    tags, drawn = packed & 0xFF, packed >> 8
    ids = np.where(drawn > 0, FIRST_SCENERY_ID + (tags << 16) + drawn, 0).astype(np.int32)
    if actors is None:
        return ids
    # Ids are drawn with 16 bits, which scenery can share with an actor, so the tag must agree.
    known = {
        FIRST_SCENERY_ID + (tag_names.index(name) << 16) + (actor_id & 0xFFFF): actor_id
        for actor_id, tag in zip(actors.ids.tolist(), actors.tags.tolist(), strict=True)
        for name in ((tag, "Rider") if tag in _RIDDEN else (tag,))
        if actor_id < FIRST_PARKED_ID
    }
    keys, actor_ids = np.array(sorted(known.items())).T
    candidates = (ids >= keys[0]) & (ids <= keys[-1])
    found = ids[candidates]
    index = np.searchsorted(keys, found)
    ids[candidates] = np.where(keys[index] == found, actor_ids[index], found)
    return ids
