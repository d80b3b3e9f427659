"""Lens distortion and clock errors, judged by OpenCV's projection and by `inspect`."""

import json

import cv2
import numpy as np
import pytest
from click.testing import CliRunner

from carla_sync.cli.main import main
from carla_sync.rig.loading import load_rig
from support.recordings import P, cloud, image, moved, xyz
from support.rigs import make_rig, sensor
from support.worlds import car, record, scene, straight, wall

LENSES = {
    "barrel": {"model": "plumb_bob", "coefficients": [-0.25, 0.08, 0.004, -0.003, 0]},
    "pincushion": {"model": "plumb_bob", "coefficients": [0.15]},
    "fisheye": {"model": "equidistant", "coefficients": [0.02, -0.005, 0, 0]},
}
VIEW = {"image_size_x": 640, "image_size_y": 360, "fov": 90}


def projected(points, info):
    project = cv2.fisheye.projectPoints if "equi" in info.distortion_model else cv2.projectPoints
    still = np.zeros(3)
    return project(points[:, None], still, still, info.k.reshape(3, 3), info.d)[0][:, 0]


@pytest.fixture(scope="module", params=LENSES)
def street(request, tmp_path_factory):
    """The LiDAR is at the cameras' own place, so nothing is hidden from only one of them."""
    lens = LENSES[request.param]
    kinds = ("rgb", "depth", "semantic", "instance")
    cameras = [sensor(kind, VIEW, distortion=lens) for kind in kinds]
    lidar = sensor("semantic_lidar", {"channels": 32, "upper_fov": 25}, x=1.5, z=1.6)
    rig = make_rig(lidar, *cameras, duration=0.1, tick_hz=10, seed=2, labels="raw")
    return record(tmp_path_factory.mktemp("lens"), rig)


def test_lidar_lands_on_the_distorted_depth_class_and_instance_images(street):
    info, points = street["depth/camera_info"][0], cloud(street["semantic_lidar"][0])
    camera_from_ego = np.linalg.inv(street.ego_from(info.header.frame_id))
    seen = moved(camera_from_ego @ street.ego_from("ego_vehicle/semantic_lidar"), xyz(points))
    ahead = (seen[:, 2] > 0.55 * np.linalg.norm(seen, axis=1)) & (points["object_id"] != 1)
    points, seen = points[ahead], seen[ahead]
    u, v = np.rint(projected(seen, info)).astype(int).T
    inside = (u >= 0) & (u < 640) & (v >= 0) & (v < 360)
    assert inside.sum() > 500
    points, depth_m, at = points[inside], seen[inside, 2], (v[inside], u[inside])
    error_m = np.median(abs(image(street["depth/image"][0])[at] - depth_m))
    assert error_m < 0.02
    assert np.mean(image(street["semantic/image"][0])[at] == points["class_id"]) > 0.97
    on_object = points["object_id"] > 0
    assert on_object.sum() > 50
    assert (
        np.mean((image(street["instance/image"][0])[at] == points["object_id"])[on_object]) > 0.95
    )


def test_2d_boxes_bound_the_distorted_instance_image(street):
    ids, detections = image(street["instance/image"][0]), street["rgb/boxes"][0].detections
    assert len(detections) > 3
    for found in detections:
        rows, columns = np.nonzero(ids == int(found.id))
        centre, box = found.bbox.center.position, found.bbox
        sides = (centre.x - (box.size_x - 1) / 2, centre.x + (box.size_x - 1) / 2)
        assert sides == (min(columns), max(columns))
        assert centre.y - (box.size_y - 1) / 2 == min(rows)
        # The lowest 3 cm count as road.
        floor_px = 0.03 * 320 / image(street["depth/image"][0])[rows[-1], columns[-1]]
        assert 0 <= max(rows) - (centre.y + (box.size_y - 1) / 2) <= 1 + floor_px


def test_no_corner_is_empty_and_the_sidecar_holds_the_truth(street):
    assert image(street["rgb/image"][0]).max(axis=2).min() > 20
    assert image(street["depth/image"][0]).min() > 0.5
    described, info = street.sidecar["sensors"]["rgb"], street["rgb/camera_info"][0]
    truth = described["flaws"]["distortion"]
    assert truth == {"model": info.distortion_model, "coefficients": list(info.d)}
    assert described["attributes"].items() >= VIEW.items()
    assert info.k[0] == pytest.approx(320)
    assert load_rig(street.folder / "metadata.json").sensor("rgb").flaws == described["flaws"]


