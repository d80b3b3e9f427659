"""The rig from above: each sensor's view, and the overlaps and blind sectors of each kind."""

import math
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle, Wedge

from carla_sync.rig.coverage import coverage, group_of, sectors_seen
from carla_sync.rig.model import Rig

_VIEW_M = 10.0
_RING_M = 13.5
_RINGS = {"overlaps_deg": ("#2e9e5b", "overlap"), "blind_deg": ("#d64541", "blind")}


def plot_coverage(rig: Rig, path: Path) -> None:
    groups = coverage(rig)
    figure = Figure(figsize=(5.2 * len(groups), 6.4), layout="constrained")
    for axes, (group, found) in zip(
        figure.subplots(1, len(groups), squeeze=False)[0], groups.items(), strict=True
    ):
        sensors = [s for s in rig.sensors if not s.type.is_motion and group_of(s) == group]
        legend = []
        for index, sensor in enumerate(sensors):
            colour = f"C{index % 10}"
            for sector in sectors_seen(sensor):
                axes.add_patch(
                    _wedge((sensor.y, sensor.x), _VIEW_M, sector, color=colour, alpha=0.3)
                )
            axes.plot(sensor.y, sensor.x, ".", color=colour, zorder=4)
            reach = f", {sensor.attributes['range']:g} m" if "range" in sensor.attributes else ""
            legend.append(Patch(color=colour, alpha=0.5, label=sensor.id + reach))
        for key, (colour, label) in _RINGS.items():
            for sector in found[key]:
                axes.add_patch(_wedge((0, 0), _RING_M, sector, width=0.6, color=colour))
            degrees = math.fsum(end - start for start, end in found[key])
            legend.append(Patch(color=colour, label=f"{label}: {degrees:.0f}°"))
        axes.add_patch(Rectangle((-0.95, -2.4), 1.9, 4.8, fill=False, color="black", zorder=3))
        limits = (-_RING_M - 0.5, _RING_M + 0.5)
        axes.set(
            xlim=limits, ylim=limits, aspect="equal", xlabel="y, right (m)", ylabel="x, forward (m)"
        )
        axes.set_title(f"{group}: {found['covered_deg']:g}° covered")
        axes.legend(
            handles=legend, loc="upper center", bbox_to_anchor=(0.5, -0.12), ncol=2, fontsize=8
        )
    figure.savefig(path, dpi=90, bbox_inches="tight")


def _wedge(
    centre: tuple[float, float], radius_m: float, sector: list[float], **style: Any
) -> Wedge:
    start_deg, end_deg = sector
    return Wedge(centre, radius_m, 90 - end_deg, 90 - start_deg, **style)
