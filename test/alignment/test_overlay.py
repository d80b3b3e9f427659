import base64
import re
import shlex

import cv2
import numpy as np
import pytest
import yaml
from rosbags.highlevel import AnyReader
from rosbags.rosbag2 import StoragePlugin, Writer
from scipy.spatial.transform import Rotation

from carla_sync.alignment import camera_frames
from carla_sync.alignment.drawing import depth_colours
from carla_sync.alignment.pairing import for_drawing, open_pairs
from carla_sync.calibration.results import ExtrinsicCalibration
from carla_sync.calibration.uncertainty import Uncertainty
from carla_sync.dataset.cameras.projection import ProjectionOptions, Projector
from carla_sync.dataset.formats.extrinsics import read_extrinsics
from carla_sync.dataset.matching_options import Matching
from support.drives import OPTICAL_FROM_BODY, extrinsics_file, overlay, pose
from support.faults import TurnedCamera
from support.foreign_bags import MS, S, run
from support.recordings import P, image, stamp
from support.rigs import make_rig, sensor
from support.worlds import car, record, scene, straight, wall

VIEW = {"image_size_x": 480, "image_size_y": 270, "fov": 90}
RAYS = {"channels": 32, "points_per_second": 256000, "noise_stddev": 0.02}
FEWER = "--every", 2


@pytest.fixture(scope="module")
def drive(tmp_path_factory):
    rig = make_rig(sensor("rgb", VIEW), sensor("lidar", RAYS), duration=5, seed=11)
    return record(tmp_path_factory.mktemp("drive") / "drive", rig)


def true_mount(recorded):
    ego_from = recorded.ego_from
    return np.linalg.inv(ego_from("ego_vehicle/rgb_optical")) @ ego_from("ego_vehicle/lidar")


def with_late_images(source, target, delay_ns):
    with (
        AnyReader([source]) as reader,
        Writer(target, version=8, storage_plugin=StoragePlugin.MCAP) as writer,
    ):
        store = reader.typestore
        topics = {
            c.id: writer.add_connection(c.topic, c.msgtype, typestore=store)
            for c in reader.connections
        }
        for connection, log_ns, data in reader.messages():
            if connection.topic.endswith("/image"):
                message = reader.deserialize(data, connection.msgtype)
                at = message.header.stamp
                at.sec, at.nanosec = divmod(stamp(message) + delay_ns, S)
                data = store.serialize_cdr(message, connection.msgtype)
            writer.write(topics[connection.id], log_ns, data)
    return target


@pytest.mark.slow
def test_a_clean_recording_is_aligned_as_a_bag_and_as_a_folder(drive, tmp_path):
    report = overlay(drive.folder, tmp_path / "out", *FEWER)
    entry = report["cameras"]["rgb"]
    assert report["verdict"] == "aligned" and report["motion_compensated"]
    speeds = [odometry.twist.twist.linear.x for odometry in drive["odometry"][1::4]]
    assert [row["speed_m_s"] for row in entry["frames"]] == pytest.approx(speeds, abs=0.1)
    assert entry["still"]["frames"] == sum(speed < 0.3 for speed in speeds) > 0
    assert entry["still"]["frames"] + entry["moving"]["frames"] == 25
    account = {"messages": 50, "exported": 25, "left_out": {"skipped_by_every": 25}}
    assert report["matching"] == {f"{P}/lidar": account, f"{P}/rgb/image": account}
    scores = [row["score_px"] for row in entry["frames"]]
    assert entry["stability"]["deviation_px"] == pytest.approx(np.std(scores), abs=1e-3)
    drawn = cv2.imread(str(tmp_path / "out/overlays/rgb/000000.png"))
    assert 0.01 < (drawn != image(drive["rgb/image"][0])).any(axis=2).mean() < 0.2
    run("unpack", drive.folder, "-o", tmp_path / "pairs", *FEWER)
    again = overlay(tmp_path / "pairs", tmp_path / "again")
    assert (again["verdict"], again["score_px"]) == ("aligned", report["score_px"])


@pytest.mark.slow
@pytest.mark.parametrize("delay_ms", [30, -30])
def test_a_30_ms_delay_reads_as_timing_and_the_advice_cures_it(drive, tmp_path, delay_ms):
    late = with_late_images(drive.folder, tmp_path / "late", delay_ms * MS)
    said = run("overlay", late, "-o", tmp_path / "out", *FEWER)
    assert said.startswith(f"{tmp_path / 'out'}: timing")
    (advice,) = re.findall(r"--offset (\S+)", said)
    assert float(advice.rpartition("=")[2]) == pytest.approx(-delay_ms / 1e3, abs=0.005)
    assert overlay(late, tmp_path / "cured", "--offset", advice, *FEWER)["verdict"] == "aligned"


