import json
import shutil
import subprocess
from pathlib import Path

import cv2
import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from rosbags import rosbag2
from rosbags.highlevel import AnyReader

from carla_sync.api import open_dataset
from carla_sync.messages import cdr
from support.drives import export
from support.foreign_bags import MS, S, run
from support.recordings import P, moved, stamp, triple
from support.rigs import make_rig, sensor
from support.worlds import car, record, scene, straight

DEVKIT = Path(__file__).parents[2] / ".envs/devkit/bin/python"
LIDAR, CAMERA = "ego_vehicle/lidar", "ego_vehicle/rgb_optical"
CLASSES = "car", "person", "truck", "bicycle"


def make(name, *values):
    return cdr.make(name.replace("/", "/msg/"), *values)


def answer(stamp_ns, frame, boxes, dimensions=3):
    """Each box is a class, a score, and x, y and z or else u, v, width and height."""
    header, detections = cdr.header(stamp_ns, frame), []
    for number, (name, score, place) in enumerate(boxes):
        point = make("geometry_msgs/Point", *place[:3])
        pose = make("geometry_msgs/Pose", point, make("geometry_msgs/Quaternion", 0, 0, 0, 1))
        if dimensions == 3:
            bbox = make("vision_msgs/BoundingBox3D", pose, make("geometry_msgs/Vector3", 4, 2, 1.5))
        else:
            centre = make("vision_msgs/Pose2D", make("vision_msgs/Point2D", *place[:2]), 0)
            bbox = make("vision_msgs/BoundingBox2D", centre, *place[2:])
        results = [
            make(
                "vision_msgs/ObjectHypothesisWithPose",
                make("vision_msgs/ObjectHypothesis", *hypothesis),
                make("geometry_msgs/PoseWithCovariance", pose, np.zeros(36)),
            )
            for hypothesis in (("train", -1.0), (name, score))
        ]
        kind = f"vision_msgs/Detection{dimensions}D"
        detections.append(make(kind, header, results, bbox, str(number)))
    return make(f"vision_msgs/Detection{dimensions}DArray", header, detections)


def with_answers(recorded, folder, answers, keeps=lambda topic, at_ns: True):
    """Copies a recording, and adds the messages as /detections."""
    plugin, copies = rosbag2.StoragePlugin.MCAP, {}
    with (
        AnyReader([recorded.folder]) as old,
        rosbag2.Writer(folder, version=8, storage_plugin=plugin) as new,
    ):
        for found in old.connections:
            copies[found.id] = new.add_connection(
                found.topic, found.msgtype, typestore=old.typestore
            )
        for found, at_ns, data in old.messages():
            if keeps(found.topic, at_ns):
                new.write(copies[found.id], at_ns, data)
        kind = answers[0].__msgtype__ if answers else "vision_msgs/msg/Detection3DArray"
        own = new.add_connection("/detections", kind, typestore=cdr.typestore())
        for message in answers:
            new.write(own, stamp(message), cdr.serialise(message))
    for sidecar in recorded.folder.glob("metadata.json"):
        shutil.copy(sidecar, folder)
    return folder


def scored(bag, *options):
    output = bag.with_name(f"scores{len(list(bag.parent.iterdir()))}")
    run("evaluate", bag, "--detections", "detections", "-o", output, *options)
    return json.loads((output / "scores.json").read_text()) | {"folder": output}


def noisy(rng, boxes, shifted, stray):
    """Misses some boxes, doubles some, mistakes some classes and adds strays. Many scores tie."""
    found = [
        (name if rng.random() < 0.9 else str(rng.choice(CLASSES)), shifted(place))
        for name, place in boxes
        for _ in range(rng.choice([0, 1, 1, 1, 1, 2]))
    ]
    found = [(name, round(rng.uniform(0.2, 1), 1), place) for name, place in found]
    return found + [(str(rng.choice(CLASSES)), round(rng.random() / 2, 1), stray()) for _ in "abc"]


def class_of(box):
    return box.results[0].hypothesis.class_id


