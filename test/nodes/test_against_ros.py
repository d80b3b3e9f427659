"""Our projection and look-ups beside the real image_geometry's and tf2's, on seeded inputs."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from carla_sync.api import Matching, open_dataset
from carla_sync.dataset.sources.opening import open_frames
from support import drives
from support.foreign_bags import messages
from support.recordings import moved
from support.streets import POINTS, Recording, mounted, ns


def as_ros(message, kind):
    from rclpy.serialization import deserialize_message

    return deserialize_message(messages().serialise(message), kind)


def random_pose(random, reach_m=1.0, turn_deg=60.0):
    return drives.pose(random.normal(0, reach_m, 3), random.normal(0, turn_deg, 3))


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("seed", range(40))
def test_projection_equals_image_geometrys(tmp_path, seed):
    from sensor_msgs.msg import CameraInfo

    random, drive = np.random.default_rng(seed), Recording()
    k, p = np.eye(3), np.eye(3, 4)
    for matrix in (k, p):
        matrix[(0, 1, 0, 1), (0, 1, 2, 2)] = random.uniform(
            (700, 700, 390, 290), (800, 800, 410, 310)
        )
    model, count = [("plumb_bob", 5), ("rational_polynomial", 8)][seed % 2]
    d = random.normal(0, (0.05, 0.02, 0.002, 0.002, 0.005, 0.01, 0.005, 0.002))[:count]
    binning = random.integers(0, 4, 2).tolist()
    # The Python class forgets to bin a baseline. The C++ one does bin it, and so do we.
    p[:2, 3] = random.uniform(-100, 0, 2) * np.less(binning, 2)
    x, y, width, height = (
        [0] * 4 if seed % 3 == 0 else [*random.integers(0, 90, 2).tolist(), 660, 480]
    )
    size = (width or 800) // max(binning[0], 1), (height or 600) // max(binning[1], 1)
    info = drive.info(
        *(0, k, "camera", "/cam/camera_info", (800, 600)),
        d=d,
        p=p,
        r=random_pose(random, turn_deg=1.5)[:3, :3],
        distortion_model=model,
        binning_x=binning[0],
        binning_y=binning[1],
        roi=messages().make("sensor_msgs/RegionOfInterest", x, y, height, width, seed % 5 == 0),
    )
    drive.cloud(0)
    drive.image(0, np.zeros((*size[::-1], 3), np.uint8))
    bag, theirs = drive.write(tmp_path), pytest.importorskip("image_geometry").PinholeCameraModel()
    theirs.fromCameraInfo(as_ros(info, CameraInfo))
    expected = np.array([theirs.project3dToPixel(point) for point in moved(mounted(), POINTS)])
    for rectified in (True, False):
        with open_dataset(bag, rectified=rectified) as dataset:
            pixels, _, indices = dataset[0].project()
        if not rectified:
            pixels = np.array([theirs.rectifyPoint(pixel) for pixel in pixels.tolist()])
        assert len(indices) > 30 and abs(pixels - expected[indices]).max() < 0.01


@pytest.mark.parametrize("seed", range(20))
def test_look_ups_equal_tf2s(tmp_path, seed):
    from rclpy.duration import Duration
    from rclpy.time import Time
    from tf2_msgs.msg import TFMessage
    from tf2_ros import Buffer

    random, drive = np.random.default_rng(seed), Recording(base=None)
    frames = [f"f{number}" for number in range(9)]
    for number, child in enumerate(frames[1:], 1):
        parent, place = "/" * (seed % 2) + frames[random.integers(number)], random_pose(random)
        way = random.choice(["latched", "repeated", "moving", "moving"])
        if way == "latched":
            drive.link(random.uniform(-0.2, 0), parent, child, place, "/tf_static")
            continue
        # Each publisher has its own rate and jitter.
        velocity, spin_deg_s = random.normal(0, 3, 3), random.normal(0, 40, 3)
        for time_s in np.cumsum(random.uniform(0.5, 1.5, 40) * random.uniform(0.05, 0.3)) - 0.5:
            step_s = time_s * (way == "moving")
            drive.link(
                time_s, parent, child, place @ drives.pose(velocity * step_s, spin_deg_s * step_s)
            )
    for parent, child in (("f3", "f3"), ("", "f2"), ("f1", "")):
        drive.link(0.2, parent, child, random_pose(random), ["/tf", "/tf_static"][seed % 2])
    drive.link(0.3, "f0", "f1", drives.pose((np.nan, 0, 0)))
    # tf2 normalises a quaternion, whatever its sign.
    for _, _, message in drive.records[::7]:
        turn = message.transforms[0].transform.rotation
        turn.x, turn.y, turn.z, turn.w = -1.02 * np.array([turn.x, turn.y, turn.z, turn.w])
    theirs = Buffer(Duration(seconds=100))
    for topic, _, message in drives.in_time_order(drive.records):
        insert = theirs.set_transform_static if "static" in topic else theirs.set_transform
        insert(as_ros(message, TFMessage).transforms[0], "test")
    for frame in frames:
        drive.cloud(0, frame=frame, topic=f"/{frame}/points")
    with open_frames(drive.write(tmp_path), Matching("/f8/points")) as source:
        ours = source.transform_buffer("f8")
        for _ in range(50):
            (target, origin), at_ns = random.choice(frames, 2).tolist(), ns(random.uniform(0, 0.9))
            found = theirs.lookup_transform(target, origin, Time(nanoseconds=at_ns)).transform
            place, turn, mount = (
                found.translation,
                found.rotation,
                ours.mount(target, origin, at_ns),
            )
            assert mount[:3, 3] == pytest.approx([place.x, place.y, place.z], abs=1e-6)
            expected = Rotation.from_quat([turn.x, turn.y, turn.z, turn.w]).as_matrix()
            assert mount[:3, :3] == pytest.approx(expected, abs=1e-6)
