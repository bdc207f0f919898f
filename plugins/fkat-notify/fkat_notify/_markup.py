"""Makes the job's own text inert in a chat service."""

import html
import re

from fkat_core import printable, redact

_BREAK = "\u200b"  # a space of no width
_MENTION_OR_LINK = re.compile(r"(?<=@)(?=\S)|(?<=:)(?=//)|(?<=\bwww)(?=\.)|(?<=\w)(?=\.(?:com|net|org|io)\b)", re.I)


def inert(text: object, limit: int) -> str:
    """One line of at most `limit` characters, to be put between backticks, where no other markup counts."""
    line = " ".join(printable(redact(str(text)[:20_000])).split()).replace("`", "'")
    line = html.escape(_MENTION_OR_LINK.sub(_BREAK, line), quote=False)
    if len(line) <= limit:
        return line
    # The end is kept too, as that is where a DataLoader worker's error has its own message.
    head, tail = line[: limit * 2 // 3], line[5 - limit // 3 :]
    return f"{re.sub('&[a-z]*$', '', head)} ... {re.sub('^[a-z]{0,3};', '', tail)}"


def compose(run_id: str, headline: str, rows: dict[str, object]) -> str:
    """Only the `headline` is trusted. The whole stays within Discord's 2,000 characters."""
    lines = [
        f"{label:<7}{inert(text, 400 if label in ('cause', 'what') else 240)}" for label, text in rows.items() if text
    ]
    return "\n".join([f"Run `{inert(run_id, 100)}`{headline}", *(["```", *lines, "```"] if lines else [])])


def without_entities(text: str) -> str:
    """A composed text, for a service that would show `&lt;` as it is. A `<` still opens no mention and no link."""
    return html.unescape(text).replace("<", f"<{_BREAK}")


def plain_parts(text: str) -> tuple[str, list[str]]:
    """The headline and the rows of a composed text, for a service that takes no markup."""
    headline, *rows = without_entities(text).split("\n")
    return headline.replace("`", ""), [row for row in rows if row != "```"]
