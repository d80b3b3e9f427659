"""`calibrate rig` on a simulated vehicle whose transforms and clocks were spoiled."""

import json
import re
import shlex
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml
from rosbags.highlevel import AnyReader
from scipy.spatial.transform import Rotation

from carla_sync.calibration.rig.vehicle import calibrate_vehicle
from carla_sync.dataset.lidars.odometry import LidarTrajectory
from carla_sync.dataset.lidars.sweeps import Sweep
from carla_sync.dataset.transforms.buffer import TransformBuffer
from carla_sync.dataset.transforms.links import PoseTrack
from carla_sync.errors import CarlaSyncError
from support import drives, faults
from support.boards import calibrate, run, true_transform
from support.drives import pose
from support.foreign_bags import write_bag
from support.recordings import P, Recorded, stamp
from support.rigs import sensor

ODD_NAME = "<b>&side"


def apart(found, truth):
    """In degrees, and in metres."""
    turn = Rotation.from_matrix(np.array(found)[:3, :3] @ truth[:3, :3].T).magnitude()
    return np.degrees(turn), np.linalg.norm(np.array(found)[:3, 3] - truth[:3, 3])


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory, slow):
    """From a bag with no poses, a late camera, a camera that tf does not know, and one that has no
    camera_info."""
    top = tmp_path_factory.mktemp("rig")
    roof = faults.lidar(x=0.5, z=2.4, yaw=10, pitch=2)
    side = faults.lidar(id="side", x=1.0, y=0.6, z=2.2, yaw=40, roll=5)
    rear = faults.camera(id="rear", x=-1.0, z=2.0, yaw=170, rate_hz=2)
    sensors = roof, side, faults.camera(), rear, sensor("rgb", id="loose"), faults.imu()
    ours = faults.drive(top / "ours", *sensors, duration=6, seed=11, traffic_density=0.3)
    names = "lidar", "side", "rgb_optical", "imu"
    truth = {name: Recorded(ours).ego_from(f"ego_vehicle/{name}") for name in names}
    errors_deg = {"lidar": (0, 1.5, -1), "side": (3, -8, 10), "rgb_optical": (1, 1, 0)}
    records = []
    with AnyReader([ours]) as reader:
        for connection, log_ns, data in reader.messages():
            if (
                connection.msgtype.startswith("sensor_msgs")
                and "loose/camera" not in connection.topic
            ):
                message = reader.deserialize(data, connection.msgtype)
                if connection.topic.startswith(f"{P}/rgb"):
                    time = message.header.stamp
                    time.sec, time.nanosec = divmod(stamp(message) + 30_000_000, 10**9)
                if connection.topic == f"{P}/side":
                    message.header.frame_id = ODD_NAME
                records.append((connection.topic, log_ns, message))
    for name, mount in truth.items():
        child = ODD_NAME if name == "side" else f"ego_vehicle/{name}"
        wrong = mount @ pose(rotvec_deg=errors_deg.get(name, (0, 0, 0)))
        records.insert(0, drives.mount("ego_vehicle", child, wrong, records[0][1]))
    truth["rear"] = Recorded(ours).ego_from("ego_vehicle/rear_optical")
    result = run("calibrate", "rig", write_bag(top, records), "-o", top / "out", "--lidar", "lidar")
    assert result.exit_code == 0, result.output
    (top / "printed.txt").write_text(result.output)
    parts = json.loads((top / "out/rig.json").read_text())["parts"]
    return top / "out", {part["topic"].removeprefix(f"{P}/"): part for part in parts}, truth


