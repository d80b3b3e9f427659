"""Models a car that takes drive commands as a kinematic bicycle, with no slip or suspension."""

import math

import numpy as np

from carla_sync.geometry.handedness import CarlaPose
from carla_sync.geometry.transforms import Array
from carla_sync.simulation.protocol import (
    AckermannCommand,
    Control,
    PedalCommand,
    TwistCommand,
    VehiclePhysics,
)

WHEELBASE_M = 2.8
FULL_LOCK_RAD = math.radians(70)
MASS_KG = 1700.0
_TRACK_M = 1.6
_WHEEL_RADIUS_M = 0.35
_STEERING_RAD_S = 2.0
_THROTTLE_M_S2 = 5.0
_BRAKE_M_S2 = 8.0
_TOP_SPEED_M_S = 50.0
# Gauss-Legendre integration is smooth in time, so that differences of it are too.
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(8)
_SHARES, _SHARE_WEIGHTS = (_NODES + 1) / 2, _WEIGHTS / 2


class BicycleModel:
    """Models the car as a kinematic bicycle. After each call of `drive`, it gives the car's pose at
    any time within that tick. Within a tick the speed and the steering angle change at a steady
    rate, and every sensor differentiates that same curve.

    The pose is mid-body, as in CARLA. Speed is the rear axle's, and angles are positive to the
    right.
    """

    def __init__(self, start: CarlaPose, top_speed_m_s: float | None = None) -> None:
        """Puts the car at rest at `start`. Full throttle settles at `top_speed_m_s`, or by default
        at 50 m/s."""
        self._top_speed_m_s = top_speed_m_s
        self._start_s = 0.0
        self._heading_rad = math.radians(start.yaw)
        self._axle_m = complex(start.x, start.y) - _to_mid_body(self._heading_rad)
        self._speed_m_s = self._end_speed_m_s = self._acceleration_m_s2 = 0.0
        self._wheel_rad = self._wheel_rad_s = 0.0
        self.control = Control(0.0, 0.0, 0.0, 0)

    def __call__(self, time_s: float) -> CarlaPose:
        axle_m, heading_rad = self._after(time_s - self._start_s)
        place = axle_m + _to_mid_body(heading_rad)
        return CarlaPose(place.real, place.imag, yaw=math.remainder(math.degrees(heading_rad), 360))

    def drive(
        self,
        command: AckermannCommand | TwistCommand | PedalCommand,
        start_s: float,
        step_s: float,
        blocked: set[float],
    ) -> None:
        """Sets the car's acceleration and steering for the next tick from a drive command.
        `blocked` holds 1 if an obstacle is directly ahead and -1 if one is behind, and the car
        stops instead of moving that way."""
        self._move_to(start_s)
        if isinstance(command, TwistCommand):
            command = command.as_ackermann(WHEELBASE_M)
        if isinstance(command, PedalCommand):
            pedals, command = command, _within_travel(command)
            speed_m_s = self._speed_by_pedals(command, step_s)
            wanted_rad, limit_rad_s = command.steer * FULL_LOCK_RAD, _STEERING_RAD_S
        else:
            speed_m_s = self._speed_towards(command, step_s)
            wanted_rad = _clamped(-command.steering_angle_rad, FULL_LOCK_RAD)
            limit_rad_s = _tighter(command.steering_rate_rad_s, _STEERING_RAD_S)
        self._wheel_rad_s = _clamped((wanted_rad - self._wheel_rad) / step_s, limit_rad_s)
        wheel_rad = self._wheel_rad + self._wheel_rad_s * step_s
        acceleration_m_s2 = (speed_m_s - self._speed_m_s) / step_s
        self.control = control_for(speed_m_s, acceleration_m_s2, wheel_rad, self._top_speed_m_s)
        if isinstance(command, PedalCommand):
            gear = _direction(command)
            switches = pedals.hand_brake, gear < 0, pedals.manual_gear_shift
            self.control = Control(
                command.throttle, command.brake, self.control.steer, gear, *switches
            )
        if np.sign(speed_m_s) in blocked:
            speed_m_s = 0.0
        self._acceleration_m_s2 = (speed_m_s - self._speed_m_s) / step_s
        self._end_speed_m_s = speed_m_s

    def _move_to(self, time_s: float) -> None:
        elapsed_s, self._start_s = time_s - self._start_s, time_s
        self._axle_m, self._heading_rad = self._after(elapsed_s)
        self._speed_m_s = self._end_speed_m_s
        self._wheel_rad += self._wheel_rad_s * elapsed_s

    def _after(self, elapsed_s: float) -> tuple[complex, float]:
        times_s = _SHARES * elapsed_s
        headings_rad = self._headings_rad(np.append(times_s, elapsed_s))
        velocities_m_s = self._speeds_m_s(times_s) * np.exp(1j * headings_rad[:-1])
        moved_m = complex(_SHARE_WEIGHTS @ velocities_m_s) * elapsed_s
        return self._axle_m + moved_m, float(headings_rad[-1])

    def _headings_rad(self, elapsed_s: Array) -> Array:
        times_s = np.outer(elapsed_s, _SHARES)
        curvatures = np.tan(self._wheel_rad + self._wheel_rad_s * times_s) / WHEELBASE_M
        turned_rad: Array = (self._speeds_m_s(times_s) * curvatures) @ _SHARE_WEIGHTS * elapsed_s
        return self._heading_rad + turned_rad

    def _speeds_m_s(self, elapsed_s: Array) -> Array:
        return self._speed_m_s + self._acceleration_m_s2 * elapsed_s

    def _speed_by_pedals(self, command: PedalCommand, step_s: float) -> float:
        push_m_s2 = _direction(command) * command.throttle * _THROTTLE_M_S2
        push_m_s2 -= _drag_m_s2(self._speed_m_s, self._top_speed_m_s)
        speed_m_s = self._speed_m_s + push_m_s2 * step_s
        return speed_m_s - _clamped(speed_m_s, command.brake * _BRAKE_M_S2 * step_s)

    def _speed_towards(self, command: AckermannCommand, step_s: float) -> float:
        change_m_s = command.speed_m_s - self._speed_m_s
        drag_m_s2 = _drag_m_s2(abs(self._speed_m_s), self._top_speed_m_s)
        slows = change_m_s * self._speed_m_s < 0
        most_m_s2 = _BRAKE_M_S2 + drag_m_s2 if slows else max(_THROTTLE_M_S2 - drag_m_s2, 0.0)
        wanted_m_s2 = _clamped(change_m_s / step_s, _tighter(command.acceleration_m_s2, most_m_s2))
        if jerk_m_s3 := abs(command.jerk_m_s3):
            # Easing off takes time too, so it starts early enough not to pass the speed.
            ramp_m_s2 = jerk_m_s3 * step_s
            eased_m_s2 = math.hypot(ramp_m_s2 / 2, math.sqrt(2 * jerk_m_s3 * abs(change_m_s)))
            wanted_m_s2 = _clamped(wanted_m_s2, eased_m_s2 - ramp_m_s2 / 2)
            # The deceleration of a crash must not carry over into the jerk limit.
            before_m_s2 = _clamped(self._acceleration_m_s2, _BRAKE_M_S2 + drag_m_s2)
            wanted_m_s2 = before_m_s2 + _clamped(wanted_m_s2 - before_m_s2, ramp_m_s2)
        arrives = wanted_m_s2 == change_m_s / step_s
        return command.speed_m_s if arrives else self._speed_m_s + wanted_m_s2 * step_s


