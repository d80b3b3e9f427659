"""The flat ground: a grid of streets with markings, pavements and grass."""

from functools import cache

import numpy as np

from carla_sync.geometry.transforms import Array

# Streets run along every x and y that is an odd multiple of half the pitch.
PITCH_M = 64.0
LANE_M = 3.5
KERB_M = 6.0
PAVEMENT_END_M = 9.0

TAGS = ("Roads", "RoadLines", "Sidewalks", "Sidewalks", "Terrain")
COLOURS_BGR = ((72, 70, 68), (225, 228, 230), (160, 165, 170), (135, 140, 145), (70, 125, 90))
_ROAD, _LINE, _PAVEMENT, _JOINT, _GRASS = range(len(TAGS))
_CELLS = 2048


def materials(x_m: Array, y_m: Array) -> Array:
    """Indices into TAGS and COLOURS_BGR."""
    column, row = (
        np.floor(metres * np.float32(_CELLS / PITCH_M)).astype(np.int32) & (_CELLS - 1)
        for metres in (x_m, y_m)
    )
    return _tile().take(row * _CELLS + column)


@cache
def _tile() -> Array:
    from_street = abs((np.arange(_CELLS, dtype=np.float32) + 0.5) * PITCH_M / _CELLS - PITCH_M / 2)
    across = np.minimum.outer(from_street, from_street)
    along = np.maximum.outer(from_street, from_street)
    tile = np.full((_CELLS, _CELLS), _GRASS, np.uint8)
    tile[across < PAVEMENT_END_M] = _PAVEMENT
    tile[(across < PAVEMENT_END_M) & ((along % 1.5 < 0.05) | (across < KERB_M + 0.2))] = _JOINT
    tile[across < KERB_M] = _ROAD
    dashes = (across < 0.08) & (along % 8 > 6) | (abs(across - LANE_M) < 0.06)
    crossing = (across < KERB_M - 0.5) & (across % 1 < 0.5) & (abs(along - 8.5) < 1.5)
    tile[dashes & (along > 11) | crossing] = _LINE
    return tile.ravel()
