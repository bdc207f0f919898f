"""Python stacks: reading faulthandler's dumps, and finding the user's own line in them."""

import functools
import gc
import linecache
import operator
import os
import re
import sys
import sysconfig
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, takewhile
from types import FrameType
from typing import Any, NamedTuple

from fkat_core._system import cells
from fkat_core._system.threads import own_threads
from fkat_core._text.secrets import redact

_FRAME = re.compile(r'^ *File "(.*)", line (\d+|\?\?\?),? in (.*)$', re.MULTILINE)
_THREAD = re.compile(r"^(Current thread|Thread) 0x([0-9a-f]+).*:$", re.MULTILINE)
_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))")
_INSTALLED = re.compile(r"[/\\](?:site|dist)-packages[/\\]([^/\\]+)")
_OURS = re.compile(r"[/\\](?:fkat_core|fkat-(\w+)[/\\]fkat_\1)[/\\]")
_INSTALLED_PLUGIN = re.compile(r"-packages[/\\]fkat_")
_STARTS_OF_PYTHONS_THREADS = ("<module>", "_run_module_as_main", "_bootstrap")
_FRAMEWORKS = re.compile(
    r"(fkat|torch|lightning|pytorch_lightning|transformers|accelerate|datasets|deepspeed|megatron"
    r"|numpy|pandas|PIL|scipy|tqdm|pluggy|_pytest|hydra|click|fsspec|typing_extensions"
    r"|IPython|ipykernel|traitlets|tornado)"
)
_place_of = operator.attrgetter("f_code.co_filename", "f_lineno", "f_code.co_name")


class Frame(NamedTuple):
    """One entry of a stack: a `line` in a `function` of a `file`."""

    file: str
    line: int
    function: str

    @property
    def location(self) -> str:
        """`train.py:41`, relative to the working directory if the file lies below it. In a notebook, `In[3]:6`."""
        cell = cells.name_of(self.file)
        if cell:
            return f"{cell}:{self.line}"
        try:
            relative = os.path.relpath(self.file)
        except OSError:
            relative = os.pardir
        return f"{self.file if relative.startswith(os.pardir) else relative}:{self.line}"

    @property
    def source(self) -> str:
        """The text of the line, if the file can be read."""
        return redact(linecache.getline(self.file, self.line).strip()[:2000])[:300]


def current_frames() -> dict[int, FrameType]:
    """The other threads' innermost frames, from which it is safe to walk outwards."""
    frames: dict[int, FrameType] = {}
    outer: list[FrameType] = []
    _all_at_once(
        map(frames.update, _calling(sys._current_frames)),
        map(outer.append, _callers_of(chain(frames.values(), outer))),
        _calling(outer.clear),
    )
    # Our own frame would make a cycle, which keeps the job's tensors alive.
    del frames[threading.get_ident()]
    return frames


def _copy_of_stack(thread: int) -> list[Frame]:
    """Another thread's stack, outermost first. It is empty if the thread has ended.

    The frames are found, copied and let go in one call, before the thread runs again. A frame that we still held would
    keep its function's tensors alive after it had returned.
    """
    frames: list[FrameType] = []
    places: list[tuple[str, int | None, str]] = []
    innermost = map(operator.methodcaller("get", thread), _calling(sys._current_frames))
    _all_at_once(
        map(frames.append, filter(None, innermost)),
        map(frames.append, _callers_of(frames)),  # the list grows as it is read, up to the outermost frame
        map(places.append, map(_place_of, frames)),
        _calling(frames.clear),
    )
    return [Frame(file, line or 0, function) for file, line, function in reversed(places)]


def _stacks_of_native_threads() -> Iterator[list[Frame]]:
    """The stacks of the other threads that `threading` did not start, such as autograd's."""
    threads: list[int] = []
    _all_at_once(map(threads.extend, _calling(sys._current_frames)))
    stand_in = threading._DummyThread  # noqa: SLF001  (what `current_thread` makes for a native thread)
    pythons = {thread.ident for thread in threading.enumerate() if not isinstance(thread, stand_in)}
    for thread in threads:
        if thread not in pythons and thread != threading.get_ident():
            yield _copy_of_stack(thread)


def _all_at_once(*steps: Iterable[object]) -> None:
    """Run lazy iterators to their ends in one call into C, during which no other thread runs."""
    if sys.version_info < (3, 12) and gc.isenabled():
        # Making a frame object may collect garbage, which lets the frame's thread run on. Python then hangs or crashes.
        steps = (_calling(gc.disable), *steps, _calling(gc.enable))
    deque(chain(*steps), maxlen=0)


def _calling(function: Callable[[], Any]) -> Iterator[Any]:
    """A step that calls the function once, when its turn comes."""
    return map(operator.call, [function])


def _callers_of(frames: Iterable[FrameType]) -> Iterator[FrameType]:
    return filter(None, map(operator.attrgetter("f_back"), frames))


def let_own_imports_end(patience: float = 20.0) -> None:
    """Before a fork, wait up to `patience` seconds until none of our threads is importing a module.

    A child that is forked during such an import would wait for ever to import that module too.
    """
    deadline = time.monotonic() + patience
    while _is_own_thread_importing() and time.monotonic() < deadline:
        time.sleep(0.01)


