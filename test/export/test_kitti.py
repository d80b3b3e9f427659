"""The reader here follows the description in KITTI's object development kit."""

import itertools

import cv2
import numpy as np
import pytest

from support import drives, streets
from support.drives import export
from support.recordings import image, matrix, moved, triple
from support.rigs import make_rig, sensor
from support.worlds import car, record, scene, straight


class Sample:
    def __init__(self, folder, number):
        def path(place, suffix):
            return folder / "training" / place / f"{number:06d}.{suffix}"

        table = drives.kitti_table(path("calib", "txt"))
        self.p = table["P2"].reshape(3, 4)
        turn, move = table["R0_rect"].reshape(3, 3), table["Tr_velo_to_cam"].reshape(3, 4)
        self.rectified_from_velodyne = drives.padded(turn) @ drives.padded(move)
        self.p3 = table["P3"].reshape(3, 4)
        self.velodyne_from_ego = drives.padded(table["Tr_imu_to_velo"].reshape(3, 4))
        self.plane = np.array(path("planes", "txt").read_text().splitlines()[3].split(), float)
        self.points = np.fromfile(path("velodyne", "bin"), "f4").reshape(-1, 4)
        self.image = cv2.imread(str(path("image_2", "png")))
        rows = [line.split() for line in path("label_2", "txt").read_text().splitlines()]
        self.labels = [(row[0], np.array(row[1:], float)) for row in rows if row[0] != "DontCare"]

    def pixels(self, rectified):
        scaled = moved(drives.padded(self.p), rectified)
        return scaled[:, :2] / scaled[:, 2:]


def corners_of(label):
    height, width, length, x, y, z, angle = label[7:]
    local = itertools.product((-length / 2, length / 2), (-width / 2, width / 2), (0, -height))
    cos, sin = np.cos(angle), np.sin(angle)
    return np.array([(x + cos * a + sin * b, y + up, z - sin * a + cos * b) for a, b, up in local])


def true_corners(detection):
    box = detection.bbox
    local = np.array(list(itertools.product((-0.5, 0.5), repeat=3))) * triple(box.size)
    return moved(matrix(box.center.position, box.center.orientation), local)


@pytest.mark.parametrize("camera", ["rgb", "tilted"])
def test_a_reader_recovers_the_corners_and_the_pixels(street, tmp_path, camera):
    report = export("kitti", tmp_path / "out", street.folder, "--camera", camera, "--every", 4)
    rows = [row for row in street.table() if row["topic"].endswith(f"{camera}/image")][::4]
    assert report["bags"][0]["samples"] == len(rows) and any(float(r["diff_ms"]) for r in rows)
    errors_m, colour_errors = [], []
    for number, row in enumerate(rows):
        sample, sweep_ns = Sample(tmp_path / "out", number), int(row["reference_stamp_ns"])
        map_from_ego = street.map_from("ego_vehicle", sweep_ns)
        map_from_velodyne = map_from_ego @ np.linalg.inv(sample.velodyne_from_ego)
        # Trainers take headings as if the cloud's axes were the camera's, renamed.
        renaming = np.array([[0, -1, 0], [0, 0, -1], [1, 0, 0]])
        assert sample.rectified_from_velodyne[:3, :3] == pytest.approx(renaming, abs=1e-6)
        assert sample.plane == pytest.approx((0, -1, 0, 1.6), abs=1e-6)
        map_from_rectified = map_from_velodyne @ np.linalg.inv(sample.rectified_from_velodyne)
        truth = np.array([true_corners(d) for d in street.at("objects", sweep_ns).detections])
        for _, label in sample.labels:
            found = moved(map_from_rectified, corners_of(label))
            errors_m.append(np.linalg.norm(truth - found, axis=2).max(axis=1).min())
        exposure_ns = int(row["stamp_ns"])
        map_from_camera = street.map_from(f"ego_vehicle/{camera}_optical", exposure_ns)
        assert map_from_rectified[:3, 3] == pytest.approx(map_from_camera[:3, 3], abs=1e-6)
        # Each point has the colour in the exported image that it has in the recorded one.
        ahead = moved(sample.rectified_from_velodyne, sample.points[:, :3])
        ahead = ahead[ahead[:, 2] > 1]
        own = moved(np.linalg.inv(map_from_camera) @ map_from_rectified, ahead)
        both = np.rint([sample.pixels(ahead), 160 * own[:, :2] / own[:, 2:] + (159.5, 89.5)])
        new, old = both[:, ((both >= 0) & (both < (320, 180))).all(axis=(0, 2))].astype(int)
        recorded = image(street.at(f"{camera}/image", exposure_ns))[old[:, 1], old[:, 0]]
        colour_errors += [*abs(sample.image[new[:, 1], new[:, 0]] - recorded.astype(int)).max(1)]
    assert len(errors_m) > 20 and max(errors_m) < 0.001
    assert np.percentile(colour_errors, 70) <= 2


