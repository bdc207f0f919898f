"""Starts a profiler of its own in the default window, and checks what that has seen once the window has closed."""

import cProfile
import ctypes
import pstats
import sys

import viztracer

import fkat_core


def work():
    pass


def cprofile():
    with cProfile.Profile() as profile:
        ctypes.CFUNCTYPE(None)(work)()  # at which memray takes back the profile hook
        yield
        work()
    assert pstats.Stats(profile).get_stats_profile().func_profiles["work"].ncalls == "2"


def setprofile():
    calls = []
    sys.setprofile(lambda frame, event, _: calls.append((frame.f_code.co_name, event)))
    work()
    yield
    work()
    sys.setprofile(None)
    assert calls.count(("work", "call")) == 2


def monitoring():
    tools = sys.monitoring
    calls = []
    assert tools.get_tool(tools.PROFILER_ID) is None
    tools.use_tool_id(tools.PROFILER_ID, "mine")
    assert tools.get_events(tools.PROFILER_ID) == 0
    earlier = tools.register_callback(tools.PROFILER_ID, tools.events.PY_START, lambda code, _: calls.append(code))
    assert earlier is None
    tools.set_events(tools.PROFILER_ID, tools.events.PY_START)
    work()
    yield
    work()
    assert tools.get_tool(tools.PROFILER_ID) == "mine"
    assert calls.count(work.__code__) == 2


def own_viztracer():
    tracer = viztracer.VizTracer(tracer_entries=100_000, verbose=0)
    tracer.start()
    work()
    yield
    work()
    assert viztracer.get_tracer() is tracer
    tracer.stop()
    tracer.parse()
    assert sum(event["name"].startswith("work (") for event in tracer.data["traceEvents"]) == 2


profiling = globals()[sys.argv[1]]()
with fkat_core.Run() as run:
    for step in run.steps(range(1, 6)):
        if step == 2:
            assert any(run.process_folder.rglob(".window.json")), "no window is open"
            next(profiling)
        if step == 5:
            assert next(profiling, "done") == "done"