def test_each_sensor_is_put_right_or_named(calibrated):
    folder, parts, truth = calibrated
    from_lidar = {name: np.linalg.inv(mount) @ truth["lidar"] for name, mount in truth.items()}
    vehicle, camera, side, imu = (
        yaml.safe_load((folder / parts[topic]["file"]).read_text())
        for topic in ("", "rgb/image", "side", "imu")
    )
    assert np.less(apart(vehicle["vehicle_from_lidar"], truth["lidar"]), (0.3, 1e-6)).all()
    assert vehicle["height_above_road_m"] == pytest.approx(2.4, abs=0.03)
    assert np.less(apart(camera["camera_from_lidar"], from_lidar["rgb_optical"]), (0.3, 0.06)).all()
    assert camera["time_offset_s"] == pytest.approx(-0.03, abs=0.005)
    side_from_lidar = np.linalg.inv(side["reference_from_lidar"])
    assert np.less(apart(side_from_lidar, from_lidar["side"]), (0.2, 0.04)).all()
    assert apart(imu["imu_from_lidar"], from_lidar["imu"])[0] < 1
    assert [parts[topic]["outcome"] for topic in ("", "rgb/image", "side")] == ["corrected"] * 3
    rear = parts["rear/image"]
    assert rear["outcome"] == "found" and not rear["solved_with"]
    miss = apart(rear["calibration"]["camera_from_lidar"], from_lidar["rear"])
    assert np.less(miss, (0.3, 0.06)).all()
    loose = parts["loose/image"]
    assert (loose["outcome"], loose["file"]) == ("undetermined", None)
    assert "has no intrinsics" in loose["warnings"][0]


def test_the_urdf_holds_the_files_transforms(calibrated):
    _, parts, _ = calibrated
    robot, joints = ElementTree.parse(calibrated[0] / "rig.urdf").getroot(), {}
    for joint in robot.iter("joint"):
        xyz, rpy = (np.array(joint.find("origin").get(k).split(), float) for k in ("xyz", "rpy"))
        roll, pitch, yaw = (pose(rotvec_deg=turn) for turn in np.diag(np.degrees(rpy)))
        links = joint.find("parent").get("link"), joint.find("child").get("link")
        joints[links] = pose(xyz) @ yaw @ pitch @ roll
    lidar = "ego_vehicle/lidar"
    expected = {
        ("ego_vehicle", lidar): parts[""]["calibration"]["vehicle_from_lidar"],
        (lidar, "ego_vehicle/rgb_optical"): parts["rgb/image"]["calibration"]["lidar_from_camera"],
        (lidar, "ego_vehicle/rear_optical"): parts["rear/image"]["calibration"][
            "lidar_from_camera"
        ],
        (lidar, ODD_NAME): parts["side"]["calibration"]["reference_from_lidar"],
        (lidar, "ego_vehicle/imu"): parts["imu"]["calibration"]["lidar_from_imu"],
    }
    assert joints.keys() == expected.keys()
    assert all(np.allclose(joints[links], expected[links], atol=1e-6) for links in joints)
    assert sorted(link.get("name") for link in robot.iter("link")) == sorted({*sum(joints, ())})


def test_the_page_has_pictures_and_doubts_and_keeps_names_as_text(calibrated):
    page = (calibrated[0] / "report.html").read_text()
    assert page.count("data:image/jpeg") == 10 and "has no intrinsics" in page
    assert "<pre" not in page and page.count("<figcaption>") == 10
    # CARLA's yaw of 10 and pitch of 2 degrees are to the right and upwards.
    overview = page.split("<table>")[2]
    rows = [re.findall(r"<td[^>]*>(.*?)</td>", row) for row in overview.split("<tr>")[2:]]
    angles_deg = {row[0]: np.array(row[4:], float) for row in rows}
    assert angles_deg[rows[0][0]] == pytest.approx((0, -2, -10), abs=0.3)
    assert angles_deg[calibrated[1]["rgb/image"]["name"]] == pytest.approx((0, 0, 0), abs=0.4)
    assert ODD_NAME not in page and "&lt;b&gt;&amp;side" in page


