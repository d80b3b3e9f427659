"""Logs snapshots as Rerun's entities, and lays out the views that show them."""

from collections.abc import Sequence

import cv2
import numpy as np
import pyarrow as pa
import rerun as rr
import rerun.blueprint as rrb

from carla_sync.alignment.drawing import depth_colours
from carla_sync.dataset.catalogue import Role
from carla_sync.dataset.ground_truth import Boxes, TrafficLights
from carla_sync.dataset.lidars.sweeps import time_ns_of
from carla_sync.errors import BadInputError
from carla_sync.geometry.transforms import Array, inverse, quaternion_xyzw
from carla_sync.messages.markers import box_colour
from carla_sync.viewing import colours
from carla_sync.viewing.snapshots import CameraImage, Outline, Snapshot, Snapshots

_EGO, _BOXES, _SPEED = "/world/ego", "/world/boxes", "/plots/speed"
_IMU_PLOTS = {
    "acceleration": ("accel_{}_m_s2", "Acceleration (m/s²)"),
    "rotation": ("gyro_{}_rad_s", "Rotation (rad/s)"),
}
_AXIS_COLOURS = (240, 80, 80), (80, 220, 100), (90, 150, 255)
# Rerun keeps positions as 32-bit floats, which would shake in coordinates such as UTM's.
_FAR_FROM_ORIGIN_M = 10_000
# A simulator counts time from zero, which is not meant as a day in 1970.
_EARLIEST_DATE_NS = 10**17
_MOST_PATH_POINTS = 20_000
_DEPTH_RANGE_M = 60
_JPEG_QUALITY = 90