@pytest.mark.slow
@pytest.mark.parametrize("turn_deg", [(1, 0, 0), (0, -1, 0), (0, 0, 1)])
def test_a_degree_in_the_mount_reads_as_extrinsics(drive, tmp_path, turn_deg):
    file = extrinsics_file(tmp_path / "e.yaml", pose(rotvec_deg=turn_deg) @ true_mount(drive))
    report = overlay(drive.folder, tmp_path / "out", "--extrinsics", file, *FEWER)
    assert report["verdict"] == "extrinsics"
    assert report["cameras"]["rgb"]["turn_deg"] == pytest.approx(-np.array(turn_deg), abs=0.25)


@pytest.mark.slow
@pytest.mark.parametrize(("yaw_deg", "verdict"), [(2, "extrinsics"), (20, "undetermined")])
def test_a_camera_that_is_knocked_late_in_the_drive_is_not_aligned(tmp_path, yaw_deg, verdict):
    sensors = sensor("rgb", VIEW, rate_hz=4), sensor("lidar", RAYS, rate_hz=4)
    rig = make_rig(*sensors, duration=6, seed=11)
    knocked = record(tmp_path / "bag", rig, TurnedCamera(3.9, yaw=yaw_deg))
    report = overlay(knocked.folder, tmp_path / "out")
    assert report["verdict"] == verdict and "around frame 000015" in report["reason"]
    assert "turn_deg" not in report["cameras"]["rgb"]


@pytest.mark.parametrize("mistake", ["inverted", "optical"])
def test_the_usual_mix_ups_are_named(drive, tmp_path, mistake):
    right = true_mount(drive)
    wrong = np.linalg.inv(right) if mistake == "inverted" else OPTICAL_FROM_BODY.T @ right
    file = extrinsics_file(tmp_path / "e.yaml", wrong)
    said = run(
        "overlay",
        drive.folder,
        "-o",
        tmp_path / "out",
        "--extrinsics",
        file,
        "--every",
        5,
        code=None,
    )
    assert "out: extrinsics" in said and re.search(f"The transform fits .*{mistake}", said)


def test_an_overlay_with_no_point_on_it_is_an_error(drive, tmp_path):
    file = extrinsics_file(tmp_path / "e.yaml", pose((0, 0, -500)))
    said = run(
        "overlay", drive.folder, "-o", tmp_path / "out", "--extrinsics", file, "--every", 25, code=1
    )
    assert "No LiDAR point lands in any image" in said


@pytest.mark.slow
def test_at_one_speed_on_a_straight_road_the_data_cannot_tell(tmp_path):
    parked = [car(10 + i, straight(0, 10 + 7 * i, 4 if i % 2 else -5)) for i in range(8)]
    rig = make_rig(sensor("rgb", VIEW), sensor("lidar", RAYS), duration=1.5)
    steady = record(tmp_path / "bag", rig, scene(*parked, wall(70), ego=straight(12)))
    report = overlay(steady.folder, tmp_path / "out", "--offset", f"{P}/rgb/image=0.03")
    assert report["verdict"] == "undetermined" and "change of speed" in report["reason"]


def test_a_bare_wall_cannot_tell_either(tmp_path):
    bare = record(tmp_path / "bag", make_rig(sensor("rgb"), sensor("lidar")), scene(wall(8)))
    assert overlay(bare.folder, tmp_path / "out")["verdict"] == "undetermined"


@pytest.mark.parametrize("gap_ms", [0, 40])
def test_the_offset_on_a_crossing_car_is_its_speed_times_the_gap(tmp_path, gap_ms):
    crossing = car(7, lambda t: straight(0, 13.5)(t)._replace(y=10 * t - 5))
    rig = make_rig(sensor("rgb", VIEW), sensor("lidar", RAYS, sweep="tick"), tick_hz=10)
    recorded = record(tmp_path / "bag", rig, scene(crossing))
    report = overlay(recorded.folder, tmp_path / "out", "--offset", f"{P}/rgb/image={gap_ms / 1e3}")
    found = report["cameras"]["rgb"]["moving_objects"]
    # Its near face is 10 m from a camera with a focal length of 240 px.
    assert found["offset_px"]["median"] == pytest.approx(240 * 10 * gap_ms / 1e3 / 10, abs=0.3)
    assert found["over_limit"] == (found["sightings"] if gap_ms else 0) and found["sightings"] >= 9


