"""Reads a frame's objects and detections into the same coordinates, as the benchmarks take them."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from carla_sync.bags.bag import Topic
from carla_sync.dataset.catalogue import Role, Stream
from carla_sync.dataset.lidars.sweep_reader import SweepReader
from carla_sync.dataset.lidars.sweeps import Deskewing
from carla_sync.dataset.matching_options import Matching
from carla_sync.dataset.ros_bridge import BridgeObjects
from carla_sync.dataset.sources.bag_frames import BagFrames
from carla_sync.dataset.sources.frames import Capture
from carla_sync.dataset.streams import candidates, is_fixed
from carla_sync.dataset.transforms.bag_transforms import BagTransforms
from carla_sync.dataset.transforms.buffer import TransformBuffer
from carla_sync.dataset.transforms.links import WORLD_NAMES, stem
from carla_sync.errors import BadInputError
from carla_sync.evaluation.answers import Answers, AskedFrame, nearest, stamps_of
from carla_sync.geometry.boxes import points_inside
from carla_sync.geometry.transforms import Array, inverse
from carla_sync.messages import cdr
from carla_sync.messages.boxes import LIDAR_POINTS, VELOCITY, encode_boxes_3d, figures_of
from carla_sync.messages.ros_bridge import OBJECTS
from carla_sync.messages.topics import MAP_FRAME, is_ground_truth

# nuScenes' limits on the distance from the vehicle. Larger vehicles count up to the last.
_RANGE_M = {"person": 40.0, "bicycle": 40.0, "motorcycle": 40.0}
FURTHEST_M = 50.0
_OTHER_NAMES = {"pedestrian": "person"}
# As in our nuScenes export.
_OTHER_NAMES_3D = _OTHER_NAMES | {"rider": "bicycle"}


class Labels(NamedTuple):
    """Holds the N boxes of one message as arrays."""

    classes: Array
    scores: Array
    # In 3D, N x 4 x 4 poses in a level frame. In 2D, N x 4: left, top, width and height.
    boxes: Array
    # N x 3 in metres, or N x 2 in pixels.
    sizes: Array
    # Why the benchmark does not count a box, or empty if it does.
    reasons: Array

    def where(self, chosen: Array) -> "Labels":
        return Labels(*(column[chosen] for column in self))

    def leaving_out(self, chosen: Array, reason: str) -> "Labels":
        """Returns a copy in which the boxes in the mask `chosen` are marked as not to be scored,
        for this reason. A box that was already marked keeps its first reason."""
        return self._replace(reasons=np.where(chosen & (self.reasons == ""), reason, self.reasons))


class Scenes:
    """Reads the ground truth, detections and sensor data of each frame. Its methods raise NoPose
    for a frame that the recorded poses do not cover."""

    def __init__(self, answers: Answers, matching: Matching) -> None:
        self._answers, self._matching = answers, matching
        self._catalogue = catalogue = answers.catalogue
        streams = catalogue.streams.values()
        self._lidars: list[Stream] = []
        self._reference = catalogue.streams[answers.reference.name]
        self._is_fixed = is_fixed(self._reference, catalogue.sidecar)
        if answers.is_3d:
            # Roadside sensors and the vehicle's sensors do not count for each other.
            same_rig = [s for s in streams if is_fixed(s, catalogue.sidecar) == self._is_fixed]
            recorded = catalogue.sidecar and catalogue.sidecar.sync.reference
            lidars = sorted(candidates(same_rig, Role.LIDAR), key=lambda s: s.topic != recorded)
            self._lidars = lidars[:1]
            self._sensors = self._lidars + [
                s for s in catalogue.sensors(Role.RADAR) if s in same_rig
            ]
        else:
            cameras = [*candidates(streams, Role.COLOUR), *catalogue.of_role(Role.COLOUR)]
            self._sensors = [s for s in cameras if s.frame_id in answers.truth.frame_ids][:1]
        self._bridge = BridgeObjects(catalogue)
        self._sweeps: dict[str, SweepReader] = {}

    def read(self, frame: AskedFrame) -> tuple[Labels, Labels]:
        """Returns a frame's ground-truth objects and its detections, in the same coordinates."""
        answers = self._answers
        true, objects = self._message(answers.truth, frame.truth)
        found, detections = self._message(answers.detections, frame.answer)
        if not answers.is_3d:
            return objects, detections
        true_ns = int(stamps_of(answers.truth)[frame.truth])
        objects = self._in_level_frame(objects, answers.truth, true, true_ns)
        detections = self._in_level_frame(detections, answers.detections, found, frame.time_ns)
        velocities_m_s = np.reshape([figures_of(b).get(VELOCITY, (0, 0, 0)) for b in true], (-1, 3))

        def poses_at(time_ns: int) -> Array:
            poses = objects.boxes.copy()
            poses[:, :3, 3] += velocities_m_s * ((time_ns - true_ns) / 1e9)
            return poses

        is_seen = np.zeros(len(true), bool)
        for sensor in self._sensors:
            sweep_ns, level_from_sensor, xyz = self._cloud(sensor, frame.time_ns)
            poses = inverse(level_from_sensor) @ poses_at(sweep_ns)
            held = points_inside(poses, objects.sizes / 2, xyz.astype(float))
            is_seen |= np.array([len(points) for points in held]) > 0
        if not self._lidars:
            is_seen |= self._seen_without_clouds(true, frame.time_ns)
        vehicle_m = self.level_from_vehicle(frame.time_ns)[:2, 3]
        placed = _within_range(objects._replace(boxes=poses_at(frame.time_ns)), vehicle_m)
        return placed.leaving_out(~is_seen, "not_seen"), _within_range(detections, vehicle_m)

    def level_from_vehicle(self, time_ns: int) -> Array:
        return self._tree.mount(self._level_frame, self._tree.ego, time_ns)

    def lidar_points(self, time_ns: int) -> Iterator[tuple[Array, Array]]:
        """Yields each LiDAR's pose and points at this time. The pose is in the frame in which boxes
        are compared."""
        return (self._cloud(lidar, time_ns)[1:] for lidar in self._lidars)

    def image(self, frame: AskedFrame) -> Array | None:
        """Returns the image that a frame's 2D boxes are in, if the bag has it."""
        stamp_ns = int(stamps_of(self._answers.truth)[frame.truth])
        for camera in self._sensors:
            capture = self._capture(camera, stamp_ns, on_stamps=True)
            if abs((capture.stamp_ns or 0) - stamp_ns) <= self._answers.threshold_ns:
                return capture.load()
        return None

    def _message(self, topic: Topic, number: int | None) -> tuple[list[Any], Labels]:
        """Returns a message's boxes both as decoded and as arrays, or none if `number` is None."""
        boxes = []
        try:
            if number is not None:
                message = self._read(topic, number)
                boxes = message.detections
            for box in boxes:
                box.header.frame_id = cdr.frame_name(message.header.frame_id or box.header.frame_id)
            return boxes, _labels(boxes, is_3d=topic.type != cdr.BOXES_2D)
        except cdr.DecodeError as error:
            raise BadInputError(f"Cannot use message {number} of {topic.name}: {error}.") from None

    def _read(self, topic: Topic, number: int) -> Any:
        """Decodes a message, and converts ros-bridge's ObjectArray to a Detection3DArray."""
        payload = self._catalogue.bag.read(topic.name, number)
        if topic.type != OBJECTS:
            return payload.message()
        boxes = self._bridge.boxes(payload, self._tree)
        return cdr.deserialise(encode_boxes_3d(0, MAP_FRAME, boxes), cdr.BOXES_3D)

    @cached_property
    def _tree(self) -> TransformBuffer:
        answers = self._answers
        transforms = BagTransforms(self._catalogue.bag, answers.reference.name)
        frames = [*answers.reference.frame_ids, *(sensor.frame_id for sensor in self._sensors)]
        frames += [*answers.truth.frame_ids, *answers.detections.frame_ids]
        tracks = transforms.tracks(frames, static := transforms.static())
        tree = TransformBuffer(static, tracks, frames[0], frames[1:], self._matching.frame_choice)
        if self._is_fixed and not self._matching.base_frame:
            tree.fix_in_map(stamps_of(answers.truth), is_optical=self._reference.is_camera)
        return tree

    @cached_property
    def _level_frame(self) -> str:
        """Returns the frame to compare boxes in: the ground truth's world, or else the
        vehicle's."""
        tree, truth = self._tree, self._answers.truth
        frame = next(filter(None, truth.frame_ids), "")
        if not (tree.is_world(frame) or stem(frame) in WORLD_NAMES):
            return tree.ego
        if frame == tree.ego or not tree.connects(frame, tree.ego):
            raise BadInputError(
                f"{truth.name} is in the world frame {frame}, and no transform gives the "
                "vehicle's pose in that frame; record /tf and /tf_static too."
            )
        return frame

    def _in_level_frame(
        self, labels: Labels, topic: Topic, boxes: list[Any], time_ns: int
    ) -> Labels:
        frames = np.array([box.header.frame_id for box in boxes], str)
        for frame in set(frames.tolist()):
            own = frames == frame
            labels.boxes[own] = self._level_from(frame, topic.name, time_ns) @ labels.boxes[own]
        return labels

    def _level_from(self, frame: str, topic: str, time_ns: int) -> Array:
        if not self._tree.connects(self._level_frame, frame):
            raise BadInputError(
                f"{topic} is in the frame {frame!r}, which no transform links to "
                f"{self._level_frame}; give it its sensor's frame_id, or record that transform."
            )
        return self._tree.mount(self._level_frame, frame, time_ns)

    @cached_property
    def _frames(self) -> BagFrames:
        topics = [sensor.topic for sensor in self._sensors]
        base, trust = self._matching.base_frame, self._matching.trust
        matching = Matching(topics[0], topics, topics[1:], base_frame=base, trust=trust)
        return BagFrames(self._catalogue, matching)

    def _capture(self, sensor: Stream, time_ns: int, *, on_stamps: bool = False) -> Capture:
        line = self._frames.timelines[sensor.name]
        number, _ = nearest(line.stamps_ns if on_stamps else line.keys_ns, time_ns)
        return self._frames.capture(sensor.name, number)

    def _cloud(self, sensor: Stream, time_ns: int) -> tuple[int, Array, Array]:
        """Returns the time of a sensor's cloud that is nearest to `time_ns`, the sensor's pose in
        the frame in which boxes are compared, and the cloud's points."""
        if sensor.name not in self._sweeps:
            stream = self._frames.streams[sensor.name]
            self._sweeps[sensor.name] = SweepReader(self._frames, stream, Deskewing())
        reader = self._sweeps[sensor.name]
        sweep = reader.load(self._capture(sensor, time_ns))
        sweep_ns = sweep.time_ns or 0
        return sweep_ns, self._level_from(reader.frame_id, sensor.topic, sweep_ns), sweep.xyz

    def _seen_without_clouds(self, objects: list[Any], time_ns: int) -> Array:
        """Says which objects were visible, for a bag with no LiDAR clouds to count points in. It
        uses the point counts in the ground truth, or else the 2D boxes. If the bag has neither,
        every object counts as visible."""
        counts = [figures_of(box).get(LIDAR_POINTS, (np.nan,))[0] for box in objects]
        if not np.isnan(counts).any():
            return np.array(counts) > 0
        bag, seen = self._catalogue.bag, set()
        topics = [bag.topics[s.topic] for s in self._catalogue.of_role(Role.BOXES_2D)]
        topics = [topic for topic in topics if is_ground_truth(topic.name)]
        for topic in topics:
            number, _ = nearest(stamps_of(topic), time_ns)
            seen |= {box.id for box in self._message(topic, number)[0]}
        return np.array([box.id in seen or not topics for box in objects], bool)