def test_truncation_occlusion_and_alpha_by_hand(tmp_path):
    # The camera is 1.5 m ahead of the origin, and sees 45 degrees each way.
    places = [(11.5, 0), (21.5, 2.6), (41.5, 0), (11.5, -10), (-9, 0)]
    cars = [car(10 + i, straight(0, *place)) for i, place in enumerate(places)]
    view = {"image_size_x": 400, "image_size_y": 200, "fov": 90}
    rig = make_rig(sensor("rgb", view, z=0.75), sensor("lidar"), duration=0.5)
    report = export("kitti", tmp_path / "out", record(tmp_path / "in", rig, scene(*cars)).folder)
    sample = Sample(tmp_path / "out", 0)
    assert [kind for kind, _ in sample.labels] == ["Car"] * 3
    assert report["bags"][0]["boxes"] == {
        "exported": 15,
        "left_out": {"hidden": 5, "out_of_view": 5},
    }
    cut, ahead, behind = sorted((label for _, label in sample.labels), key=lambda label: label[10])
    assert ahead[:3] == pytest.approx((0, 0, -np.pi / 2), abs=1e-3)
    assert ahead[7:] == pytest.approx((1.5, 2.06, 4.06, 0, 0.75, 10, -np.pi / 2), abs=3e-3)
    assert ahead[[3, 5]] == pytest.approx(199.5 + np.array([-200, 200]) * 1.03 / 7.97, abs=0.01)
    assert behind[1] == 1 and behind[2] == pytest.approx(-np.pi / 2 - np.arctan(0.13), abs=1e-3)
    left, right = 199.5 - 200 * 11.03 / 7.97, 199.5 - 200 * 8.97 / 12.03
    assert cut[0] == pytest.approx(1 - right / (right - left), abs=0.006)
    assert cut[2] == pytest.approx(-np.pi / 4, abs=1e-3) and cut[3] == 0
    sets = {p.stem: p.read_text().split() for p in (tmp_path / "out/ImageSets").iterdir()}
    assert sets["val"] == [] and sets["train"] == sets["trainval"] and len(sets["train"]) == 5
    assert "too short" in report["bags"][0]["warnings"][0]
    assert 0 < sample.points[:, 3].max() <= 1


def test_a_bend_does_not_turn_the_points_of_a_bag_with_no_labels(tmp_path):
    def bend(time_s):
        return drives.pose((8 * time_s, 0, 0), (0, 0, 20 * time_s))

    drive = streets.Recording().sense()
    drive.move("odom", "base_link", bend)
    export("kitti", tmp_path / "out", drive.write(tmp_path))
    points = np.fromfile(tmp_path / "out/training/velodyne/000000.bin", "f4").reshape(-1, 4)
    assert points[:, :3] == pytest.approx(streets.POINTS, abs=1e-5)
    table = drives.kitti_table(tmp_path / "out/training/calib/000000.txt")
    assert table["Tr_velo_to_cam"] == pytest.approx(streets.mounted(bend)[:3].ravel(), abs=1e-4)


