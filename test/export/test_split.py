import pytest

from carla_sync.export.split import held_out


@pytest.mark.parametrize(
    ("count", "share", "expected"),
    [(10, 0.2, 2), (10, 0, 0), (10, 0.01, 1), (10, 0.99, 9), (2, 0.2, 1), (1, 0.5, 0)],
)
def test_a_share_holds_out_at_least_one_and_never_all(count, share, expected):
    assert held_out(count, share) == expected
