import base64
from html.parser import HTMLParser
from xml.etree import ElementTree

import cv2
import numpy as np
import pytest

from carla_sync.alignment import drift
from support.foreign_bags import (
    CAMERA,
    LIDAR,
    MS,
    T0,
    S,
    drive,
    inspected,
    messages,
    run,
    steady,
    write_bag,
)
from support.rigs import make_rig, sensor
from support.worlds import car, record, scene, straight, wall


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text, self.sources = set(), "", []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data + "|"

    def files(self, kind):
        prefix = f"data:image/{kind};base64,"
        return [base64.b64decode(s.removeprefix(prefix)) for s in self.sources if prefix in s]

    @property
    def plots(self):
        return ["".join(ElementTree.fromstring(svg).itertext()) for svg in self.files("svg+xml")]


def page_of(bag, tmp_path, *options):
    run("inspect", bag, "--html", tmp_path / "report.html", *options, code=None)
    return Page((tmp_path / "report.html").read_text(encoding="utf-8"))


def test_the_page_is_self_contained_and_names_stay_text(tmp_path):
    names = ["<script>alert(1)</script>", r"$\bad{$", "_camera", "/相机"]
    streams = dict.fromkeys([LIDAR, *names], steady(10, 3)) | {names[0]: steady(10, 3, 0, 37 * S)}
    stamps_ns, receive_ns = streams[names[1]]
    streams[names[1]] = stamps_ns + np.arange(30) * MS // 10, receive_ns
    bag, path = write_bag(tmp_path, drive(streams)), tmp_path / "report.html"
    run("inspect", bag, "--html", path, "--against", bag, code=1)
    page = Page(path.read_text(encoding="utf-8"))
    assert "script" not in page.tags and all(name in page.text for name in names)
    timeline, *_, drifts = page.plots
    assert all(name in timeline and name in drifts for name in names)
    assert "never overwritten" in run("inspect", bag, "--html", path, code=2)


def test_an_empty_bag_is_an_error_and_still_gets_a_page(tmp_path):
    said = run("inspect", write_bag(tmp_path, []), "--html", tmp_path / "report.html", code=1)
    assert f"The HTML report is in {tmp_path / 'report.html'}." in said
    assert "no messages" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def approach(tmp_path_factory):
    """Ten frames at 10 m/s towards a wall, which hides one of two cars."""
    view = {"image_size_x": 160, "image_size_y": 90, "fov": 90}
    rig = make_rig(sensor("rgb", view), sensor("semantic", view), sensor("lidar"), duration=1)
    bodies = car(7, straight(0, 25, -4)), car(8, straight(0, 46, 8)), wall(40)
    return record(tmp_path_factory.mktemp("page") / "bag", rig, scene(*bodies, ego=straight(10)))


def test_the_page_shows_the_path_the_cameras_and_the_labels(approach, tmp_path):
    page = page_of(approach.folder, tmp_path, "--no-check")
    first, *_, last = (odometry.pose.pose.position for odometry in approach["odometry"])
    assert f"About {last.x - first.x:.0f} m driven, in the frame map" in page.text
    assert len(page.files("jpeg")) == 8 and page.text.count("with the LiDAR's points") == 4
    # Two objects in the world, and one in the image, in each of ten frames.
    assert "|car|2|20|" in page.text and "|car|1|10|" in page.text
    assert "share of pixels" in page.text and "|road|" in page.text


def test_no_check_skips_the_search_and_says_so(approach, monkeypatch):
    monkeypatch.setattr(drift, "_check_mount", pytest.fail)
    assert "mounts were not checked" in run("inspect", approach.folder, "--no-check")
    (mount,) = inspected(approach.folder, "--no-check")["mounts"].values()
    assert mount["state"] == "unknown" and "not checked" in mount["reason"]


@pytest.mark.parametrize("clock_error_s", [0, 1000])
def test_a_camera_with_no_calibration_is_shown_whatever_its_clock(tmp_path, clock_error_s):
    built, records = messages(), []
    for number in range(8):
        at_ns, pixels = T0 + number * S // 10, np.full((24, 32), 30 * number, np.uint8)
        records.append((LIDAR, at_ns, built.cloud(at_ns)))
        records.append((CAMERA, at_ns, built.image(at_ns + clock_error_s * S, pixels)))
    files = page_of(write_bag(tmp_path, records), tmp_path).files("jpeg")
    greys = [cv2.imdecode(np.frombuffer(file, np.uint8), 0).mean() for file in files]
    assert greys == pytest.approx([30, 90, 150, 210], abs=1)


def test_without_poses_the_path_is_that_of_the_valid_gnss_fixes(tmp_path):
    built, records = messages(), []
    for number in range(12):
        # At 60 degrees north, a thousandth of a degree of longitude is 55.6 m.
        at_ns, place = T0 + number * S, (60.0, 10 + number / 1000, 0.0) if number else (0, 0, 0)
        status = built.make("sensor_msgs/NavSatStatus", 0 if number else -1, 1)
        fix = built.header(at_ns, "gnss"), status, *place, np.zeros(9), 0
        records.append(("/fix", at_ns, built.make("sensor_msgs/NavSatFix", *fix)))
    assert "About 556 m driven" in page_of(write_bag(tmp_path, records), tmp_path).text


def test_only_gaps_that_vary_get_a_histogram(tmp_path):
    stamps_ns, receive_ns = steady(10, 3)
    streams = {
        LIDAR: (stamps_ns, receive_ns),
        "/steady": (stamps_ns + 7 * MS, receive_ns),
        "/shaky": (stamps_ns + np.arange(30) % 3 * MS, receive_ns),
    }
    page = page_of(write_bag(tmp_path, drive(streams)), tmp_path)
    (histograms,) = (plot for plot in page.plots if "frames" in plot)
    assert "/shaky" in histograms and "/steady" not in histograms
    assert "|/steady|7.00|7.00|" in page.text
