"""How a bridge finds the script's run, or starts one."""

import functools
import os
from collections.abc import Mapping
from typing import Any

from fkat_core._bridge import Bridge
from fkat_core._cluster import ranks
from fkat_core._cluster.ranks import Place
from fkat_core._plugins.guard import disable
from fkat_core._plugins.settings import Settings, load_settings
from fkat_core._runtime.lifetime import Lifetime, innermost
from fkat_core._runtime.run import Run
from fkat_core._system import cells
from fkat_core._system.processes import LAUNCH_ID
from fkat_core._system.signals import reraise_if_from_handler
from fkat_core._text.messages import describe, say


class _ImplicitRun(Run):
    """A run that a bridge starts. It needs no `with` block: it starts at once, and ends at exit."""

    def __init__(self, bridge: Bridge, settings: Mapping[str, Any], place: Place, proposed_id: str) -> None:
        super().__init__(**settings)
        self._lifetime.is_implicit = True
        self._lifetime.start(place, proposed_id, bridge)


def current_run() -> Run | None:
    """The run that is open in this process, if there is one."""
    current = innermost()
    return current.run if current else None


def opted_in() -> bool:
    """Whether bridges should attach by themselves: under `fkat run`, `%load_ext fkat_core` or FKAT_PLUGINS."""
    is_launched = LAUNCH_ID in os.environ or cells.recorded_since is not None
    return is_launched or bool(os.environ.get("FKAT_PLUGINS", "").strip())


def bridge_failed(name: str, error: Exception) -> None:
    """Warn that a bridge has stopped recording because its own code raised `error`.

    The error is not raised again, unless it came from one of the job's signal handlers.
    """
    reraise_if_from_handler(error)
    current = innermost()
    if current:
        disable(current.session.writer, name, error, "in the bridge")
    else:
        say(f"{name}: disabled after an error in the bridge: {describe(error)}")


@functools.cache
def script_id() -> str:
    """The id that this script proposes for its run. A bridge carries it into processes that it spawns."""
    return ranks.fresh_run_id()


def script_run(
    bridge: Bridge,
    settings: Mapping[str, Any] | None = None,
    place: Place | None = None,
    proposed_id: str | None = None,
) -> Run:
    """For bridges: the script's run with this bridge attached. It starts if need be, and ends at exit."""
    current: Lifetime[Run] | None = innermost()
    place = place or ranks.locate()
    if current is None:
        return _ImplicitRun(bridge, settings or {}, place, proposed_id or script_id())
    if current.is_implicit:
        wanted = load_settings(settings)
        if _has_outgrown(current, wanted, place):
            return _replace(current, wanted, bridge, settings or {}, place)
    else:
        current.join_peers(place, bridge)
    current.run.driver.attach(bridge)
    return current.run


def _has_outgrown(current: Lifetime[Run], wanted: Settings, place: Place) -> bool:
    """Whether the script now has more ranks or other settings than its run began with."""
    settings = current.session.settings
    has_other_settings = (wanted.core, wanted.given) != (settings.core, settings.given)
    return has_other_settings or place.world_size > current.run.world_size


def _replace(
    current: Lifetime[Run], wanted: Settings, bridge: Bridge, arguments: Mapping[str, Any], place: Place
) -> Run:
    """End the run and start another. If both use the same folder, the new one counts on from the old one's step."""
    before = current.session.settings.core
    is_same_folder = (wanted.core.dir, wanted.core.run_id) == (before.dir, before.run_id)
    step = current.run.step
    current.give_way()

    proposed_id = current.job_id if before.run_id is None else script_id()
    run = _ImplicitRun(bridge, arguments, place, proposed_id)
    if is_same_folder and step:
        run.driver.resume(step)
    return run
