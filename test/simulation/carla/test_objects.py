"""Boxes and object ids, for actors and for the map's parked cars."""

import numpy as np
import pytest

from carla_sync.geometry.handedness import CarlaPose
from carla_sync.simulation.builtin.world import Body, standing
from simulation.carla.runs import WARM_UP, empty_town, ros_position, straight
from simulation.carla.server.actors import CAR
from simulation.carla.server.blueprints import BICYCLE
from support.recordings import cloud, figure, image, inside_box, stamp, triple
from support.rigs import sensor

PERSON_CLASS, CAR_CLASS = 11, 13


def meeting(vehicle):
    """Whichever of the two becomes the ego, it faces the other and the parked car."""
    parked = Body(CAR, standing(CarlaPose(0, -5, yaw=30)))
    return empty_town(straight(-14, 1, 3), straight(14, -1, -3), parked=[parked], vehicle=vehicle)


@pytest.mark.parametrize("release", ["0.9.13", "0.9.15", "0.9.16", "0.10.0"])
def test_one_parked_and_one_moving_car_give_two_boxes_with_steady_ids(serve, collect, release):
    scene = meeting("vehicle.lincoln.mkz" if release == "0.10.0" else "vehicle.audi.tt")
    run = collect(
        serve(release, scene, parked_cars_in_parts=True),
        *map(sensor, ("rgb", "semantic", "instance", "semantic_lidar")),
        traffic_density=0.5,
        duration=0.3,
    )
    bag, (ego, driven) = run.complete(), run.spawned("vehicle.")
    (ids,) = {frozenset(int(box.id) for box in message.detections) for message in bag["objects"]}
    (parked_id,) = ids - {driven.id}
    for message in bag["objects"]:
        ns, boxes = stamp(message), {int(box.id): box for box in message.detections}
        assert len(message.detections) == 2
        assert {int(box.id) for box in bag.at("rgb/boxes", ns).detections} == ids
        for box in boxes.values():
            assert box.results[0].hypothesis.class_id == "car"
            assert triple(box.bbox.size) == pytest.approx((4.46, 1.86, 1.4), abs=0.01)
        centres = {object_id: triple(box.bbox.center.position) for object_id, box in boxes.items()}
        assert centres[parked_id] == pytest.approx((0.087, 4.95, 0.8), abs=0.01)
        ahead = np.sign(figure(boxes[driven.id], "velocity")[0])
        assert figure(boxes[driven.id], "velocity") == pytest.approx((3 * ahead, 0, 0), abs=1e-3)
        offset = (0.1 * ahead, 0, 0.8)
        assert centres[driven.id] == pytest.approx(ros_position(driven, ns) + offset, abs=0.01)

        sweep = bag.at("semantic_lidar", ns)
        points, in_map = cloud(sweep), bag.cloud_in_map(sweep)
        assert set(points["object_id"][points["class_id"] == CAR_CLASS]) == ids | {ego.id}
        for object_id, box in boxes.items():
            assert inside_box(box, in_map[points["object_id"] == object_id], 0.01).all()

        on_cars = image(bag.at("semantic/image", ns)) == CAR_CLASS
        assert set(image(bag.at("instance/image", ns))[on_cars].tolist()) == ids


@pytest.mark.parametrize("release", ["0.9.13", "0.9.15", "0.9.16"])
def test_a_two_wheeler_without_width_gets_a_box_that_holds_it(serve, collect, release):
    dense = {"channels": 32, "upper_fov": 0, "lower_fov": -8, "points_per_second": 500_000}
    run = collect(
        serve(release, meeting(BICYCLE), flat_two_wheelers=True),
        sensor("semantic_lidar", dense),
        traffic_density=0.5,
        duration=0.1,
    )
    bag, (_, bicycle) = run.complete(), run.spawned("vehicle.")
    (box,) = (box for box in bag["objects"][0].detections if box.id == str(bicycle.id))
    assert box.results[0].hypothesis.class_id == "bicycle"
    sweep = bag["semantic_lidar"][0]
    points = bag.cloud_in_map(sweep)[cloud(sweep)["object_id"] == bicycle.id]
    assert len(points) > 10
    assert inside_box(box, points, 0.06).all()
    assert bag.sidecar["repaired_boxes"] == 2  # the ego is one too


def test_a_dormant_vehicle_gets_its_own_box_once_it_wakes(serve, collect):
    server = serve(scene=meeting(BICYCLE), dormant_until=WARM_UP + 4)
    run = collect(server, sensor("lidar"), traffic_density=0.5, duration=0.2)
    (_, bicycle), (asleep, awake) = run.spawned("vehicle."), run.complete()["objects"]
    assert str(bicycle.id) not in [box.id for box in asleep.detections]
    (box,) = (box for box in awake.detections if box.id == str(bicycle.id))
    assert triple(box.bbox.size) == pytest.approx((1.66, 0.56, 1.6), abs=0.01)
    assert run.bag.sidecar["repaired_boxes"] == 0


@pytest.mark.parametrize("release", ["0.9.15", "0.9.16"])
def test_the_lidar_sees_walkers_and_their_boxes_hold_their_limbs(serve, collect, release):
    """These clients turn a walker's collisions off when its controller starts."""
    dense = {"channels": 32, "upper_fov": 0, "lower_fov": -12, "points_per_second": 900_000}
    server = serve(release, empty_town(straight(0, 15, 0)))
    run = collect(server, sensor("semantic_lidar", dense), walkers=2, autopilot=False, duration=0.1)
    sweep = run.complete()["semantic_lidar"][0]
    points, in_map = cloud(sweep), run.bag.cloud_in_map(sweep)
    for box in run.bag["objects"][0].detections:
        assert inside_box(box, in_map[points["object_id"] == int(box.id)], 0.01).all()
    seen = set(points["object_id"][points["class_id"] == PERSON_CLASS])
    assert seen == {walker.id for walker in run.spawned("walker.")} and len(seen) == 2