@pytest.mark.slow
@pytest.mark.devkit
@pytest.mark.skipif(not DEVKIT.exists(), reason="nuscenes-devkit is absent; run `make test-devkit`")
def test_3d_aps_equal_the_devkits_on_our_export(street, tmp_path):
    export("nuscenes", tmp_path / "set", street.folder)
    samples = json.loads((tmp_path / "set/v1.0-trainval/sample.json").read_text())
    tokens = {sample["timestamp"] * 1000: sample["token"] for sample in samples}
    rng, answers, results = np.random.default_rng(1), [], {token: [] for token in tokens.values()}
    for at_ns in np.delete(list(tokens), 3).tolist():
        map_from_lidar = street.map_from(LIDAR, at_ns)
        true = street.at("objects", at_ns).detections
        boxes = noisy(
            rng,
            [(class_of(box), triple(box.bbox.center.position)) for box in true],
            lambda place: place + rng.normal(0, 0.6, 3),
            lambda: map_from_lidar[:3, 3] + rng.uniform(-45, 45, 3),  # noqa: B023
        )
        lidar_from_map = np.linalg.inv(map_from_lidar)
        answers.append(answer(at_ns, LIDAR, [(*b[:2], moved(lidar_from_map, b[2])) for b in boxes]))
        results[tokens[at_ns]] = [
            {"sample_token": tokens[at_ns], "translation": place.tolist(), "size": [1, 1, 1]}
            | {"rotation": [1, 0, 0, 0], "velocity": [0, 0], "attribute_name": ""}
            | {"detection_name": name.replace("person", "pedestrian"), "detection_score": score}
            for name, score, place in boxes
        ]
    (tmp_path / "results.json").write_text(json.dumps({"meta": {}, "results": results}))
    program = Path(__file__).with_name("devkit_program.py")
    arguments = tmp_path / "set", tmp_path / "results.json", tmp_path
    subprocess.run([DEVKIT, "-I", program, *arguments], check=True)
    theirs = json.loads((tmp_path / "aps.json").read_text().replace("pedestrian", "person"))

    def of_key_frames(topic, at_ns):
        return topic != f"{P}/objects" or at_ns in tokens

    scores = scored(with_answers(street, tmp_path / "bag", answers, of_key_frames))
    assert (scores["frames"], scores["frames_without_answer"]) == (len(tokens), 1)
    assert scores["ap"].keys() == theirs.keys() >= {"car", "person"}
    for name, aps in theirs.items():
        ours = list(scores["ap_by_threshold"][name].values())
        assert ours == pytest.approx(list(aps.values()), abs=1e-9)
    mean = np.mean([list(aps.values()) for aps in theirs.values()])
    assert 0.1 < mean < 0.9 and scores["mean_ap"] == pytest.approx(mean, abs=1e-9)


@pytest.mark.parametrize("seed", [0, 1])
def test_2d_aps_equal_those_of_pycocotools_on_our_export(street, tmp_path, seed):
    options = "--camera", "rgb", "--reference", "rgb", "--val-share", 0
    export("coco", tmp_path / "set", street.folder, *options)
    truth = COCO(tmp_path / "set/annotations/instances_train.json")
    numbers = {category["name"]: number for number, category in truth.cats.items()}
    rng, answers, results = np.random.default_rng(seed), [], []

    def shifted(xywh):
        """Whole pixels give IoUs that tie, and that lie exactly on a threshold."""
        found = abs(xywh + rng.normal(0, 0.06, 4) * np.tile(xywh[2:], 2))
        return found.round() if seed else found

    for image in (image for image in truth.imgs.values() if image["id"] % 7):
        true = truth.imgToAnns[image["id"]]
        true = [(truth.cats[one["category_id"]]["name"], np.array(one["bbox"])) for one in true]
        boxes = noisy(rng, true, shifted, lambda: rng.uniform(1, 90, 4))
        if image["id"] == 1:  # these push its true cars beyond COCO's hundred
            boxes += [("car", 1.0, np.array([0, 0, 5, 5]))] * 100
        results += [
            {"image_id": image["id"], "category_id": numbers[name], "score": s, "bbox": [*xywh]}
            for name, s, xywh in boxes
        ]
        centred = [(name, s, [*(b[:2] + b[2:] / 2 - 0.5), *b[2:]]) for name, s, b in boxes]
        answers.append(answer(image["stamp_ns"], CAMERA, centred, 2))
    judge = COCOeval(truth, truth.loadRes(results), "bbox")
    judge.evaluate(), judge.accumulate(), judge.summarize()
    scores = scored(with_answers(street, tmp_path / "bag", answers))
    assert scores["truth"] == f"{P}/rgb/boxes" and scores["frames"] == len(truth.imgs) == 60
    assert scores["frames_without_answer"] == 8 and scores["detections_left_out"]["too_many"]
    assert 0.1 < judge.stats[0] < 0.9
    assert scores["mean_ap"] == pytest.approx(judge.stats[0], abs=1e-9)
    for name, number in numbers.items():
        theirs = judge.eval["precision"][:, :, number - 1, 0, -1].mean(axis=1)
        ours = scores["ap_by_threshold"].get(name, dict.fromkeys(range(10), -1))
        assert list(ours.values()) == pytest.approx(theirs, abs=1e-9)


