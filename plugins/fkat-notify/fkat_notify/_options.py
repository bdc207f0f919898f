"""The options, and how the two that are secret reach the watcher without touching the run folder."""

import os
import shlex
import urllib.parse
from typing import Annotated, Literal

import attrs

from fkat_core import Seconds, option
from fkat_core.toolkit import declare_secret, set_helper_variable

Choice = Literal["crash", "hang", "recovered", "finding", "stopped", "finished"]
Event = Literal[Choice, "withdrawn"]
"""What a message can be about. Whoever asks for findings gets their withdrawals too."""

_URL = "_FKAT_NOTIFY_URL"
_COMMAND = "_FKAT_NOTIFY_COMMAND"


@attrs.frozen
class Secret:
    """A value that prints as `***`, the core's mark for a hidden value, so that it is neither shown nor recorded."""

    value: str = attrs.field(repr=False)

    def __str__(self) -> str:
        return "***"


def _url(value: object) -> Secret:
    url = str(value)
    declare_secret(url)  # first, or the core's error about a wrong one would quote it
    try:
        parts = urllib.parse.urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_valid = False
    if not (is_valid and url.isascii() and url.isprintable() and " " not in url):
        raise ValueError("expected an http or https URL, in ASCII with no spaces. For another service, set a command")
    return Secret(url)


def _command(value: object) -> Secret:
    command = shlex.join(map(str, value)) if isinstance(value, list | tuple) else value
    declare_secret(str(command))
    if not isinstance(command, str) or not command or "\0" in command:
        raise ValueError("expected a shell command, or a list of a program and its arguments")
    return Secret(command)


@attrs.frozen
class Options:
    """The plugin's settings."""

    url: Annotated[Secret, _url] | None = option(
        None,
        "A webhook, such as Slack's, that gets a POST of JSON",
    )
    command: Annotated[Secret, _command] | None = option(
        None,
        "A shell command that gets the JSON on standard input",
    )
    events: tuple[Choice, ...] = option(
        ("crash", "hang", "recovered"), "Any of crash, hang, recovered, finding, stopped and finished"
    )
    timeout: Seconds = option(10.0, "How long the webhook or the command may take", minimum=0.1)
    settle: Seconds = option(
        1.5,
        "How long the ranks get to report before one is blamed",
        minimum=0.1,
    )


@attrs.frozen(repr=False)
class Destination:
    """Where messages go. Both parts are secret, so it has no repr."""

    url: str | None
    command: str | None

    @classmethod
    def of(cls, options: Options) -> "Destination":
        url = options.url.value if options.url else None
        command = options.command.value if options.command else None
        return cls(url, command)

    @classmethod
    def inherited(cls) -> "Destination":
        return cls(os.environ.get(_URL) or None, os.environ.get(_COMMAND) or None)

    def __bool__(self) -> bool:
        return bool(self.url or self.command)

    def hand_down(self) -> None:
        """Pass the URL and the command to the watcher that is about to start, through its environment."""
        set_helper_variable(_URL, self.url or "")
        set_helper_variable(_COMMAND, self.command or "")
