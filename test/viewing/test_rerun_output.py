"""These read back what was written with Rerun's own reader. None opens a window."""

import json
import sys
from collections import defaultdict

import cv2
import numpy as np
import pytest
import shapely
from scipy.spatial.transform import Rotation

from support import drives
from support.foreign_bags import LIDAR, MS, T0, S, drive, run, steady, write_bag
from support.processes import command, with_small_disk
from support.recordings import image, moved, stamp, triple
from support.rigs import make_rig, sensor
from support.worlds import record

chunk = pytest.importorskip("rerun.chunk", reason="Rerun is not installed; it is the extra `view`")

# Lets Rerun's own program turn its usage data off, and then stands in for its window.
VIEWER = """#!{python}
import json, os, pathlib, sys
import rerun_cli
if sys.argv[1] == "analytics":
    os.execv(pathlib.Path(rerun_cli.__file__).with_name("rerun"), sys.argv)
settings = pathlib.Path(os.environ["XDG_CONFIG_HOME"], "rerun", "analytics.json").read_text()
here = pathlib.Path(__file__)
here.with_suffix(".json").write_text(json.dumps([sys.argv[1:], json.loads(settings)]))
here.with_suffix(".rrd").write_bytes(sys.stdin.buffer.read({size}))
sys.exit({code})
"""


def read_back(path):
    """Gives the values of each entity and component by their time in nanoseconds."""
    found = defaultdict(dict)
    for part in chunk.RrdReader(path).stream():
        batch = part.to_record_batch()
        has_time = "time" in batch.schema.names
        times_ns = batch["time"].cast("int64").to_pylist() if has_time else [None] * len(batch)
        for name in (name for name in batch.schema.names if ":" in name):
            found[part.entity_path, name].update(
                zip(times_ns, batch[name].to_pylist(), strict=True)
            )
    return found


def pose_at(saved, entity, time_ns):
    result = np.eye(4)
    result[:3, :3] = np.reshape(saved[entity, "Transform3D:mat3x3"][time_ns], (3, 3)).T
    result[:3, 3] = saved[entity, "Transform3D:translation"][time_ns][0]
    return result


@pytest.fixture(scope="module")
def saved(approach, tmp_path_factory):
    path = tmp_path_factory.mktemp("rerun") / "drive.rrd"
    run("view", approach.folder, "--save", path, "--points")
    assert len(chunk.RrdReader(path).blueprints()) == 1
    return read_back(path)


def test_points_are_where_the_bag_has_them_without_those_on_the_vehicle(approach, saved):
    clouds = saved["/world/ego/clouds/lidar", "Points3D:positions"]
    assert sorted(clouds) == approach.stamps("lidar")
    for message in approach["lidar"]:
        world_from_ego = pose_at(saved, "/world/ego", stamp(message))
        expected = approach.cloud_in_map(message)
        x, y, z = (expected - world_from_ego[:3, 3]).T
        is_own = (abs(x) < 3) & (abs(y) < 1.3) & (z > 0.2)
        shown = moved(world_from_ego, np.array(clouds[stamp(message)]))
        np.testing.assert_allclose(shown, expected[~is_own], atol=1e-3)


def test_boxes_are_where_the_bag_has_them(approach, saved):
    for message in approach["objects"]:
        centres, halves, turns, labels = (
            saved["/world/boxes", f"Boxes3D:{name}"][stamp(message)]
            for name in ("centers", "half_sizes", "quaternions", "labels")
        )
        assert labels == ["car 7", "car 8"]
        np.testing.assert_allclose(centres, [(20, 4, 0.75), (36, -8, 0.75)], atol=1e-4)
        sizes = [triple(detection.bbox.size) for detection in message.detections]
        np.testing.assert_allclose(2 * np.array(halves), sizes, atol=1e-4)
        assert Rotation.from_quat(turns).magnitude().max() < 1e-6


def test_a_camera_has_its_image_frustum_boxes_and_points(approach, saved):
    camera, time_ns = "/world/ego/cameras/rgb", approach.stamps("rgb/image")[0]
    mount = approach.ego_from("ego_vehicle/rgb_optical")
    np.testing.assert_allclose(pose_at(saved, camera, time_ns), mount, atol=1e-5)
    (k,) = saved[camera, "Pinhole:image_from_camera"][time_ns]
    assert k == pytest.approx([160, 0, 0, 0, 160, 0, 160, 90, 1])
    (jpeg,) = saved[f"{camera}/image", "EncodedImage:blob"][time_ns]
    shown = cv2.imdecode(np.array(jpeg, np.uint8), cv2.IMREAD_COLOR)
    assert cv2.absdiff(shown, image(approach["rgb/image"][0])[..., :3]).mean() < 3
    # The outline of a car that is a plain block spans its 2D box.
    (recorded,) = approach["rgb/boxes"][0].detections
    centre = recorded.bbox.center.position.x + 0.5, recorded.bbox.center.position.y + 0.5
    assert saved[f"{camera}/boxes_2d", "Boxes2D:centers"][time_ns] == [pytest.approx(centre)]
    ends = np.reshape(saved[f"{camera}/boxes_3d", "LineStrips2D:strips"][time_ns], (-1, 2))
    assert (ends.min(axis=0) + ends.max(axis=0)) / 2 == pytest.approx(centre, abs=1)
    assert len(saved[f"{camera}/points", "Points2D:positions"][time_ns]) > 500


@pytest.mark.parametrize(("name", "kind"), [("semantic", "Segmentation"), ("depth", "Depth")])
def test_class_ids_and_depths_keep_their_values(approach, saved, name, kind):
    message = approach[f"{name}/image"][0]
    (data,) = saved[f"/world/ego/cameras/{name}/image", f"{kind}Image:buffer"][stamp(message)]
    assert bytes(data) == message.data.tobytes()


