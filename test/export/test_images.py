"""COCO as pycocotools reads it, and YOLO as Ultralytics describes it."""

import json

import cv2
import numpy as np
import pytest
import yaml
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from carla_sync.export.coco import instance_mask, run_lengths
from support.drives import export
from support.foreign_bags import run
from support.recordings import image
from support.rigs import make_rig, sensor
from support.worlds import record

# pycocotools has yet to follow NumPy 2.
pytestmark = pytest.mark.filterwarnings("ignore:__array__:DeprecationWarning")


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """The side camera has no companions, and is slower than the LiDAR."""
    view = {"image_size_x": 240, "image_size_y": 120}
    cameras = [sensor(kind, view) for kind in ("rgb", "semantic", "instance", "depth")]
    side = sensor("rgb", id="side", yaw=60, rate_hz=5, optional=True)
    lidar = sensor("lidar", {"points_per_second": 1600})
    rig = make_rig(lidar, *cameras, side, duration=3, traffic_density=1, walkers=30)
    return record(tmp_path_factory.mktemp("images") / "run", rig)


@pytest.fixture(scope="module")
def coco(recorded):
    export("coco", recorded.folder.with_name("coco"), recorded.folder, "--camera", "rgb")
    return recorded.folder.with_name("coco")


def test_the_images_beside_one_in_the_gap_are_left_out_for_that_reason(coco):
    topics = json.loads((coco / "export.json").read_text())["bags"][0]["topics"]
    rgb, depth = (topics[f"/carla/ego_vehicle/{name}/image"] for name in ("rgb", "depth"))
    assert depth == rgb and rgb["left_out"].keys() == {"split_gap"}


@pytest.mark.parametrize("kind", ["bbox", "segm"])
def test_the_truth_scores_1_against_itself(coco, kind):
    truth = COCO(coco / "annotations/instances_val.json")
    keys = "image_id", "category_id", "bbox" if kind == "bbox" else "segmentation"
    found = [{key: one[key] for key in keys} | {"score": 1} for one in truth.anns.values()]
    judge = COCOeval(truth, truth.loadRes(found), kind)
    judge.evaluate(), judge.accumulate(), judge.summarize()
    assert len(found) > 30 and judge.stats[0] == pytest.approx(1)


@pytest.mark.parametrize("side", ["train", "val"])
def test_every_file_is_the_recorded_one_and_every_mask_fills_its_box(recorded, coco, side):
    truth, fits = COCO(coco / f"annotations/instances_{side}.json"), []
    classes = json.loads((coco / "semantic/classes.json").read_text())
    for about in truth.imgs.values():
        rgb, ids, semantic, depth_m = (
            image(recorded.at(f"{name}/image", about["stamp_ns"]))
            for name in ("rgb", "instance", "semantic", "depth")
        )
        files = [
            cv2.imread(str(coco / place / side / about["file_name"]), cv2.IMREAD_UNCHANGED)
            for place in ("images", "semantic", "depth")
        ]
        assert np.array_equal(files[0], rgb) and np.array_equal(files[1], semantic)
        assert abs(files[2] / 256 - np.where(depth_m < 256, depth_m, 0)).max() <= 1 / 512
        for one in (one for one in truth.imgToAnns[about["id"]] if not one["iscrowd"]):
            mask = truth.annToMask(one).astype(bool)
            assert set(ids[mask]) == {one["object_id"]} and mask.sum() == one["area"]
            shown = {classes[str(class_id)] for class_id in semantic[mask]}
            assert shown <= {truth.cats[one["category_id"]]["name"], "rider"}
            fits.append(abs(coco_mask.toBbox(one["segmentation"]) - one["bbox"]).max() <= 1)
    assert np.mean(fits) > 0.95 and len(fits) > 0.95 * len(truth.anns)


def test_an_instance_with_another_id_is_found_by_its_outline():
    wall, bicycle, rider = ((1 << 24) + (tag << 16) + n for tag, n in ((4, 1), (19, 7), (13, 7)))
    instances = np.full((40, 60), wall, np.int32)
    instances[20:30, 10:30], instances[10:20, 18:22] = bicycle, rider
    mask = instance_mask(instances, 5, (10, 10, 30, 30))
    assert np.array_equal(mask, instances[10:30, 10:30] != wall)
    assert instance_mask(instances, 6, (40, 5, 50, 15)) is None


