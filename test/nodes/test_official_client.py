import pytest

pytest.importorskip("msgpack", reason="our test server needs the `test` extra")

from simulation.carla import clients
from simulation.carla.server import PROFILES, Quirks, Server
from support.recordings import Recorded
from support.rigs import sensor, write_rig
from support.ros import node, program


@pytest.mark.skipif(not clients.PYTHON, reason="needs the official client; run `make test-carla`")
def test_the_nodes_record_what_collect_does_through_the_official_client(start, tmp_path):
    sensors = map(sensor, ("rgb", "semantic", "lidar", "imu"))
    rig = write_rig(tmp_path / "rig.yaml", *sensors)
    followers = start(*node("sync")), start(*node("recorder", output="bag"))
    with Server(PROFILES["0.9.16"], Quirks()) as server:
        settings = node("bridge", rig=rig, port=server.port, followers="sync,recorder")[4:]
        assert start(*program("bridge_on_client", *settings)).wait(300) == 0
    for one in followers:
        one.succeeds()
    client = clients.Clients(tmp_path)
    with Server(PROFILES["0.9.16"], Quirks()) as server:
        place = "--host", "127.0.0.1", "--port", server.port
        result = client.run("0.9.16", ["collect", rig, *place, "-o", tmp_path / "direct"])
    client.close()
    assert result.code == 0, result.stderr
    recorded, direct = Recorded(tmp_path / "bag"), Recorded(tmp_path / "direct")
    recorded.assert_accounted_for()
    assert (recorded.sidecar["status"], recorded.sidecar["simulator"]) == ("complete", "carla")
    assert recorded.listed == direct.listed and len(recorded["lidar"]) == 10
    for name in ("rgb/image", "semantic/image"):
        assert [bytes(m.data) for m in recorded[name]] == [bytes(m.data) for m in direct[name]]
