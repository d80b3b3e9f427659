"""Builds the parts of an HTML report, which is one file that loads nothing and runs no script.

Each function takes plain text, escapes it, and gives `Html` for `page` to put together.
"""

import io
import warnings
from base64 import b64encode
from collections.abc import Callable, Collection, Iterable, Sequence
from html import escape
from typing import TYPE_CHECKING, Literal, NewType

from carla_sync.files.text import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Html = NewType("Html", str)
Tone = Literal["good", "info", "unknown", "warning", "error"]

# A figure of this width fills the page, with its text at the size of the page's.
PLOT_WIDTH_IN = 10.5
PLOT_COLOUR = "#2b6cb0"
_MAX_LABEL_LENGTH = 48
_PLOT_STYLE = {
    "font.size": 9,
    "svg.fonttype": "none",
    "svg.hashsalt": "carla_sync",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "text.usetex": False,
}
_HEAD = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1a202c; background: #fff; max-width: 1100px;
       margin: 2rem auto; padding: 0 1rem; }
h1, h2, h3, p, figcaption { overflow-wrap: anywhere; }
h1 { font-size: 1.5rem; margin-bottom: .2rem; }
h2 { font-size: 1.2rem; margin: 2.2rem 0 .3rem; }
h3 { font-size: .95rem; margin: 1.2rem 0 .3rem; }
p { margin: .2rem 0 .4rem; }
.quiet, figcaption { color: #4a5568; }
.notice { border-left: 4px solid; padding: .4rem .8rem .2rem; margin: .5rem 0; }
.good { border-color: #2f855a; background: #f0fff4; }
.info { border-color: #2b6cb0; background: #ebf8ff; }
.unknown { border-color: #718096; background: #f7fafc; }
.warning { border-color: #b7791f; background: #fffaf0; }
.error { border-color: #c53030; background: #fff5f5; }
.row { display: grid; grid-template-columns: repeat(var(--columns), minmax(0, 1fr));
       gap: .6rem; align-items: start; }
@media (max-width: 640px) { .row { grid-template-columns: minmax(0, 1fr); } }
figure { margin: 0 0 .4rem; }
figcaption { font-size: 13px; margin-top: .2rem; }
figure:has(table) { display: flex; flex-direction: column-reverse; margin-right: 1rem; }
figure:has(table) figcaption { padding: 0 .6rem; min-height: 2.9em; }
img { display: block; width: 100%; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; font-size: 13.5px; }
th, td { text-align: left; padding: .2rem .6rem; border-bottom: 1px solid #e2e8f0; }
.number { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums; }
</style>
"""


def page(title: str, parts: Iterable[Html]) -> str:
    """Returns a whole HTML document, with the title above its parts."""
    lines = _element("title", title), _element("h1", title), *parts, "</html>\n"
    return _HEAD + "\n".join(lines)


def heading(text: str, level: Literal[2, 3] = 2) -> Html:
    return _element(f"h{level}", text)


def paragraph(text: str) -> Html:
    return Html(f'<p class="quiet">{_escaped(text)}</p>')


def notice(tone: Tone, text: str, title: str = "", subject: str = "") -> Html:
    """Returns a text in a coloured box. `subject` names what it is about, such as a topic, and is
    shown beside the title."""
    first = f"<p>{_element('strong', title)} {_element('code', subject)}</p>" if title else ""
    return Html(f'<div class="notice {tone}">{first}{_element("p", text)}</div>')


def table(
    rows: Iterable[Sequence[object]],
    header: Sequence[str],
    figures: int = 0,
    highlighted: Collection[int] = (),
) -> Html:
    """Returns an HTML table, with the last `figures` columns aligned right and the `highlighted`
    rows tinted."""
    kinds = [""] * (len(header) - figures) + [' class="number"'] * figures

    def line(tag: str, row: Sequence[object], is_highlighted: bool) -> str:
        pairs = zip(kinds, row, strict=True)
        cells = "".join(f"<{tag}{kind}>{_escaped(str(cell))}</{tag}>" for kind, cell in pairs)
        return f'<tr class="warning">{cells}</tr>\n' if is_highlighted else f"<tr>{cells}</tr>\n"

    body = "".join(line("td", row, number in highlighted) for number, row in enumerate(rows))
    return Html(f'<div class="scroll"><table>\n{line("th", header, False)}{body}</table></div>')


def picture(content: bytes, caption: str, kind: Literal["jpeg", "png", "svg+xml"] = "jpeg") -> Html:
    """Embeds the content of an image file, with a caption below it."""
    source = f"data:image/{kind};base64,{b64encode(content).decode()}"
    image = f'<img alt="{_escaped(caption)}" src="{source}">'
    return captioned(Html(image), caption)


def captioned(part: Html, caption: str) -> Html:
    return Html(f"<figure>{part}{_element('figcaption', caption)}</figure>")


def side_by_side(parts: Iterable[Html], columns: int = 2) -> Html:
    """Lays parts out in rows of equal columns, or on a phone below each other."""
    return Html(f'<div class="row" style="--columns: {columns:d}">{"".join(parts)}</div>')


def plot(draw: Callable[[], "Figure"], caption: str) -> Html:
    """Calls `draw` with the pages' plotting style in force, and embeds its figure as a picture."""
    import matplotlib

    file = io.BytesIO()
    with matplotlib.rc_context(_PLOT_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        # The browser draws the text, so matplotlib's own fonts do not matter.
        warnings.filterwarnings("ignore", "Glyph")
        draw().savefig(file, format="svg", metadata={"Date": None, "Creator": None})
    return picture(file.getvalue(), caption, "svg+xml")


def plot_label(name: str) -> str:
    """Returns a name as a Matplotlib label: shortened, and with dollar signs escaped so that they
    do not start mathematics."""
    text = printable(name)
    if len(text) > _MAX_LABEL_LENGTH:
        text = f"…{text[-_MAX_LABEL_LENGTH:]}"
    return text.replace("$", r"\$")


def _element(tag: str, text: str) -> Html:
    return Html(f"<{tag}>{_escaped(text)}</{tag}>")


def _escaped(text: str) -> str:
    return escape(printable(text))