def test_the_printed_command_puts_the_results_into_the_bag(calibrated, tmp_path):
    folder, parts, _ = calibrated
    command = (folder.parent / "printed.txt").read_text().partition("carla-sync rewrite")[2]
    words = [tmp_path / "new" if w == "NEW" else w for w in shlex.split(command.splitlines()[0])]
    assert run("rewrite", *words).exit_code == 0
    with AnyReader([tmp_path / "new"]) as reader:
        read = [(c.topic, reader.deserialize(data, c.msgtype)) for c, _, data in reader.messages()]
    mounts = {
        link.child_frame_id: link.transform.rotation
        for topic, message in read
        if topic == "/tf_static"
        for link in message.transforms
    }
    turn = Rotation.from_quat([getattr(mounts["ego_vehicle/lidar"], part) for part in "xyzw"])
    assert np.allclose(
        turn.as_matrix(), np.array(parts[""]["calibration"]["vehicle_from_lidar"])[:3, :3]
    )
    image, sweep = (
        next(m for t, m in read if t == f"{P}/{name}") for name in ("rgb/image", "lidar")
    )
    assert (stamp(image) - stamp(sweep) + 25e6) % 50e6 == pytest.approx(25e6, abs=5e6)
    # These two are on time, so their stamps must still equal the LiDAR's.
    stamps = [{stamp(m) for t, m in read if t == f"{P}/{n}"} for n in ("lidar", "side", "imu")]
    assert stamps[0] == stamps[1] and stamps[0] <= stamps[2]


def slalom(vehicle_from_lidar, speed_m_s):
    """The rear axle's middle follows its heading over a flat road, at one speed or at 99."""
    times_s, poses = np.arange(100) / 10, [pose()]
    for time_s, step_m in zip(times_s[1:], np.broadcast_to(speed_m_s, 99) / 10, strict=True):
        half = pose(rotvec_deg=(0, 0, np.sin(time_s)))
        poses.append(poses[-1] @ half @ pose((step_m, 0, 0)) @ half)
    road = np.random.default_rng(0).uniform(-20, 20, (5000, 3)) * (1, 1, 0.001)
    xyz = (road - vehicle_from_lidar[:3, 3]) @ vehicle_from_lidar[:3, :3]
    path = LidarTrajectory((times_s * 1e9).astype(int), np.array(poses) @ vehicle_from_lidar)
    return [path], [Sweep(xyz, np.arange(len(xyz)), np.zeros(0), 0)] * 10


@pytest.mark.parametrize(
    "turn_deg", [(2, -3, 5), (0, 10, 90), (5, 0, 179), (178, 0, 0), (80, 0, 0)]
)
def test_with_no_start_the_road_and_the_turns_place_the_lidar(turn_deg):
    truth = pose((1.4, 0, 1.9), turn_deg)
    found = calibrate_vehicle(*slalom(truth, 6), None, ("base_link", "lidar"))
    assert np.less(apart(found.sensor_from_lidar, truth), (0.05, 0.01)).all()


def test_a_right_mount_is_kept_also_in_reverse_and_standing_still_is_refused():
    truth = pose((1.4, 0.3, 1.9), (180, 0, 0))
    found = calibrate_vehicle(*slalom(truth, -3), truth, ("base_link", "lidar"))
    assert found.improved is False and (found.sensor_from_lidar == truth).all()
    with pytest.raises(CarlaSyncError, match="hardly moves"):
        calibrate_vehicle(*slalom(truth, 0), truth, ("base_link", "lidar"))


@pytest.mark.parametrize(("yaw_deg", "speed_m_s"), [(180, 6), (100, 3)])
def test_a_placeholder_mount_does_not_make_the_vehicle_seem_to_reverse(yaw_deg, speed_m_s):
    truth = pose((1.4, 0, 1.9), (0, 0, yaw_deg))
    placeholder = pose((1.4, 0, 1.9))
    found = calibrate_vehicle(*slalom(truth, speed_m_s), placeholder, ("base_link", "lidar"))
    assert found.improved and apart(found.sensor_from_lidar, truth)[0] < 0.1


def mount_found(truth, speed_m_s, start=None, **keys):
    frames = "base_link", "lidar"
    return calibrate_vehicle(*slalom(truth, speed_m_s), start, frames, **keys).sensor_from_lidar


def odometry(speed_m_s, has_heading=True):
    ((times_ns, poses),), _ = slalom(pose(), speed_m_s)
    if not has_heading:
        poses[:, :3, :3] = np.eye(3)
    track = PoseTrack.of("odom", "base_link", "/odom", times_ns, poses)
    return TransformBuffer([], [track], "base_link")


