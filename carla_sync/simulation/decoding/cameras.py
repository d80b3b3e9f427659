"""The four cameras."""

from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import numpy as np

from carla_sync.errors import CarlaSyncError
from carla_sync.geometry.camera_model import BODY_FROM_OPTICAL
from carla_sync.geometry.transforms import Array
from carla_sync.messages import topics
from carla_sync.messages.boxes import encode_boxes_2d
from carla_sync.messages.cdr import Message
from carla_sync.messages.images import encode_camera_info, encode_image
from carla_sync.rig.attributes import SensorType
from carla_sync.rig.labels import tag_names
from carla_sync.rig.model import Sensor
from carla_sync.simulation.decoding import pixels
from carla_sync.simulation.decoding.ground_truth import nearby_objects, visible_boxes
from carla_sync.simulation.decoding.step import (
    NOT_DELIVERED,
    Context,
    LeftOut,
    Output,
    SensorDecoder,
    Step,
)
from carla_sync.simulation.requests import occlusion_camera


class CameraDecoder(SensorDecoder):
    def __init__(self, sensor: Sensor, context: Context) -> None:
        super().__init__(sensor, [topics.image(sensor.id), topics.camera_info(sensor.id)])
        self._camera = sensor.pinhole
        self._frame_id = topics.optical_frame(sensor.id)
        self._class_by_tag = np.array(context.labels.class_by_tag, np.uint8)
        self._occlusion = occlusion_camera(context.rig, sensor)
        if self._occlusion:
            self.topics.append(topics.boxes(sensor.id))
        self._last_image_s: Fraction | None = None

    def take(self, step: Step) -> tuple[int, Any]:
        if not self.sensor.paces_itself:
            return super().take(step)
        bgra = step.measure(self.sensor.id)
        if bgra is None:
            return 0, None
        # CARLA's timer can slip by a tick. Only whole periods beyond that are missing images.
        since_s = step.elapsed_s - (self._last_image_s or step.elapsed_s)
        self._last_image_s = step.elapsed_s
        return max(1, int((since_s - step.length_s) * self.rate_hz + Fraction(1, 2))), bgra

    def encode(self, step: Step, raw: Array) -> Iterator[Output]:
        if raw.shape[:2] != (self._camera.height, self._camera.width):
            raise CarlaSyncError(
                f"{self.sensor.id} sent a {raw.shape[1]}x{raw.shape[0]} image, not the rig's "
                f"{self._camera.width}x{self._camera.height}; try a size that the GPU supports."
            )
        stamp_ns, frame_id = step.stamp_ns, self._frame_id
        image = encode_image(stamp_ns, frame_id, *self._convert(step, raw))
        yield Message(self.topics[0], stamp_ns, image)
        yield Message(
            self.topics[1], stamp_ns, encode_camera_info(stamp_ns, frame_id, self._camera)
        )
        if self._occlusion:
            yield self._boxes(step, step.measure(self._occlusion.id))

    def _convert(self, step: Step, bgra: Array) -> tuple[Array, str]:
        if self.sensor.type is SensorType.RGB:
            return pixels.colours_bgr(bgra), "bgr8"
        if self.sensor.type is SensorType.DEPTH:
            return pixels.depth_m(bgra), "32FC1"
        if self.sensor.type is SensorType.SEMANTIC:
            return pixels.class_ids(bgra, self._class_by_tag), "mono8"
        release = step.context.world.release
        actors = step.objects if (0, 9, 16) <= release < (0, 10, 0) else None
        return pixels.object_ids(bgra, tag_names(release), actors), "32SC1"

    def _boxes(self, step: Step, depth_bgra: Array | None) -> Output:
        if depth_bgra is None:
            return LeftOut(self.topics[2], NOT_DELIVERED)
        world_from_optical = step.world_from_ego @ self.ego_from_sensor @ BODY_FROM_OPTICAL
        boxes = visible_boxes(nearby_objects(step), self._camera, world_from_optical, depth_bgra)
        data = encode_boxes_2d(step.stamp_ns, self._frame_id, boxes)
        return Message(self.topics[2], step.stamp_ns, data)