@pytest.mark.parametrize(
    ("cameras", "pair"),
    [
        # KITTI's own rig, with each camera's distance to the right.
        ([(0, "mono8"), (0.54, "mono8"), (-0.06, "bgr8"), (0.48, "bgr8")], ("cam2", "cam3")),
        ([(-0.06, "mono8"), (0.48, "mono8"), (0, "bgr8"), (0.54, "bgr8")], ("cam2", "cam3")),
        ([(0, "bgr8"), (0.1, "bgr8"), (0.3, "bgr8")], ("cam0", "cam2")),
    ],
)
def test_the_stereo_pair_is_the_widest_one_in_colour(tmp_path, cameras, pair):
    drive = streets.Recording()
    drive.move("odom", "base_link")
    for time_s in (0, 0.1, 0.2):
        drive.cloud(time_s)
    for number, (right_m, encoding) in enumerate(cameras):
        name, mount = f"cam{number}", drives.pose((0, -right_m, 0)) @ streets.BASE_FROM_CAMERA
        pixels = streets.BLANK if encoding == "bgr8" else streets.BLANK[..., 0]
        drive.link(0, "base_link", name, mount, "/tf_static")
        for time_s in (0, 0.1, 0.2):
            drive.image(time_s, pixels, name, f"/{name}/image_raw", encoding)
            drive.info(time_s, frame=name, topic=f"/{name}/camera_info")
    (bag,) = export("kitti", tmp_path / "out", source := drive.write(tmp_path))["bags"]
    assert (bag["image_2"][:4], bag["image_3"][:4]) == pair
    # In nuScenes, the first colour camera is CAM_FRONT, and the others keep their own names.
    export("nuscenes", tmp_path / "nuscenes", source)
    names = [folder.name[4:8].lower() for folder in tmp_path.glob("nuscenes/samples/CAM_*")]
    assert {*names} == {"fron", *(f"cam{n}" for n in range(len(cameras)))} - {pair[0]}


def test_a_stereo_pair_has_its_own_projections_and_each_image_comes_once(tmp_path):
    view = {"image_size_x": 200, "image_size_y": 100, "fov": 90}
    cameras = (sensor("rgb", view, id=name, y=y, rate_hz=12) for name, y in (("a", 0.5), ("b", 0)))
    lidar = sensor("lidar", {"rotation_frequency": 20})
    cars = scene(car(5, straight(-20, 16, -4)))
    recorded = record(tmp_path / "in", make_rig(lidar, *cameras), cars)
    (bag,) = export("kitti", tmp_path / "out", recorded.folder)["bags"]
    assert (bag["image_2"], bag["image_3"], bag["samples"]) == ("b", "a", 12)
    sample = Sample(tmp_path / "out", 0)
    assert sample.p3 - sample.p == pytest.approx(np.outer((1, 0, 0), (0, 0, 0, -100 * 0.5)))
    for number, (left, right) in enumerate(
        zip(recorded["b/image"], recorded["a/image"], strict=True)
    ):
        for place, message in (("image_2", left), ("image_3", right)):
            found = cv2.imread(str(tmp_path / f"out/training/{place}/{number:06d}.png"))
            assert np.array_equal(found, image(message))
    # The car has passed, and neither trainer reads an empty file or an empty test set.
    (line,) = (tmp_path / "out/training/label_2/000011.txt").read_text().splitlines()
    assert line.startswith("DontCare") and len(line.split()) == 15
    assert (tmp_path / "out/ImageSets/test.txt").read_text() == "000000\n"
    tested = {path.parent.name for path in tmp_path.glob("out/testing/*/000000.*")}
    assert tested == {"image_2", "image_3", "velodyne", "calib", "planes"}
