"""The monitor's and the viewer's projection, against OpenCV's and against the same messages read
from a bag."""

import logging

import cv2
import numpy as np
import pytest
from rosbags.highlevel import AnyReader
from scipy.spatial.transform import Rotation

from carla_sync.alignment.live import LiveCamera, WatchedCamera, encode_corrections
from carla_sync.api import open_dataset
from carla_sync.dataset.cameras.projection import Projector
from carla_sync.dataset.catalogue import stream_of_type
from carla_sync.dataset.formats.extrinsics import Extrinsics
from carla_sync.dataset.sources.live_frames import LiveRig
from carla_sync.dataset.sources.opening import open_frames
from carla_sync.messages import cdr
from support import drives, faults, streets
from support.boards import true_transform
from support.drives import OPTICAL_FROM_BODY, pose
from support.foreign_bags import messages
from support.recordings import P, Recorded, moved
from support.streets import BASE_FROM_CAMERA, POINTS, K, Recording, mounted, pixels_of

LOG = logging.getLogger("test_live")
LIDAR = stream_of_type("/lidar/points", cdr.POINT_CLOUD)
BASELINE_M = 0.54
# The right camera from the left, and its P.
RIGHT = pose((-BASELINE_M, 0, 0))
P_RIGHT = K @ RIGHT[:3]
D = np.array([-0.4, 0.12, 0, 0, 0])
RECTIFIED_FROM_RAW = pose(rotvec_deg=(0.3, -0.8, 0.25))


def heard(recording, topic, extrinsics=None, world=None):
    """Gives the camera after it has heard a recording, with the last cloud and image."""
    rig, last = LiveRig(world), {}
    for name, _, message in drives.in_time_order(recording.records):
        last[name] = data = messages().serialise(message)
        if name.startswith("/tf"):
            rig.add_transforms(data, is_static=name == "/tf_static")
        elif name.endswith("/camera_info"):
            leaf = topic.rpartition("/")[2]
            rig.add_camera_info(name.replace("camera_info", leaf), data)
    camera = LiveCamera(rig, LIDAR, stream_of_type(topic, cdr.IMAGE), LOG, extrinsics)
    return camera, last[LIDAR.topic], last[topic]


def projected(recording, topic, **options):
    camera, *messages_heard = heard(recording, topic, **options)
    pair = camera.load(*messages_heard)
    assert pair, camera.problem
    seen = pair.exposure.view().project(pair.sweep)
    assert len(seen.indices) > 10
    return seen


def sensing(recording, topic, frame="camera", pixels=streets.BLANK, **info):
    recording.cloud(0)
    recording.image(0.03, pixels, frame, topic)
    recording.info(0.03, frame=frame, topic=f"{topic.rpartition('/')[0]}/camera_info", **info)
    return recording, topic


def kitti2bag():
    """The right camera has a frame of its own, and its P holds the baseline as well."""
    street = Recording()
    street.link(0, "base_link", "colour", BASE_FROM_CAMERA @ np.linalg.inv(RIGHT), "/tf_static")
    case = sensing(street, "/kitti/second/image_raw", "colour", p=P_RIGHT)
    return *case, pixels_of(RIGHT @ mounted())


def shared_frame():
    """As REP 104 asks, the right camera names the left one's frame."""
    case = sensing(Recording(), "/stereo/right/image_rect", p=P_RIGHT)
    return *case, pixels_of(RIGHT @ mounted())


def raw_stereo():
    case = sensing(Recording(), "/right/image_raw", p=P_RIGHT, d=D, r=RECTIFIED_FROM_RAW[:3, :3])
    points = moved(RECTIFIED_FROM_RAW.T @ RIGHT @ mounted(), POINTS)
    return *case, cv2.projectPoints(points, np.zeros(3), np.zeros(3), K, D)[0][:, 0]


def rectified_despite_its_name():
    k = K @ np.diag([0.85, 0.85, 1])
    info = {"pixels": streets.photo(k), "d": D, "p": np.c_[k, [0, 0, 0]]}
    return *sensing(Recording(), "/cam/image_raw", **info), pixels_of(mounted(), k)


def x_forward():
    street = Recording()
    street.link(0, "base_link", "body", BASE_FROM_CAMERA @ OPTICAL_FROM_BODY, "/tf_static")
    return *sensing(street, "/cam/image_raw", "body"), pixels_of(mounted())


def image_without_a_frame():
    street, topic = sensing(Recording(), "/cam/image_raw")
    street.records[-2][2].header.frame_id = ""
    return street, topic, pixels_of(mounted())


