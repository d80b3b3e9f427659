from support.findings import only_finding
from support.foreign_bags import CAMERA, drive, inspected, messages, steady, write_bag


def test_an_imu_in_g(tmp_path):
    resting = [("/imu", t, messages().imu(t, (0.02, 0, 0.99))) for t in steady(100, 1)[0]]
    assert only_finding(tmp_path, resting)["code"] == "imu-unit"


def test_an_encoding_that_was_declared_wrongly_can_be_replaced(tmp_path):
    records = drive({CAMERA: steady(10, 1)})
    true = records[0][2].encoding
    for _, _, message in records:
        message.encoding = "vendor"
    bag = write_bag(tmp_path, records)
    (finding,) = inspected(bag)["findings"]
    assert (finding["code"], finding["count"]) == ("undecodable", 10)
    assert "--encoding" in finding["message"]
    report = inspected(bag, "--encoding", f"{CAMERA}={true}")
    assert report["findings"] == [] and report["topics"][CAMERA]["encoding"] == true
