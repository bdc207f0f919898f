"""All the plugins of one run, and how their hooks are called."""

from collections.abc import Iterable, Mapping
from typing import Any

import pluggy

from fkat_core import hookspecs
from fkat_core._plugins.guard import Complaints, Plugin, disable
from fkat_core._plugins.listeners import Listener, Listeners
from fkat_core._plugins.loading import Loaded

_SUMMARY_HOOKS = frozenset(["explain_crash", "summary_time", "summary_parts", "summary_sections"])


class Plugins:
    """Instantiates the plugins, and registers them with pluggy.

    `offered` are the arguments that every call passes, which is how plugins get `run`.
    """

    def __init__(self, loaded: Iterable[Loaded], complaints: Complaints, offered: Mapping[str, object]) -> None:
        self._complaints = complaints
        self._offered = offered
        self._manager = pluggy.PluginManager("fkat")
        self._manager.add_hookspecs(hookspecs)
        self.hook = self._manager.hook

        # The events of the step path.
        run = offered.get("run")
        self.on_phase = Listeners(run)
        self.on_update = Listeners(run)
        self.on_batch = Listeners(run)
        self.on_step = Listeners(run)
        self.on_framework_log = Listeners(run)

        self._plugins: list[Plugin] = []
        for configured in loaded:
            self._instantiate(configured)
        # pluggy calls the last one registered first, and we want the order in which they are given.
        for plugin in reversed(self._plugins):
            self._register(plugin)

    def _instantiate(self, loaded: Loaded) -> None:
        try:
            plugin = Plugin(loaded, self._complaints, self._offered)
            own_specs = plugin.call("add_hookspecs")
            if own_specs:
                self._manager.add_hookspecs(own_specs)
        except (Exception, SystemExit) as error:
            disable(self._complaints, loaded.name, error, "while being set up")
        else:
            self._plugins.append(plugin)

    def _register(self, plugin: Plugin) -> None:
        try:
            self._manager.register(plugin.guarded_hooks(self.hook), plugin.name)
        except ValueError as error:
            plugin.active = False
            disable(self._complaints, plugin.name, error, "while being set up")

    def active(self) -> list[Plugin]:
        """The plugins that were selected and are still at work. The built-in ones are left out."""
        return [plugin for plugin in self._plugins if plugin.active and not plugin.loaded.is_built_in]

    def sinks(self) -> list[Plugin]:
        return [plugin for plugin in self.active() if plugin.is_sink and plugin.has_destination]

    def dormant(self) -> list[Plugin]:
        return [plugin for plugin in self._plugins if plugin.is_dormant]

    def by_kind(self) -> dict[str, list[str]]:
        """The names of the active plugins, and of the sinks, readers and judges among them, for later processes."""
        active = self.active()
        return {
            "active": [plugin.name for plugin in active],
            "sinks": [plugin.name for plugin in self.sinks()],
            "readers": [plugin.name for plugin in active if plugin.loaded.hooks & _SUMMARY_HOOKS],
            "judges": [plugin.name for plugin in active if plugin.implements("judge")],
        }

    def call(self, hook: str, **arguments: object) -> Any:
        return getattr(self.hook, hook)(**self._offered, **arguments)

    def start(self) -> None:
        self.call("on_start")
        for hook in ("on_update", "on_batch", "on_step", "on_framework_log"):
            listeners: Listeners = getattr(self, hook)
            listeners.all = (*self._implementations_of(hook), *listeners.all)

    def _implementations_of(self, hook: str) -> list[Listener]:
        """A listener for each active plugin that implements the hook, in the order in which pluggy would call them."""
        caller = getattr(self.hook, hook)
        by_name = {plugin.name: plugin for plugin in self._plugins}
        listeners = []
        for implementation in reversed(caller.get_hookimpls()):
            plugin = by_name[implementation.plugin_name]
            if plugin.active:
                function, pick = plugin.bound(hook, caller.spec.argnames)
                listeners.append(Listener(plugin, hook, function, pick))
        return listeners
