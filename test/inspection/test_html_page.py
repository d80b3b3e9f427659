import base64
from html.parser import HTMLParser
from xml.etree import ElementTree

from support.foreign_bags import LIDAR, S, drive, run, steady, write_bag


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text, self.sources = set(), "", []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_page_is_self_contained_and_names_stay_text(tmp_path):
    names = ["<script>alert(1)</script>", r"$\bad{$", "_camera", "/相机"]
    streams = dict.fromkeys([LIDAR, *names], steady(10, 3)) | {names[0]: steady(10, 3, 0, 37 * S)}
    bag, path = write_bag(tmp_path, drive(streams)), tmp_path / "report.html"
    run("inspect", bag, "--html", path, "--against", bag, code=1)
    page = Page(path.read_text(encoding="utf-8"))
    assert "script" not in page.tags and all(name in page.text for name in names)
    timeline, _, drift = (
        "".join(ElementTree.fromstring(base64.b64decode(source.partition("base64,")[2])).itertext())
        for source in page.sources
    )
    assert all(name in timeline and name in drift for name in names)
    assert "never overwritten" in run("inspect", bag, "--html", path, code=2)


def test_an_empty_bag_is_an_error_and_still_gets_a_page(tmp_path):
    run("inspect", write_bag(tmp_path, []), "--html", tmp_path / "report.html", code=1)
    assert "no messages" in (tmp_path / "report.html").read_text(encoding="utf-8")
