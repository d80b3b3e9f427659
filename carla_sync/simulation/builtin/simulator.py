"""The built-in simulator behind the `Simulator` protocol."""

from collections.abc import Callable, Sequence

from carla_sync.errors import BadInputError
from carla_sync.rig.model import Scenario
from carla_sync.rig.schedule import exact, reports_between
from carla_sync.simulation.builtin import checkerboard
from carla_sync.simulation.builtin.sensors import GEO_ORIGIN, Renderer
from carla_sync.simulation.builtin.street import Street, build_street
from carla_sync.simulation.builtin.world import EGO_ID, velocity
from carla_sync.simulation.protocol import SensorRequest, Tick, WorldInfo


class BuiltinSimulator:
    def __init__(self, build: Callable[[Scenario], Street] = build_street) -> None:
        self._build = build

    def start(self, scenario: Scenario, sensors: Sequence[SensorRequest]) -> WorldInfo:
        if scenario.timing != "fixed":
            raise BadInputError(
                f"The built-in simulator has no {scenario.timing} timing; set scenario.timing to "
                "fixed, or use a CARLA server."
            )
        is_yard = scenario.map == checkerboard.MAP
        street = (checkerboard.build_yard if is_yard else self._build)(scenario)
        self._world = street.world
        self._scenario = scenario
        self._sensors = {sensor.id: sensor for sensor in sensors}
        self._step_s = 1 / exact(scenario.tick_hz)
        self._ticks = 0
        return WorldInfo(
            simulator="builtin",
            release=(0, 9, 16),
            start_frame=scenario.warmup_ticks,
            start_s=float(scenario.warmup_ticks * self._step_s),
            step_s=self._step_s,
            ego_id=EGO_ID,
            geo_origin=GEO_ORIGIN,
            gnss_mirrored=False,
            attributes={sensor.id: sensor.attributes for sensor in sensors},
            about={
                "carla_version": None,
                "map": checkerboard.MAP if is_yard else "builtin_street",
                "weather": None,
                "traffic_density": street.traffic_density,
                "vehicles": street.vehicles,
                "walkers": street.walkers,
            },
        )

    def tick(self) -> Tick:
        self._ticks += 1
        frame = self._scenario.warmup_ticks + self._ticks
        now_s, step_s = self._ticks * self._step_s, self._step_s
        time_s, renderer = float(now_s), Renderer(self._world, now_s, step_s, self._scenario.seed)

        def measure(sensor_id: str) -> object:
            sensor = self._sensors[sensor_id]
            period_s = exact(sensor.attributes["sensor_tick"]) or step_s
            due = reports_between(1 / period_s, now_s - step_s, now_s)
            return renderer.measure(sensor) if due else None

        return Tick(
            frame=frame,
            elapsed_s=float(frame * self._step_s),
            ego_pose=self._world.ego.motion(time_s),
            ego_velocity_m_s=velocity(self._world.ego.motion, time_s),
            ego_angular_deg_s=renderer.ego_angular_deg_s(),
            control=renderer.control(),
            actors=lambda: self._world.actors(time_s),
            measure=measure,
        )

    def close(self) -> None:
        """Nothing outside this process was touched."""
