"""Turn Markdown into HTML for the grading pages. Formulas become MathML, so a page needs no script and no network."""

from __future__ import annotations

import html
import re
from collections.abc import Mapping
from typing import Any
from xml.etree.ElementTree import Element

from latex2mathml.converter import convert_to_element
from markdown_it import MarkdownIt
from markupsafe import Markup
from mdit_py_plugins.dollarmath import dollarmath_plugin

LONGEST_FORMULA = 2000  # characters
_MATHML_TAGS = re.compile(r"math|m[a-z]+")
_LAYOUT_ATTRIBUTES = ("display", "displaystyle", "mathvariant", "stretchy", "accent", "linethickness", "columnalign")


def prose(text: str, pictures: Mapping[str, str] | None = None) -> Markup:
    """Render the course's own Markdown."""
    return Markup(_PROSE.render(text, {"pictures": pictures or {}}))


def words(text: str, pictures: Mapping[str, str] | None = None) -> Markup:
    """Render a user's text as it was typed, apart from its formulas, its code and its pasted pictures."""
    return Markup(_WORDS.renderInline(text, {"pictures": pictures or {}}))


def _formula(renderer: Any, tokens: list[Any], index: int, options: Any, env: Any) -> str:
    token = tokens[index]
    as_typed = f"<code>{html.escape(token.markup + token.content + token.markup)}</code>"
    # A macro can expand without limit.
    if len(token.content) > LONGEST_FORMULA or re.search(r"\\(def|let|(re)?new|Declare)", token.content):
        return as_typed
    try:
        return _mathml(convert_to_element(token.content, display="inline" if token.markup == "$" else "block"))
    except Exception:  # latex2mathml has a separate exception for each way in which a formula can be wrong.
        return as_typed


def _mathml(element: Element) -> str:
    """Return the element as HTML. latex2mathml's own output would pass on a link, or a tag inside `\\text`."""
    tag = element.tag if _MATHML_TAGS.fullmatch(element.tag) else "mrow"
    kept = {name: value for name, value in element.attrib.items() if name in _LAYOUT_ATTRIBUTES}
    if element.tag == "mspace":
        kept["width"] = "0.3em"
    attributes = "".join(f' {name}="{html.escape(value)}"' for name, value in kept.items())
    text = html.escape(html.unescape(element.text or ""))
    return f"<{tag}{attributes}>{text}{''.join(map(_mathml, element))}</{tag}>"


def _picture(renderer: Any, tokens: list[Any], index: int, options: Any, env: Any) -> str:
    """Show a picture that is pasted into the notebook. A picture from anywhere else is only named."""
    token = tokens[index]
    address = token.attrs["src"]
    if data := env["pictures"].get(address.removeprefix("attachment:")):
        return f'<img src="{html.escape(data)}" alt="{html.escape(token.content)}">'
    return html.escape(f"[a picture that is not shown here: {token.content or address[:80]}]")


def _with_formulas_and_pictures(parser: MarkdownIt) -> MarkdownIt:
    # Without allow_digits, the dollars in "from $2 to $3" stay dollars.
    parser.use(dollarmath_plugin, allow_labels=False, allow_digits=False, double_inline=True)
    for rule in ("math_inline", "math_inline_double", "math_block"):
        parser.add_render_rule(rule, _formula)
    parser.add_render_rule("image", _picture)
    return parser


_PROSE = _with_formulas_and_pictures(MarkdownIt("commonmark", {"html": False}).enable("table"))
_WORDS = _with_formulas_and_pictures(MarkdownIt("zero").enable(["backticks", "image"]))