@pytest.fixture(scope="module")
def road(tmp_path_factory):
    """We drive at 10 m/s between a car 12 m ahead and one 9 m behind, in the lane to our right.
    A third is out of range. The LiDAR faces left and runs at half the cameras' rate."""
    cars = car(11, straight(10, 12)), car(12, straight(10, -9, 4)), car(13, straight(10, 70, -4))
    cameras = sensor("rgb", rate_hz=20), sensor("rgb", id="rear", yaw=180, rate_hz=20)
    rig = make_rig(sensor("lidar", yaw=-90), *cameras)
    return record(tmp_path_factory.mktemp("road") / "road", rig, scene(*cars, ego=straight(10)))


AHEAD, BEHIND = ("car", 0.9, (12, 0, 0.75)), ("Car", 0.8, (-9, -4, 0.75))


def each_sweep(road, *boxes, frame="ego_vehicle", late_ns=0):
    return [answer(at_ns + late_ns, frame, boxes) for at_ns in road.stamps("lidar")]


def each_image(road, camera="rgb", frame=None):
    answers = []
    for true in road[f"{camera}/boxes"]:
        sizes = [(b.bbox.center.position, b.bbox.size_x, b.bbox.size_y) for b in true.detections]
        boxes = [("car", 1.0, (at.x, at.y, *size)) for at, *size in sizes]
        answers.append(
            answer(stamp(true), true.header.frame_id if frame is None else frame, boxes, 2)
        )
    return answers


@pytest.mark.parametrize("frame", ["map", "ego_vehicle", LIDAR, f"/{CAMERA}"])
def test_right_answers_are_perfect_in_any_frame(road, tmp_path, frame):
    answers, name = [], frame.lstrip("/")
    for at_ns in road.stamps("rgb/image" if name == CAMERA else "lidar"):
        map_from_own = np.eye(4) if name == "map" else road.map_from(name, at_ns)
        own_from_ego = np.linalg.inv(map_from_own) @ road.map_from("ego_vehicle", at_ns)
        boxes = [(*box[:2], moved(own_from_ego, np.array(box[2]))) for box in (AHEAD, BEHIND)]
        answers.append(answer(at_ns, frame, boxes))
    scores = scored(with_answers(road, tmp_path / "bag", answers))
    assert scores["ap"] == {"car": pytest.approx(1)} and scores["mean_ap"] == pytest.approx(1)
    assert scores["frames"] == len(answers) and not scores["worst_frames"]
    assert scores["objects_left_out"] == {"out_of_range": len(answers)}


def test_unanswered_frames_are_misses_and_every_answer_is_accounted_for(road, tmp_path):
    answers = each_sweep(road, AHEAD, BEHIND)
    bag = with_answers(road, tmp_path / "bag", [*answers[5:], answers[-1], answer(99 * S, "", [])])
    scores = scored(bag)
    # Precision is 1 up to a recall of a half, which is 40 of the 90 steps that nuScenes counts.
    assert scores["mean_ap"] == pytest.approx(40 / 90) and scores["frames_without_answer"] == 5
    assert scores["answers"]["left_out"] == {"no_frame": 1, "duplicate_stamp": 1}
    worst = [(one["stamp_ns"], one["is_answered"], one["missed"]) for one in scores["worst_frames"]]
    assert worst == [(at_ns, False, 2) for at_ns in road.stamps("lidar")[:5]]
    later = scored(bag, "--start", 0.5, "--end", 0.9, "--every", 2)
    assert later["mean_ap"] == pytest.approx(1) and later["frames"] == 2
    assert scored(bag, "--reference", "rgb")["frames_without_answer"] == 15


