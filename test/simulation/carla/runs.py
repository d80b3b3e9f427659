"""`carla-sync collect` on the official client, and what a test may ask about the outcome."""

import math
import threading
from contextlib import contextmanager
from functools import cached_property

import numpy as np

from carla_sync.geometry.handedness import CarlaPose
from simulation.carla.server import blueprints
from simulation.carla.server.episode import Settings
from simulation.carla.server.town import Town
from support.recordings import Recorded
from support.rigs import write_rig

# Short, since the client may be emulated. A run's tick n is the server's tick WARM_UP + n.
WARM_UP = 6
# For tests that wait a timeout out. No healthy call comes near it, even on a busy machine.
TIMEOUT_S = 8
ONE_TICK_AT_A_TIME = "sys.modules['carla_sync.simulation.carla.simulator']._TICKS_AHEAD = 0"
_QUIET_ROADS = {"traffic_density": 0, "walkers": 0, "warmup_ticks": WARM_UP, "duration": 0.5}


class Run:
    def __init__(self, client, server, folder, *sensors, code="", meanwhile=None, **keys):
        self.server, self.folder = server, folder
        rig = write_rig(folder.with_suffix(".yaml"), *sensors, **_QUIET_ROADS | keys)
        profile = server.episode.profile
        if profile.version != profile.client:  # no client of that release can be installed
            code = f"carla.Client.get_client_version = lambda _: {profile.version!r}\n{code}"
        if profile.ue5:
            code = f"carla.World.is_weather_enabled = lambda _: {profile.has_weather}\n{code}"
        arguments = ["collect", rig, "-o", folder, "--host", "127.0.0.1", "--port", server.port]
        self.code, self.stdout, self.stderr = client.run(
            profile.client, arguments, code=code, meanwhile=meanwhile
        )
        assert not server.errors, server.errors[0]
        assert "Traceback" not in self.stderr, self.stderr
        assert self.code >= 0, f"killed by signal {-self.code}: {self.stderr}"

    @cached_property
    def bag(self):
        recorded = Recorded(self.folder)
        recorded.assert_accounted_for()
        return recorded

    def complete(self):
        assert self.code == 0, self.stderr
        assert self.bag.sidecar["status"] == "complete"
        return self.bag

    @property
    def error(self):
        (line,) = (line for line in self.stderr.splitlines() if line.startswith("Error: "))
        return line

    def spawned(self, prefix):
        """Less the sensor that marks a run's ego."""
        actors = (a for a in self.server.episode.history if a.name.startswith(prefix))
        return [a for a in actors if not a.attributes["role_name"].startswith("carla_sync run")]

    def tick_of(self, stamp_ns):
        """The server's tick at this time, to within its float32 steps."""
        times_s = self.server.episode.times_s
        (tick,) = (n for n, time_s in times_s.items() if abs(time_s - stamp_ns / 1e9) < 1e-5)
        return tick

    def left_out(self, topic):
        (entry,) = (e for name, e in self.bag.sidecar["topics"].items() if name.endswith(topic))
        return entry["left_out"]


def ros_position(actor, stamp_ns):
    x, y, z = actor.motion(stamp_ns / 1e9)[:3]
    return np.array([x, -y, z])


def empty_town(*routes, **keys):
    return Town(**{"scenery": [], "parked": [], "routes": routes} | keys)


def straight(x_m, y_m, speed_m_s):
    return lambda t: CarlaPose(x_m + speed_m_s * t, y_m, yaw=0 if speed_m_s >= 0 else 180)


def left_circle(radius_m, speed_m_s, x_m=100.0, y_m=-60.0):
    def pose(time_s):
        angle = speed_m_s * time_s / radius_m
        forward_m, left_m = radius_m * math.sin(angle), radius_m * (1 - math.cos(angle))
        return CarlaPose(x_m + forward_m, y_m - left_m, yaw=-math.degrees(angle))

    return pose


def state_of(server):
    """All that a run must leave as it was."""
    with server.lock:
        episode, api = server.episode, server.api
        settings = np.float32([*episode.settings[:2], *episode.settings[3:]]).tolist()
        step = list(episode.settings.fixed_delta)
        return list(episode.actors), settings, step, api.weather, api.traffic_managers


ROAD = empty_town(straight(0, 5, 10))


@contextmanager
def another_client(server, role_name="hero", leaves_at=None, loads_a_map=False):
    """Like ScenarioRunner: it makes the world synchronous, spawns its vehicle and ticks."""
    episode, done = server.episode, threading.Event()
    wanted = blueprints.description(episode.profile, "vehicle.audi.tt", role_name=role_name)

    def spawn():
        vehicle = episode.spawn(wanted, ROAD.routes[0](0))
        vehicle.drive(episode.time_s)
        return vehicle

    def lead(vehicle):
        joined_ticks = 0
        while not done.wait(0.04):
            with server.lock:
                joined_ticks += server.has_clients
                if vehicle is None and joined_ticks == 10:
                    episode.restart()
                    vehicle = spawn()
                if episode.ticks == leaves_at:
                    for actor_id in list(episode.actors):
                        episode.destroy(actor_id)
                    episode.ticks += 1
            server.step()

    with server.lock:
        episode.settings = Settings(synchronous=True, fixed_delta=[True, 0.05])
        thread = threading.Thread(target=lead, args=[None if loads_a_map else spawn()])
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
