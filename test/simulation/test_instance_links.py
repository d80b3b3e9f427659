"""A camera at the origin looks along z at flat objects, so every pixel's owner is known."""

import numpy as np

from carla_sync.geometry.camera_model import BODY_FROM_OPTICAL, Pinhole
from carla_sync.geometry.transforms import rigid
from carla_sync.rig.labels import FIRST_PARKED_ID, FIRST_SCENERY_ID, TAGS
from carla_sync.simulation.ground_truth import Objects, link_instances

# At 10 m a pixel is 10 cm, and column 100 - 10 y is at y.
CAMERA = Pinhole.from_fov(200, 20, 90)
PARKED, OTHER_PARKED = FIRST_PARKED_ID, FIRST_PARKED_ID + 1


def instance(tag, number):
    return FIRST_SCENERY_ID + (TAGS.index(tag) << 16) + number


def linked(boxes, drawn):
    """Boxes are (id, tag, first column, last column + 1); drawn is (id, first, last + 1, depth)."""
    ids, depth_m = np.zeros((20, 200), np.int32), np.full((20, 200), 1000, np.float32)
    for value, start, stop, distance_m in drawn:
        ids[:, start:stop], depth_m[:, start:stop] = value, distance_m
    objects = Objects(
        np.array([box[0] for box in boxes]),
        np.array([box[1] for box in boxes]),
        np.array([rigid(np.eye(3), (10, 10 - (a + b) / 20, 0)) for *_, a, b in boxes]),
        np.array([(0.01, (b - a) / 20, 2) for *_, a, b in boxes]),
        np.zeros((len(boxes), 3)),
        np.zeros(len(boxes), bool),
    )
    link_instances(ids, TAGS, objects, CAMERA, BODY_FROM_OPTICAL, depth_m.__getitem__)
    assert (ids == ids[0]).all()
    return ids[0]


def test_a_mirror_outside_the_box_goes_with_its_car_and_a_pole_inside_it_does_not():
    pole = instance("Poles", 9)
    row = linked([(7, "Car", 80, 120)], [(instance("Car", 3), 77, 123, 10), (pole, 90, 92, 10)])
    assert row[76:124].tolist() == [0] + [7] * 13 + [pole] * 2 + [7] * 31 + [0]


def test_walkers_whose_boxes_overlap_keep_their_own_pixels():
    boxes = [(7, "Pedestrians", 90, 102), (8, "Pedestrians", 96, 108)]
    drawn = [(instance("Pedestrians", 1), 91, 99, 10), (instance("Pedestrians", 2), 99, 107, 10)]
    assert linked(boxes, drawn)[91:107].tolist() == [7] * 8 + [8] * 8


def test_parked_cars_drawn_as_one_instance_are_told_apart():
    boxes = [(PARKED, "Car", 60, 110), (OTHER_PARKED, "Car", 120, 130)]
    row = linked(boxes, [(instance("Car", 3), 61, 109, 10), (instance("Car", 3), 121, 129, 10)])
    assert (set(row[61:109]), set(row[121:129])) == ({PARKED}, {OTHER_PARKED})


def test_a_car_without_a_box_takes_no_id_from_a_box_that_it_hides_or_touches():
    near, beside = instance("Car", 3), instance("Car", 4)
    row = linked([(7, "Car", 80, 120)], [(near, 80, 100, 6), (beside, 115, 150, 10)])
    assert (set(row[80:100]), set(row[115:150])) == ({near}, {beside})


def test_a_rider_has_the_id_of_the_bicycle():
    drawn = [(instance("Bicycle", 3), 91, 100, 10), (instance("Rider", 3), 100, 109, 10)]
    assert set(linked([(7, "Bicycle", 90, 110)], drawn)[91:109]) == {7}
