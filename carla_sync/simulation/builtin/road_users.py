"""Builds the shapes of vehicles and people from blocks. A shape's semantic class is that of its
first block."""

from collections.abc import Callable

import numpy as np

from carla_sync.simulation.builtin.world import Colour, Cuboid

Shape = Callable[[np.random.Generator], list[Cuboid]]

_PAINTS = (
    (40, 40, 190),
    (170, 90, 30),
    (225, 225, 225),
    (45, 45, 45),
    (40, 180, 220),
    (90, 130, 50),
)
_TYRE, _GLASS = (35, 32, 30), (95, 75, 60)
_TROUSERS, _SKIN = (90, 60, 40), (140, 170, 215)


def pick(rng: np.random.Generator, colours: tuple[Colour, ...]) -> Colour:
    return colours[rng.integers(len(colours))]


def car(rng: np.random.Generator) -> list[Cuboid]:
    half_length, paint = float(rng.uniform(2.0, 2.4)), pick(rng, _PAINTS)
    return [
        Cuboid((0, 0, 0.62), (half_length, 0.88, 0.32), "Car", paint),
        Cuboid((-0.25, 0, 1.2), (half_length * 0.52, 0.78, 0.26), "Car", _GLASS),
        *_axles("Car", 0.6 * half_length, 0.9, 0.3),
    ]


def truck(rng: np.random.Generator) -> list[Cuboid]:
    half_height, paint = float(rng.uniform(0.85, 1.05)), pick(rng, _PAINTS)
    return [
        Cuboid((-0.85, 0, 0.85 + half_height), (2.1, 1.1, half_height), "Truck", (205, 210, 210)),
        Cuboid((2.15, 0, 0.95), (0.8, 1.0, 0.5), "Truck", paint),
        Cuboid((2.0, 0, 1.8), (0.65, 0.95, 0.35), "Truck", _GLASS),
        Cuboid((-0.6, 0, 0.7), (2.2, 0.6, 0.15), "Truck", _TYRE),
        *_axles("Truck", 1.9, 1.05, 0.42),
    ]


def bus(rng: np.random.Generator) -> list[Cuboid]:
    half_length, paint = float(rng.uniform(4.3, 4.7)), pick(rng, _PAINTS)
    return [
        Cuboid((0, 0, 0.9), (half_length, 1.18, 0.55), "Bus", paint),
        Cuboid((0, 0, 1.95), (half_length - 0.03, 1.15, 0.5), "Bus", _GLASS),
        Cuboid((0, 0, 2.7), (half_length, 1.18, 0.25), "Bus", paint),
        *_axles("Bus", 0.6 * half_length, 1.2, 0.45),
    ]


def bicycle(rng: np.random.Generator) -> list[Cuboid]:
    return [
        Cuboid((0, 0, 0.66), (0.45, 0.05, 0.2), "Bicycle", pick(rng, _PAINTS)),
        Cuboid((0.45, 0, 0.96), (0.04, 0.28, 0.1), "Bicycle", _TYRE),
        *_axles("Bicycle", 0.53, 0.04, 0.33),
    ]


def motorcycle(rng: np.random.Generator) -> list[Cuboid]:
    return [
        Cuboid((0, 0, 0.6), (0.75, 0.2, 0.26), "Motorcycle", pick(rng, _PAINTS)),
        Cuboid((0.55, 0, 1.0), (0.1, 0.38, 0.14), "Motorcycle", _GLASS),
        *_axles("Motorcycle", 0.74, 0.09, 0.31),
    ]


def cyclist(rng: np.random.Generator) -> list[Cuboid]:
    return [*bicycle(rng), *_rider(rng)]


def motorcyclist(rng: np.random.Generator) -> list[Cuboid]:
    return [*motorcycle(rng), *_rider(rng)]


def walker(rng: np.random.Generator) -> list[Cuboid]:
    return [
        Cuboid((0, 0, 1.15), (0.14, 0.24, 0.33), "Pedestrians", pick(rng, _PAINTS)),
        Cuboid((0, 0, 0.41), (0.11, 0.18, 0.41), "Pedestrians", _TROUSERS),
        Cuboid((0, 0, 1.61), (0.1, 0.1, 0.13), "Pedestrians", _SKIN),
    ]


def _rider(rng: np.random.Generator) -> list[Cuboid]:
    return [
        Cuboid((-0.1, 0, 1.2), (0.17, 0.24, 0.3), "Rider", pick(rng, _PAINTS)),
        Cuboid((-0.05, 0, 0.62), (0.13, 0.26, 0.28), "Rider", _TROUSERS),
        Cuboid((-0.02, 0, 1.62), (0.11, 0.1, 0.12), "Rider", _SKIN),
    ]


def _axles(tag: str, from_middle_m: float, half_width_m: float, radius_m: float) -> list[Cuboid]:
    half_size_m = (radius_m, half_width_m, radius_m)
    return [Cuboid((x * from_middle_m, 0, radius_m), half_size_m, tag, _TYRE) for x in (-1, 1)]