@pytest.mark.parametrize(("ahead_m", "speed_m_s"), [(-0.8, -1.5), (0, -4), (1.4, -6), (3.5, -2.5)])
def test_a_drive_in_reverse_is_refused_unless_odometry_tells(ahead_m, speed_m_s):
    truth = pose((ahead_m, 0, 1.9), (0, 0, 30))
    with pytest.raises(CarlaSyncError, match="forwards or in reverse"):
        mount_found(truth, speed_m_s)
    found = mount_found(truth, speed_m_s, poses=odometry(speed_m_s))
    assert np.less(apart(found, truth), (0.1, 0.02)).all()


@pytest.mark.parametrize(
    ("ahead_m", "speed_m_s", "keys"),
    [
        pytest.param(0, np.repeat([-2.5, 6.5], [80, 19]), {}, id="further back, faster forwards"),
        pytest.param(1.4, np.repeat([-3, 6], [49, 50]), {}, id="there and back"),
        pytest.param(1.2, 3, {}, id="slow, with the LiDAR ahead of the axle"),
        pytest.param(0, 1.5, {"all_sweeps": 1000}, id="slow and long"),
        pytest.param(0, 1.5, {"poses": odometry(1.5)}, id="slow, with odometry"),
        pytest.param(-1, 7, {}, id="a LiDAR on the tail"),
    ],
)
def test_the_front_is_told_from_the_back(ahead_m, speed_m_s, keys):
    truth = pose((ahead_m, 0, 1.9), (0, 0, -120))
    assert np.less(apart(mount_found(truth, speed_m_s, **keys), truth), (0.1, 0.02)).all()


def test_a_doubtful_record_of_reversing_is_neither_believed_nor_overruled():
    truth, turned = pose((1.4, 0, 1.9)), pose((1.4, 0, 1.9), (0, 0, 180))
    with pytest.raises(CarlaSyncError, match="recorded transforms say that the vehicle reverses"):
        mount_found(truth, 3, turned)
    with pytest.raises(CarlaSyncError, match="recorded poses say that the vehicle reverses"):
        mount_found(truth, -8, poses=odometry(-8))
    with pytest.raises(CarlaSyncError, match="too slow and short"):
        mount_found(truth, 1.5, poses=odometry(-1.5, has_heading=False))


@pytest.mark.slow
def test_a_short_drive_of_a_small_true_rig_shows_no_fault(tmp_path):
    """Few edges and no turns leave much room for chance."""
    rays = {"channels": 16, "range": 80, "points_per_second": 80_000, "rotation_frequency": 10}
    sensors = [
        {"id": "rgb", "type": "sensor.camera.rgb", "x": 2.0, "z": 1.5},
        {"id": "top", "type": "sensor.lidar.ray_cast", "z": 2.5, "attributes": rays},
        {"id": "imu", "type": "sensor.other.imu"},
    ]
    sensors[0]["attributes"] = {"image_size_x": 320, "image_size_y": 160}
    rig = {"scenario": {"duration": 4, "seed": 1}, "sensors": sensors}
    (tmp_path / "rig.yaml").write_text(yaml.safe_dump(rig))
    bag = tmp_path / "bag"
    assert run("collect", tmp_path / "rig.yaml", "--simulator", "builtin", "-o", bag).exit_code == 0
    assert run("inspect", bag).exit_code == 0
    imu, _ = calibrate("imu", bag, tmp_path / "imu.yaml")
    assert not imu["start"]["improved"]
    assert len(imu["undetermined"]) == 5 and len(imu["warnings"]) == 2
    # De-skewing these clouds again fits a little better by chance, and would pass for a delay.
    start = pose(rotvec_deg=(1.2, -1.2, 1)) @ true_transform(Recorded(bag), "rgb", "top")
    initial = drives.extrinsics_file(tmp_path / "start.yaml", start)
    seen, _ = calibrate("scene", bag, tmp_path / "rgb.yaml", "--initial", initial)
    assert seen["start"]["verdict"] == "extrinsics" and "stamps" not in seen["start"]["reason"]
    if seen["time_offset_s"] is not None:
        assert abs(seen["time_offset_s"]) < 3 * seen["standard_deviations"]["time_offset_s"]