def test_every_kind_of_image_is_drawn_on_and_one_file_serves_a_shared_mount(tmp_path):
    kinds = ("rgb", "depth", "semantic", "instance")
    recorded = record(tmp_path / "bag", make_rig(*map(sensor, (*kinds, "lidar")), duration=0.2))
    file = extrinsics_file(tmp_path / "e.yaml", true_mount(recorded))
    overlay(recorded.folder, tmp_path / "out", "--extrinsics", file, "--save-points")
    u, v, depth_m, _ = np.load(tmp_path / "out/points/depth/000001.npy").T
    truth_m = image(recorded["depth/image"][1])[np.rint(v).astype(int), np.rint(u).astype(int)]
    assert np.median(abs(depth_m / truth_m - 1)) < 0.02
    assert {p.parent.name for p in tmp_path.glob("out/overlays/*/000001.png")} == set(kinds)


def test_the_health_report_shows_overlays(drive, tmp_path):
    run("inspect", drive.folder, "--no-check", "--html", tmp_path / "report.html")
    found = re.findall(r"image/jpeg;base64,([^\"]+)", (tmp_path / "report.html").read_text())
    files = [np.frombuffer(base64.b64decode(text), np.uint8) for text in found]
    assert [cv2.imdecode(file, cv2.IMREAD_COLOR).shape for file in files] == [(270, 480, 3)] * 4


def test_an_extrinsics_file_holds_both_directions_and_tfs_arguments(tmp_path):
    lidar_from_camera = pose((0.3, -0.1, 0.2), (10, 20, 30))
    path = tmp_path / "e.yaml"
    calibration = ExtrinsicCalibration(
        sensor_frame="a b",
        lidar_frame="os",
        sensor_from_lidar=np.linalg.inv(lidar_from_camera),
        uncertainty=Uncertainty(np.zeros((6, 6))),
        warnings=[],
        overlays=[],
    )
    path.write_text(calibration.file_text())
    words = shlex.split(yaml.safe_load(path.read_text())["static_transform_publisher"])
    assert words[-4:] == ["--frame-id", "os", "--child-frame-id", "a b"]
    numbers = np.array(words[1:14:2], float)
    assert numbers[:3] == pytest.approx((0.3, -0.1, 0.2))
    assert np.degrees(Rotation.from_quat(numbers[3:]).as_rotvec()) == pytest.approx((10, 20, 30))
    again = read_extrinsics(path).camera_from_lidar
    assert again @ lidar_from_camera == pytest.approx(np.eye(4), abs=1e-8)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"other": 1}, "has no camera_from_lidar"),
        ({"camera_from_lidar": [1, 2, "x"]}, "not a matrix"),
        ({"camera_from_lidar": np.diag([1, -1, 1, 1]).tolist()}, "mirrors"),
        ({"camera_from_lidar": pose((1, 2, 3)).T.tolist()}, "row by row"),
        (
            dict.fromkeys(("camera_from_lidar", "lidar_from_camera"), pose((1, 0, 0)).tolist()),
            "inverse",
        ),
        ({"camera_from_lidar": pose().tolist()}, "which camera"),
    ],
)
def test_bad_extrinsics_are_refused_before_any_output(street, tmp_path, content, cause):
    (file := tmp_path / "e.yaml").write_text(yaml.safe_dump(content))
    said = run("overlay", street.folder, "-o", tmp_path / "out", "--extrinsics", file, code=2)
    assert cause in said and not (tmp_path / "out").exists()


def test_without_the_check_the_pictures_are_the_same_and_nothing_is_judged(drive, tmp_path):
    options = "--every", 25
    checked = overlay(drive.folder, tmp_path / "checked", *options)["cameras"]["rgb"]
    report = overlay(drive.folder, tmp_path / "drawn", *options, "--no-check")
    assert (report["verdict"], report["score_px"]) == ("undetermined", None)
    assert checked["checked"] and not report["cameras"]["rgb"]["checked"]
    one, other = (tmp_path / name / "overlays/rgb/000001.png" for name in ("checked", "drawn"))
    assert one.read_bytes() == other.read_bytes()


