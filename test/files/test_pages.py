from html.parser import HTMLParser

from carla_sync.files import pages

NAME = '"><script>&amp;</script>'


class Parsed(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)


def test_a_name_stays_text_in_every_part():
    parts = [
        pages.heading(NAME),
        pages.paragraph(NAME),
        pages.notice("error", NAME, NAME, NAME),
        pages.table([[NAME]], [NAME]),
        pages.side_by_side([pages.picture(b"abc", NAME)]),
    ]
    parsed = Parsed(pages.page(NAME, parts))
    assert "script" not in dict(parsed.tags) and parsed.texts.count(NAME) == 10
    assert dict(parsed.tags)["img"] == {"alt": NAME, "src": "data:image/jpeg;base64,YWJj"}


def test_a_table_marks_its_figures_and_its_highlighted_rows():
    tags = Parsed(pages.table([("a", 1), ("b", 2)], ("name", "count"), 1, highlighted={1})).tags
    assert [found.get("class") for tag, found in tags if tag == "td"] == [None, "number"] * 2
    assert [found.get("class") for tag, found in tags if tag == "tr"] == [None, None, "warning"]
