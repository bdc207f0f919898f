"""Makes the job's own text inert in a chat service."""

import html
import re
from collections.abc import Mapping

from fkat_core import printable, redact

_BREAK = "\u200b"  # a space of no width
_MENTION_OR_LINK = re.compile(r"(?<=@)(?=\S)|(?<=:)(?=//)|(?<=\bwww)(?=\.)|(?<=\w)(?=\.(?:com|net|org|io)\b)", re.I)


def inert(text: object, limit: int) -> str:
    """One line of at most `limit` characters, to be put between backticks, where no other markup counts."""
    text = printable(redact(str(text)[:20_000]))
    line = " ".join(text.split()).replace("`", "'")
    line = html.escape(_MENTION_OR_LINK.sub(_BREAK, line), quote=False)
    if len(line) <= limit:
        return line
    # The end is kept too, as that is where a DataLoader worker's error has its own message.
    head = line[: limit * 2 // 3]
    tail = line[5 - limit // 3 :]
    # Neither keeps a part of an entity such as &amp;.
    head = re.sub("&[a-z]*$", "", head)
    tail = re.sub("^[a-z]{0,3};", "", tail)
    return f"{head} ... {tail}"


def compose(run_id: str, headline: str, rows: Mapping[str, object]) -> str:
    """A message's text: the headline, and the rows in a code block, within Discord's 2,000 characters.

    Only the `headline` is trusted. The rest is redacted and escaped.
    """
    first_line = f"Run `{inert(run_id, 100)}`{headline}"
    lines = []
    for label, text in rows.items():
        if text:
            limit = 400 if label in ("cause", "what") else 240
            lines.append(f"{label:<7}{inert(text, limit)}")
    if not lines:
        return first_line
    return "\n".join([first_line, "```", *lines, "```"])


def without_entities(text: str) -> str:
    """Unescape a composed text, for a service that would show `&lt;` as it is. A `<` still opens no mention or link."""
    return html.unescape(text).replace("<", f"<{_BREAK}")


def plain_parts(text: str) -> tuple[str, list[str]]:
    """The headline and the rows of a composed text, for a service that takes no markup."""
    headline, *rows = without_entities(text).split("\n")
    return headline.replace("`", ""), [row for row in rows if row != "```"]