def test_a_class_image_is_checked_only_if_it_is_named(tmp_path):
    rig = make_rig(*map(sensor, ("rgb", "semantic", "lidar")), duration=0.1)
    bag = record(tmp_path / "bag", rig).folder
    for name, options in enumerate([(), ("--camera", "rgb", "--camera", "semantic")]):
        cameras = overlay(bag, tmp_path / str(name), *options)["cameras"]
        assert (cameras["rgb"]["checked"], cameras["semantic"]["checked"]) == (True, bool(options))


def test_only_what_the_camera_sees_is_drawn(tmp_path):
    """The roof LiDAR sees the vehicle's bonnet, and over a car that hides the road from the low
    camera. The simulated camera sees neither."""
    low = {"x": 0.5, "z": 1.55}
    rays = {"channels": 64, "points_per_second": 640000, "lower_fov": -35}
    sensors = sensor("rgb", VIEW, **low), sensor("depth", VIEW, **low), sensor("lidar", rays)
    parked = car(7, straight(0, 8, 1))
    recorded = record(tmp_path / "bag", make_rig(*sensors, duration=0.1), scene(parked, wall(40)))
    overlay(recorded.folder, tmp_path / "out", "--no-check", "--save-points")
    u, v, depth_m, _ = np.load(tmp_path / "out/points/rgb/000000.npy").T
    pixels = np.rint(v).astype(int), np.rint(u).astype(int)
    picture = cv2.imread(str(tmp_path / "out/overlays/rgb/000000.png"))
    true_m = image(recorded["depth/image"][0])
    # Red is near, and green or blue is 15 m and more.
    is_drawn = (picture != image(recorded["rgb/image"][0])).any(axis=2)
    looks_far = is_drawn & (picture[..., 1] > picture[..., 2])
    on_the_car = cv2.erode(np.uint8(true_m < 10), np.ones((5, 5))) > 0
    assert (on_the_car[pixels] & (depth_m > 15)).sum() > 100 and not (looks_far & on_the_car).any()
    is_own = depth_m < 2
    has_its_colour = (picture[pixels] == depth_colours(depth_m)).all(axis=1)
    assert is_own.sum() > 100 and not has_its_colour[is_own].any()
    assert is_drawn[pixels][abs(depth_m / true_m[pixels] - 1) < 0.02].mean() > 0.97
    # The legend runs from red to blue, where the sky has no points.
    near, far = picture[10, -185].astype(int), picture[10, -50].astype(int)
    assert near[2] > near[0] + 80 and far[0] > far[2] + 80


@pytest.mark.slow
def test_eight_frames_decide_only_if_each_agrees_and_they_rule_out_every_fault(drive, monkeypatch):
    def judged(rules_out_faults, **projection):
        monkeypatch.setattr(camera_frames, "rules_out_faults", lambda _: rules_out_faults)
        with open_pairs(drive.folder, for_drawing(Matching(), [])) as frames:
            projector = Projector(frames, ProjectionOptions(**projection))
            camera = camera_frames.CameraFrames(frames, projector, "rgb")
            return list(camera.judge(10, may_stop_early=True)[1])

    some, every = judged(True), judged(False)
    assert (len(some), len(every)) == (8, 10) and every == sorted({*some, *every})
    turned = pose(rotvec_deg=(0, 2, 0)) @ true_mount(drive)
    file = read_extrinsics(extrinsics_file(drive.folder.with_name("turned.yaml"), turned))
    assert len(judged(True, extrinsics=[file])) == 10


def test_a_late_camera_that_is_left_out_does_not_widen_the_threshold(tmp_path):
    small = {"image_size_x": 32, "image_size_y": 18}
    cameras = (sensor("rgb", small) | {"id": name} for name in ("front", "left"))
    lidar = sensor("lidar", {"points_per_second": 1600, "rotation_frequency": 5})
    bag = record(tmp_path / "drive", make_rig(*cameras, lidar, duration=1)).folder

    def is_widened(camera, **options):
        matching = Matching(offsets_ns={"left": 80 * MS}, **options)
        with open_pairs(bag, for_drawing(matching, [camera])) as frames:
            return any(note.code == "wide-pairs" for note in frames.warnings)

    assert not is_widened("front") and not is_widened("front", optional=["left"])
    assert is_widened("left")
    # Here every frame needs the late camera, so none would be complete otherwise.
    assert is_widened("front", topics=["front", "left"])
