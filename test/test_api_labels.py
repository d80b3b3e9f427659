import numpy as np
import pytest

from carla_sync.api import BadInputError, Matching, open_dataset
from support.drives import extrinsics_file, pose
from support.foreign_bags import republished, run
from support.recordings import cloud, figure, inside_box, matrix, moved, xyz
from support.rigs import make_rig, sensor
from support.worlds import car, record, scene, straight, wall


@pytest.fixture(scope="module")
def drive(tmp_path_factory):
    """At 10 m/s towards a wall at 30 m, which hides the second car. The LiDAR faces left, and
    the camera's images fall between its sweeps."""
    rig = make_rig(sensor("lidar", yaw=-90), sensor("rgb", rate_hz=4), duration=0.8)
    world = scene(car(11, straight(4, 15, 3)), car(12, straight(0, 40)), wall(30), ego=straight(10))
    return record(tmp_path_factory.mktemp("drive") / "drive", rig, world)


def test_boxes_have_their_point_counts_in_a_bag_and_in_its_folder(drive, tmp_path):
    run("unpack", drive.folder, "-o", tmp_path / "frames")
    for source in (drive.folder, tmp_path / "frames"):
        with open_dataset(source) as dataset:
            for frame in dataset:
                at_ns = frame.stamps_ns["lidar"]
                true = drive.at("objects", at_ns).detections
                points = drive.cloud_in_map(drive.at("lidar", at_ns))
                counts = [inside_box(box, points).sum() for box in true]
                assert frame.boxes().lidar_points.tolist() == counts
                assert frame.boxes("lidar").lidar_points.tolist() == counts
                assert counts[0] > 10 and counts[1] == 0 == figure(true[1], "lidar_points")[0]


@pytest.mark.parametrize(
    ("name", "frame_id", "velocity"),
    [("lidar", "lidar", (0, -4, 0)), ("rgb", "rgb_optical", (0, 0, 4))],
)
def test_boxes_are_in_a_sensors_frame_at_its_own_time(drive, name, frame_id, velocity):
    with open_dataset(drive.folder) as dataset:
        assert any(frame.stamps_ns["rgb"] != frame.stamps_ns["lidar"] for frame in dataset)
        for frame in dataset:
            at_ns, boxes = frame.stamps_ns[name], frame.boxes(name)
            true = drive.at("objects", at_ns).detections[0].bbox.center
            map_from_box = (
                drive.map_from(f"ego_vehicle/{frame_id}", at_ns) @ boxes.sensor_from_box[0]
            )
            assert map_from_box == pytest.approx(matrix(true.position, true.orientation), abs=1e-6)
            assert boxes.velocity_m_s[0] == pytest.approx(velocity, abs=1e-4)


def test_boxes_in_a_camera_follow_an_extrinsics_file(drive, tmp_path):
    lidar, camera = (drive.ego_from(f"ego_vehicle/{name}") for name in ("lidar", "rgb_optical"))
    file = extrinsics_file(tmp_path / "rgb.yaml", pose((1, 0, 0)) @ np.linalg.inv(camera) @ lidar)
    with open_dataset(drive.folder) as plain, open_dataset(drive.folder, extrinsics=file) as given:
        before, after = (d[0].boxes("rgb").sensor_from_box[0, :3, 3] for d in (plain, given))
    assert after - before == pytest.approx((1, 0, 0), abs=1e-5)


def test_a_camera_alone_has_k_and_boxes_that_project_onto_its_2d_boxes(tmp_path):
    recorded = record(
        tmp_path / "in", make_rig(sensor("rgb"), duration=0.1), scene(car(5, straight(0, 12, 3)))
    )
    with open_dataset(recorded.folder) as dataset:
        k, boxes, seen = dataset[0].camera_matrix(), dataset[0].boxes("rgb"), dataset[0].boxes_2d()
    focal_px = 80 / np.tan(np.radians(50))
    assert k == pytest.approx(np.array([[focal_px, 0, 79.5], [0, focal_px, 44.5], [0, 0, 1]]))
    corners = (np.indices((2, 2, 2)).reshape(3, -1).T - 0.5) * boxes.size_m[0]
    rays = moved(boxes.sensor_from_box[0], corners) @ k.T
    pixels = rays[:, :2] / rays[:, 2:] + 0.5
    assert [*pixels.min(axis=0), *pixels.max(axis=0)] == pytest.approx(seen.xyxy[0], abs=1)
    assert boxes.lidar_points is None


def test_merged_sweeps_put_what_stands_still_in_one_place(drive):
    sweeps = drive["lidar"]
    options = Matching(topics=["lidar"], every=6)
    with open_dataset(drive.folder, matching=options) as dataset:
        first, merged = dataset[0].merged_sweeps(), dataset[1].merged_sweeps(4)
        map_from_lidar = dataset[1].pose("lidar")
        with pytest.raises(BadInputError, match="from 1 up"):
            dataset[0].merged_sweeps(0)
    assert np.array_equal(first.xyz, xyz(cloud(sweeps[0]))) and not first.age_s.any()
    assert np.unique(merged.age_s) == pytest.approx([0, 0.1, 0.2, 0.3])
    for back, age_s in enumerate(np.unique(merged.age_s)):
        points, own = drive.cloud_in_map(sweeps[6 - back]), merged.age_s == age_s
        # The vehicle's own body counts only in the newest sweep.
        ego_m = drive.map_from("ego_vehicle", drive.stamps("lidar")[6 - back])[:3, 3]
        is_kept = (np.linalg.norm(points - ego_m, axis=1) > 3) | (back == 0)
        assert moved(map_from_lidar, merged.xyz[own]) == pytest.approx(points[is_kept], abs=1e-3)
        intensities = cloud(sweeps[6 - back])["intensity"][is_kept]
        assert np.array_equal(merged.field("intensity")[own], intensities)
    assert merged.field("colour") is None


def test_sweeps_are_not_merged_without_poses(drive, tmp_path):
    def without_poses(topic):
        return None if topic == "/tf" or topic.endswith("odometry") else topic

    bag = republished(drive.folder, tmp_path / "bag", rename=without_poses)
    with open_dataset(bag) as dataset, pytest.raises(BadInputError, match="no poses"):
        dataset[1].merged_sweeps()
