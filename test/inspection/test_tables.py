"""How the report reads in a terminal."""

from carla_sync.inspection.report import ValueRange
from carla_sync.inspection.tables import _range_cells


def test_a_negative_zero_is_printed_as_zero():
    values = ValueRange(min=-0.0, mean=0.0, max=0.0, finite_share=1.0)
    assert _range_cells("x", values) == ("0", "0", "100%")


def test_a_latitude_is_printed_to_a_metre():
    values = ValueRange(min=42.375812, mean=42.376, max=42.376704, finite_share=1.0)
    assert _range_cells("latitude_deg", values) == ("42.37581", "42.37670", "100%")
