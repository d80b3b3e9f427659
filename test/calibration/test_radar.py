import json
import shlex
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml

from carla_sync.calibration.radar import calibrate_radar
from carla_sync.calibration.uncertainty import change_between
from carla_sync.dataset.sources.opening import open_frames
from carla_sync.errors import BadInputError, CarlaSyncError
from support import faults, radars
from support.drives import pose
from support.foreign_bags import republished, run
from support.radars import MOUNTS, noisy_scans, radar_bag, true_mount
from support.rigs import sensor

TEN_OFF = pose(rotvec_deg=(0, 0, 10))


@pytest.fixture(scope="module")
def drive(tmp_path_factory):
    return radars.record_drive(tmp_path_factory.mktemp("radars") / "drive", seed=1)


def yaw_error_deg(found, truth):
    return np.degrees(np.linalg.norm(change_between(truth, found.sensor_from_lidar)[:3]))


def calibrated(folder, drive, name="front_left", scans=None, **keys):
    keys.setdefault("mount", true_mount(name) @ TEN_OFF)
    return calibrate_radar(radar_bag(folder, drive, scans or noisy_scans(drive, name), **keys))


@pytest.mark.parametrize("name", MOUNTS)
def test_each_mount_is_found_from_ten_degrees_off_with_noise_and_traffic(drive, tmp_path, name):
    found = calibrated(tmp_path, drive, name)
    error_deg = yaw_error_deg(found, true_mount(name))
    assert error_deg < min(0.2, 3 * found.uncertainty.rotation_deg[2])
    assert found.improved and found.yaw_change_deg == pytest.approx(-10, abs=0.2)
    assert np.allclose(found.sensor_from_lidar[:3, 3], true_mount(name)[:3, 3])


def test_a_right_mount_is_kept_and_what_is_not_measured_is_named(drive, tmp_path):
    said = run(
        "calibrate", "radar", drive.folder, "--radar", "right", "-o", tmp_path / "radar.yaml"
    )
    assert "ROS's axes" in said and "stay as they were" in said and "Warning" not in said
    written = yaml.safe_load((tmp_path / "radar.yaml").read_text())
    assert np.allclose(written["vehicle_from_radar"], true_mount("right"), atol=1e-6)
    assert written["improved"] is False and written["radar_frame"] == "ego_vehicle/right"
    named = [(one["kind"], np.argmax(one["axis"])) for one in written["undetermined"]]
    assert named == [("rotation", 0), ("rotation", 1), *(("translation", n) for n in range(3))]


def as_vectors(xyz, rates):
    x, y, _ = (xyz * (rates / np.linalg.norm(xyz, axis=1))[:, None]).T
    return {"rcs": 0 * x, "vx": x, "vy": y, "vx_comp": 0 * x, "vy_comp": 0 * x}


def with_ground_speed_first(_, rates):
    return {"ground_relative_radial_velocity": 0 * rates, "radar_relative_radial_velocity": rates}


@pytest.mark.parametrize(
    ("fields", "positive"),
    [
        (lambda _, rates: {"doppler": -rates}, "approaching"),
        (as_vectors, "receding"),
        (with_ground_speed_first, "receding"),
    ],
)
def test_other_drivers_fields_and_signs_give_the_same_yaw(drive, tmp_path, fields, positive):
    flat = [(ns, xyz * (1, 1, 0), rates) for ns, xyz, rates in noisy_scans(drive, "front_left")]
    found = calibrated(tmp_path, drive, scans=flat, fields=fields)
    assert yaw_error_deg(found, true_mount("front_left")) < 0.2
    assert found.positive_range_rate == positive


def test_with_no_transform_the_targets_positions_decide_the_sign(drive, tmp_path):
    found = calibrated(tmp_path, drive, "back_left", mount=None, fields=lambda _, v: {"v_r": -v})
    assert yaw_error_deg(found, true_mount("back_left")) < 0.2 and found.improved is None


def test_fast_wheel_odometry_and_a_wrong_position_do_not_bias_the_yaw(drive, tmp_path):
    mount = pose((0.3, -0.2, 0)) @ true_mount("front_left") @ TEN_OFF
    found = calibrated(tmp_path, drive, mount=mount, speed_scale=1.03)
    assert yaw_error_deg(found, true_mount("front_left")) < 0.2
    assert found.speed_scale == pytest.approx(1 / 1.03, abs=0.005)