def test_a_late_stamp_is_scored_against_the_objects_at_that_time(road, tmp_path):
    """In 20 ms the cars move 0.2 m, which would take these answers over the first threshold."""
    answers = each_sweep(road, ("car", 1, (12.4, 0, 1)), ("car", 1, (-8.6, -4, 1)), late_ns=20 * MS)
    scores = scored(with_answers(road, tmp_path / "bag", answers), "--reference", "lidar")
    assert scores["mean_ap"] == pytest.approx(1) and scores["frames_left_out"] == {"no_pose": 1}


def test_late_answers_in_the_lidars_frame_are_not_taken_for_a_faster_cameras(road, tmp_path):
    lidar_from_ego = np.linalg.inv(road.ego_from(LIDAR))
    boxes = [(*box[:2], moved(lidar_from_ego, np.array(box[2]))) for box in (AHEAD, BEHIND)]
    answers = each_sweep(road, *boxes, frame=LIDAR, late_ns=50 * MS)
    scores = scored(with_answers(road, tmp_path / "late", answers))
    assert scores["reference"] == f"{P}/lidar" and scores["mean_ap"] == pytest.approx(1)
    # A camera's node may also answer in the LiDAR's frame.
    answers = [answer(at_ns, LIDAR, boxes) for at_ns in road.stamps("rgb/image")]
    scores = scored(with_answers(road, tmp_path / "camera", answers))
    assert scores["frames"] == 20 and scores["mean_ap"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("frame", "late_ms"),
    [("ego_vehicle", [50] * 9), ("map", [0, 50] * 5), ("ego_vehicle", [50, None, 50, 50, 0, 50])],
)
def test_late_answers_that_could_be_a_faster_cameras_are_refused(road, tmp_path, frame, late_ms):
    answers = []
    for sweep_ns, late in zip(road.stamps("lidar"), late_ms, strict=False):
        if late is not None:
            at_ns = sweep_ns + late * MS
            is_mapped = frame == "map" and at_ns in road.stamps("rgb/image")
            own_from_ego = road.map_from("ego_vehicle", at_ns) if is_mapped else np.eye(4)
            boxes = [(*b[:2], moved(own_from_ego, np.array(b[2]))) for b in (AHEAD, BEHIND)]
            answers.append(answer(at_ns, frame, boxes))
    bag = with_answers(road, tmp_path / "bag", answers)
    said = run("evaluate", bag, "--detections", "/detections", "-o", tmp_path / "out", code=2)
    assert "--reference lidar" in said
    if None not in late_ms:
        assert scored(bag, "--reference", "lidar", "--end", 0.9)["mean_ap"] == pytest.approx(1)


def test_unstamped_answers_in_the_map_are_not_told_to_name_a_sensor(road, tmp_path):
    bag = with_answers(road, tmp_path / "bag", [answer(0, "map", [AHEAD])] * 3)
    said = run("evaluate", bag, "--detections", "/detections", "-o", tmp_path / "out", code=2)
    assert "has the stamp of a frame" in said and "could answer" not in said


def test_a_camera_node_that_stops_halfway_is_not_taken_for_the_lidars(road, tmp_path):
    answers = [answer(ns, "ego_vehicle", [AHEAD, BEHIND]) for ns in road.stamps("rgb/image")[:10]]
    assert scored(with_answers(road, tmp_path / "bag", answers))["frames_without_answer"] == 10


