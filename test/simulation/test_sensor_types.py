"""A sensor type is one model and one row, and none is taken for another."""

import re
from pathlib import Path

import pytest
from rosbags.highlevel import AnyReader

from carla_sync import simulation
from carla_sync.messages import cdr
from carla_sync.messages.status import Status, encode_statuses
from carla_sync.rig.attributes import ATTRIBUTES, SensorType
from carla_sync.simulation.audit import audit
from carla_sync.simulation.builtin.sensors import RENDERINGS
from carla_sync.simulation.planning import data_topic, plan_topics
from carla_sync.simulation.sensors import SENSOR_MODELS
from carla_sync.simulation.sensors.base import SensorModel
from carla_sync.simulation.sensors.encoders import INTERFACES, Encoder
from support.rigs import EVENT_KINDS, KINDS, make_rig, sensor
from support.worlds import record, scene, straight, wall


def test_every_type_has_its_attributes_its_own_model_and_a_rendering():
    assert set(SensorType) == set(ATTRIBUTES) == set(SENSOR_MODELS) == set(RENDERINGS)
    assert all(set(table.encoders) == set(SensorType) for table in INTERFACES.values())
    assert len(set(SENSOR_MODELS.values())) == len(SensorType)
    assert set((KINDS | EVENT_KINDS).values()) == {kind.value for kind in SensorType}


def test_only_the_models_and_the_renderings_name_a_type():
    root = Path(simulation.__file__).parent
    naming = {
        path.relative_to(root).as_posix()
        for path in root.rglob("*.py")
        if re.search(r"SensorType\.[A-Z]", path.read_text())
    }
    assert {name for name in naming if not name.startswith("sensors/")} == {"builtin/sensors.py"}


def test_a_type_without_a_row_is_not_taken_for_another(monkeypatch):
    monkeypatch.delitem(SENSOR_MODELS, SensorType.RADAR)
    with pytest.raises(KeyError):
        plan_topics(make_rig(sensor("radar")))


class Odometer(SensorModel):
    @classmethod
    def from_client(cls, data):
        return data

    def encode(self, step, raw):
        yield self.message(step, raw)


def encode_odometer(at, metres):
    return encode_statuses(at.stamp_ns, at.frame_id, [Status("odometer", {"m": metres})])


def test_a_model_an_encoder_and_a_rendering_are_all_that_a_sensor_needs(monkeypatch, tmp_path):
    monkeypatch.setitem(SENSOR_MODELS, SensorType.GNSS, Odometer)
    encoder = Encoder(cdr.DIAGNOSTICS, encode_odometer)
    monkeypatch.setitem(INTERFACES["standard"].encoders, SensorType.GNSS, encoder)
    monkeypatch.setitem(RENDERINGS, SensorType.GNSS, lambda _, __, track: float(track[1, 0, 3]))
    rig = make_rig(sensor("gnss", id="odometer", rate_hz=4))
    bag = record(tmp_path, rig, scene(ego=straight(8)))
    assert [float(m.status[0].values[0].value) for m in bag["odometer"]] == [2, 4, 6, 8]
    assert audit(rig).sensors["odometer"].messages == 4
    bag.assert_accounted_for()


def test_each_type_records_the_topics_and_sizes_that_it_plans(tmp_path):
    sensors = [*map(sensor, KINDS), sensor("lidar", id="timed", sweep="raw")]
    rig = make_rig(*sensors, duration=0.2)
    bag = record(tmp_path, rig, scene(wall(10)))
    with AnyReader([tmp_path]) as reader:
        types = {connection.topic: connection.msgtype for connection in reader.connections}
    planned = {topic.name: topic for topic in plan_topics(rig)}
    for name, topic in planned.items():
        assert (types[name], len(bag.raw[name])) == (topic.type, topic.planned)
    for name in map(data_topic, rig.sensors):
        assert max(map(len, bag.raw[name])) <= planned[name].message_bytes
