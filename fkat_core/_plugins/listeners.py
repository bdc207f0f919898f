"""Calls plugins on the step path, in pluggy's order and at a fifth of its cost."""

import math
import operator
from collections.abc import Callable
from typing import Any

import attrs

from fkat_core._plugins.guard import Plugin, caller_of, calling


@attrs.define(eq=False)
class Listener:
    """One plugin's function for an event."""

    plugin: Plugin
    where: str
    """The name of the hook or service, for the message if `function` raises."""
    function: Callable[..., Any]
    pick: Callable[[Any], Any]
    """Selects its arguments from all of the event's."""
    may_rest: bool = False
    """Whether `function` may return a number of seconds, for which it is then not called."""
    due: float = -math.inf


class Listeners:
    """The listeners of one event. `all` is replaced and never changed, so any of them may leave during a call."""

    def __init__(self, run: object) -> None:
        self.all: tuple[Listener, ...] = ()
        self._run = run

    def add(
        self, service: str, function: Callable[..., Any], arguments: int, may_rest: bool = False
    ) -> Callable[[], None]:
        """Add a listener for the plugin whose code is running, and return a function that removes it.

        `function` gets the first `arguments` of the event's arguments, not counting `run`.
        """
        pick = operator.itemgetter(slice(1, 1 + arguments))
        added = Listener(caller_of(service), f"run.{service}", function, pick, may_rest)
        self.all += (added,)

        def remove() -> None:
            self.all = tuple(listener for listener in self.all if listener is not added)

        return remove

    def call(self, now: float, *given: object) -> None:
        arguments = (self._run, *given)
        for listener in self.all:
            plugin = listener.plugin
            if now < listener.due or not plugin.active:
                continue
            token = calling.set(plugin)
            try:
                rest = listener.function(*listener.pick(arguments))
                if listener.may_rest and rest:
                    listener.due = now + rest
            except (Exception, SystemExit) as error:
                plugin.handle(listener.where, error)
            finally:
                calling.reset(token)
