"""Runs the user's command. The message goes to its standard input, and never near its shell."""

import contextlib
import os
import signal
import subprocess

from fkat_core import Rejected


def run(command: str, timeout: float, body: bytes) -> None:
    # Through a variable, as the command may hold a URL, and `ps` shows a shell's arguments to every user.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("_FKAT_")}
    process = subprocess.Popen(
        ["/bin/sh", "-c", 'eval "$_FKAT_SCRIPT"'],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        env=environment | {"_FKAT_SCRIPT": command},
        start_new_session=True,  # launchers signal the rank's whole process group
    )
    try:
        process.communicate(body, timeout)
    except subprocess.TimeoutExpired:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        raise Rejected(f"the command took over {timeout:g} s, and was killed. See FKAT_NOTIFY_TIMEOUT.") from None
    if process.returncode == os.EX_TEMPFAIL:
        raise OSError(f"the command exited with {os.EX_TEMPFAIL}, to be tried again")
    if process.returncode:  # it may have sent the message even so
        hint = ", as a program was not found" if process.returncode == 127 else ""
        raise Rejected(f"the command exited with {process.returncode}{hint}.")