def _labels(boxes: list[Any], *, is_3d: bool) -> Labels:
    """Converts decoded boxes to arrays. Each takes the class of its most confident hypothesis."""
    if not all(box.results for box in boxes):
        raise cdr.DecodeError("a box has no results, and so neither a class nor a score")
    best = [max((r.hypothesis for r in box.results), key=lambda h: h.score) for box in boxes]
    names = [hypothesis.class_id.lower() for hypothesis in best]
    classes = [(_OTHER_NAMES_3D if is_3d else _OTHER_NAMES).get(name, name) for name in names]
    scores = np.array([hypothesis.score for hypothesis in best], float)
    rows = [_numbers_3d(box.bbox) if is_3d else _numbers_2d(box.bbox) for box in boxes]
    numbers = np.array(rows, float).reshape(-1, 10 if is_3d else 5)
    if not (np.isfinite(numbers).all() and np.isfinite(scores).all()):
        raise cdr.DecodeError("a box has a score, a position or a size that is not a finite number")
    geometry = _poses(numbers) if is_3d else _upright_boxes(numbers)
    return Labels(np.array(classes, str), scores, *geometry, np.full(len(boxes), ""))


def _numbers_3d(bbox: Any) -> tuple[float, ...]:
    at, size, turn = bbox.center.position, bbox.size, bbox.center.orientation
    return at.x, at.y, at.z, size.x, size.y, size.z, turn.x, turn.y, turn.z, turn.w


