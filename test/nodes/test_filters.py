import pytest

MS = 1_000_000


@pytest.fixture
def feed():
    """Runs messages through a synchroniser class, and returns the stamps of its sets."""
    from message_filters import SimpleFilter
    from rclpy.serialization import serialize_message
    from rclpy.time import Time
    from sensor_msgs.msg import Imu
    from std_msgs.msg import Header

    def run(synchroniser_class, arrivals, *, raw=False, **options):
        inputs, sets, stamps = [SimpleFilter(), SimpleFilter()], [], {id(None): None}
        synchroniser = synchroniser_class(inputs, 10, 0.05, **options)
        synchroniser.registerCallback(
            lambda a, b, tag: sets.append((stamps[id(a)], stamps[id(b)], tag)), "x"
        )
        messages = [
            Imu(header=Header(stamp=Time(nanoseconds=ms * MS).to_msg())) for _, ms in arrivals
        ]
        messages = [serialize_message(message) if raw else message for message in messages]
        for (index, stamp_ms), message in zip(arrivals, messages, strict=True):
            stamps[id(message)] = stamp_ms
            inputs[index].signalMessage(message)
        getattr(synchroniser, "flush", list)()
        return sets

    return run


@pytest.mark.parametrize("raw", [False, True])
def test_it_picks_the_nearest_where_the_stock_filter_does_not(feed, raw):
    from message_filters import ApproximateTimeSynchronizer

    from carla_sync.nodes.filters import NearestTimeSynchronizer

    arrivals = [(1, 70), (0, 100), (1, 103), (0, 200), (1, 190)]
    assert feed(ApproximateTimeSynchronizer, arrivals) == [(100, 70, "x"), (200, 190, "x")]
    assert feed(NearestTimeSynchronizer, arrivals, raw=raw) == [(100, 103, "x"), (200, 190, "x")]


def test_any_input_can_be_the_reference_and_another_optional(feed):
    from carla_sync.nodes.filters import NearestTimeSynchronizer

    arrivals = [(0, 100), (1, 90), (1, 400)]
    sets = feed(NearestTimeSynchronizer, arrivals, reference=1, optional=[0])
    assert sets == [(100, 90, "x"), (None, 400, "x")]
