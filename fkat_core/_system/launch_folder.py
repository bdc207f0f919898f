"""The folder in which the job was launched. Settings and the run folder are found from it, wherever the job goes."""

import os
import sys
from pathlib import Path

LAUNCH_FOLDER = "_FKAT_LAUNCH_FOLDER"
"""Set by `fkat run`, and by a run for the processes that its job starts."""


def launch_folder() -> Path:
    """The folder in which the job was launched, wherever it has gone since."""
    told = os.environ.get(LAUNCH_FOLDER, "")
    return Path(told) if os.path.isdir(told) else _EARLIEST_KNOWN  # another node may not have that folder


def _earliest_known_folder() -> Path:
    """The working directory in which Python started if that can be told, or else the current one.

    Python joins a script's relative name to that directory in `__file__`, and the script may have left it by now.
    """
    script = getattr(sys.modules.get("__main__"), "__file__", None) or ""
    for word in sys.orig_argv[1:]:
        if script.endswith(os.sep + word) and sys.argv[:1] == [word]:
            return Path(script.removesuffix(word))
    try:
        return Path.cwd()
    except FileNotFoundError:  # it has been deleted
        return Path(os.environ.get("PWD", os.sep))


_EARLIEST_KNOWN = _earliest_known_folder()
