import numpy as np
import pytest

from carla_sync.api import Deskewing, open_dataset
from carla_sync.geometry.trajectories import NoPose, Trajectory
from support import drives
from support.drives import OPTICAL_FROM_BODY, pose, turning
from support.foreign_bags import LIDAR, MS, T0, S, messages, ring, run, write_bag
from support.recordings import moved

BASE_FROM_LIDAR = pose((1.2, 0.1, 1.9), (0, 2, 90))
BASE_FROM_CAMERA = pose((1.8, -0.3, 1.4), (0, 0, -10)) @ OPTICAL_FROM_BODY.T
K = [[300, 0, 159.5], [0, 300, 119.5], [0, 0, 1]]
BLANK = np.zeros((240, 320, 3), np.uint8)
START_S, WALL_X = 0.2, 30.0
SWEEP_S = np.linspace(0, 0.1, 600)
WALL = np.column_stack([np.full(600, WALL_X), np.linspace(25, -25, 600), np.tile([0, 1, 2.0], 200)])
EPOCH_S = T0 / S + START_S
# The time field, its values, and how far into the sweep the header stamp is.
LAYOUTS = {
    "velodyne": ("time", "f4", SWEEP_S - 0.1, 0.1),
    "velodyne, first packet": ("time", "f4", SWEEP_S, 0),
    "ouster": ("t", "u4", SWEEP_S * 1e9, 0),
    "hesai": ("timestamp", "f8", EPOCH_S + SWEEP_S, 0),
    "robosense": ("timestamp", "f8", EPOCH_S + SWEEP_S, 0.1),
    "livox": ("timestamp", "f8", (EPOCH_S + SWEEP_S) * 1e9, 0),
    "livox, patched": ("offset_time", "u4", SWEEP_S * 1e9, 0),
    "nebula": ("time_stamp", "u4", SWEEP_S * 1e9, 0),
    "autoware, older": ("time_stamp", "f8", SWEEP_S, 0),
}


def measured():
    poses = (np.linalg.inv(turning(START_S + s) @ BASE_FROM_LIDAR) for s in SWEEP_S)
    return np.array([moved(at, point) for at, point in zip(poses, WALL, strict=True)])


def stamp_ns(marks_s):
    return T0 + round((START_S + marks_s) * S)


def wall_bag(folder, field, kind, values, marks_s, poses=None, cloud=None, late_ms=35):
    at_ns = stamp_ns(marks_s)
    records = [
        drives.mount("base_link", "lidar", BASE_FROM_LIDAR),
        drives.mount("base_link", "camera", BASE_FROM_CAMERA),
        *(drives.turning_poses(0.6) if poses is None else poses),
        cloud or drives.lidar(at_ns, measured(), [(field, kind)], **{field: values}),
        *drives.camera(at_ns + late_ms * MS, BLANK, K),
    ]
    return write_bag(folder, drives.in_time_order(records))


def off_the_wall_m(source, marks_s, **options):
    with open_dataset(source, **options) as dataset:
        xyz = dataset[0].sweep.xyz
    return abs(moved(turning(START_S + marks_s) @ BASE_FROM_LIDAR, xyz)[:, 0] - WALL_X).max()


@pytest.mark.parametrize("driver", LAYOUTS)
def test_a_wall_at_20_m_s_in_a_turn_is_flat(tmp_path, driver):
    bag, marks_s = wall_bag(tmp_path, *LAYOUTS[driver]), LAYOUTS[driver][3]
    assert off_the_wall_m(bag, marks_s) < 0.002
    assert off_the_wall_m(bag, marks_s, deskewing=Deskewing(enabled=False)) > 0.9