class Scene:
    """Logs a source's snapshots to a Rerun recording. They must be given in order."""

    def __init__(self, recording: rr.RecordingStream, source: Snapshots) -> None:
        self._recording, self._source, frames = recording, source, source.frames
        self._classes = colours.class_colours(frames.sidecar)
        # As RGBA in one number, which is how Rerun stores a colour.
        self._heights = (colours.HEIGHTS @ (1 << 24, 1 << 16, 1 << 8) + 255).astype(np.uint32)
        self._imus = [name for name, s in frames.streams.items() if s.role is Role.IMU]
        # By IMU, the number of its first message that is not logged yet.
        self._next_sample: dict[str, int] = {}
        path_m = source.path_m[:: len(source.path_m) // _MOST_PATH_POINTS + 1]
        is_far = len(path_m) and abs(path_m[0]).max() > _FAR_FROM_ORIGIN_M
        self._origin_m = path_m[0] if is_far else np.zeros(3)
        self._first_ns = time_ns_of(frames[0].captures[frames.reference])
        self._has_dates = (self._first_ns or 0) > _EARLIEST_DATE_NS
        recording.set_log_time_enabled(False)
        recording.send_recording_name(frames.path.name)
        self._log_constants(path_m - self._origin_m)

    def log(self, snapshot: Snapshot) -> None:
        log = self._recording.log
        self._recording.set_time("frame", sequence=snapshot.index)
        self._log_imus(snapshot.index)
        self._set_time(snapshot.time_ns)
        if (pose := snapshot.world_from_ego) is not None:
            log(_EGO, rr.Transform3D(translation=pose[:3, 3] - self._origin_m, mat3x3=pose[:3, :3]))
        if snapshot.speed_m_s is not None:
            log(_SPEED, rr.Scalars(snapshot.speed_m_s))
        if self._source.has_boxes:
            log(_BOXES, self._boxes(snapshot.boxes))
            log("/world/traffic_lights", self._boxes(snapshot.lights))
        for name in self._source.clouds:
            # An older cloud would move along with the vehicle, so a frame with none shows none.
            xyz = snapshot.clouds.get(name, np.empty((0, 3), np.float32))
            if self._source.frames.streams[name].role is Role.RADAR:
                cloud = rr.Points3D(xyz, colors=colours.RADAR, radii=0.15)
            else:
                rgba = self._heights[colours.height_levels(xyz[:, 2])]
                cloud = rr.Points3D(xyz, colors=rgba, radii=rr.Radius.ui_points(0.8))
            log(_entity(f"{_EGO}/clouds", name), cloud)
        for name, image in snapshot.images.items():
            self._log_camera(name, image)

    def layout(self) -> rrb.Blueprint:
        source = self._source
        cameras = {name: _camera_entity(name) for name in source.cameras}
        # A camera's frustum is shown in 3D, but not what is drawn on its image.
        frustums = (rule for path in cameras.values() for rule in (f"- {path}/**", f"+ {path}"))
        eye = rrb.EyeControls3D(position=(-22, 0, 16), look_target=(6, 0, 0), eye_up=(0, 0, 1))
        world = rrb.Spatial3DView(
            name="3D",
            origin=_EGO,
            contents=["+ /world/**", *frustums],
            background=colours.BACKGROUND,
            line_grid=False,
            eye_controls=eye,
        )
        images = [rrb.Spatial2DView(name=name, origin=path) for name, path in cameras.items()]
        plots = [rrb.TimeSeriesView(name="Speed (m/s)", origin=_SPEED)] if source.has_poses else []
        plots += [
            rrb.TimeSeriesView(name=f"{title}, {name}", origin=_entity(f"/plots/{plot}", name))
            for name in self._imus
            for plot, (_, title) in _IMU_PLOTS.items()
        ]
        # The cameras share an area that is about square.
        columns = max(round((len(images) * source.height_share) ** 0.5), 1)
        grid = rrb.Grid(*images, grid_columns=columns)
        top = rrb.Horizontal(world, grid, column_shares=[3, 2]) if images else world
        whole = rrb.Vertical(top, rrb.Horizontal(*plots), row_shares=[4, 1]) if plots else top
        return rrb.Blueprint(
            whole,
            rrb.BlueprintPanel(state="collapsed"),
            rrb.SelectionPanel(state="collapsed"),
            rrb.TimePanel(
                state="collapsed", timeline="frame" if self._first_ns is None else "time"
            ),
        )

    def _log_constants(self, path_m: Array) -> None:
        log, frames = self._recording.log, self._source.frames
        log("/world", rr.ViewCoordinates.FLU, static=True)
        if len(path_m):
            line = rr.LineStrips3D([path_m], colors=colours.PATH, radii=0.15)
            log("/world/path", line, static=True)
        if lines_m := [line_m - self._origin_m for line_m in self._source.road_lines_m]:
            lines = rr.LineStrips3D(lines_m, colors=colours.ROAD_LINE, radii=0.06)
            log("/world/road_lines", lines, static=True)
        if box := frames.ego_box:
            body = rr.Boxes3D(centers=[box.centre_m], sizes=[box.size_m], colors=colours.EGO)
            log(f"{_EGO}/body", body, static=True)
        names = colours.class_names(frames.sidecar)
        classes = [
            rr.AnnotationInfo(i, names.get(i), rgb) for i, rgb in enumerate(self._classes.tolist())
        ]
        log(f"{_EGO}/cameras", rr.AnnotationContext(classes), static=True)
        axes = rr.SeriesLines(names=list("xyz"), colors=_AXIS_COLOURS)
        for name in self._imus:
            for plot in _IMU_PLOTS:
                log(_entity(f"/plots/{plot}", name), axes, static=True)

    def _set_time(self, time_ns: int | None) -> None:
        if time_ns is not None and self._has_dates:
            self._recording.set_time("time", timestamp=np.datetime64(time_ns, "ns"))
        elif time_ns is not None:
            self._recording.set_time("time", duration=np.timedelta64(time_ns, "ns"))

    def _boxes(self, boxes: Boxes | TrafficLights | None) -> rr.Boxes3D | rr.Clear:
        if not boxes or not boxes.ids:
            return rr.Clear(recursive=False)
        names = boxes.classes if isinstance(boxes, Boxes) else boxes.states
        return rr.Boxes3D(
            centers=boxes.world_from_box[:, :3, 3] - self._origin_m,
            sizes=boxes.size_m,
            quaternions=quaternion_xyzw(boxes.world_from_box),
            colors=np.array([box_colour(name) for name in names], np.uint8),
            labels=[f"{name} {i}" for name, i in zip(names, boxes.ids, strict=True)],
            show_labels=False,
        )

    def _log_camera(self, name: str, image: CameraImage) -> None:
        log, camera, role = (
            self._recording.log,
            _camera_entity(name),
            self._source.cameras[name].role,
        )
        log(f"{camera}/image", self._picture(image.pixels, role))
        if image.view:
            lens, pose = image.view.lens, inverse(image.view.camera_from_lidar)
            # Rerun counts pixels from the image's corner, and ROS from the first pixel's centre.
            k = lens.k + np.outer((0.5, 0.5, 0), (0, 0, 1))
            size = lens.width, lens.height
            log(camera, rr.Transform3D(translation=pose[:3, 3], mat3x3=pose[:3, :3]))
            log(camera, rr.Pinhole(image_from_camera=k, resolution=size, image_plane_distance=1.5))
        if role is not Role.COLOUR:
            return
        if self._source.has_boxes:
            self._log_boxes_in(camera, image)
        if self._source.with_points:
            pixels, depth_m, _ = image.points or (np.empty((0, 2)), np.empty(0), None)
            rgb = np.ascontiguousarray(depth_colours(depth_m)[:, ::-1])
            log(f"{camera}/points", rr.Points2D(pixels + 0.5, colors=rgb, radii=1))

    def _log_boxes_in(self, camera: str, image: CameraImage) -> None:
        self._recording.log(f"{camera}/boxes_3d", _strips(image.outlines))
        boxes = rr.Boxes2D(
            array=np.reshape([box.xyxy for box in image.boxes_2d], (-1, 4)),
            array_format=rr.Box2DFormat.XYXY,
            colors=(255, 255, 255, 110),
            radii=0.5,
            labels=[f"{box.class_name} {box.id}" for box in image.boxes_2d],
            show_labels=False,
        )
        self._recording.log(f"{camera}/boxes_2d", boxes)

    def _picture(self, pixels: Array, role: Role) -> rr.AsComponents:
        """Converts an image for Rerun. Class ids and depths keep their values, to show on hover."""
        if pixels.ndim == 2 and role is Role.LABELS and pixels.dtype == np.uint8:
            return rr.SegmentationImage(pixels, opacity=1.0)
        if pixels.ndim == 2 and role is Role.DEPTH and pixels.dtype != np.uint8:
            metre = colours.units_per_metre(pixels)
            return rr.DepthImage(pixels, meter=metre, depth_range=(0, _DEPTH_RANGE_M * metre))
        bgr = colours.readable_bgr(pixels, role, self._classes)
        jpeg = cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])[1]
        return rr.EncodedImage(contents=jpeg.tobytes(), media_type="image/jpeg")

    def _log_imus(self, index: int) -> None:
        """Logs every sample since the last frame, each at its own time."""
        frames = self._source.frames
        for name, last in frames.messages(index).items() if self._imus else ():
            if name not in self._imus:
                continue
            for number in range(self._next_sample.get(name, last), last + 1):
                capture = frames.capture(name, number)
                try:
                    sample = capture.load()
                except BadInputError as error:
                    self._source.leave_out(name, error)
                    continue
                self._set_time(time_ns_of(capture))
                for plot, (column, _) in _IMU_PLOTS.items():
                    values = [float(sample[column.format(axis)]) for axis in "xyz"]
                    self._recording.log(_entity(f"/plots/{plot}", name), rr.Scalars(values))
            self._next_sample[name] = last + 1


