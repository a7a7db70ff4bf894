"""HTML and SVG elements. Whatever is not `Markup` already is escaped, so a name from a file stays text."""

import html
from collections.abc import Iterable


class Markup(str):
    """Text that is safe to put in a page as it is."""


def escaped(content: object) -> Markup:
    if isinstance(content, Markup):
        return content
    # Control codes and lone surrogates are not allowed in XML, and a direction override could disguise a name.
    return Markup(html.escape("".join(each if each.isprintable() else ascii(each)[1:-1] for each in str(content))))


def joined(parts: Iterable[object]) -> Markup:
    return Markup("".join(map(escaped, parts)))


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """`text_anchor` becomes `text-anchor`, and `class_` becomes `class`."""
    shown = {key: f"{value:.1f}" if isinstance(value, float) else value for key, value in attributes.items()}
    settings = "".join(f' {key.rstrip("_").replace("_", "-")}="{escaped(value)}"' for key, value in shown.items())
    return Markup(f"<{name}{settings}>{joined(children)}</{name}>")