def driving():
    street = Recording()
    street.move("local", "base_link", drives.turning)
    return *sensing(street, "/cam/image_raw"), pixels_of(mounted(drives.turning))


@pytest.mark.parametrize(
    "case",
    [
        kitti2bag,
        shared_frame,
        raw_stereo,
        rectified_despite_its_name,
        x_forward,
        image_without_a_frame,
        driving,
    ],
)
def test_points_land_where_they_truly_are_and_where_a_bag_puts_them(tmp_path, case):
    recording, topic, truth = case()
    seen = projected(recording, topic)
    assert abs(seen.pixels - truth[seen.indices]).max() < 0.02
    with open_dataset(recording.write(tmp_path)) as dataset:
        from_bag = dataset[0].project()
    np.testing.assert_array_equal(seen.indices, from_bag.indices)
    np.testing.assert_allclose(seen.pixels, from_bag.pixels, atol=1e-3)


@pytest.mark.parametrize("is_like_tf", [False, True])
def test_a_file_places_a_raw_stereo_camera(is_like_tf):
    recording, topic, truth = raw_stereo()
    del recording.records[:2]  # the transforms
    to_lens = RECTIFIED_FROM_RAW.T @ RIGHT @ mounted()
    file = Extrinsics(mounted() if is_like_tf else to_lens, is_like_tf=is_like_tf)
    seen = projected(recording, topic, extrinsics=file)
    assert abs(seen.pixels - truth[seen.indices]).max() < 0.02


def test_the_viewer_draws_what_overlay_does(tmp_path):
    recording, topic, _ = kitti2bag()
    camera, cloud, image = heard(recording, topic)
    drives.overlay(recording.write(tmp_path), tmp_path / "out")
    (file,) = (tmp_path / "out" / "overlays").glob("*/*.png")
    drawn = camera.overlay(cloud, image)
    assert drawn.any()
    np.testing.assert_array_equal(drawn, cv2.imread(str(file)))


def test_the_viewer_draws_nothing_while_the_poses_are_behind():
    street = Recording()
    street.move("odom", "base_link", until_s=0.01)
    camera, cloud, image = heard(*sensing(street, "/cam/image_raw"))
    assert camera.overlay(cloud, image) is None


def test_poses_begin_anew_when_a_bag_loops():
    rig = LiveRig()
    for path in (streets.straight, drives.turning):
        street, topic = sensing(Recording(), "/cam/image_raw")
        street.move("odom", "base_link", path, until_s=2)
        sent = [(name, messages().serialise(message)) for name, _, message in street.records]
        for name, data in sent:
            if name.startswith("/tf"):
                rig.add_transforms(data, is_static=name == "/tf_static")
    camera, last = LiveCamera(rig, LIDAR, stream_of_type(topic, cdr.IMAGE), LOG), dict(sent)
    camera.keep_info(last["/cam/camera_info"])
    view = camera.load(last[LIDAR.topic], last[topic]).exposure.view()
    np.testing.assert_allclose(view.camera_from_lidar, mounted(drives.turning), atol=1e-3)


@pytest.mark.parametrize(
    ("keys", "options", "problem"),
    [
        ({"k": np.zeros((3, 3))}, {}, "holds only zeros"),
        ({"size": (640, 400), "k": np.diag([2, 2, 1]) @ K}, {}, "intrinsics are for 640 x 400"),
        ({"frame": "elsewhere"}, {}, "no transform links"),
        ({}, {"world": "mars"}, "No transform links mars"),
    ],
)
def test_a_pair_that_cannot_be_used_is_explained_once(caplog, keys, options, problem):
    camera, cloud, image = heard(*sensing(Recording(), "/cam/image_raw", **keys), **options)
    assert camera.load(cloud, image) is camera.load(cloud, image) is None
    assert problem in camera.problem and len(caplog.records) == 1
    assert camera.load(cloud[:30], image) is None and "bytes" in camera.problem


