"""Our axes against the client's own maths, and against buffers from a real server."""

import json

import cv2
import numpy as np

from carla_sync.geometry.handedness import CarlaPose, carla_matrix, ros_matrix
from carla_sync.simulation.protocol import SEMANTIC_POINT, RawScan
from simulation.carla.runs import empty_town, straight
from support.data import public_data
from support.rigs import sensor

MATRICES = """
import json
from carla_sync.geometry.handedness import CarlaPose
from carla_sync.simulation.carla.conversions import transform
print(json.dumps([transform(carla, CarlaPose(*mount)).get_matrix() for mount in {mounts}]))
"""


def test_our_transforms_equal_the_clients(client, record_property):
    limits = np.array([5, 5, 5, 180, 180, 180])
    mounts = np.random.default_rng(0).uniform(-limits, limits, (500, 6))
    mirror = np.diag([1, -1, 1, 1])
    for release in ("0.9.15", "0.9.16"):
        result = client.run(release, code=MATRICES.format(mounts=mounts.tolist()))
        theirs = np.array(json.loads(result.stdout))
        error = abs(carla_matrix(mounts) - theirs).max()
        record_property(f"matrix_error_{release}", float(error))
        assert error < 1e-6
        in_ros = ros_matrix([CarlaPose(*mount) for mount in mounts])
        assert abs(in_ros - mirror @ theirs @ mirror).max() < 1e-6


def selma_scan(folder):
    body = (folder / "LIDAR_TOP.ply").read_bytes().partition(b"end_header\r\n")[2]
    stored = np.frombuffer(body, [("xyz", "<f4", 3), ("actor", "<u4"), ("tag", "u1")])
    points = np.zeros(len(stored), SEMANTIC_POINT)
    points["xyz"], points["tag"] = stored["xyz"], stored["tag"]
    return RawScan(points, np.array([len(points)]), 0.0)


def test_a_real_lidar_sweep_lands_on_the_real_depth_images(serve, collect, record_property):
    folder = public_data("carla/selma_town01")

    def replayed(blueprint, mount):
        if "lidar" in blueprint:
            return selma_scan(folder)
        name = "DEPTHCAM_BACK.png" if mount.yaw else "DEPTHCAM_FRONT.png"
        return cv2.cvtColor(cv2.imread(str(folder / name)), cv2.COLOR_BGR2BGRA)

    view = {"image_size_x": 1280, "image_size_y": 640, "fov": 90}
    turn = {"rotation_frequency": 20, "range": 200}
    bag = collect(
        serve(scene=empty_town(straight(0, 0, 0), replayed=replayed)),
        sensor("semantic_lidar", turn, x=-0.65, z=1.7, yaw=-90),
        sensor("depth", view, id="back", x=-1.5, z=1.5, yaw=180),
        # SELMA lists this camera's pitch as -5, with the opposite sign to CARLA's.
        sensor("depth", view, id="front", x=0.2, z=1.5, pitch=5),
        sensor("depth", view, id="as_listed", x=0.2, z=1.5, pitch=-5),
        duration=0.05,
        autopilot=False,
    ).complete()
    medians_m = {}
    for camera in ("back", "front", "as_listed"):
        errors = bag.depth_errors(bag["semantic_lidar"][0], camera)
        assert len(errors) > 5000
        medians_m[camera] = float(np.median(abs(errors)))
    record_property("median_depth_error_m", medians_m)
    assert max(medians_m["back"], medians_m["front"]) < 0.02
    assert medians_m["as_listed"] > 1
