"""Following ScenarioRunner and the leaderboard, which the server acts out as their source says."""

import time

import pytest

from carla_sync.geometry.handedness import CarlaPose
from simulation.carla.runs import ROAD, TIMEOUT_S, another_client
from simulation.carla.server import blueprints
from support.recordings import cloud, inside_box, triple
from support.rigs import sensor

PARKED_MESH = "/Game/Carla/Static/Car/4Wheeled/ParkedVehicles/Charger/SM_ChargerParked"


def spawn(server, name, pose, **attributes):
    with server.lock:
        wanted = blueprints.description(server.episode.profile, name, **attributes)
        return server.episode.spawn(wanted, pose)


@pytest.mark.parametrize("release", ["0.9.15", "0.9.16"])
def test_spawned_parked_cars_get_one_box_each_and_hidden_actors_none(serve, collect, release):
    server = serve(release, ROAD)
    mesh = {"name": "static.prop.mesh", "mesh_path": PARKED_MESH, "scale": 0.9}
    cars = [spawn(server, pose=CarlaPose(20, 12, yaw=90), **mesh)]
    with server.lock:
        server.episode.register_objects()  # The first car is now among the map's objects too.
    spawn(server, "static.prop.mesh", CarlaPose(20, 20), mesh_path="/Game/Carla/Static/Pole/SM")
    spawn(server, "walker.pedestrian.0001", CarlaPose(5, 5, -100))
    spawn(server, "vehicle.audi.tt", CarlaPose(30, 5, -50))
    in_a_dip = spawn(server, "vehicle.audi.tt", CarlaPose(60, 5, -12))
    with another_client(server):
        (hero,) = (a for a in server.episode.history if a.attributes["role_name"] == "hero")
        with server.lock:
            hero.motion = lambda _: CarlaPose(12, 5)

        def park_another(_pid):
            server.wait_for_tick(2)
            cars.append(spawn(server, pose=CarlaPose(20, -2), **mesh))

        keys = {"timing": "follow", "duration": 0.4, "meanwhile": park_another}
        bag = collect(server, sensor("semantic_lidar"), sensor("rgb"), **keys).complete()
    boxes = {int(box.id): box for box in bag["objects"][-1].detections}
    assert boxes.keys() == {in_a_dip.id, *(car.id for car in cars)}
    assert {int(box.id) for box in bag["rgb/boxes"][-1].detections} == {car.id for car in cars}
    assert bag.sidecar["underground_actors"] == 2
    sweep = bag["semantic_lidar"][-1]
    for car, centre_m in zip(cars, [(20, -12.09, 0.72), (20.09, 2, 0.72)], strict=True):
        box = boxes[car.id]
        assert triple(box.bbox.center.position) == pytest.approx(centre_m, abs=0.005)
        assert "parked" in [result.hypothesis.class_id for result in box.results]
        points = bag.cloud_in_map(sweep)[cloud(sweep)["object_id"] == car.id]
        assert len(points) > 10 and inside_box(box, points, 0.01).all()


def test_following_outlasts_a_map_load_and_a_route_that_is_set_up_without_ticks(serve, collect):
    server, calls = serve(scene=ROAD), []
    answer, step = server.call, server.step

    def load_a_map_first(method, arguments):
        calls.append(method)
        if method == "get_episode_info" and calls.count(method) == 1:
            return None
        return answer(method, arguments)

    def set_up_the_agent():
        if server.episode.ticks == 1:
            time.sleep(TIMEOUT_S + 1)
        step()

    server.call, server.step = load_a_map_first, set_up_the_agent
    with another_client(server):
        run = collect(server, sensor("imu"), timing="follow", timeout_s=TIMEOUT_S)
    assert len(run.complete()["imu"]) == 10
    assert "Still waiting" in run.stderr


def test_a_server_that_loads_the_next_route_is_not_said_to_need_a_restart(serve, collect):
    server = serve(scene=ROAD)

    def load_the_next_map(method, arguments, answer=server.call):
        return None if server.episode.ticks > 25 else answer(method, arguments)

    server.call = load_the_next_map
    with another_client(server, leaves_at=25):
        run = collect(server, sensor("imu"), timing="follow", duration=60)
    assert (run.code, run.bag.sidecar["status"]) == (0, "interrupted"), run.stderr
    assert "loading its next map" in run.stderr and "restart" not in run.stderr
