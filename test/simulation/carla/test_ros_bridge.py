"""The ros_bridge interface and its inputs, through the official client."""

import json
import math

import numpy as np
import pytest

from simulation.carla.runs import WARM_UP, empty_town, state_of, straight
from simulation.carla.test_closed_loop import CONTROLLER
from support.recordings import P, cloud, image, triple
from support.rigs import sensor
from support.ros_bridge import assert_upstream_decodes, stock_objects
from support.worlds import wall

# The client's own palette converter, on the first semantic image that it receives.
PALETTE = """
from carla_sync.simulation.sensors.camera import SemanticCamera
def from_client(data, plain=SemanticCamera.from_client):
    tags = plain(data).copy()
    data.convert(carla.ColorConverter.CityScapesPalette)
    open({path!r}, "wb").write(bytes(data.raw_data))
    return tags
SemanticCamera.from_client = staticmethod(from_client)
"""


def rig_of(path):
    """Returns code that makes a run load this file in the ros_bridge interface."""
    keys = {"duration": 0.2, "warmup_ticks": WARM_UP, "traffic_density": 1, "walkers": 0}
    return (
        "from carla_sync.rig import loading\n"
        "loading.load_rig = lambda *_, load=loading.load_rig, **__: "
        f"load({str(path)!r}, interface='ros_bridge', vehicle='vehicle.audi.tt', **{keys})\n"
    )


def test_every_entry_of_the_stock_objects_json_is_recorded(serve, collect, tmp_path):
    """The ego moves from the start, so that the DVS camera has something to report."""
    scene = empty_town(straight(0, 5, 10), straight(20, 0, 0), scenery=[wall(15, half_width=2)])
    server, coloured = serve(scene=scene, collides_at=[WARM_UP + 2]), tmp_path / "coloured"
    before = state_of(server)
    run = collect(
        server, sensor("imu"), code=rig_of(stock_objects()) + PALETTE.format(path=str(coloured))
    )
    bag = run.complete()
    assert "Skipping" not in run.stderr
    *in_world, vehicle = json.loads(stock_objects().read_text())["objects"]
    names = [f"/carla/{one['id']}" for one in in_world]
    names += [f"{P}/{one['id']}" for one in vehicle["sensors"]]
    assert len(names) == 22
    # The transform has a topic of its own, and a control only takes messages.
    for name in set(names) - {f"{P}/tf", f"{P}/control"}:
        topics = [topic for topic in bag.listed if f"{topic}/".startswith(f"{name}/")]
        assert topics, name
        assert name.endswith("lane_invasion") or all(bag.listed[topic] for topic in topics), name
    assert len(assert_upstream_decodes(bag.folder)) >= 9
    assert image(bag["semantic_segmentation_front/image"][-1]).tobytes() == coloured.read_bytes()
    assert triple(bag["collision"][0].normal_impulse).tolist() == [-900, 200, 0]
    (ego,) = (
        one for one in run.spawned("vehicle.") if one.attributes["role_name"] == "ego_vehicle"
    )
    (info,) = bag["vehicle_info"]
    assert (info.id, info.type, info.rolename) == (ego.id, "vehicle.audi.tt", "ego_vehicle")
    assert triple(info.wheels[0].position) == pytest.approx([2.5, 0.8, 0.3], abs=1e-3)
    assert info.wheels[0].max_steer_angle == pytest.approx(math.radians(1))
    assert bag["/carla/world_info"][0].map_name == "Carla/Maps/Town10HD_Opt"
    listed = {one.id: one for one in bag["/carla/actor_list"][0].actors}
    assert {listed[one.id].parent_id for one in run.spawned("sensor.")} == {ego.id}
    assert len(bag["/carla/objects"][0].objects) == len(bag["objects"][0].objects) + 1 == 2
    assert state_of(server) == before


def test_an_old_release_keeps_its_own_tags_and_a_speed_command_does_not_end_the_run(serve, collect):
    server = serve("0.9.13", empty_town(straight(0, 5, 0)))
    code = CONTROLLER.format(drives=True, orders="[TickCommands(AckermannCommand(3, 0))]")
    run = collect(server, sensor("semantic_lidar"), interface="ros_bridge", duration=0.1, code=code)
    tags = set(cloud(run.complete()["semantic_lidar"][0])["ObjTag"])
    assert {7, 10} <= tags and 14 not in tags  # the old numbers of roads and vehicles
    assert "no Ackermann control" in run.stderr


def test_teleports_and_the_autopilot_act_on_the_next_tick(serve, collect):
    server = serve(scene=empty_town(straight(0, 5, 10), scenery=[wall(60)]))
    before = state_of(server)
    orders = """[TickCommands(ego_pose=CarlaPose(40, -8, yaw=0)),
        TickCommands(mounts={"depth": CarlaPose(5, 0, 2)}),
        TickCommands(AutopilotCommand()), TickCommands(),
        TickCommands(PedalCommand(brake=1)), TickCommands()]"""
    code = "from carla_sync.geometry.handedness import CarlaPose\n"
    code += "from carla_sync.simulation.protocol import AutopilotCommand\n"
    code += CONTROLLER.format(drives=True, orders=orders)
    pseudo = [
        {"id": "odometry", "type": "sensor.pseudo.odom"},
        {"id": "speedometer", "type": "sensor.pseudo.speedometer"},
        {"id": "control", "type": "actor.pseudo.control", "attach_to": "depth"},
    ]
    run = collect(
        server,
        sensor("depth"),
        interface="ros_bridge",
        pseudo_sensors=pseudo,
        duration=0.3,
        code=code,
    )
    bag = run.complete()
    assert triple(bag["odometry"][0].pose.pose.position) == pytest.approx([40, 8, 0])
    ahead_m = [image(message)[40, 80] for message in bag["depth/image"][:2]]
    assert ahead_m == pytest.approx([18.5, 15], abs=0.01)
    speeds_m_s = [message.data for message in bag["speedometer"]]
    np.testing.assert_allclose(speeds_m_s, [0, 0, 10, 10, 0, 0], atol=1e-3)
    assert state_of(server) == before
