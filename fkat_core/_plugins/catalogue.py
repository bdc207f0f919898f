"""What plugins say of their kinds of finding."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from fkat_core._events import Explanation
from fkat_core._plugins import discovery
from fkat_core._plugins.guard import Plugin, ShownComplaints
from fkat_core._plugins.loading import import_plugins
from fkat_core._plugins.manager import Plugins
from fkat_core._plugins.settings import load_settings
from fkat_core._text.ignoring import kind_of
from fkat_core._text.messages import nearest, quote

_ALIKE = 0.85  # this similar is a typo, and not a kind from the script itself or from a plugin that is off

Catalogue = dict[str, dict[str, Explanation]]
"""By kind, and then by plugin, as several may find one kind."""


def load_catalogue() -> Catalogue:
    """The explanations of all installed plugins, on or off. A plugin that cannot be imported is left out."""
    candidates = [found for found in load_settings().known.values() if found.group != discovery.BRIDGES]
    loaded = [plugin for plugin in import_plugins(candidates, {}).loaded if "explain_kinds" in plugin.hooks]
    return catalogue_of(Plugins(loaded, ShownComplaints(), {}))


def catalogue_of(plugins: Plugins) -> Catalogue:
    catalogue: Catalogue = defaultdict(dict)
    for plugin in plugins.active():
        plugin.guard("explain_kinds", _add, plugin, catalogue)
    return {kind: dict(sorted(catalogue[kind].items())) for kind in sorted(catalogue)}


def misspellings(rules: Iterable[str], catalogue: Catalogue) -> Iterator[str]:
    """A warning for each rule of the setting `ignore` whose kind is nearly a known one."""
    for kind in map(kind_of, rules):
        meant = nearest(kind, catalogue, _ALIKE)
        if meant and kind not in catalogue:
            yield f'the setting ignore names {quote(kind)}, which no plugin finds. Did you mean "{meant}"?'


def _add(plugin: Plugin, catalogue: Catalogue) -> None:
    for explanation in plugin.call("explain_kinds") or ():
        catalogue[explanation.kind][plugin.name] = explanation