def test_a_livox_custom_message_is_flat_too(tmp_path):
    built, package = messages("mcap"), "livox_ros_driver2"
    point = "uint32 offset_time\nfloat32 x\nfloat32 y\nfloat32 z\nuint8 reflectivity\nuint8 tag\n"
    built.define(f"{package}/CustomPoint", f"{point}uint8 line")
    head = "std_msgs/Header header\nuint64 timebase\nuint32 point_num\nuint8 lidar_id\n"
    built.define(f"{package}/CustomMsg", f"{head}uint8[3] rsvd\nCustomPoint[] points")
    points = [
        built.make(f"{package}/CustomPoint", round(s * S), *xyz, 0, 0, 0)
        for s, xyz in zip(SWEEP_S, measured(), strict=True)
    ]
    about = built.header(stamp_ns(0), "lidar"), stamp_ns(0), len(points), 0, np.zeros(3, "u1")
    cloud = "/livox/lidar", stamp_ns(0), built.make(f"{package}/CustomMsg", *about, points)
    assert off_the_wall_m(wall_bag(tmp_path, "", "", None, 0, cloud=cloud), 0) < 0.002


def test_the_stamp_convention_and_unit_are_printed_and_can_be_overridden(tmp_path):
    bag = wall_bag(
        tmp_path, "t", "u4", SWEEP_S * 1e9, 0.1
    )  # counts from the start, stamped at the end
    assert off_the_wall_m(bag, 0.1) > 0.5
    assert off_the_wall_m(bag, 0.1, deskewing=Deskewing(stamp_marks="end")) < 0.002
    said = run("overlay", bag, "-o", tmp_path / "a")
    assert "relative nanoseconds over 100.0 ms" in said and "marks the start" in said
    assert "marks the end" in run("overlay", bag, "-o", tmp_path / "b", "--stamp-marks", "end")
    said = run("overlay", bag, "-o", tmp_path / "c", "--time-unit", "seconds")
    assert "not de-skewed, as the times in `t` span more than a sweep in seconds" in said


def test_unpack_deskews_once_and_only_when_asked(tmp_path):
    bag = wall_bag(tmp_path, *LAYOUTS["ouster"])
    assert "de-skewed to its stamp" in run("unpack", bag, "-o", tmp_path / "still", "--deskew")
    run("unpack", bag, "-o", tmp_path / "raw")
    as_is = {"deskewing": Deskewing(enabled=False)}
    assert off_the_wall_m(tmp_path / "still", 0, **as_is) < 0.002
    assert off_the_wall_m(tmp_path / "still", 0) < 0.002
    assert off_the_wall_m(tmp_path / "raw", 0, **as_is) > 0.9
    assert off_the_wall_m(tmp_path / "raw", 0) < 0.02
    unposed = wall_bag(tmp_path / "unposed", *LAYOUTS["ouster"], poses=[])
    assert "no poses" in run("unpack", unposed, "-o", tmp_path / "no", "--deskew", code=2)


def jumping_map():
    return [drives.tf(T0 + i * 10 * MS, "map", "odom", pose((i, 0, 0))) for i in range(61)]


@pytest.mark.parametrize("source", ["tf", "odometry", "tf under a jumping map"])
def test_points_land_where_the_camera_was_at_its_own_time(tmp_path, source):
    poses = drives.turning_poses(0.6, as_odometry=source == "odometry")
    poses += jumping_map() if "map" in source else []
    report = drives.overlay(
        wall_bag(tmp_path, *LAYOUTS["hesai"], poses=poses), tmp_path / "out", "--save-points"
    )
    u, v, depth_m, index = np.load(next(tmp_path.glob("out/points/*/000000.npy"))).T
    seen = moved(np.linalg.inv(turning(START_S + 0.035) @ BASE_FROM_CAMERA), WALL)
    pixels = (seen @ np.transpose(K))[:, :2] / seen[:, 2:]
    (expected,) = np.nonzero((abs(pixels - (159.5, 119.5)) < (160, 120)).all(axis=1))
    assert report["motion_compensated"] and index.tolist() == expected.tolist()
    assert abs(np.column_stack([u, v]) - pixels[expected]).max() < 0.02
    assert abs(depth_m - seen[expected, 2]).max() < 0.002