def test_the_plots_have_the_speed_and_every_imu_sample_between_the_frames(approach, saved):
    assert np.ravel(list(saved["/plots/speed", "Scalars:scalars"].values())) == pytest.approx(
        [5] * 4
    )
    plotted, first_ns = (
        saved["/plots/acceleration/imu", "Scalars:scalars"],
        approach.stamps("lidar")[0],
    )
    samples = {stamp(m): m.linear_acceleration for m in approach["imu"] if stamp(m) >= first_ns}
    assert plotted == {time_ns: [a.x, a.y, a.z] for time_ns, a in samples.items()}


@pytest.mark.parametrize(("clock_error_s", "count"), [(0, 10), (37, 0), (-T0 // S, 0)])
def test_anothers_imu_is_plotted_if_it_is_on_the_lidars_clock(tmp_path, clock_error_s, count):
    stamps_ns, receive_ns = steady(10, 1)
    streams = {LIDAR: (stamps_ns, receive_ns), "/imu": (stamps_ns + clock_error_s * S, receive_ns)}
    run("view", write_bag(tmp_path, drive(streams)), "--save", tmp_path / "imu.rrd")
    saved = read_back(tmp_path / "imu.rrd")
    assert len(saved["/plots/acceleration/imu", "Scalars:scalars"]) == count


def test_a_drive_in_utm_coordinates_keeps_its_millimetres(tmp_path):
    records = [drives.mount("base_link", "lidar", drives.pose())]
    for step in range(3):
        place = drives.pose((500_000 + 1.001 * step, 5_400_000 + 0.003 * step, 0))
        stamp_ns = T0 + 100 * MS * step
        records += [
            drives.tf(stamp_ns, "map", "base_link", place),
            drives.lidar(stamp_ns, np.eye(3)),
        ]
    run("view", write_bag(tmp_path, records), "--save", tmp_path / "utm.rrd")
    last = pose_at(read_back(tmp_path / "utm.rrd"), "/world/ego", T0 + 200 * MS)
    assert last[:3, 3] == pytest.approx((2.002, 0.006, 0), abs=1e-5)


def test_a_full_disk_is_named(approach, tmp_path):
    arguments = command("view", approach.folder, "--save", tmp_path / "small" / "v.rrd")
    done = with_small_disk(tmp_path / "small", "64k", arguments)
    assert done.returncode == 1 and "free some space" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.fixture
def viewer(tmp_path, monkeypatch):
    def install(size=-1, code=0):
        path = tmp_path / "viewer"
        path.write_text(VIEWER.format(python=sys.executable, size=size, code=code))
        path.chmod(0o755)
        monkeypatch.setenv("RERUN_CLI_PATH", str(path))
        monkeypatch.setenv("HOME", str(tmp_path / "home"))
        return path

    return install


def test_the_viewer_gets_every_frame_on_loopback_with_usage_data_off(approach, viewer):
    path = viewer()
    assert "4 frames" in run("view", approach.folder)
    arguments, settings = json.loads(path.with_suffix(".json").read_text())
    assert arguments[arguments.index("--bind") + 1] == "127.0.0.1"
    assert settings["analytics_enabled"] is False
    assert not (path.parent / "home" / ".config").exists()
    clouds = read_back(path.with_suffix(".rrd"))["/world/ego/clouds/lidar", "Points3D:positions"]
    assert sorted(clouds) == approach.stamps("lidar")


def test_a_large_bags_start_is_shown_before_the_rest_is_indexed(approach, viewer, monkeypatch):
    from carla_sync.alignment import pairing
    from carla_sync.viewing.rerun_scene import Scene

    monkeypatch.setattr("carla_sync.cli.view._LARGE_BAG_BYTES", 0)
    monkeypatch.setattr("carla_sync.cli.view._PREVIEW_NS", 150 * MS)
    steps, open_pairs, log = [], pairing.open_pairs, Scene.log
    monkeypatch.setattr(
        pairing, "open_pairs", lambda *a, **k: steps.append("open") or open_pairs(*a, **k)
    )
    monkeypatch.setattr(Scene, "log", lambda own, s: steps.append(s.index) or log(own, s))
    path = viewer()
    assert "4 frames" in run("view", approach.folder)
    assert steps == ["open", 0, 1, "open", 0, 1, 2, 3]
    assert len(chunk.RrdReader(path.with_suffix(".rrd")).blueprints()) == 1
    clouds = read_back(path.with_suffix(".rrd"))["/world/ego/clouds/lidar", "Points3D:positions"]
    assert sorted(clouds) == approach.stamps("lidar")


def test_closing_the_window_ends_the_command_and_a_failed_viewer_is_an_error(approach, viewer):
    viewer(size=10)
    assert "4 frames" not in run("view", approach.folder)
    viewer(size=0, code=1)
    assert "See --save, --video" in run("view", approach.folder, code=1)


def test_the_lines_of_a_recorded_map_are_shown(tmp_path):
    recorded = record(tmp_path / "bag", make_rig(sensor("lidar"), duration=0.1))
    run("view", recorded.folder, "--save", tmp_path / "map.rrd")
    (lines,) = read_back(tmp_path / "map.rrd")["/world/road_lines", "LineStrips3D:strips"].values()
    # The vehicle starts in the middle of a lane, with the road's divider to its left.
    place = recorded.map_from("ego_vehicle", recorded.stamps("lidar")[0])[:2, 3]
    assert 1.5 < shapely.MultiLineString(lines).distance(shapely.Point(place)) < 2