@pytest.mark.parametrize("name", ["front", "front_left"])
def test_a_mirrored_azimuth_is_refused(drive, tmp_path, name):
    with pytest.raises(CarlaSyncError, match="upside down"):
        calibrated(tmp_path, drive, name, mirrored(noisy_scans(drive, name)))


def straight(drive, name, turn_deg=0):
    """Returns the scans from before the first bend, of a radar that is turned further left."""
    turn = pose(rotvec_deg=(0, 0, turn_deg))[:3, :3]
    return [(ns, xyz @ turn, rates) for ns, xyz, rates in list(noisy_scans(drive, name))[:46]]


def mirrored(scans):
    return [(ns, xyz * (1, -1, 1), rates) for ns, xyz, rates in scans]


@pytest.mark.parametrize(
    ("name", "turn_deg", "mount"), [("front", 4, true_mount("front")), ("front_left", 0, None)]
)
def test_a_straight_drive_gives_no_yaw_that_a_mirror_would_change(
    drive, tmp_path, name, turn_deg, mount
):
    with pytest.raises(CarlaSyncError, match="does not show whether"):
        calibrated(tmp_path, drive, name, mirrored(straight(drive, name, turn_deg)), mount=mount)


@pytest.mark.parametrize("name", MOUNTS)
def test_a_straight_drive_serves_if_the_start_or_the_yaw_leaves_no_doubt(drive, tmp_path, name):
    found = calibrated(tmp_path, drive, name, straight(drive, name))
    assert yaw_error_deg(found, true_mount(name)) < 0.2
    # These two look along the road, so their yaw is the same either way up.
    assert any("upside down" in n.sentence for n in found.warnings) == (name in ("front", "back"))


def test_a_slight_bend_shows_a_mirrored_radar(drive, tmp_path):
    """The vehicle's heading changes by 13 degrees in the last second."""
    with pytest.raises(CarlaSyncError, match="as if it were upside down"):
        calibrated(tmp_path, drive, "front", mirrored(noisy_scans(drive, "front"))[:58])


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"fields": lambda _, rates: {"doppler": 3.6 * rates}}, "in m/s"),
        ({"fields": lambda _, rates: {"doppler": 0 * rates}}, "not ego-motion compensated"),
        ({"fields": lambda _, rates: {"rcs": rates}}, "no field for the range rate"),
        ({"heading_deg": 20}, "does not travel along its x axis"),
        ({"speed_scale": 1e-3}, "known to move"),
        ({"speed_scale": None}, "neither the vehicle's poses nor a LiDAR"),
    ],
)
def test_data_that_cannot_show_the_yaw_is_refused(drive, tmp_path, keys, cause):
    with pytest.raises(CarlaSyncError, match=cause):
        calibrated(tmp_path, drive, "right", **keys)


def test_a_vehicle_that_reverses_gives_the_same_yaw(drive, tmp_path):
    """The drive is played backwards, which negates every range rate."""
    scans = list(noisy_scans(drive, "right"))
    mirror_ns = scans[0][0] + scans[-1][0]
    backwards = SimpleNamespace(map_from=lambda frame, ns: drive.map_from(frame, mirror_ns - ns))
    scans = [(mirror_ns - ns, xyz, -rates) for ns, xyz, rates in reversed(scans)]
    found = calibrated(tmp_path, backwards, "right", scans)
    assert yaw_error_deg(found, true_mount("right")) < 0.2
    assert found.positive_range_rate == "receding"


def test_a_start_at_right_angles_does_not_decide_which_way_a_radar_faces(drive, tmp_path):
    """Targets that are never seen twice make no map, so only the start could decide."""
    scans = list(noisy_scans(drive, "right"))[40:70]
    rng = np.random.default_rng(0)
    scans = [(ns, xyz * rng.uniform(1, 1000, (len(xyz), 1)), rates) for ns, xyz, rates in scans]
    start = pose((1, -0.9, 0.8), (0, 0, 5))
    with pytest.raises(CarlaSyncError, match="two opposite ways"):
        calibrated(tmp_path, drive, "right", scans, mount=start)


def test_an_unpacked_folder_gives_the_yaw_too(drive, tmp_path):
    bag = radar_bag(tmp_path, drive, noisy_scans(drive, "back"), mount=true_mount("back") @ TEN_OFF)
    run("unpack", bag, "-o", tmp_path / "folder")
    assert yaw_error_deg(calibrate_radar(tmp_path / "folder"), true_mount("back")) < 0.2


