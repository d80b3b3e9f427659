"""3D boxes in the map, and 2D boxes around what a camera really sees of them."""

import numpy as np

from carla_sync.geometry.boxes import corners, pixel_windows, points_inside, ray_spans
from carla_sync.geometry.camera_model import Pinhole
from carla_sync.geometry.transforms import Array, inverse, quaternion_xyzw
from carla_sync.messages.boxes import Box2D, Box3D
from carla_sync.messages.motion import Placement
from carla_sync.rig.labels import BOX_CLASSES
from carla_sync.simulation.decoding import pixels
from carla_sync.simulation.decoding.objects import Objects
from carla_sync.simulation.decoding.step import Step

LEAST_REACH_M = 200.0
_DEPTH_SLACK_M = 0.02
# The road runs through the floor of a box, and is no part of the object.
_FLOOR_M = 0.03


def nearby_objects(step: Step) -> Objects:
    """Everything but the ego within 200 m, or within the longest sensor's range."""
    ranges_m = (sensor.attributes.get("range", 0) for sensor in step.context.rig.sensors)
    objects = step.objects
    offsets = objects.world_from_box[:, :3, 3] - step.world_from_ego[:3, 3]
    near = np.linalg.norm(offsets, axis=1) <= max(LEAST_REACH_M, *ranges_m)
    return objects.where(near & (objects.ids != step.context.world.ego_id))


def boxes_3d(step: Step) -> list[Box3D]:
    objects = nearby_objects(step)
    if not objects.tags:
        return []
    counts: list[int | None] = [None] * len(objects.tags)
    if step.sweep is not None:
        world_from_lidar, points = step.sweep
        lidar_from_box = inverse(world_from_lidar) @ objects.world_from_box
        counts = [
            len(found) for found in points_inside(lidar_from_box, objects.half_size_m, points)
        ]
    return [
        Box3D(object_id, BOX_CLASSES[tag], Placement(xyz, xyzw), size_m, velocity_m_s, count)
        for object_id, tag, xyz, xyzw, size_m, velocity_m_s, count in zip(
            objects.ids.tolist(),
            objects.tags,
            objects.world_from_box[:, :3, 3].tolist(),
            quaternion_xyzw(objects.world_from_box).tolist(),
            (2 * objects.half_size_m).tolist(),
            objects.velocity_m_s.tolist(),
            counts,
            strict=True,
        )
    ]


def visible_boxes(
    objects: Objects, camera: Pinhole, world_from_optical: Array, depth_bgra: Array
) -> list[Box2D]:
    """A pixel shows an object if its depth puts it inside the object's box. Depth serves on every
    release and for parked cars, where instance ids do not."""
    optical_from_box = inverse(world_from_optical) @ objects.world_from_box
    windows = pixel_windows(camera, corners(optical_from_box, objects.half_size_m))
    slopes_x, slopes_y = camera.ray_slopes()
    boxes = []
    for index, (rows, columns) in windows.items():
        box_from_optical = inverse(optical_from_box[index]).astype(np.float32)
        right, down, forward, origin = box_from_optical[:3].T[..., None, None]
        rays = right * slopes_x[columns] + (down * slopes_y[rows, None] + forward)
        half_size_m = objects.half_size_m[index]
        enter, leave = ray_spans(origin.ravel(), rays, half_size_m)
        depth = pixels.depth_m(depth_bgra[rows, columns])
        crosses = enter <= leave
        hidden = crosses & (depth < enter - _DEPTH_SLACK_M)
        seen = crosses & ~hidden & (depth <= leave + _DEPTH_SLACK_M)
        seen &= origin[2] + depth * rays[2] > _FLOOR_M - half_size_m[2]
        if not seen.any():
            continue
        top, bottom = np.flatnonzero(seen.any(axis=1))[[0, -1]] + rows.start
        left, right_edge = np.flatnonzero(seen.any(axis=0))[[0, -1]] + columns.start
        boxes.append(
            Box2D(
                int(objects.ids[index]),
                BOX_CLASSES[objects.tags[index]],
                centre_px=((left + right_edge) / 2, (top + bottom) / 2),
                size_px=(right_edge - left + 1, bottom - top + 1),
                visibility=seen.sum() / (seen.sum() + hidden.sum()),
            )
        )
    return boxes
