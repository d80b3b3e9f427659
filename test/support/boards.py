"""Recordings of a checkerboard with exact truth, and the calibrate commands run on them."""

from functools import partial

import numpy as np
import yaml
from click.testing import CliRunner
from scipy.spatial.transform import Rotation

from carla_sync.cli.main import main
from carla_sync.simulation.builtin.checkerboard import yard
from carla_sync.simulation.builtin.simulator import BuiltinSimulator
from support.recordings import Recorded
from support.rigs import make_rig, sensor
from support.shared_drives import record_once

BOARD = ("--board", "7x5", "--square", "0.1")


def record_boards(folder, poses=None, *, seed=0, lidar=None, simulator=None):
    """One sweep and one image of each pose, by default the scene's own twelve. Returns the true
    camera_from_lidar."""
    rays = {
        "channels": 16,
        "upper_fov": 15,
        "lower_fov": -15,
        "rotation_frequency": 0.5,
        "points_per_second": 16 * 1800 // 2,
        "noise_stddev": 0.02,
    }
    view = {"image_size_x": 960, "image_size_y": 540, "fov": 80}
    rig = make_rig(
        sensor("lidar", rays | (lidar or {}), x=1.0, z=1.9, yaw=-90),
        sensor("rgb", view, x=1.1, y=0.12, z=1.72, roll=1, pitch=2.5, yaw=-2),
        recording={"boxes": "none"},
        map=None if poses else "checkerboard",
        duration=2 * len(poses) if poses else 24,
        tick_hz=1,
        seed=seed,
    )
    record_once(folder, rig, simulator or BuiltinSimulator(partial(_yard_with, poses)))
    return true_transform(Recorded(folder), "rgb", "lidar")


def _yard_with(poses, _scenario):
    return yard(poses)


def true_transform(recorded, camera, lidar):
    ego_from_camera = recorded.ego_from(f"ego_vehicle/{camera}_optical")
    return np.linalg.inv(ego_from_camera) @ recorded.ego_from(f"ego_vehicle/{lidar}")


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def calibrate(kind, source, output, *options):
    """The content of the file, and what was printed."""
    result = run("calibrate", kind, source, "-o", output, *options)
    assert result.exit_code == 0, result.output
    return yaml.safe_load(output.read_text()), result.output


def errors(found, truth):
    """Degrees about, and metres along, the camera's axes."""
    estimate = np.array(found["camera_from_lidar"])
    turn = Rotation.from_matrix(estimate[:3, :3] @ truth[:3, :3].T).as_rotvec()
    return np.degrees(turn), estimate[:3, 3] - truth[:3, 3]


def reason(found, name):
    (why,) = (why for why, names in found["left_out"].items() if name in names)
    return why
