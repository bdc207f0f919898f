"""Learns a rank's usual order of collectives, so that a call that departs from it can be recognised."""

from collections import defaultdict

from fkat_crash._collectives.snapshot import Call, Signature

_Key = tuple[str, Signature]  # with the group's name
_FEWEST_CALLS = 3  # before which a rank has no routine


class Routine:
    """Learns which call follows which on one rank. It is given that rank's calls in their order."""

    def __init__(self) -> None:
        self._followers: dict[_Key | None, set[_Key]] = defaultdict(set)
        self._operations: set[str] = set()
        self._last: _Key | None = None

    def place(self, group: str, call: Call) -> Call:
        """Learn the next call, and return it with the fields that say how it departs from the usual order."""
        key = group, call.signature
        usual = self._followers[self._last]
        if call.order >= _FEWEST_CALLS and key not in usual:
            call = call._replace(is_new=True, is_first=call.operation not in self._operations)
            if len(usual) == 1:
                (expected,) = usual
                _, signature = expected
                skips = self._followers[expected] == {key}
                call = call._replace(usual=signature.operation, skips=skips)
        usual.add(key)
        self._operations.add(call.operation)
        self._last = key
        return call