@pytest.mark.parametrize(("seconds", "cause"), [(None, "no poses"), (0.22, "after the last")])
def test_missing_poses_are_reported_and_never_extrapolated(tmp_path, seconds, cause):
    poses = drives.turning_poses(seconds) if seconds else []
    report = drives.overlay(wall_bag(tmp_path, *LAYOUTS["ouster"], poses=poses), tmp_path / "out")
    assert not report["motion_compensated"]
    for step in ("not compensated", "not de-skewed"):
        assert any(step in note and cause in note for note in report["notes"])


def test_poses_blend_but_not_across_a_gap_or_a_restart():
    half = np.sqrt(0.5)
    poses = np.array([[0, 0, 0, 0, 0, 0, 1], [4, 0, 0, 0, 0, -half, -half], [9, 0, 0, 0, 0, 0, 1]])
    track = Trajectory(T0 + np.array([0, S, 9 * S]), poses)
    assert track.at(T0 + S // 4)[0] == pytest.approx(pose((1, 0, 0), (0, 0, 22.5)))
    assert track.at(T0 + 9 * S)[0] == pytest.approx(pose((9, 0, 0)))
    for offset_ns, cause in ((-MS, "before"), (5 * S, "gap")):
        with pytest.raises(NoPose, match=cause):
            track.at(T0 + offset_ns)
    looped = Trajectory(T0 + np.array([0, 1, 2, 0, 1, 2]) * S, np.tile(poses, (2, 1)))
    with pytest.raises(NoPose, match="more than once"):
        looped.at(T0 + S)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(("kind", "huge"), [("f4", 3e38), ("f8", 1e300)])
def test_absurd_values_are_dropped_quietly_and_spoil_no_others(tmp_path, kind, huge):
    layout = [(name, kind) for name in ("x", "y", "z", "intensity")] + [("laser_id", "u1")]
    points = ring(300, extra=[("laser_id", "u1")]).astype(layout)
    points["intensity"], points["laser_id"] = 51, 7
    points["x"][:2], points["y"][1:3], points["intensity"][3] = huge, -huge, huge
    stamp_ns, k = T0 + 100 * MS, [[50, 0, 40], [0, 50, 30], [0, 0, 1]]
    records = [
        drives.mount("base_link", "lidar", drives.pose(rotvec_deg=(0, 0, 45))),
        drives.mount("base_link", "camera", np.linalg.inv(drives.OPTICAL_FROM_BODY)),
        *drives.turning_poses(0.3),
        (LIDAR, stamp_ns, messages().cloud(stamp_ns, points)),
        *drives.camera(stamp_ns, np.zeros((60, 80, 3), np.uint8), k),
    ]
    bag = write_bag(tmp_path, drives.in_time_order(records))
    run("inspect", bag, "--html", tmp_path / "report.html")
    assert "3 points with no return" in run("overlay", bag, "-o", tmp_path / "overlay")
    for layout in ("kitti", "bev", "nuscenes"):
        drives.export(layout, tmp_path / layout, bag)
    (file,) = tmp_path.glob("nuscenes/samples/LIDAR_TOP/*")
    written = np.fromfile(file, "<f4").reshape(-1, 5)
    assert written[1:, 3:] == pytest.approx(np.tile((51, 7), (296, 1)))


@pytest.mark.parametrize("points", [WALL[:0], WALL * np.nan])
def test_a_lidar_with_no_return_is_an_error_that_blames_the_lidar(tmp_path, points):
    at_ns = T0 + 100 * MS
    records = [
        drives.mount("base_link", "lidar", pose()),
        drives.mount("base_link", "camera", OPTICAL_FROM_BODY.T),
        *drives.turning_poses(0.2),
        drives.lidar(at_ns, points),
        *drives.camera(at_ns, BLANK, K),
    ]
    blind, out = write_bag(tmp_path, drives.in_time_order(records)), tmp_path / "out"
    for layout in ("nuscenes", "kitti", "bev"):
        assert "hold no return" in run("export", blind, "--format", layout, "-o", out, code=1)
        assert not out.exists()
    assert "hold no return" in run("overlay", blind, "-o", out, code=1)
