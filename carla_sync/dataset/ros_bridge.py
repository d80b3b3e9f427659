"""Makes ground truth from the topics of CARLA's ros-bridge, which lists actors, not boxes."""

from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from carla_sync.dataset.cameras.model import share_a_view
from carla_sync.dataset.catalogue import Catalogue, Role, Stream
from carla_sync.dataset.transforms.buffer import TransformBuffer
from carla_sync.geometry.camera_model import Pinhole
from carla_sync.geometry.trajectories import NoPose
from carla_sync.geometry.transforms import Array, from_quaternion, inverse
from carla_sync.messages import cdr, ros_bridge
from carla_sync.messages.boxes import Box2D, Box3D
from carla_sync.messages.cdr import DecodeError, Payload
from carla_sync.messages.images import decode_image
from carla_sync.messages.motion import Placement
from carla_sync.rig.labels import BOX_CLASSES
from carla_sync.simulation import ground_truth
from carla_sync.simulation.carla import conversions

# This maps an Object message's classification to CARLA's tag.
_TAGS = {4: "Pedestrians", 5: "Bicycle", 7: "Truck", 8: "Motorcycle"}
_TAG_BY_CLASS = {name: tag for tag, name in BOX_CLASSES.items()}
# Among CARLA's vehicles, these sizes tell the kinds apart.
_WIDEST_CYCLE_M, _LONGEST_BICYCLE_M, _HIGHEST_CAR_M, _LONGEST_TRUCK_M = 1.2, 1.9, 2.3, 9.0
# A sensor's frame can be this far above the vehicle that carries it.
_HIGHEST_MOUNT_M = 3.0


class BridgeObjects:
    """Converts ros-bridge's ObjectArray messages to the boxes that carla_sync would record."""

    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue, self._bag = catalogue, catalogue.bag

    def boxes(self, payload: Payload, tree: TransformBuffer) -> list[Box3D]:
        """Lists the boxes around the ego vehicle, without its own. Raises DecodeError."""
        message = payload.message()
        boxes = [self._box(one) for one in message.objects]
        try:
            own_m = tree.world_from(tree.ego, cdr.stamp_ns_of(message.header))[0, :3, 3]
        except NoPose:  # then the job can place nothing at this time
            return boxes
        return [
            box
            for box in boxes
            if np.linalg.norm(box.centre.xyz - own_m) <= ground_truth.LEAST_REACH_M
            and not _is_hidden(box, own_m)
            and (tree.is_fixed or not _carries(box, own_m))
        ]

    def depth_beside(self, camera: Stream, tree: TransformBuffer, time_ns: int) -> Stream | None:
        """Finds the depth camera that has this camera's view, and so shows which objects are
        occluded."""
        depths = self._catalogue.of_role(Role.DEPTH) if camera.role is Role.COLOUR else []
        return next((d for d in depths if share_a_view(camera, d, tree, time_ns)), None)

    def seen_in(
        self, depth: Stream, stamp_ns: int, boxes: list[Box3D], tree: TransformBuffer
    ) -> list[Box2D] | None:
        """Returns a 2D box around each object's visible pixels in the depth image of this stamp, or
        None if there is no such image."""
        numbers = np.flatnonzero(
            np.asarray(self._bag.topics[depth.topic].timing.stamps_ns) == stamp_ns
        )
        if not len(numbers) or not depth.intrinsics:
            return None
        if not boxes:
            return []
        depth_m = decode_image(self._bag.read(depth.topic, int(numbers[0]))).pixels()
        (height, width), focal_px = depth_m.shape, depth.intrinsics.k[0, 0]
        # ros-bridge's camera_info has the principal point half a pixel off.
        camera = Pinhole(width, height, focal_px, focal_px, (width - 1) / 2, (height - 1) / 2)
        objects = ground_truth.Objects(
            np.array([box.id for box in boxes]),
            np.array([_TAG_BY_CLASS[box.class_name] for box in boxes]),
            np.array([from_quaternion(box.centre.xyzw, box.centre.xyz) for box in boxes]),
            np.array([box.size_m for box in boxes]) / 2,
            np.array([box.velocity_m_s for box in boxes]),
            np.zeros(len(boxes), bool),
        )
        world_from_optical = tree.world_from(depth.frame_id, stamp_ns)[0]
        return ground_truth.visible_boxes(objects, camera, world_from_optical, depth_m.__getitem__)

    def _box(self, found: Any) -> Box3D:
        """Converts an Object message to a box. Its pose is the actor's origin, which is the middle
        of a walker but the floor of a vehicle."""
        if len(found.shape.dimensions) != 3:
            raise DecodeError("an object's shape is not a box")
        place, turn, velocity = found.pose.position, found.pose.orientation, found.twist.linear
        xyzw = turn.x, turn.y, turn.z, turn.w
        if not 0 < np.linalg.norm(xyzw) < np.inf:
            raise DecodeError("an object has no orientation")
        tag = _TAGS.get(found.classification) or self._vehicle_tag(
            found.id, *found.shape.dimensions
        )
        half_m = ground_truth.repaired_extent_m(tag, found.shape.dimensions / 2)
        centre_m = np.array([place.x, place.y, place.z])
        if tag == "Pedestrians":
            half_m = conversions.walker_extent_m(half_m)
        else:
            centre_m += from_quaternion(xyzw, centre_m)[:3, 2] * half_m[2]
        return Box3D(
            found.id,
            BOX_CLASSES[tag],
            Placement(centre_m.tolist(), xyzw),
            [2 * metres for metres in half_m],
            (velocity.x, velocity.y, velocity.z),
            None,
        )

    def _vehicle_tag(self, actor_id: int, length_m: float, width_m: float, height_m: float) -> str:
        """Classifies a vehicle by its size and blueprint. ros-bridge calls every vehicle a car,
        because CARLA's own blueprints do not state their class."""
        if width_m < _WIDEST_CYCLE_M:
            name = self._blueprints.get(actor_id)
            is_bicycle = (
                name.endswith(conversions.BICYCLES) if name else length_m < _LONGEST_BICYCLE_M
            )
            return "Bicycle" if is_bicycle else "Motorcycle"
        if height_m > _HIGHEST_CAR_M:
            return "Bus" if length_m > _LONGEST_TRUCK_M else "Truck"
        return "Car"

    @cached_property
    def _blueprints(self) -> dict[int, str]:
        """Gives each actor's blueprint by its id, if the bag has the list of actors."""
        names: dict[int, str] = {}
        for topic in (t for t in self._bag.topics.values() if t.type == ros_bridge.ACTOR_LIST):
            last = b""
            for payload in self._bag.messages(topic.name):
                if last != (last := bytes(payload.data)):
                    with suppress(DecodeError):
                        names |= {actor.id: actor.type for actor in payload.message().actors}
        return names


def _is_hidden(box: Box3D, own_m: Array) -> bool:
    """Says whether an actor is far below the road, where ScenarioRunner keeps those not in use. No
    real road has a slope of 25%."""
    east_m, north_m, up_m = box.centre.xyz - own_m
    return bool(-up_m > max(conversions.UNDERGROUND_M, np.hypot(east_m, north_m) / 4))


def _carries(box: Box3D, place_m: Array) -> bool:
    local_m = (inverse(from_quaternion(box.centre.xyzw, box.centre.xyz)) @ [*place_m, 1])[:3]
    return bool((abs(local_m) <= np.add(np.divide(box.size_m, 2), (0, 0, _HIGHEST_MOUNT_M))).all())