def test_distorted_depth_is_exact_on_a_plane_and_blends_no_edge(tmp_path):
    rig = make_rig(sensor("depth", distortion=LENSES["fisheye"]), duration=0.05)
    recorded = record(tmp_path, rig, scene(wall(21.5, half_width=200), car(2, straight(0, x=9.5))))
    depth_m, info = image(recorded["depth/image"][0]), recorded["depth/camera_info"][0]
    pixels = np.indices((90, 160))[::-1].reshape(2, -1).T[:, None].astype(float)
    down = cv2.fisheye.undistortPoints(pixels, info.k.reshape(3, 3), info.d)[:, 0, 1].reshape(
        90, 160
    )
    np.testing.assert_allclose(depth_m[70:], 1.6 / down[70:], rtol=0.002)
    assert set(np.round(depth_m[47], 2).tolist()) == {6, 20}


def test_a_clock_moves_only_its_sensors_stamps_and_repeats_by_the_seed(tmp_path):
    def run(name, **clock):
        camera = sensor("rgb", {"image_size_x": 16, "image_size_y": 9}, rate_hz=20, **clock)
        rig = make_rig(sensor("gnss"), camera, duration=5, sync={"reference": "gnss"})
        return record(tmp_path / name, rig, scene(wall(10)))

    clock = {"offset_ms": 10, "jitter_ms": 2, "drift_ppm": 1000}
    true, skewed, again = run("true"), run("skewed", clock=clock), run("again", clock=clock)
    assert skewed.raw == again.raw
    stamps = skewed.stamps("rgb/image")
    assert stamps == skewed.stamps("rgb/camera_info") == skewed.stamps("rgb/boxes")
    jitter_ms = np.subtract(stamps, true.stamps("rgb/image")) / 1e6 - 10 - np.arange(1, 101) / 20
    assert (jitter_ms.mean(), jitter_ms.std()) == pytest.approx((0, 2), abs=0.5)
    assert [d[12:] for d in skewed.raw[f"{P}/rgb/image"]] == [
        d[12:] for d in true.raw[f"{P}/rgb/image"]
    ]
    assert skewed.stamps("gnss") == true.stamps("gnss")
    assert skewed.sidecar["sensors"]["rgb"]["flaws"] == {"clock": clock}
    skewed.assert_accounted_for()


@pytest.mark.parametrize("offset_ms", [-600, 600])
def test_keeping_only_frames_loses_no_image_to_a_large_offset(tmp_path, offset_ms):
    camera = sensor(
        "depth", {"image_size_x": 16, "image_size_y": 9}, clock={"offset_ms": offset_ms}
    )
    rig = make_rig(sensor("radar"), camera, duration=2, recording={"keep": "frames"})
    recorded = record(tmp_path, rig, scene())
    # 0.6 s of the 2 s have no partner, but one image 50 ms away serves one more frame.
    assert (recorded.sidecar["sync"]["frames"], len(recorded["depth/image"])) == (29, 28)


@pytest.mark.parametrize(("drift_ppm", "jitter_ms"), [(50, 0), (-400, 0.5)])
def test_inspect_reads_back_a_drift(tmp_path, drift_ppm, jitter_ms):
    clock = {"offset_ms": 30, "jitter_ms": jitter_ms, "drift_ppm": drift_ppm}
    sensors = [sensor("gnss"), sensor("imu", clock=clock)]
    record(
        tmp_path, make_rig(*sensors, duration=120, tick_hz=1, sync={"threshold_ms": 200}), scene()
    )
    findings = json.loads(CliRunner().invoke(main, ["inspect", str(tmp_path), "--json"]).stdout)
    (drift,) = (found for found in findings["findings"] if found["code"] == "clock-drift")
    assert drift["topic"] == f"{P}/imu"
    assert drift["ppm"] == pytest.approx(drift_ppm, rel=0.1)
