"""How the report reads in a terminal."""

from carla_sync.inspection.report import ValueRange
from carla_sync.inspection.tables import _range_cells


def test_a_negative_zero_is_printed_as_zero():
    values = ValueRange(min=-0.0, mean=0.0, max=0.0, finite_share=1.0)
    assert _range_cells(values) == ("0", "0", "100%")
