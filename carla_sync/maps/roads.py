"""Computes the geometry of an OpenDRIVE road: its reference line, and the edges of its lanes."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from xml.etree.ElementTree import Element

import numpy as np
from numpy.polynomial.polynomial import polyder, polyval

from carla_sync.geometry.transforms import Array

# Edges are computed at this step, and then keep only the points that hold them to the tolerance.
_STEP_M = 0.1
_TOLERANCE_M = 0.01
_LONGEST_ROAD_M = 100_000
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(24)


def number(element: Element, name: str, default: float | None = None) -> float:
    """Reads an attribute, and raises ValueError unless it is a finite number."""
    text = element.get(name, default)
    if text is None or not math.isfinite(value := float(text)):
        raise ValueError(f"a <{element.tag}> has no finite {name}")
    return value


class _Cubics:
    """Evaluates a quantity along a road that is given as piecewise cubic polynomials."""

    def __init__(self, records: Iterable[Element], start: str = "s") -> None:
        rows = [[number(record, name, 0) for name in (start, *"abcd")] for record in records]
        self._rows = np.array(sorted(rows, key=lambda row: row[0]) or [[0.0] * 5])
        self.starts_m = self._rows[:, 0]

    def __call__(self, s_m: Array) -> Array:
        records = _record_at(self.starts_m, s_m) if len(self._rows) > 1 else 0
        start_m, a, b, c, d = self._rows[records].T
        along_m = s_m - start_m
        return a + along_m * (b + along_m * (c + along_m * d))


@dataclass(frozen=True, eq=False)
class Section:
    """Holds a stretch of road with one set of lanes. Lane ids are positive on the left of the
    reference line, and 0 is the centre lane, which has no width."""

    lanes: dict[int, Element]
    # N distances along the road, and by lane its outer edge there, as N x 3.
    s_m: Array
    edges: dict[int, Array]

    def type_of(self, lane: int) -> str:
        """Returns a lane's type in lower case, or an empty string for an absent lane or the centre
        lane."""
        return self.lanes[lane].get("type", "").lower() if lane and lane in self.lanes else ""

    def inner_edge(self, lane: int) -> Array:
        return self.edges[lane - int(np.sign(lane))]

    def between(self, edge: Array, from_m: float, to_m: float) -> Array:
        """Returns the part of an edge that lies between two distances along the road."""
        s_m = np.r_[from_m, self.s_m[(self.s_m > from_m) & (self.s_m < to_m)], to_m]
        return np.column_stack([np.interp(s_m, self.s_m, axis) for axis in edge.T])

    def marks(self, lane: int) -> Iterator[tuple[str, float, float]]:
        """Yields the type, start and end of each road mark on a lane's outer edge."""
        marks = self.lanes[lane].findall("roadMark")
        starts_m = [min(self.s_m[0] + number(m, "sOffset", 0), self.s_m[-1]) for m in marks]
        for mark, from_m, to_m in zip(marks, starts_m, [*starts_m[1:], self.s_m[-1]], strict=False):
            if to_m > from_m:
                yield mark.get("type", "none").lower(), from_m, to_m


class Road:
    """Holds the geometry of one OpenDRIVE <road>. Raises ValueError if that is incomplete or of an
    unknown kind."""

    def __init__(self, element: Element) -> None:
        self.element, self.id = element, element.get("id", "")
        self.is_in_junction = element.get("junction", "-1") != "-1"
        length_m = number(element, "length")
        self._pieces = sorted(element.iterfind("planView/geometry"), key=lambda g: number(g, "s"))
        if not self._pieces or not 0 <= length_m <= _LONGEST_ROAD_M:
            raise ValueError(f"road {self.id} has no geometry, or an impossible length")
        self._starts_m = np.array([number(piece, "s") for piece in self._pieces])
        self._height_m = _Cubics(element.iterfind("elevationProfile/elevation"))
        self._roll_rad = _Cubics(element.iterfind("lateralProfile/superelevation"))
        self._offset_m = _Cubics(element.iterfind("lanes/laneOffset"))
        sections = sorted(element.iterfind("lanes/laneSection"), key=lambda s: number(s, "s"))
        limits_m = np.clip([*(number(section, "s") for section in sections), length_m], 0, length_m)
        self.sections = list(map(self._section, sections, limits_m, limits_m[1:]))

    def runs_forwards(self, lane: int) -> bool:
        """Says whether a lane's traffic drives in the direction of the reference line."""
        return (lane < 0) != (self.element.get("rule") == "LHT")

    def section_at(self, s_m: float) -> int:
        starts_m = np.array([section.s_m[0] for section in self.sections])
        return int(_record_at(starts_m, np.array(s_m)))

    def reference_line(self, s_m: Array) -> tuple[Array, Array]:
        """Returns the reference line's positions, as x + iy, and its headings in radians at these
        distances along the road."""
        positions_m, headings = np.zeros(len(s_m), complex), np.zeros(len(s_m))
        numbers = _record_at(self._starts_m, s_m)
        for index in np.unique(numbers):
            piece, own = self._pieces[index], numbers == index
            offsets_m, turns = _along_piece(piece, s_m[own] - self._starts_m[index])
            start_m, heading = complex(number(piece, "x"), number(piece, "y")), number(piece, "hdg")
            positions_m[own] = start_m + offsets_m * np.exp(1j * heading)
            headings[own] = heading + turns
        return positions_m, headings

    def points(self, s_m: Array, left_m: Array) -> Array:
        """Converts road coordinates to ... x N x 3 points. `s_m` holds N distances along the
        reference line, and `left_m` holds ... x N offsets to its left."""
        (positions_m, headings), roll_rad = self.reference_line(s_m), self._roll_rad(s_m)
        flat_m = positions_m + left_m * (1j * np.cos(roll_rad) * np.exp(1j * headings))
        z_m = self._height_m(s_m) + left_m * np.sin(roll_rad)
        return np.stack([flat_m.real, flat_m.imag, z_m], axis=-1)

    def _section(self, element: Element, from_m: float, to_m: float) -> Section:
        lanes = {int(number(lane, "id")): lane for lane in element.iterfind("*/lane")}
        lanes.setdefault(0, Element("lane"))
        if any(n.find("border") is not None and n.find("width") is None for n in lanes.values()):
            raise ValueError(
                f"road {self.id} defines lanes with <border>, and only <width> is supported"
            )
        widths = {n: _Cubics(lane.iterfind("width"), "sOffset") for n, lane in lanes.items() if n}
        # An edge may have a corner wherever a record starts.
        corners_m = np.concatenate(
            [
                self._starts_m,
                self._offset_m.starts_m,
                *(from_m + w.starts_m for w in widths.values()),
            ]
        )
        s_m = np.linspace(from_m, to_m, 2 + int((to_m - from_m) / _STEP_M))
        s_m = np.r_[from_m, np.union1d(s_m, corners_m.clip(from_m, to_m))[1:-1], to_m]
        # The section's end still belongs to its own records, though the next ones start there.
        inside_m = np.minimum(s_m, max(to_m - 1e-6, from_m))
        left_m = {0: self._offset_m(inside_m)}
        for lane in sorted(widths, key=abs):
            side = int(np.sign(lane))
            if lane - side not in left_m:
                raise ValueError(f"road {self.id} has a lane {lane}, but no lane {lane - side}")
            left_m[lane] = left_m[lane - side] + side * widths[lane](inside_m - from_m).clip(min=0)
        edges = self.points(inside_m, np.array(list(left_m.values())))
        if not np.isfinite(edges).all():
            raise ValueError(f"the lanes of road {self.id} are not finite")
        kept = _needed_points(s_m, edges)
        return Section(lanes, s_m[kept], dict(zip(left_m, edges[:, kept], strict=True)))


