"""Takes a paused bridge through its services and parameters, and prints each outcome with the
number of ticks so far."""

import json
import time

import rclpy
from rcl_interfaces.srv import DescribeParameters, GetParameters, SetParameters
from rclpy.parameter import Parameter
from rosgraph_msgs.msg import Clock
from simulation_interfaces import srv
from simulation_interfaces.msg import SimulationState


def call(kind, name, **fields):
    client = node.create_client(kind, f"/bridge/{name}")
    client.wait_for_service()
    future = client.call_async(kind.Request(**fields))
    rclpy.spin_until_future_complete(node, future)
    return future.result()


def ticks():
    """Once no more come."""
    end_s = time.monotonic() + 0.7
    while time.monotonic() < end_s:
        rclpy.spin_once(node, timeout_sec=0.05)
    return round((max(clocks, default=1) - 1) * 20)


def set_state(state):
    response = call(
        srv.SetSimulationState, "set_simulation_state", state=SimulationState(state=state)
    )
    return response.result.result


def step(steps):
    return call(srv.StepSimulation, "step_simulation", steps=steps).result.result


def set_parameter(name, value):
    wanted = [Parameter(name, value=value).to_parameter_msg()]
    (result,) = call(SetParameters, "set_parameters", parameters=wanted).results
    return result.successful or result.reason


rclpy.init()
node, clocks, seen = rclpy.create_node("controller"), [], {}
node.create_subscription(
    Clock, "/clock", lambda m: clocks.append(m.clock.sec + m.clock.nanosec / 1e9), 1000
)
seen["features"] = list(call(srv.GetSimulatorFeatures, "get_simulator_features").features.features)
seen["state"] = call(srv.GetSimulationState, "get_simulation_state").state.state
duration, threshold = call(
    GetParameters, "get_parameters", names=["duration", "threshold_ms"]
).values
seen["parameters"] = [duration.double_value, threshold.double_value]
(port,) = call(DescribeParameters, "describe_parameters", names=["port"]).descriptors
seen["port"] = [port.type, port.description]
seen["no step"] = [step(0), ticks()]
seen["three steps"] = [step(3), ticks()]
seen["weather"] = [set_parameter("weather", w) for w in ("Rain", "{cloudiness: 80}")]
seen["one more"] = [step(1), ticks()]
seen["pause again"] = set_state(SimulationState.STATE_PAUSED)
seen["stop"] = set_state(SimulationState.STATE_STOPPED)
seen["speed"] = [set_parameter("speed", speed) for speed in (-1, 0.5)]
started_s = time.monotonic()
seen["play"] = [set_state(SimulationState.STATE_PLAYING), step(1)]
time.sleep(2)
seen["pause"] = set_state(SimulationState.STATE_PAUSED)
seen["played"] = [time.monotonic() - started_s, ticks(), ticks()]
seen["quit"] = set_state(SimulationState.STATE_QUITTING)
print("RESULT", json.dumps(seen))
