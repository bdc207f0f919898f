"""Gives a message the shape that the chat service behind a webhook takes.

A service is known by its URL's path, which stays the same across its regions, its new hosts and a relay.
"""

import json
import re
import urllib.parse
from collections.abc import Callable
from typing import Any

from fkat_notify._markup import plain_parts, without_entities

Json = dict[str, Any]


def _for_google_chat(message: Json) -> Json:
    """Only the text, as Google Chat refuses any key that it does not know."""
    return {"text": without_entities(message["text"])}


def _for_discord(message: Json) -> Json:
    text = without_entities(message["text"])
    return message | {"content": text, "allowed_mentions": {"parse": []}}


def _for_teams(message: Json) -> Json:
    """The message with a card added, as a Teams workflow accepts anything but posts only a card.

    Our own keys stay, as other workflows have such URLs too, and read them.
    """
    headline, rows = plain_parts(message["text"])
    body = [_paragraph(headline, weight="Bolder")]
    body += [_paragraph(row, fontType="Monospace") for row in rows]
    card = {
        "$schema": "http://adaptivecards.io/schemas/adaptive-card.json",
        "type": "AdaptiveCard",
        "version": "1.2",
        "body": body,
    }
    attachment = {
        "contentType": "application/vnd.microsoft.card.adaptive",
        "contentUrl": None,
        "content": card,
    }
    return message | {"type": "message", "attachments": [attachment]}


def _paragraph(text: str, **style: str) -> Json:
    """One line of a Teams card. It is a TextRun, as a TextBlock would read the text as Markdown."""
    inline = {"type": "TextRun", "text": text, **style}
    return {"type": "RichTextBlock", "spacing": "Small", "inlines": [inline]}


_SHAPES: dict[str, Callable[[Json], Json]] = {
    r"/v1/spaces/[^/]+/messages": _for_google_chat,
    r"/api(/v\d+)?/webhooks/\d+/[^/]+": _for_discord,
    r"/workflows/[^/]+/triggers/[^/]+/paths/invoke": _for_teams,
}


def shaped_for(url: str, body: bytes) -> bytes:
    """The request's body for the service at this URL. Slack, Mattermost and others get the documented JSON as it is."""
    path = urllib.parse.urlsplit(url).path
    for ending, shape in _SHAPES.items():
        if re.search(f"{ending}/?$", path):
            return json.dumps(shape(json.loads(body))).encode()
    return body
