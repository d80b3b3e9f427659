"""Reads a vehicle's physics parameters from the server, under their names in Unreal 4 releases."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from carla_sync.geometry.handedness import carla_matrix
from carla_sync.geometry.transforms import inverse, transform_points
from carla_sync.rig.releases import ReleaseTraits
from carla_sync.simulation.carla.conversions import pose, vector
from carla_sync.simulation.protocol import VehiclePhysics

# Each figure's name in Unreal 5 releases, where it has another.
_VEHICLE_FIGURES = dict.fromkeys(
    (
        "max_rpm", "moi", "damping_rate_full_throttle", "damping_rate_zero_throttle_clutch_engaged",
        "damping_rate_zero_throttle_clutch_disengaged", "clutch_strength", "mass",
        "drag_coefficient",
    ),
    "",
) | {"use_gear_autobox": "use_automatic_gears", "gear_switch_time": "gear_change_time"}  # fmt: skip
_WHEEL_FIGURES = dict.fromkeys(("damping_rate", "max_steer_angle", "max_brake_torque"), "") | {
    "tire_friction": "friction_force_multiplier",
    "radius": "wheel_radius",
    "max_handbrake_torque": "max_hand_brake_torque",
}


def vehicle_physics(vehicle: Any, traits: ReleaseTraits) -> VehiclePhysics:
    physics = vehicle.get_physics_control()
    vehicle_from_world = inverse(carla_matrix(pose(vehicle.get_transform())))
    wheels = []
    for wheel in physics.wheels:
        figures = _figures(wheel, _WHEEL_FIGURES)
        figures["max_steer_angle"] = math.radians(figures["max_steer_angle"])
        x_m = y_m = z_m = 0.0
        if traits.reports_wheel_positions:
            in_world_m = np.array([vector(wheel.position)]) / 100
            x_m, y_m, z_m = transform_points(vehicle_from_world, in_world_m)[0].tolist()
        wheels.append(((x_m, y_m, z_m), figures))
    figures = _figures(physics, _VEHICLE_FIGURES)
    return VehiclePhysics(vehicle.type_id, figures, wheels, vector(physics.center_of_mass))


def _figures(source: Any, names: Mapping[str, str]) -> dict[str, float]:
    return {name: getattr(source, name, getattr(source, other, 0)) for name, other in names.items()}
