"""Computes and plots the directions around the vehicle that each kind of sensor covers.

Bearings are degrees clockwise from straight ahead, like a mount's yaw. All sensors are treated as
if they were at one point, which is accurate for distant objects.
"""

import io
import math
from typing import Any

import numpy as np

from carla_sync.geometry.handedness import carla_matrix
from carla_sync.geometry.transforms import Array
from carla_sync.results import Result
from carla_sync.rig.lens import camera_model_of
from carla_sync.rig.model import Rig, Sensor

_STEPS_PER_DEGREE = 10
_BEARINGS_DEG = (np.arange(360 * _STEPS_PER_DEGREE) + 0.5) / _STEPS_PER_DEGREE - 180
_VIEW_M = 10.0
_RING_M = 13.5


class Coverage(Result):
    covered_deg: float
    overlaps_deg: list[list[float]]
    blind_deg: list[list[float]]


def coverage(rig: Rig) -> dict[str, Coverage]:
    """Returns the directions that the ego's cameras, its LiDARs and its radars cover, separately
    for each of the three. Sensors with the same mount and view count as one."""
    views: dict[str, dict[object, Array]] = {}
    for sensor in rig.sensors:
        if sensor.type.sees_scene and not sensor.is_fixed:
            seen = _sees(sensor)
            views.setdefault(sensor.type.family, {})[sensor.mount, seen.tobytes()] = seen
    depths = {family: np.sum(list(seen.values()), axis=0) for family, seen in views.items()}
    return {
        family: Coverage(
            covered_deg=np.count_nonzero(depth) / _STEPS_PER_DEGREE,
            overlaps_deg=_sectors(depth > 1),
            blind_deg=_sectors(depth == 0),
        )
        for family, depth in depths.items()
    }


def plot_coverage(rig: Rig, file_format: str) -> bytes:
    """Draws the rig from above, with each sensor's field of view, and the overlaps and blind
    sectors of the cameras, the LiDARs and the radars."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch, Rectangle, Wedge

    def draw(
        axes: Any, centre: Any, radius_m: float, sectors: list[list[float]], **style: Any
    ) -> None:
        for start_deg, end_deg in sectors:
            axes.add_patch(Wedge(centre, radius_m, 90 - end_deg, 90 - start_deg, **style))

    families = coverage(rig)
    figure = Figure(figsize=(5.2 * len(families), 6.4), layout="constrained")
    panels = figure.subplots(1, len(families), squeeze=False)[0]
    for axes, (family, found) in zip(panels, families.items(), strict=True):
        legend = []
        on_ego = (s for s in rig.sensors if s.type.family == family and not s.is_fixed)
        for index, sensor in enumerate(on_ego):
            colour, place = f"C{index % 10}", (sensor.y, sensor.x)
            draw(axes, place, _VIEW_M, _sectors(_sees(sensor)), color=colour, alpha=0.3)
            axes.plot(*place, ".", color=colour, zorder=4)
            reach = f", {sensor.attributes['range']:g} m" if "range" in sensor.attributes else ""
            legend.append(Patch(color=colour, alpha=0.5, label=sensor.id + reach))
        rings = (("overlap", "#2e9e5b", found.overlaps_deg), ("blind", "#d64541", found.blind_deg))
        for label, colour, sectors in rings:
            draw(axes, (0, 0), _RING_M, sectors, width=0.6, color=colour)
            degrees = math.fsum(end - start for start, end in sectors)
            legend.append(Patch(color=colour, label=f"{label}: {degrees:.0f}°"))
        axes.add_patch(Rectangle((-0.95, -2.4), 1.9, 4.8, fill=False, color="black", zorder=3))
        limits = (-_RING_M - 0.5, _RING_M + 0.5)
        axes.set(
            xlim=limits, ylim=limits, aspect="equal", xlabel="y, right (m)", ylabel="x, forward (m)"
        )
        axes.set_title(
            f"{family}: {found.covered_deg:g}° covered\n"
            f"Every view is drawn {_VIEW_M:g} m long, whatever its range."
        )
        axes.legend(
            handles=legend, loc="upper center", bbox_to_anchor=(0.5, -0.12), ncol=2, fontsize=8
        )
    file = io.BytesIO()
    figure.savefig(file, format=file_format, dpi=90, bbox_inches="tight")
    return file.getvalue()


def _sees(sensor: Sensor) -> Array:
    """Returns a mask of the bearings on the horizon that are in a sensor's view."""
    given, bearings = sensor.attributes, np.radians(_BEARINGS_DEG)
    horizon = np.array([np.cos(bearings), np.sin(bearings), np.zeros_like(bearings)])
    forward, right, up = carla_matrix(sensor.mount)[:3, :3].T @ horizon
    if sensor.type.is_lidar:
        return abs(np.degrees(np.arctan2(right, forward))) <= given["horizontal_fov"] / 2
    if sensor.distortion:
        seen = camera_model_of(sensor).in_view(np.column_stack([right, -up, forward]))
        return np.isin(np.arange(len(bearings)), seen.indices)
    if sensor.type.is_camera:
        camera = sensor.pinhole
        half_width, half_height = camera.width / 2 / camera.fx, camera.height / 2 / camera.fy
    else:
        half_width, half_height = (
            math.tan(math.radians(given[name] / 2)) for name in ("horizontal_fov", "vertical_fov")
        )
    return (abs(right) <= half_width * forward) & (abs(up) <= half_height * forward)


def _sectors(chosen: Array) -> list[list[float]]:
    """Converts a mask of bearings to sectors. Each is its first and last bearing, clockwise and in
    degrees. A sector across the rear ends past 180."""
    if chosen.all():
        return [[-180.0, 180.0]]
    starts = np.flatnonzero(chosen & ~np.roll(chosen, 1))
    ends = np.flatnonzero(chosen & ~np.roll(chosen, -1)) + 1
    if len(starts) and ends[0] <= starts[0]:
        ends = np.append(ends[1:], ends[0] + len(chosen))
    return [
        [round(step / _STEPS_PER_DEGREE - 180, 1) for step in pair]
        for pair in zip(starts.tolist(), ends.tolist(), strict=True)
    ]