def _is_own_thread_importing() -> bool:
    others = (thread for thread in own_threads() if thread is not threading.current_thread())
    stacks = (_copy_of_stack(thread.ident or 0) for thread in others)
    return any(frame.function == "_find_and_load" for stack in stacks for frame in stack)


def frames_of(frame: FrameType | None) -> list[Frame]:
    """A live stack, outermost first."""
    frames = []
    while frame is not None:
        frames.append(Frame(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return frames[::-1]


def stack_of(thread: int) -> list[Frame]:
    """A thread's stack, outermost first. If it waits for a backward pass on a GPU, that of the pass comes last."""
    if thread == threading.get_ident():
        return frames_of(sys._getframe(1))
    return _with_backward_pass(_copy_of_stack(thread), _stacks_of_native_threads())


def _with_backward_pass(stack: list[Frame], others: Iterable[list[Frame]]) -> list[Frame]:
    """If the stack waits for a backward pass, append the stack of autograd's thread, found among `others`.

    Autograd starts a thread for each GPU. It has a stack only while it is in Python: in a hook, or compiling.
    """
    innermost = next((frame for frame in reversed(stack) if not is_ours(frame)), None)
    if innermost is None or innermost.function != "_engine_run_backward":
        return stack
    for other in others:
        if without_ours(other) and other[0].function not in _STARTS_OF_PYTHONS_THREADS:
            return stack + other
    return stack


def parse_stack(text: str) -> list[Frame]:
    """The frames in a traceback's text, in its order."""
    frames = []
    for file, line, function in _FRAME.findall(text):
        number = int(line) if line.isdecimal() else 0
        frames.append(Frame(file, number, function))
    return frames


def parse_dump(text: str, thread: int | None) -> list[Frame]:
    """One thread's stack from faulthandler's last dump, as `stack_of` gives it. None means the current thread."""
    dumped = _dumped_threads(text)
    if thread is None:
        wanted = next((found for found in dumped if found.is_current), None)
    else:
        wanted = next((found for found in dumped if found.ident == thread), None)
    if wanted is None:
        return []
    # Threads that were started later, as autograd's is, stand before it in the same dump.
    newer = takewhile(lambda other: other.ident != wanted.ident, dumped)
    return _with_backward_pass(wanted.stack, (other.stack for other in newer))


class _DumpedThread(NamedTuple):
    """One thread in a dump of faulthandler's. It `is_current` if it wrote the dump."""

    ident: int
    is_current: bool
    stack: list[Frame]


def _dumped_threads(text: str) -> Iterator[_DumpedThread]:
    """The threads in faulthandler's dumps, from the end of the text to its start."""
    end = len(text)
    for header in reversed(list(_THREAD.finditer(text))):
        title, ident = header.groups()
        innermost_first = parse_stack(_unescape(text[header.end() : end]))
        yield _DumpedThread(int(ident, 16), title == "Current thread", innermost_first[::-1])
        end = header.start()


def _unescape(text: str) -> str:
    """Restore the characters that faulthandler has escaped, as it writes only ASCII."""
    return _ESCAPE.sub(lambda escape: chr(int(escape[escape.lastindex or 0], 16)), text)


def format_stack(frames: Iterable[Frame]) -> str:
    """The frames as a traceback shows them."""
    entries = traceback.format_list([traceback.FrameSummary(*frame) for frame in frames])
    return redact(cells.with_names("".join(entries)))


def user_frame(frames: Sequence[Frame]) -> Frame | None:
    """The innermost frame of the user's own code, in a stack given outermost first.

    If all the code is installed, as with a training package, it is the innermost that is no framework's.
    """
    for wanted in ("own", "installed"):
        for frame in reversed(frames):
            if whose(frame.file) == wanted:
                return frame
    return None


def without_ours(frames: Iterable[Frame]) -> list[Frame]:
    """The stack as it would be without our wrappers."""
    return [frame for frame in frames if not is_ours(frame)]


def is_ours(frame: Frame) -> bool:
    """Whether the frame lies in fkat's core or in one of its plugins."""
    return bool(_OURS.search(frame.file) or _INSTALLED_PLUGIN.search(frame.file))


def installed_package(file: str) -> str:
    """The path of the package that an installed file is part of."""
    installed = _INSTALLED.search(file)
    return file[: installed.end()] if installed else file


@functools.cache  # sysconfig works out all of its paths on each call
def _folder_of_commands() -> str:
    return sysconfig.get_path("scripts")


@functools.lru_cache(maxsize=4096)
def whose(file: str) -> str:
    """Whose code a file is.

    `own` is the user's, `library` is Python's, fkat's or a framework's, and `installed` is any other package's.
    """
    installed = _INSTALLED.search(file)
    if installed:
        return "library" if _FRAMEWORKS.match(installed[1]) else "installed"
    generated = file.startswith("<") and not file.startswith(("<stdin", "<ipython"))
    is_launcher = os.path.dirname(file) == _folder_of_commands()
    if generated or is_launcher or "torchinductor_" in file or _OURS.search(file):
        return "library"
    return "library" if file.startswith(os.path.dirname(os.__file__) + os.sep) else "own"
