"""Holds the groups of samples that have yet to be sent, and runs the process that sends them."""

from collections.abc import Iterable

from fkat_core import Rejected, Run, Worker, printable, redact
from fkat_prometheus._options import Options
from fkat_prometheus._series import Group


class Outbox:
    """Collects groups, of which a newer replaces an older, and hands them to a helper process to send."""

    def __init__(self, run: Run, options: Options) -> None:
        self._run = run
        self._options = options
        self._waiting: dict[str, Group] = {}
        # Importing prometheus_client fixes its multiprocess mode, which the job may not have chosen yet.
        self._worker = Worker("fkat_prometheus._worker", [], {})

    def put(self, groups: Iterable[Group]) -> None:
        self._waiting |= {str(group.labels): group for group in groups}

    def send(self) -> None:
        """Send the waiting groups. After a failure that may pass, all are sent again next time, which does no harm."""
        if not self._waiting:
            return
        run = self._run
        options = self._options
        run_label = {"run": printable(run.id)}
        groups = [(run_label | labels, samples) for labels, samples in self._waiting.values()]
        labels = {name: printable(redact(str(value))) for name, value in options.labels.items()}
        textfile = str(options.textfile) if options.textfile else None
        job = printable(options.job)
        # The URL goes through the pipe, as anyone can read a command line.
        refusal = self._worker.call("send", groups, labels, textfile, options.url, job)
        if refusal and run.reopened:
            raise RuntimeError(refusal)  # or `fkat sync` would call it up to date
        self._waiting.clear()
        if run.rank or run.reopened:
            self.close()  # they have little to say, and a node has many ranks
        if refusal:
            raise Rejected(refusal)

    def close(self) -> None:
        self._worker.kill()