def test_the_worst_frame_comes_first_and_shows_its_errors_where_they_are(road, tmp_path):
    unlikely = "car", 0.01, (30, 30, 0)
    answers = each_sweep(road, AHEAD, BEHIND, unlikely)
    answers[2] = answer(stamp(answers[2]), "ego_vehicle", [AHEAD])
    answers[6] = answer(stamp(answers[6]), "ego_vehicle", [BEHIND, ("car", 0.9, (0, 20, 0))])
    scores = scored(with_answers(road, tmp_path / "bag", answers))
    worst, second = scores["worst_frames"]
    assert (worst["stamp_ns"], second["stamp_ns"]) == (stamp(answers[6]), stamp(answers[2]))
    assert (worst["missed"], worst["false_detections"], scores["score_threshold"]) == (1, 1, 0.8)
    picture = cv2.imread(str(scores["folder"] / worst["picture"]))[-1000:].astype(int)
    blue, green, red = picture.transpose(2, 0, 1)
    for drawn, forward_left_m in (
        ((red > 200) & (green < 100), (12, 0)),
        ((red > 200) & (green > 170) & (blue < 50), (0, 20)),
        ((green > 180) & (red < 100) & (blue < 110), (-9, -4)),
    ):
        middle_m = (500 - np.median(np.argwhere(drawn), axis=0)) * 106 / 1000
        assert middle_m == pytest.approx(forward_left_m, abs=3)


def test_a_bag_of_only_boxes_and_tf_is_scored_too(road, tmp_path):
    def keeps(topic, _):
        return topic.endswith(("/objects", "/boxes", "/tf", "/tf_static"))

    in_3d = [answer(at_ns, "ego_vehicle", [AHEAD]) for at_ns in road.stamps("objects")]
    for name, answers, mean_ap in (("3d", in_3d, 40 / 90), ("2d", each_image(road)[:10], 51 / 101)):
        bag = with_answers(road, tmp_path / name, answers, keeps)
        (bag / "metadata.json").unlink()
        scores = scored(bag)
        assert scores["mean_ap"] == pytest.approx(mean_ap) and len(scores["worst_frames"]) == 10


def test_two_cameras_on_one_topic_are_scored_one_at_a_time(road, tmp_path):
    bag = with_answers(road, tmp_path / "bag", each_image(road) + each_image(road, "rear"))
    for options in (("--camera", "rear"), ("--truth", f"{P}/rgb/boxes")):
        scores = scored(bag, *options)
        assert scores["mean_ap"] == 1 and scores["answers"]["left_out"] == {"other_camera": 20}


def test_a_camera_node_on_sync_topics_is_asked_only_for_the_frames(road, tmp_path):
    answers = [one for one in each_image(road) if stamp(one) in road.stamps("lidar")]
    bag = with_answers(road, tmp_path / "bag", answers)
    said = run("evaluate", bag, "--detections", "/detections", "-o", tmp_path / "all")
    assert "10 of the 20 frames" in said and "--reference" in said
    assert scored(bag, "--reference", "lidar")["mean_ap"] == 1


def test_a_recorded_tracker_does_not_displace_the_ground_truth(road, tmp_path):
    for name, answers in (("3d", each_sweep(road, AHEAD, frame="map")), ("2d", each_image(road))):
        with open_dataset(with_answers(road, tmp_path / name, answers)) as dataset:
            assert (
                dataset[0].boxes().ids == [11, 12, 13] and 0 not in dataset[0].boxes_2d("rgb").ids
            )


REFUSED = {
    "no transform links": (lambda road: each_sweep(road, AHEAD, frame="velodyne"), ()),
    "header of each input message": (lambda road: each_sweep(road, AHEAD, late_ns=10**18), ()),
    "classes such as '2'": (lambda road: each_sweep(road, ("2", 1, (12, 0, 0))), ()),
    "not a finite number": (lambda road: each_sweep(road, ("car", 1, (np.nan, 0, 0))), ()),
    "could be": (lambda road: each_image(road, frame=""), ()),
    "another camera": (each_image, ("--camera", "rear")),
    "of the same type": (each_image, ("--truth", f"{P}/objects")),
    "extra:=/other": (each_sweep, ("--detections", "/other")),
    "was recorded, but has no messages": (lambda road: [], ()),
    "--reference rgb": (each_sweep, ("--camera", "rgb")),
    "--optional": (each_sweep, ("--optional", "rgb")),
    "outside_window": (each_sweep, ("--start", 5)),
    "Give either": (each_sweep, ("predictions",)),
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_cannot_be_scored_is_refused(road, tmp_path, words):
    answers, options = REFUSED[words]
    bag, output = with_answers(road, tmp_path / "bag", answers(road)), tmp_path / "out"
    assert words in run(
        "evaluate", bag, "--detections", "/detections", "-o", output, *options, code=2
    )
    assert not output.exists()
