"""Checks that z points up in the vehicle's frame and in the world, as every dataset assumes.

The road gives the direction. Indoors a ceiling or a wall looks just like it, and then gravity or
an upright camera says which plane is the floor.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from carla_sync.dataset.catalogue import Role
from carla_sync.dataset.checks.findings import Finding, error, warning
from carla_sync.dataset.checks.sensor import Sensor, samples
from carla_sync.dataset.ground_truth import GroundTruth
from carla_sync.dataset.lidars.planes import Plane, bounding_planes
from carla_sync.dataset.lidars.sweeps import time_ns_of
from carla_sync.dataset.sources.bag_frames import BagFrames
from carla_sync.dataset.transforms.buffer import AXES, TransformBuffer
from carla_sync.dataset.transforms.links import BODY_NAMES, WORLD_NAMES, stem
from carla_sync.errors import BadInputError, Option
from carla_sync.geometry.trajectories import NoPose
from carla_sync.geometry.transforms import Array, inverse, rigid, transform_points
from carla_sync.messages import motion
from carla_sync.messages.cdr import DecodeError

_DIRECTIONS = dict(zip(AXES, np.vstack([np.eye(3), -np.eye(3)]), strict=True))
_X, _Y, _Z = np.eye(3)
_SWEEPS, _READINGS, _POSES = 5, 30, 20
# The tilt that is left alone in a sensor's frame, and in one that is declared to be a vehicle's.
_LEVEL_DEG, _LEVEL_BODY_DEG = 5.0, 10.0
# How far a road may be from what gravity gives, and from a direction that is only roughly up.
_SLOPE_DEG, _ROUGHLY_DEG = 15.0, 50.0
# No road is this steep for a whole drive.
_STEEPEST_DEG = 25.0
# An IMU this near to a LiDAR is inside it.
_BUILT_IN_M = 0.1
# A road is at least the first of these wide, and hardly any wall is as high as the second.
_ROAD_WIDTH_M, _OPEN_WIDTH_M = 5.0, 15.0


def level_vehicle(lidar: Sensor) -> Iterator[Finding]:
    """Adds a level frame for the vehicle if the road shows that its recorded frame is tilted."""
    tree, stream = lidar.tree, lidar.stream
    is_known = stream.is_simulated and tree.ego != stream.frame_id
    if is_known or not lidar.sweeps or lidar.trusts("tilted-lidar"):
        return
    time_ns = time_ns_of(lidar.sweeps[len(lidar.sweeps) // 2]) or 0
    try:
        ego_from_lidar = rigid(tree.mount(tree.ego, tree.viewpoint, time_ns)[:3, :3], (0, 0, 0))
    except (NoPose, BadInputError):  # a job that needs the mount says so itself
        return
    planes = _lasting_planes(lidar, ego_from_lidar)
    images_up = [-(ego_from_lidar @ inverse(mount))[:3, 1] for mount in lidar.camera_mounts]
    camera_up = _unit(np.sum(images_up, axis=0)) if images_up else None
    is_body = stem(tree.ego) in BODY_NAMES
    if said := tree.choice.lidar_up:
        roughly = ego_from_lidar[:3, :3] @ _DIRECTIONS[said]
        road = _largest(planes, roughly, _ROUGHLY_DEG)
        up = road.normal if road else roughly
    else:
        up = _up(planes, _gravity(lidar, time_ns), camera_up, is_body=is_body)
    trust = Option("trust", "tilted-lidar")
    if up is None:
        message = (
            f"{stream} may be upside down or on its side. Its sweeps show no floor below it, or "
            "another sensor says that a different plane is the floor. Correct its transform, or "
            "say which of its axes points up."
        )
        yield error("tilted-lidar", lidar.topic, message, Option("lidar_up"))
        return
    if (tilt_deg := _angle_deg(up, _Z)) < (_LEVEL_BODY_DEG if is_body else _LEVEL_DEG):
        return
    state = "upside down" if tilt_deg > 135 else f"tilted by {tilt_deg:.0f} degrees"
    cause = f"The road in the sweeps of {stream} shows that {tree.ego or 'its frame'} is {state}"
    is_camera_level = camera_up is not None and camera_up @ _Z > camera_up @ up
    if is_body and lidar.has_cameras_on_tf and is_camera_level:
        message = (
            f"{cause}, but tf has the cameras upright in that frame. The LiDAR's transform is "
            "probably wrong; correct it, or give an extrinsics file for each camera."
        )
        yield error("tilted-lidar", lidar.topic, message, Option("extrinsics"), trust)
        return
    tree.rotate_vehicle(_axes(up, _forward(tree, up)))
    message = f"{cause}, so a rotated frame with z up, {tree.ego}, is used as the vehicle's frame."
    yield warning("tilted-lidar", lidar.topic, message, Option("lidar_up"))


def _up(
    planes: Sequence[Plane], gravity: Array | None, camera_up: Array | None, *, is_body: bool
) -> Array | None:
    """Returns the up direction in the vehicle's frame, judged from the planes in the LiDAR's
    sweeps, the IMU's gravity and the cameras. That is the road's normal, or the z axis if nothing
    contradicts it. Returns None if it is ambiguous."""
    level = _largest(planes, _Z, _LEVEL_BODY_DEG)
    by_gravity = None if gravity is None else _largest(planes, gravity, _SLOPE_DEG)
    if by_gravity and not (level and is_body):
        return by_gravity.normal
    wide = [plane for plane in planes if plane.width_m > _ROAD_WIDTH_M]
    road = _open_road(planes)
    # Some IMUs report gravity with the wrong sign, and some cameras hang upside down, so neither
    # decides without a plane that agrees.
    measured_up = camera_up if gravity is None else gravity
    agreement = 0.0 if measured_up is None else float(measured_up @ _Z)
    is_z_confirmed = is_body or agreement > 0.7
    is_contradicted = not is_body and agreement < -0.7
    by_camera = None if camera_up is None else _largest(wide, camera_up, _ROUGHLY_DEG)
    if level:
        if by_gravity and by_gravity.normal @ _Z < -0.9 and by_gravity.share > level.share:
            return None
        is_wall = road and abs(road.normal @ _Z) < 0.5 and road.width_m > 2 * level.width_m
        if road and is_wall and not is_z_confirmed:
            return road.normal if road is by_camera or road.width_m > _OPEN_WIDTH_M else None
        return None if is_contradicted and _largest(planes, -_Z, _SLOPE_DEG) else level.normal
    if found := by_camera or _largest(wide, _Z, _ROUGHLY_DEG + _SLOPE_DEG):
        return found.normal
    if road and road.normal @ _Z < -0.3:
        # A road overhead looks like the ceiling of a hall, so only gravity can vouch for z.
        return _Z if gravity is not None and gravity @ road.normal < 0 else None
    if road and road.width_m > _OPEN_WIDTH_M:
        return road.normal
    # A LiDAR that looks up may see a room's walls and ceiling, and not its floor.
    is_contradicted |= not is_z_confirmed and bool(_largest(wide, -_Z, _ROUGHLY_DEG))
    return None if is_contradicted and planes else _Z


def _open_road(planes: Sequence[Plane]) -> Plane | None:
    """Returns the plane that looks like an open road, if any. Such a plane is wide, and far larger
    than every plane that faces another way."""
    if not planes or (road := planes[0]).width_m < _ROAD_WIDTH_M:
        return None
    others = (plane for plane in planes if _angle_deg(plane.normal, road.normal) > 2 * _SLOPE_DEG)
    return road if 2.5 * sum(plane.share for plane in others) < road.share else None


def _lasting_planes(lidar: Sensor, ego_from_lidar: Array) -> list[Plane]:
    """Returns the planes that face the same way in most of a few sweeps, the largest first."""
    sweeps = (lidar.points(c, lidar.tree.viewpoint) for c in samples(lidar.sweeps, _SWEEPS))
    found = [bounding_planes(transform_points(ego_from_lidar, xyz)) for xyz in sweeps]
    lasting: list[Plane] = []
    for plane in sorted((p for planes in found for p in planes), key=lambda p: -p.share):
        # A slight tilt has to be steady, or it is the terrain's. A large one may wobble.
        reach_deg = np.clip(_angle_deg(plane.normal, _Z) / 4, 3, _SLOPE_DEG)
        alike = list(filter(None, (_largest(planes, plane.normal, reach_deg) for planes in found)))
        is_level = _angle_deg(plane.normal, _Z) < _LEVEL_DEG
        if (is_level or 2 * len(alike) > len(found)) and not _largest(lasting, plane.normal, 3):
            normals, shares, widths_m = zip(*alike, strict=True)
            share, width_m = sum(shares) / len(found), float(np.median(widths_m))
            lasting.append(Plane(_unit(np.median(normals, axis=0)), share, width_m))
    return sorted(lasting, key=lambda plane: -plane.share)


def _gravity(lidar: Sensor, time_ns: int) -> Array | None:
    """Returns the up direction in the vehicle's frame, from the IMU on tf nearest to the LiDAR."""
    frames, tree, found = lidar.frames, lidar.tree, {}
    if not isinstance(frames, BagFrames):
        return None
    for imu in frames.catalogue.of_role(Role.IMU):
        if not tree.connects(imu.frame_id, tree.ego):
            continue
        with suppress(DecodeError, NoPose, BadInputError):
            numbers = samples(range(len(frames.bag.topics[imu.topic])), _READINGS)
            readings = [motion.decode_sample(frames.bag.read(imu.topic, n)) for n in numbers]
            usual = np.median([[one[name] for name in motion.ACCELERATION] for one in readings], 0)
            # It may be in g or in m/s². Anything else has had gravity taken out.
            if any(0.85 < np.linalg.norm(usual) / g < 1.15 for g in (1, motion.GRAVITY_M_S2)):
                apart_m = np.linalg.norm(tree.mount(tree.viewpoint, imu.frame_id, time_ns)[:3, 3])
                found[float(apart_m)] = tree.mount(tree.ego, imu.frame_id, time_ns)[:3, :3] @ usual
    # An IMU on the chassis says nothing of how the LiDAR is mounted on that chassis.
    if not found or (stem(tree.ego) in BODY_NAMES and min(found) > _BUILT_IN_M):
        return None
    return _unit(found[min(found)])


