"""Copies Dynamo's records into the run folder, each with its step and the text of its lines."""

import bisect
import re

from fkat_compile import _record
from fkat_compile._record import Break, Compiled, Line
from fkat_core import Frame, Run, user_frame
from fkat_torch.compilations import Compilation, GraphBreak, Reader

_MOST_COMPILATIONS = 1024
_MOST_BREAKS = 128
_DEEPEST_STACK = 16
_LONGEST_REASON = 300
_COMPARED_TEXT = re.compile(r"""(?<=== ).*['"].*""")

# There is one for the process, so that a second run does not answer for what the first has compiled.
_reader = Reader()


class Recorder:
    """Adds what Dynamo has compiled, and where its graphs broke, to the plugin's evidence."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._evidence = run.evidence()
        self._seconds = 0.0
        self._known_breaks: set[GraphBreak] = set()

    def record(self) -> bool:
        """Save what Dynamo has done since the last call, and return whether there was anything."""
        compilations, breaks = _reader.read()
        for graph_break in breaks:
            self._add_break(graph_break)
        if compilations:
            self._add_compilations(compilations)
        return bool(compilations or breaks)

    def _add_compilations(self, compilations: list[Compilation]) -> None:
        self._seconds += sum(compilation.seconds for compilation in compilations)
        self._evidence.put(_record.SECONDS, self._seconds)
        in_progress = self._run.activity()
        steps = self._run.step_feed().table()
        ends = steps.column("time")
        for compilation in compilations:
            if compilation.function is None:
                continue
            index = bisect.bisect_left(ends, compilation.began)
            is_in_ended_step = index < len(ends)
            guard_frame = user_frame(compilation.guard_stack)
            guard = _COMPARED_TEXT.sub("...", compilation.guard)  # such text is the job's data
            compiled = Compiled(
                code=compilation.code,
                start=_line(compilation.function),
                follows_break=compilation.follows_break,
                operations=compilation.operations,
                seconds=compilation.seconds,
                earlier=compilation.earlier,
                guard=guard[:_LONGEST_REASON],
                guard_line=_line(guard_frame) if guard_frame else None,
                is_over_limit=compilation.is_over_limit,
                is_fatal=compilation.is_fatal,
                stage=steps[index].stage if is_in_ended_step else in_progress.stage,
                step=steps[index].number if is_in_ended_step else in_progress.step,
                trial=self._run.trials.number,
            )
            fields = compiled._asdict()
            self._evidence.append(_record.COMPILATIONS, fields, limit=_MOST_COMPILATIONS)

    def _add_break(self, graph_break: GraphBreak) -> None:
        if not graph_break.stack or graph_break in self._known_breaks:
            return
        if len(self._known_breaks) >= _MOST_BREAKS:
            return
        self._known_breaks.add(graph_break)
        stack = [_line(frame) for frame in graph_break.stack[-_DEEPEST_STACK:]]
        kept = Break(graph_break.reason[:_LONGEST_REASON], stack, graph_break.skips_function)
        self._evidence.append(_record.BREAKS, kept._asdict(), limit=_MOST_BREAKS)


def _line(frame: Frame) -> Line:
    file = frame.location.rpartition(":")[0]
    is_users = user_frame([frame]) is not None
    return Line(file, frame.line, frame.function, frame.source, is_users)