def _record_at(starts_m: Array, s_m: Array) -> Array:
    return np.maximum(starts_m.searchsorted(s_m, "right") - 1, 0)


def _along_piece(piece: Element, along_m: Array) -> tuple[Array, Array]:
    """Returns the offsets, as x + iy, and the changes of heading at these distances from the start
    of a <geometry>."""
    length_m = max(number(piece, "length"), 1e-9)
    for curve in piece:
        if curve.tag == "line":
            return along_m, np.zeros(len(along_m))
        if curve.tag == "arc":
            turns = number(curve, "curvature", 0) * along_m
            return along_m * np.sinc(turns / (2 * np.pi)) * np.exp(0.5j * turns), turns
        if curve.tag == "spiral":
            first, last = number(curve, "curvStart"), number(curve, "curvEnd")
            turn = 0, first, (last - first) / length_m / 2
            directions = np.exp(1j * polyval(np.outer(along_m, _NODES + 1) / 2, turn))
            return directions @ _WEIGHTS * along_m / 2, polyval(along_m, turn)
        if curve.tag in ("poly3", "paramPoly3"):
            return _along_cubic(curve, length_m, along_m)
    raise ValueError("a <geometry> is not a line, an arc, a spiral or a cubic")


def _along_cubic(curve: Element, length_m: float, along_m: Array) -> tuple[Array, Array]:
    if curve.tag == "poly3":
        terms = np.array([1j * number(curve, name) + (name == "b") for name in "abcd"])
    else:
        terms = np.array([complex(number(curve, f"{n}U"), number(curve, f"{n}V")) for n in "abcd"])
    is_normalised = curve.tag == "paramPoly3" and curve.get("pRange") != "arcLength"
    # A cubic's parameter does not advance evenly with the distance.
    table = np.linspace(0, 1 if is_normalised else length_m, 1000)
    distances_m = np.r_[0, abs(np.diff(polyval(table, terms))).cumsum()]
    if curve.tag == "paramPoly3":
        along_m = along_m * distances_m[-1] / length_m
    parameters = np.interp(along_m, distances_m, table)
    return polyval(parameters, terms), np.angle(polyval(parameters, polyder(terms)))


def _needed_points(s_m: Array, edges: Array) -> list[int]:
    """Simplifies all of a section's edges at once, by Douglas and Peucker's method. Shapely's
    would ignore heights, and would leave the two edges of a lane with different points."""
    kept, spans = [0], [(0, len(s_m) - 1)]
    # As 3 x E x N, since NumPy is slow along an axis of three.
    edges = np.ascontiguousarray(edges.transpose(2, 0, 1))
    while spans:
        first, last = spans.pop()
        if last - first > 1:
            shares = (s_m[first:last] - s_m[first]) / (s_m[last] - s_m[first])
            errors_m = edges[..., first : last + 1] - edges[..., first, None]
            errors_m = errors_m[..., :-1] - shares * errors_m[..., -1:]
            squares_m2 = np.einsum("ken,ken->en", errors_m, errors_m).max(axis=0)
            worst = first + int(squares_m2.argmax())
            if squares_m2[worst - first] > _TOLERANCE_M**2:
                spans += [(worst, last), (first, worst)]
                continue
        kept.append(last)
    return kept
