"""What must hold for a recording after a kill."""

from click.testing import CliRunner

from carla_sync.cli.main import main
from support.recordings import Recorded


def recover(folder):
    return CliRunner().invoke(main, ["recover", str(folder)])


def assert_recovers_to_a_prefix(folder, whole):
    """Each topic is the start of an unbroken run's, so there is no hole."""
    result = recover(folder)
    assert result.exit_code == 0, result.output
    assert "The data ends at" in result.output
    recorded = Recorded(folder)
    recorded.assert_accounted_for()
    for topic, messages in recorded.raw.items():
        if topic != "/tf_static":
            assert messages == whole.raw[topic][: len(messages)], topic
    for row in recorded.table():
        assert int(row["stamp_ns"]) in recorded.stamps(row["topic"])
    assert len({row["frame"] for row in recorded.table()}) == recorded.sidecar["sync"]["frames"]
    return recorded
