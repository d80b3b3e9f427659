"""Sends drive commands and teleports to a CARLA server."""

from functools import cached_property
from typing import Any

import numpy as np

from carla_sync.errors import BadInputError
from carla_sync.geometry.handedness import CarlaPose
from carla_sync.simulation.carla import conversions
from carla_sync.simulation.carla.connection import CarlaConnection
from carla_sync.simulation.protocol import (
    AckermannCommand,
    PedalCommand,
    TwistCommand,
)

# Unreal 5 does not give the positions of the wheels, so we assume a usual car's proportions.
_WHEELBASE_PER_LENGTH = 0.6


class CommandSender:
    def __init__(self, connection: CarlaConnection, ego: Any) -> None:
        self._connection, self._api = connection, connection.api
        self._ego = ego

    def apply(self, command: AckermannCommand | TwistCommand | PedalCommand) -> None:
        """Sends a drive command in a batch, which the server acknowledges. It does not acknowledge
        `apply_control`, so a tick could overtake that."""
        if isinstance(command, TwistCommand):
            command = command.as_ackermann(self._wheelbase_m)
        request = (
            self._pedals(command) if isinstance(command, PedalCommand) else self._ackermann(command)
        )
        self._send(request)

    def place(self, actor: Any, pose: CarlaPose) -> None:
        """Moves an actor in the world, or on its parent if it has one."""
        transform = conversions.transform(self._api, pose)
        self._send(self._api.command.ApplyTransform(actor.id, transform))

    def _send(self, request: Any) -> None:
        (response,) = self._connection.client.apply_batch_sync([request], False)
        if response.error:
            raise RuntimeError(response.error)

    def _pedals(self, command: PedalCommand) -> Any:
        limited = command._replace(
            throttle=float(np.clip(command.throttle, 0, 1)),
            steer=float(np.clip(command.steer, -1, 1)),
            brake=float(np.clip(command.brake, 0, 1)),
        )
        control = self._api.VehicleControl(**limited._asdict())
        return self._api.command.ApplyVehicleControl(self._ego.id, control)

    def _ackermann(self, command: AckermannCommand) -> Any:
        if not self._connection.traits.has_ackermann_control:
            raise BadInputError(
                f"CARLA {self._connection.server_version} has no Ackermann control; send throttle, "
                "steer and brake, or use 0.9.14 or later."
            )
        control = self._api.VehicleAckermannControl(
            steer=-command.steering_angle_rad,  # CARLA's is positive to the right
            steer_speed=command.steering_rate_rad_s,
            speed=command.speed_m_s,
            acceleration=command.acceleration_m_s2,
            jerk=command.jerk_m_s3,
        )
        return self._api.command.ApplyVehicleAckermannControl(self._ego.id, control)

    @cached_property
    def _wheelbase_m(self) -> float:
        if not self._connection.traits.reports_wheel_positions:
            return _WHEELBASE_PER_LENGTH * 2 * float(self._ego.bounding_box.extent.x)
        wheels = self._ego.get_physics_control().wheels
        places_cm = np.array([conversions.vector(wheel.position) for wheel in wheels])
        front_cm, rear_cm = places_cm[:2].mean(axis=0), places_cm[-2:].mean(axis=0)
        return float(np.linalg.norm(front_cm - rear_cm)) / 100