def _strips(outlines: Sequence[Outline]) -> rr.LineStrips2D:
    """Joins consecutive segments into line strips, since the viewer's cost is per line. They go in
    one Arrow array, because Rerun would convert a list one line at a time."""
    segments = np.concatenate([np.empty((0, 2, 2)), *(one.segments_px for one in outlines)]) + 0.5
    owners = np.repeat(np.arange(len(outlines)), [len(one.segments_px) for one in outlines])
    is_first = np.diff(owners, prepend=-1) > 0
    is_first[1:] |= (segments[1:, 0] != segments[:-1, 1]).any(axis=1)
    firsts = np.flatnonzero(is_first)
    points = np.insert(segments[:, 1], firsts, segments[firsts, 0], axis=0)
    offsets = np.append(firsts + np.arange(len(firsts)), len(points)).astype(np.int32)
    strips = pa.ListArray.from_arrays(
        offsets,
        rr.components.Position2DBatch(points).as_arrow_array(),
        type=rr.components.LineStrip2D.arrow_type(),
    )
    rgb = np.array([box_colour(one.class_name) for one in outlines], np.uint8).reshape(-1, 3)
    return rr.LineStrips2D(strips, colors=rgb[owners[firsts]], radii=1)


def _entity(parent: str, name: str) -> str:
    return f"{parent}/{rr.escape_entity_path_part(name)}"


def _camera_entity(name: str) -> str:
    return _entity(f"{_EGO}/cameras", name)
