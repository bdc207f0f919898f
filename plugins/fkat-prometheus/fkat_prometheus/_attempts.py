"""Finds the processes that have had this rank before and after a restart."""

from fkat_core import Process, Run


class Attempts:
    """This process's `own` record, and those of the `earlier` processes that had its rank."""

    def __init__(self, run: Run) -> None:
        self.own = Process(run.process_folder)
        # Not through RunFolder, which would have every rank read every other's files.
        folders = run.folder.glob(f"ranks/{run.rank}/[!.]*")
        found = [Process(folder) for folder in folders if folder.is_dir()]
        found.sort(key=lambda process: process.opened)
        self.earlier = [process for process in found if process.opened < self.own.opened]
        self.is_superseded = any(process.opened > self.own.opened for process in found)

    def step_reached_before(self) -> int:
        last_steps = (process.last_step for process in reversed(self.earlier))
        return next(filter(None, last_steps), 0)