def _forward(tree: TransformBuffer, up: Array) -> Array:
    """Returns the axis along which the vehicle mostly travels, or else x."""
    velocity = np.zeros(3)
    for time_ns in samples(tree.track.stamps_ns.tolist(), _POSES) if tree.track else ():
        with suppress(NoPose, BadInputError):
            velocity += tree.rates(tree.ego, time_ns)[0] / _POSES
    ahead = velocity if np.linalg.norm(velocity) > 0.2 else _X + 0.1 * _Z
    level = (axis for axis in _DIRECTIONS.values() if abs(axis @ up) < 0.8)
    return max(level, key=lambda axis: float(axis @ ahead))


def level_world(lidar: Sensor) -> Iterator[Finding]:
    """Re-expresses the vehicle's poses in a world frame with z up, if the recorded world frame has
    y up, has z down or is tilted."""
    tree = lidar.tree
    track = tree.track
    if not track or lidar.stream.is_simulated or tree.choice.world or lidar.trusts("tilted-world"):
        return
    ups = []
    for time_ns in [int(track.stamps_ns[0]), *samples(track.stamps_ns.tolist(), _POSES)]:
        with suppress(NoPose, BadInputError):
            ups.append(tree.world_from(tree.ego, time_ns)[0, :3, 2])
    if not ups:
        return
    up = _unit(np.median(ups, axis=0))
    # An odometry's world is its sensor's frame at the start, with whatever tilt that sensor has.
    starts_level = np.hypot(*track.xyz_xyzw[0, 3:5]) < math.radians(1)
    if starts_level and _angle_deg(ups[0], _Z) > _LEVEL_DEG:
        up = up if _angle_deg(up, ups[0]) < _LEVEL_DEG else ups[0]
    elif _angle_deg(up, _Z) < _STEEPEST_DEG or _is_unsteady(ups, up):
        return
    name, axis = max(_DIRECTIONS.items(), key=lambda item: float(item[1] @ up))
    is_axis = name != "z" and _angle_deg(axis, up) < _LEVEL_DEG + _SLOPE_DEG * (not starts_level)
    state = f"has {name} up" if is_axis else f"is tilted by {_angle_deg(up, _Z):.0f} degrees"
    cause = f"The world frame {track.parent} of {track.topic} {state}"
    if GroundTruth(lidar.frames).exists:
        message = (
            f"{cause}, and the ground truth boxes are given in it; choose a world frame that has z "
            "up."
        )
        options = Option("world_frame"), Option("trust", "tilted-world")
        yield error("tilted-world", lidar.topic, message, *options)
        return
    world, world_from_parent = _level_world(tree, track.parent, axis if is_axis else up)
    tree.follow(replace(track.turned(world_from_parent, np.eye(4)), parent=world))
    message = f"{cause}, so the poses are given in {world}, which has z up."
    if track.topic not in lidar.frames.derived_topics:  # that world is none of the user's
        yield warning("tilted-world", lidar.topic, message, Option("world_frame"))