def test_run_lengths_are_pycocotools():
    rng = np.random.default_rng(0)
    for _ in range(200):
        whole = np.zeros(rng.integers(1, 90, 2), np.uint8, order="F")
        top, left = rng.integers(whole.shape) * rng.integers(2)
        window = whole[top : top + rng.integers(1, 99), left : left + rng.integers(1, 99)]
        window[:] = rng.random(window.shape) < rng.choice([0, 0.02, 0.5, 1])
        ours = run_lengths(window.astype(bool), top, left, whole.shape)
        assert ours["counts"] == coco_mask.encode(whole)["counts"].decode()


def test_yolo_has_cocos_boxes_as_shares_and_each_image_once(recorded, tmp_path):
    (bag,) = export("yolo", tmp_path / "yolo", recorded.folder)["bags"]
    export("coco", tmp_path / "coco", recorded.folder)
    side_camera = bag["topics"]["/carla/ego_vehicle/side/image"]
    assert side_camera["exported"] + side_camera["left_out"]["split_gap"] == 15
    about, count = yaml.safe_load((tmp_path / "yolo/data.yaml").read_text()), 0
    for side in ("train", "val"):
        truth = COCO(tmp_path / f"coco/annotations/instances_{side}.json")
        for picture in truth.imgs.values():
            height, width, _ = cv2.imread(
                str(tmp_path / "yolo" / about[side] / picture["file_name"])
            ).shape
            text = (
                (tmp_path / "yolo/labels" / side / picture["file_name"])
                .with_suffix(".txt")
                .read_text()
            )
            for line, one in zip(text.splitlines(), truth.imgToAnns[picture["id"]], strict=True):
                number, x, y, w, h = map(float, line.split())
                assert about["names"][number] == truth.cats[one["category_id"]]["name"]
                box = np.multiply((x - w / 2, y - h / 2, w, h), (width, height) * 2)
                assert box == pytest.approx(one["bbox"], abs=1e-3)
            count += 1
    assert count == bag["samples"] == len(list(tmp_path.glob("yolo/images/*/*")))


def test_images_with_no_recorded_boxes_are_refused(tmp_path):
    rig = make_rig(sensor("rgb"), recording={"boxes": "3d"}, duration=0.1)
    bag = record(tmp_path / "in", rig).folder
    assert "no ground-truth 2D" in run(
        "export", bag, "--format", "yolo", "-o", tmp_path / "o", code=2
    )


def test_every_annotation_has_a_mask_though_one_camera_has_no_instances(recorded, tmp_path):
    export("coco", tmp_path, recorded.folder, "--val-share", 0)
    truth, stand_ins = COCO(tmp_path / "annotations/instances_train.json"), 0
    for one in truth.anns.values():
        mask = truth.annToMask(one)
        assert mask.sum() == one["area"]
        if truth.imgs[one["image_id"]]["camera"] == "side":
            assert one["mask_is_box"] and not one["iscrowd"]
            assert coco_mask.toBbox(one["segmentation"]).tolist() == one["bbox"]
            stand_ins += 1
    assert 0 < stand_ins < len(truth.anns)


def test_hidden_and_small_boxes_are_left_out_and_counted(recorded, coco, tmp_path):
    def annotations(folder):
        files = sorted(folder.glob("annotations/*.json"))
        found = [one for file in files for one in json.loads(file.read_text())["annotations"]]
        return [(one["image_id"], one["bbox"], one["visibility"]) for one in found]

    options = recorded.folder, "--camera", "rgb", "--min-visibility", 0.55, "--min-box-px", 4
    (bag,) = export("coco", tmp_path / "coco", *options)["bags"]
    export("yolo", tmp_path / "yolo", *options)
    visible = [one for one in annotations(coco) if one[2] >= 0.55]
    expected = [one for one in visible if min(one[1][2:]) >= 4]
    assert annotations(tmp_path / "coco") == expected and expected
    assert bag["boxes"]["left_out"] == {
        "below_min_visibility": len(annotations(coco)) - len(visible),
        "below_min_box_px": len(visible) - len(expected),
    }
    lines = [file.read_text().count("\n") for file in tmp_path.glob("yolo/labels/*/*.txt")]
    assert sum(lines) == len(expected)
    assert "does not apply" in run("export", *options, "--format", "kitti", "-o", tmp_path, code=2)
