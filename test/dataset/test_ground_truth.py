from copy import deepcopy
from functools import partial

import pytest
from rosbags.highlevel import AnyReader
from rosbags.rosbag2 import Writer

from carla_sync.dataset.ground_truth import GroundTruth
from carla_sync.dataset.sources.opening import open_frames
from support.foreign_bags import republished
from support.recordings import triple


def test_boxes_are_found_by_type_and_frame_under_any_name(street, tmp_path):
    def rename(topic):
        return {"/carla/hero/objects": "/truth", "/carla/hero/rgb/boxes": "/seen"}.get(topic, topic)

    with open_frames(republished(street.folder, tmp_path / "hero", rename=rename)) as frames:
        truth, at_ns = GroundTruth(frames), street.stamps("lidar")[-3]
        recorded = street.at("objects", at_ns).detections
        assert truth.boxes(at_ns).ids == [int(box.id) for box in recorded] != []
        for pose, box in zip(truth.boxes(at_ns).world_from_box, recorded, strict=True):
            assert pose[:3, 3] == pytest.approx(triple(box.bbox.center.position))
        image = frames[-3].captures["carla_hero_rgb_image"]
        seen = street.at("rgb/boxes", image.stamp_ns).detections
        assert list(truth.seen_in(image)) == [int(box.id) for box in seen] != []
        assert truth.notes == []


def test_boxes_that_cannot_be_placed_in_the_world_are_no_truth(street, tmp_path):
    def without_poses(topic):
        return None if topic in ("/tf", "/carla/hero/odometry") else topic

    with open_frames(republished(street.folder, tmp_path / "hero", rename=without_poses)) as frames:
        truth = GroundTruth(frames)
        assert not truth.exists and [note.code for note in truth.notes] == ["boxes-left-out"]


def test_a_detectors_boxes_in_the_world_do_not_displace_the_truth(street, tmp_path):
    with AnyReader([street.folder]) as old, Writer(tmp_path / "bag", version=8) as new:
        add = partial(new.add_connection, typestore=old.typestore)
        copies = {found.id: add(found.topic, found.msgtype) for found in old.connections}
        for found, at_ns, data in old.messages(stop=street.stamps("lidar")[3]):
            new.write(copies[found.id], at_ns, data)
        guess = deepcopy(street["objects"][0])
        guess.detections[0].id = ""
        data = old.typestore.serialize_cdr(guess, guess.__msgtype__)
        new.write(add("/detections", guess.__msgtype__), at_ns, data)
    with open_frames(tmp_path / "bag") as frames:
        truth = GroundTruth(frames)
        (note,) = truth.notes
        assert truth.exists and "of /detections are left out" in note.sentence