@pytest.mark.slow
def test_with_no_poses_a_turned_camera_is_a_warning(tmp_path):
    sensors, turned = (faults.lidar(), faults.camera(rate_hz=2)), faults.TurnedCamera(0, pitch=1.5)
    bag = faults.drive(tmp_path / "bag", *sensors, simulator=turned, duration=4, seed=22)
    with open_frames(faults.restamped(bag, tmp_path / "copy", "rgb", 1)) as frames:
        lidar, image = frames.streams.values()
        file = Extrinsics(Projector(frames).mount(image.name, 0))
        live = (stream_of_type(stream.topic, stream.type) for stream in (lidar, image))
        camera = WatchedCamera(LiveCamera(LiveRig(), *live, LOG, file), corrects=True)
        camera.keep_info(bytes(frames.bag.read(f"{P}/rgb/camera_info", 0).data))
        for index in range(len(frames)):
            numbers = frames.messages(index)
            pair = (frames.bag.read(s.topic, numbers[s.name]) for s in (lidar, image))
            camera.add(*(bytes(payload.data) for payload in pair))
            camera.examine()
    status = camera.status()
    assert (status.values["state"], status.level) == ("misaligned", 1)
    assert "motion between the LiDAR's sweep and the camera's exposure" in status.message
    assert camera.correction is None


@pytest.mark.parametrize("case", [kitti2bag, shared_frame, raw_stereo, x_forward])
def test_a_corrected_frame_has_the_axes_and_origin_of_the_one_that_it_corrects(case):
    recording, topic, _ = case()
    camera, cloud, image = heard(recording, topic)
    exposure = camera.load(cloud, image).exposure
    name, lidar_frame, lens_from_frame = camera.frame
    on_tf = exposure.tree.mount(lidar_frame, name, 0)
    np.testing.assert_allclose(np.linalg.inv(exposure.mount) @ lens_from_frame, on_tf, atol=1e-9)


def corrections_heard(bag):
    """Plays a bag to a correcting monitor, which hears its own /tf too. Gives, for each sweep that
    has a correction, the seconds from the start and the LiDAR from the corrected frame."""
    rig, found = LiveRig(), []
    streams = (
        stream_of_type(f"{P}/lidar", cdr.POINT_CLOUD),
        stream_of_type(f"{P}/rgb/image", cdr.IMAGE),
    )
    camera = WatchedCamera(LiveCamera(rig, *streams, LOG), corrects=True)
    with AnyReader([bag]) as reader:
        sent = [(connection.topic, bytes(data)) for connection, _, data in reader.messages()]
    clouds = {cdr.peek_stamp_ns(data): data for topic, data in sent if topic == f"{P}/lidar"}
    for topic, data in sent:
        if topic.startswith("/tf"):
            rig.add_transforms(data, is_static=topic == "/tf_static")
        elif topic == f"{P}/rgb/camera_info":
            camera.keep_info(data)
        elif topic == f"{P}/rgb/image":
            at_ns = min(clouds, key=lambda stamp_ns: abs(stamp_ns - cdr.peek_stamp_ns(data)))
            camera.add(cloud := clouds[at_ns], data)
            camera.examine()
            if message := encode_corrections([camera], cloud):
                rig.add_transforms(message, is_static=False)
                (link,) = cdr.deserialise(message, cdr.TF).transforms
                assert link.child_frame_id == "ego_vehicle/rgb_optical_corrected"
                xyz, xyzw = link.transform.translation, link.transform.rotation
                turn = Rotation.from_quat([xyzw.x, xyzw.y, xyzw.z, xyzw.w]).as_rotvec()
                at = pose((xyz.x, xyz.y, xyz.z), np.degrees(turn))
                found.append(((at_ns - min(clouds)) / 1e9, at))
    return found


class TurnedAndBack(faults.TurnedCamera):
    def tick(self):
        if self._ticks == round(10 / self._step_s):
            self._turn_deg = {"yaw": -1}
        return super().tick()


@pytest.mark.slow
def test_a_turned_camera_has_a_corrected_frame_only_while_it_is_turned(tmp_path):
    """It is turned by a degree to the right from 3 s until 10 s."""
    sensors, simulator = (faults.lidar(), faults.camera(rate_hz=2)), TurnedAndBack(3, yaw=1)
    bag = faults.drive(tmp_path / "bag", *sensors, simulator=simulator, duration=14, seed=5)
    times_s, poses = zip(*corrections_heard(bag), strict=True)
    assert 3 < times_s[0] < 10 and times_s[-1] < 13
    truth = np.linalg.inv(true_transform(Recorded(bag), "rgb", "lidar")) @ pose(
        rotvec_deg=(0, 1, 0)
    )
    errors = np.linalg.inv(truth) @ np.array(poses)
    assert np.degrees(Rotation.from_matrix(errors[:, :3, :3]).magnitude()).max() < 0.2
    assert np.linalg.norm(errors[:, :3, 3], axis=1).max() < 0.04