def physics(type_id: str) -> VehiclePhysics:
    """Returns the mass and the wheels of this model, in the form that a CARLA vehicle has them."""
    wheels = [
        (
            (side * WHEELBASE_M / 2, y_m, _WHEEL_RADIUS_M),
            {"max_steer_angle": lock_rad, "radius": 100 * _WHEEL_RADIUS_M},
        )
        for side, lock_rad in ((1, FULL_LOCK_RAD), (-1, 0.0))
        for y_m in (-_TRACK_M / 2, _TRACK_M / 2)
    ]
    return VehiclePhysics(type_id, {"mass": MASS_KG, "use_gear_autobox": True}, wheels)


def control_for(
    speed_m_s: float, acceleration_m_s2: float, wheel_rad: float, top_speed_m_s: float | None
) -> Control:
    """Returns the throttle, brake, steering and gear that would give this motion."""
    gear = int(np.sign(speed_m_s))
    push_m_s2 = _drag_m_s2(abs(speed_m_s), top_speed_m_s) + (
        gear * acceleration_m_s2 if gear else -abs(acceleration_m_s2)
    )
    throttle, brake = _pedal(push_m_s2 / _THROTTLE_M_S2), _pedal(-push_m_s2 / _BRAKE_M_S2)
    return Control(throttle, brake, wheel_rad / FULL_LOCK_RAD + 0.0, gear)


def _to_mid_body(heading_rad: float) -> complex:
    return WHEELBASE_M / 2 * complex(math.cos(heading_rad), math.sin(heading_rad))


def _drag_m_s2(speed_m_s: float, top_speed_m_s: float | None) -> float:
    """Returns the deceleration by drag, which cancels full throttle at the top speed."""
    return _THROTTLE_M_S2 / (top_speed_m_s or _TOP_SPEED_M_S) * speed_m_s


def _within_travel(command: PedalCommand) -> PedalCommand:
    return command._replace(
        throttle=_pedal(command.throttle),
        brake=1.0 if command.hand_brake else _pedal(command.brake),
        steer=_clamped(command.steer, 1.0),
    )


def _direction(command: PedalCommand) -> int:
    if command.manual_gear_shift:
        return int(np.sign(command.gear))
    return -1 if command.reverse else 1


def _pedal(travel: float) -> float:
    return min(max(0.0, float(travel)), 1.0)


def _clamped(value: float, limit: float) -> float:
    return min(max(value, -limit), limit)


def _tighter(asked: float, own: float) -> float:
    """Returns the lower of a command's limit and the car's own. A command's zero means no limit."""
    return min(abs(asked) or own, own)