def test_several_radars_need_a_name(drive):
    with pytest.raises(BadInputError, match="more than one radar"):
        calibrate_radar(drive.folder)


@pytest.mark.parametrize("mount", [true_mount("front") @ TEN_OFF, None], ids=["wrong", "missing"])
def test_rewrite_puts_the_result_on_tf(drive, tmp_path, mount):
    bag = radar_bag(tmp_path, drive, noisy_scans(drive, "front"), mount=mount)
    run("calibrate", "radar", bag, "-o", tmp_path / "a.yaml")
    first = yaml.safe_load((tmp_path / "a.yaml").read_text())
    run("rewrite", bag, "-o", tmp_path / "fixed", "--extrinsics", tmp_path / "a.yaml")
    again = calibrate_radar(tmp_path / "fixed")
    assert again.improved is False
    assert np.allclose(again.sensor_from_lidar, first["vehicle_from_radar"], atol=1e-6)


@pytest.fixture(scope="module")
def without_poses(tmp_path_factory):
    folder = tmp_path_factory.mktemp("no_poses")
    radar = sensor("radar", {"horizontal_fov": 90}, yaw=30)
    lidar = sensor("lidar", {"channels": 32, "points_per_second": 80_000}, x=1.0, yaw=20)
    source = faults.drive(folder / "drive", lidar, radar, duration=4, tick_hz=10)
    return republished(
        source, folder / "bag", rename=lambda t: None if t.endswith(("/tf", "odometry")) else t
    )


BESIDE_LIDAR = pose((2.3, 0, 0.8), (0, 0, -30))


def test_a_lidar_stands_in_for_missing_poses(without_poses, tmp_path):
    start = tmp_path / "start.yaml"
    start.write_text(yaml.safe_dump({"vehicle_from_radar": (BESIDE_LIDAR @ TEN_OFF).tolist()}))
    assert yaw_error_deg(calibrate_radar(without_poses, initial=start), BESIDE_LIDAR) < 0.2


def test_on_a_straight_drive_a_lidar_shows_which_way_up_a_radar_is(without_poses, tmp_path):
    """Each start is as far from the true yaw as from its mirror image."""

    def from_roll(roll_deg):
        start = pose((2.3, 0, 0.8), (roll_deg, 0, 0))
        (tmp_path / "start.yaml").write_text(yaml.safe_dump({"vehicle_from_radar": start.tolist()}))
        return calibrate_radar(without_poses, initial=tmp_path / "start.yaml")

    assert yaw_error_deg(from_roll(0), BESIDE_LIDAR) < 0.2
    with pytest.raises(CarlaSyncError, match="as if it were upside down"):
        from_roll(180)


@pytest.mark.slow
@pytest.mark.parametrize("radar_off", [TEN_OFF, pose()], ids=["both wrong", "the LiDAR wrong"])
def test_a_rig_and_its_rewrite_put_the_radar_right(without_poses, tmp_path, radar_off):
    files = {
        "vehicle_from_lidar": pose((1, 0, 2.4), (0, 0, -17)),
        "vehicle_from_radar": BESIDE_LIDAR @ radar_off,
    }
    for key, matrix in files.items():
        content = {key: matrix.tolist(), "vehicle_frame": "ego_vehicle"}
        (tmp_path / f"{key}.yaml").write_text(yaml.safe_dump(content))
    options = [word for key in files for word in ("--extrinsics", tmp_path / f"{key}.yaml")]
    run("rewrite", without_poses, "-o", tmp_path / "wrong", *options)
    said = run("calibrate", "rig", tmp_path / "wrong", "-o", tmp_path / "rig")
    parts = json.loads((tmp_path / "rig/rig.json").read_text())["parts"]
    assert [part["kind"] for part in parts] == ["vehicle", "radar"]
    joint = ElementTree.parse(tmp_path / "rig/rig.urdf").findall("joint")[-1]
    assert joint.find("parent").get("link") == "ego_vehicle"
    assert float(joint.find("origin").get("rpy").split()[2]) == pytest.approx(-0.5236, abs=0.004)
    command = shlex.split(said[said.index("carla-sync rewrite") :].splitlines()[0])
    run(*(tmp_path / "fixed" if word == "NEW" else word for word in command[1:]))
    with open_frames(tmp_path / "fixed") as frames:
        mount = frames.transform_buffer("ego_vehicle").mount("ego_vehicle", "ego_vehicle/radar", 0)
    assert np.allclose(mount, BESIDE_LIDAR, atol=0.004)
