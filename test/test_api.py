import multiprocessing
import operator
import shutil
import tracemalloc

import numpy as np
import pytest
from scipy.ndimage import maximum_filter

from carla_sync.api import BadInputError, LossWarning, Matching, open_dataset
from support.foreign_bags import run
from support.recordings import P, cloud, image, inside_box, moved
from support.rigs import make_rig, sensor
from support.worlds import car, record, scene, straight


def test_frames_are_the_recorded_arrays(street):
    with open_dataset(str(street.folder)) as dataset:
        assert len(dataset) == 50 and dataset.cameras == ["rgb", "semantic", "tilted"]
        frame, at_ns = dataset[-3], street.stamps("lidar")[-3]
        assert frame.name == "000047" and frame.stamps_ns["lidar"] == at_ns
        recorded = image(street.at("rgb/image", frame.stamps_ns["rgb"]))
        assert (frame.image(f"{P}/rgb/image") == recorded).all()
        assert (frame.cloud()["time"] == cloud(street["lidar"][-3])["time"]).all()
        assert frame.pose() == pytest.approx(street.map_from("ego_vehicle", at_ns))
        assert frame.sample("odometry")
        detections = street.at("objects", at_ns).detections
        assert frame.boxes().ids == [int(detection.id) for detection in detections]
        # Points in a box land on pixels that are labelled as vehicles or people.
        pixels, _, indices = frame.project("semantic")
        in_map = moved(frame.pose("lidar"), frame.sweep.xyz[indices])
        held = np.any([inside_box(d, in_map) for d in detections], axis=0) & (in_map[:, 2] > 0.4)
        u, v = np.rint(pixels[held]).astype(int).T
        assert len(u) > 30 and np.isin(frame.image("semantic")[v, u], range(11, 19)).mean() > 0.7
        with pytest.raises(IndexError):
            dataset[50]
        with pytest.raises(BadInputError, match="rgb, semantic, tilted"):
            frame.project()


def test_a_folder_projects_as_its_bag_does(street, tmp_path):
    run("unpack", street.folder, "-o", tmp_path / "pairs", "--every", 20)
    with (
        open_dataset(street.folder, matching=Matching(every=20)) as bag,
        open_dataset(tmp_path / "pairs") as folder,
    ):
        for one, other in zip(bag, folder, strict=True):
            assert abs(one.project("tilted").pixels - other.project("tilted").pixels).max() < 0.01
            assert one.controls() == other.controls() and one.boxes().ids == other.boxes().ids
            assert np.array_equal(one.boxes().world_from_box, other.boxes().world_from_box)
            assert np.array_equal(one.boxes().is_parked, other.boxes().is_parked)
            assert np.array_equal(one.boxes_2d("tilted").xyxy, other.boxes_2d("tilted").xyxy)
            assert other.boxes_2d("semantic") is None
    with pytest.raises(BadInputError, match="already synchronised"):
        open_dataset(tmp_path / "pairs", matching=Matching(threshold_ns=2))


def test_memory_does_not_grow_with_the_frames_read(street, monkeypatch):
    # This recording is smaller than the bounded cache of chunks, which would look like growth.
    monkeypatch.setattr("carla_sync.bags.bag_files._CACHE_BYTES", 1 << 20)
    held = []
    with open_dataset(street.folder) as dataset:
        tracemalloc.start()
        for frame in dataset:
            frame.image("rgb"), frame.project("rgb")
            held.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    assert max(held[40:]) - max(held[:20]) < 2e6  # keeping the arrays would take 20 MB


def test_2d_boxes_cut_out_their_objects_and_controls_are_the_recorded_ones(tmp_path):
    rig = make_rig(sensor("rgb"), sensor("semantic"), duration=0.2)
    recorded = record(tmp_path / "in", rig, scene(car(5, straight(0, 9, 2)), ego=straight(3)))
    with open_dataset(recorded.folder) as dataset:
        boxes, controls = dataset[1].boxes_2d("rgb"), dataset[1].controls()
        rows, columns = np.nonzero(dataset[1].image("semantic") == 13)
        (status,) = recorded.at("vehicle_status", dataset[1].stamps_ns["rgb"]).status
    assert (boxes.ids, boxes.classes, boxes.visibility.tolist()) == ([5], ["car"], [1])
    ((*edges, bottom),) = boxes.xyxy
    assert edges == [columns.min(), rows.min(), columns.max() + 1]
    assert bottom in (rows.max(), rows.max() + 1)  # a box's lowest 3 cm count as road
    assert controls == {pair.key: float(pair.value) for pair in status.values}
    assert (
        controls["speed"] == pytest.approx(3) and {"throttle", "brake", "steer"} < controls.keys()
    )


@pytest.mark.parametrize(("channels", "rays"), [(32, 1000), (128, 800)])
def test_visible_points_are_those_that_a_depth_camera_confirms(tmp_path, channels, rays):
    lidar = sensor("lidar", {"channels": channels, "points_per_second": 10 * channels * rays})
    camera = sensor("depth", {"image_size_x": 640, "image_size_y": 360}, x=2.5, z=1.2)
    rig = make_rig(lidar, camera, duration=0.1, traffic_density=1, autopilot=False)
    with open_dataset(record(tmp_path / "in", rig).folder) as dataset:
        frame = dataset[0]
        (pixels, depth_m, indices), shown = frame.project(), frame.project(visible_only=True)
        farthest_m = maximum_filter(frame.image(), 3)[tuple(pixels.round().astype(int).T[::-1])]
    is_hidden, is_kept = depth_m > farthest_m + 1, np.isin(indices, shown.indices)
    assert is_hidden.mean() > 0.03 and is_kept[is_hidden].mean() < 0.2
    assert is_kept[~is_hidden].mean() > 0.97


def test_a_spawned_worker_reads_a_pickled_dataset(street, monkeypatch):
    monkeypatch.chdir(street.folder.parent)
    with open_dataset(street.folder.name, matching=Matching(every=10)) as dataset:
        monkeypatch.chdir("/")
        expected = dataset[3].project("tilted").pixels
        with multiprocessing.get_context("spawn").Pool(1) as worker:
            found = worker.apply(operator.methodcaller("project", "tilted"), [dataset[3]])
    assert np.array_equal(found.pixels, expected)


def test_what_lies_outside_a_window_is_no_loss(tmp_path):
    lidar = sensor("lidar", {"points_per_second": 1600})
    rig = make_rig(lidar, duration=10, recording={"split_duration_s": 1})
    record(tmp_path / "run", rig, scene(car(1, straight(0, 9))))
    with open_dataset(tmp_path / "run", matching=Matching(end_ns=10**8)) as dataset:
        assert len(dataset) == 1 and dataset.losses == []


def test_a_cut_off_recording_warns_and_so_does_its_folder(street, tmp_path):
    (file,) = shutil.copytree(street.folder, tmp_path / "cut").glob("*.mcap")
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    run("unpack", tmp_path / "cut", "-o", tmp_path / "pairs", "--every", 20)
    for source in ("cut", "pairs"):
        with pytest.warns(LossWarning), open_dataset(tmp_path / source) as dataset:
            assert len(dataset) < 40 and file.name in dataset.losses[0]
    with open_dataset(street.folder) as dataset:
        assert dataset.losses == []