def _numbers_2d(bbox: Any) -> tuple[float, ...]:
    centre = bbox.center
    return centre.position.x, centre.position.y, bbox.size_x, bbox.size_y, centre.theta


def _poses(numbers: Array) -> tuple[Array, Array]:
    centres_m, sizes_m, xyzw = np.split(numbers, [3, 6], axis=1)
    poses = np.tile(np.eye(4), (len(numbers), 1, 1))
    poses[:, :3, 3] = centres_m
    # A detector that finds no heading may leave its quaternion at zero.
    if (is_turned := np.linalg.norm(xyzw, axis=1) > 0).any():
        poses[is_turned, :3, :3] = Rotation.from_quat(xyzw[is_turned]).as_matrix()
    return poses, sizes_m


def _upright_boxes(numbers: Array) -> tuple[Array, Array]:
    """Returns axis-aligned boxes around possibly rotated ones, with their sizes. Edges are measured
    from the image's corner, whereas ROS measures from the first pixel's centre."""
    centres_px, sizes_px, angles_rad = np.split(numbers, [2, 4], axis=1)
    sizes_px = sizes_px * abs(np.cos(angles_rad)) + sizes_px[:, ::-1] * abs(np.sin(angles_rad))
    return np.hstack([centres_px + 0.5 - sizes_px / 2, sizes_px]), sizes_px


def _within_range(labels: Labels, vehicle_m: Array) -> Labels:
    ranges_m = [_RANGE_M.get(name, FURTHEST_M) for name in labels.classes]
    distances_m = np.linalg.norm(labels.boxes[:, :2, 3] - vehicle_m, axis=1)
    return labels.leaving_out(distances_m >= ranges_m, "out_of_range")
