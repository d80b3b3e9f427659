"""Draws the plots that are saved with a calibration. It is a separate module because matplotlib
loads slowly."""

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from carla_sync.calibration.results import BeforeAfter
from carla_sync.geometry.transforms import Array


def new_figure(height_in: float) -> Figure:
    """Gives a figure whose text can still be read at half of a page's width."""
    return Figure(figsize=(7, height_in), dpi=150, tight_layout=True)


def as_picture(figure: Figure) -> Array:
    """Renders a figure as an 8-bit BGR image."""
    pixels, (width, height) = FigureCanvasAgg(figure).print_to_buffer()  # type: ignore[no-untyped-call]
    return np.frombuffer(pixels, np.uint8).reshape(height, width, 4)[..., 2::-1].copy()


def residual_plots(
    name: str, labels: tuple[str, str], x: Array, before: Array, after: Array
) -> BeforeAfter:
    """Plots two sets of residuals against `x`, on one scale. `labels` are those of x and y."""
    limit = 2 * np.percentile(abs(np.append(before, after)), 90) + 1e-3

    def plot(residuals: Array) -> Array:
        figure = new_figure(4)
        panel = figure.add_subplot(xlabel=labels[0], ylabel=labels[1], ylim=(-limit, limit))
        panel.axhline(0, color="orange")
        panel.plot(x, residuals, ".", markersize=2)
        return as_picture(figure)

    return BeforeAfter.of(name, plot(before), plot(after))
