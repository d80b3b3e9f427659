import tracemalloc

import numpy as np
import pytest

from carla_sync.api import BadInputError, Matching, open_dataset
from support.foreign_bags import run
from support.recordings import P, cloud, image, inside_box, moved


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
        # Points in a box land on pixels that are labelled as cars or people.
        pixels, _, indices = frame.project("semantic")
        in_map = moved(frame.pose("lidar"), frame.sweep.xyz[indices])
        held = np.any([inside_box(d, in_map) for d in detections], axis=0) & (in_map[:, 2] > 0.4)
        u, v = np.rint(pixels[held]).astype(int).T
        assert len(u) > 30 and np.isin(frame.image("semantic")[v, u], (11, 13)).mean() > 0.7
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
    with pytest.raises(BadInputError, match="already matched"):
        open_dataset(tmp_path / "pairs", matching=Matching(every=2))


def test_memory_does_not_grow_with_the_frames_read(street):
    held = []
    with open_dataset(street.folder) as dataset:
        tracemalloc.start()
        for frame in dataset:
            frame.image("rgb"), frame.project("rgb")
            held.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    assert max(held[40:]) - max(held[:20]) < 2e6  # keeping the arrays would take 20 MB
