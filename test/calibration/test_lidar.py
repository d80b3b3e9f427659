import shutil

import numpy as np
import pytest
import yaml
from scipy.spatial.transform import Rotation

from carla_sync.calibration.lidar import calibrate_lidar
from carla_sync.dataset.matching_options import Matching
from carla_sync.errors import BadInputError, CarlaSyncError
from carla_sync.simulation.builtin.simulator import BuiltinSimulator
from carla_sync.simulation.builtin.street import build_street
from carla_sync.simulation.builtin.world import World
from support.data import public_data
from support.rigs import make_rig, sensor
from support.worlds import record, scene, wall

pytestmark = pytest.mark.slow

RAYS = {"channels": 32, "points_per_second": 160_000, "noise_stddev": 0.01}
SIDE = {"id": "side", "x": 0.5, "y": -0.9, "z": 2.0, "yaw": -70, "pitch": -25}


def pose(xyz, roll_pitch_yaw_deg):
    matrix = np.eye(4)
    matrix[:3, :3] = Rotation.from_euler("xyz", roll_pitch_yaw_deg, degrees=True).as_matrix()
    matrix[:3, 3] = xyz
    return matrix


# SIDE as the top LiDAR sees it, by hand: ROS's y, pitch and yaw are the negatives of CARLA's.
TRUTH = pose((0.5, 0.9, -0.4), (0, 25, 70))


def initial(folder, matrix):
    (folder / "start.yaml").write_text(yaml.safe_dump({"reference_from_lidar": matrix.tolist()}))
    return folder / "start.yaml"


def apart(one, other):
    """Degrees about, and metres along, each axis of the reference."""
    turn = Rotation.from_matrix(one[:3, :3] @ other[:3, :3].T).as_rotvec()
    return abs(np.degrees(turn)), abs(one[:3, 3] - other[:3, 3])


@pytest.fixture(scope="module")
def drive(tmp_path_factory):
    """Pulling away, with sweeps that the motion skews."""
    lidars = (sensor("lidar", RAYS, sweep="raw", **keys) for keys in ({"id": "top"}, SIDE))
    rig = make_rig(*lidars, duration=3, sync={"reference": "top"})
    return record(tmp_path_factory.mktemp("lidars") / "drive", rig).folder


def test_a_start_45_degrees_and_30_cm_off_with_a_wrong_clock(drive, tmp_path):
    start = initial(tmp_path, pose((0.2, -0.2, 0.1), (0, 0, 0)) @ TRUTH @ pose(0, (45, 0, 0)))
    late = Matching(offsets_ns={"side": 20_000_000})
    found = calibrate_lidar(drive, lidar="side", to="top", initial=start, matching=late)
    turn_deg, shift_m = apart(found.sensor_from_lidar, TRUTH)
    assert turn_deg.max() < 0.1 and shift_m.max() < 0.02
    assert (turn_deg < 3 * found.uncertainty.rotation_deg).all()
    assert (shift_m < 3 * found.uncertainty.translation_m).all()
    assert found.time_offset_s == pytest.approx(0, abs=0.003)
    assert found.start.improved
    written = found.document()
    assert np.allclose(written["reference_from_lidar"], found.sensor_from_lidar, atol=1e-8)
    assert written["static_transform_publisher"].endswith(
        "--frame-id ego_vehicle/top --child-frame-id ego_vehicle/side"
    )


@pytest.mark.quick
def test_a_right_mount_is_not_called_improved(drive):
    found = calibrate_lidar(drive, lidar="side", to="top")
    assert apart(found.sensor_from_lidar, TRUTH)[0].max() < 0.1
    assert not found.start.improved


def test_a_wrong_clock_at_a_steady_speed_is_not_taken_for_a_shift(tmp_path):
    def steady(scenario):
        street = build_street(scenario)
        first = street.world.ego.motion(0)
        vx, vy = 5 * np.cos(np.radians(first.yaw)), 5 * np.sin(np.radians(first.yaw))

        def motion(t):
            return first._replace(x=first.x + vx * t, y=first.y + vy * t)

        return street._replace(world=World(motion, street.world.bodies))

    lidars = (sensor("lidar", RAYS, **keys) for keys in ({"id": "top"}, SIDE))
    rig = make_rig(*lidars, duration=1, sync={"reference": "top"}, traffic_density=0)
    bag = record(tmp_path / "bag", rig, BuiltinSimulator(steady)).folder
    late = Matching(offsets_ns={"side": 40_000_000})
    found = calibrate_lidar(bag, lidar="side", to="top", matching=late)
    assert np.allclose(found.sensor_from_lidar, TRUTH, atol=1e-6) and not found.start.improved
    (weak,) = found.uncertainty.undetermined
    assert weak.kind == "translation" and weak.axis[0] > 0.99
    assert found.time_offset_s is None and len(found.warnings) == 2


@pytest.mark.parametrize("bodies", [(), (wall(12),)], ids=["a bare road", "one wall"])
def test_what_the_scene_cannot_show_is_refused_or_named(tmp_path, bodies):
    lidars = (sensor("lidar", RAYS, **keys) for keys in ({"id": "top"}, SIDE))
    rig = make_rig(*lidars, duration=0.3, sync={"reference": "top"})
    bag = record(tmp_path / "bag", rig, scene(*bodies)).folder
    start = initial(tmp_path, pose((0, 0.3, 0), (0, 0, 10)) @ TRUTH)
    try:
        found = calibrate_lidar(bag, lidar="side", to="top", initial=start)
    except CarlaSyncError as error:
        assert "No transform clearly" in error.sentence
    else:
        assert bodies
        assert any(abs(weak.axis[1]) > 0.9 for weak in found.uncertainty.undetermined)


def test_one_lidar_named_twice_is_refused(drive):
    with pytest.raises(BadInputError, match="give two LiDARs"):
        calibrate_lidar(drive, lidar="top", to="/carla/ego_vehicle/top")


@pytest.mark.parametrize(
    ("side", "guess"),
    [
        ("left", pose((-0.07, 0.63, -0.35), (0, 0, 90))),
        ("right", pose((0, -0.46, -0.47), (0, 0, -90))),
    ],
)
def test_two_real_scenes_solved_apart_agree(tmp_path, side, guess):
    """The guesses are OpenCalib's own, which lack a pitch of about 45 degrees."""
    clouds, found = public_data("rigs/opencalib_three_lidars/pointcloud"), []
    for name in ("0001.pcd", "0002.pcd"):
        for lidar in ("top", side):
            (folder := tmp_path / name / "pointcloud" / lidar).mkdir(parents=True)
            shutil.copy(clouds / lidar / name, folder)
        start = initial(tmp_path, guess)
        found.append(calibrate_lidar(tmp_path / name, lidar=side, to="top", initial=start))
    turn_deg, shift_m = apart(*(one.sensor_from_lidar for one in found))
    assert np.linalg.norm(turn_deg) < 0.3 and np.linalg.norm(shift_m) < 0.05
    assert np.linalg.norm(apart(found[0].sensor_from_lidar, guess)[0]) == pytest.approx(45, abs=2)