def _is_unsteady(ups: Sequence[Array], usual: Array) -> bool:
    """Says whether the vehicle's up direction varies. A tilted world frame would tilt all poses
    alike, so a varying direction has another cause."""
    return bool(np.percentile([_angle_deg(up, usual) for up in ups], 75) > _SLOPE_DEG)


def _level_world(tree: TransformBuffer, parent: str, up: Array) -> tuple[str, Array]:
    """Returns the name of a world frame whose z points along `up`, and the transform to it from
    `parent`. It is a recorded frame if one fits, and otherwise a new `<parent>_level`."""
    for frame, route in tree.links.routes(parent).items():
        is_world = stem(frame).startswith(WORLD_NAMES) or all(upward for _, upward in route)
        if is_world and all(link.is_fixed and not link.dispute for link, _ in route):
            frame_from_parent = tree.mount(frame, parent, 0)
            if _angle_deg(frame_from_parent[:3, :3] @ up, _Z) < _LEVEL_DEG:
                return frame, frame_from_parent
    # North, east and down become east, north and up.
    east = _Y if up @ _Z < -0.99 or abs(up @ _X) > 0.8 else _X
    return f"{parent}_level", inverse(_axes(up, east))


def _axes(up: Array, ahead: Array) -> Array:
    """Returns the pose of a frame whose z is `up`, and whose x is as near to `ahead` as
    possible."""
    left = _unit(np.cross(up, ahead))
    return rigid(np.column_stack([np.cross(left, up), left, up]), (0, 0, 0))


def _largest(planes: Sequence[Plane], facing: Array, within_deg: float) -> Plane | None:
    return next((plane for plane in planes if _angle_deg(plane.normal, facing) < within_deg), None)


def _angle_deg(one: Array, other: Array) -> float:
    return math.degrees(math.acos(np.clip(one @ other, -1, 1)))


def _unit(vector: Array) -> Array:
    return vector / (np.linalg.norm(vector) or 1)
