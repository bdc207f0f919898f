"""What holds for memray, torchprof and viztracer alike: no secret in their files, and the job runs as without them."""

import json
import re
import sys

import pytest

from harness.payloads import unpacked

PROFILERS = ("memray", "torchprof", "viztracer")
ALL = {"FKAT_PLUGINS": ",".join(PROFILERS)}
SECRETS = ("0nlyInArgv1234", "0nlyInEnv12345", "0nlyInSource12", "0nlyInHelper12")
LEAKY = f"""
    import os, sys, torch, viztracer, fkat_core, helper
    from torch.profiler import record_function
    kept = []
    def log_in(word):
        kept.append((bytearray(1_000_000), dict(api_key="{SECRETS[2]}"), "{SECRETS[0]}", "{SECRETS[1]}"))
        with record_function(f"fetch {{word}}"):
            torch.ones(3).sum()
        if tracer := viztracer.get_tracer():
            tracer.log_instant("command", args=[*sys.argv, f'"{{word}}"'])
        helper.keep()  # naïve
    with fkat_core.Run() as run:
        for step in run.steps(range(8)):
            log_in(sys.argv[1].partition("=")[2] + " " + os.environ["MY_TOKEN"])
"""
HELPER = f"""
    kept = []
    def keep():
        kept.append((bytearray(1_000_000), dict(token='{SECRETS[3]}'), "{SECRETS[0]}", "{SECRETS[1]}"))  # é
"""
ASCII = {"LC_ALL": "C", "PYTHONUTF8": 0, "PYTHONCOERCECLOCALE": 0}


def contents(folder):
    """Every file, hidden ones too, by its name without the rank and the stamp."""
    paths = [path for path in folder.rglob("*") if path.is_file()]
    found = {path: unpacked(path.read_bytes()) for path in paths}
    assert [(path, secret) for path in paths for secret in SECRETS if secret.encode() in found[path]] == []
    return {path.name.split(".", 2)[2]: data for path, data in found.items() if "artifacts" in path.parts}


@pytest.mark.parametrize("later", [False, True])
def test_no_file_holds_a_secret_and_every_report_is_made_in_an_ascii_locale(jobs, later):
    jobs.write(HELPER, "helper.py")
    settings = {"FKAT_VIZTRACER_FORMATS": "json,html,cvf", "FKAT_VIZTRACER_TRACER": "log_func_args=true"}
    settings |= {"FKAT_TORCHPROF_EXECUTION_TRACE": "on", "FKAT_TORCHPROF_RECORD_SHAPES": "on"}
    script = LEAKY
    settings["FKAT_REPORT_DEADLINE"] = 0 if later else 120
    if later:  # no report's process gets anywhere
        script = script.replace("    kept = []", "    kept = []\n    sys.executable = os.path.abspath('stuck')")
        jobs.write("#!/bin/sh\nexec sleep 100\n", "stuck").chmod(0o755)
    arguments = f"--hf-token={SECRETS[0]}", "--tokenizer=gpt2", "--name=é"
    jobs.run(script, *arguments, fresh=True, MY_TOKEN=SECRETS[1], **ALL, **ASCII, **settings)
    if later:
        assert contents(jobs.run_folder).keys() == {
            "capture.bin",
            "pt.trace.json",
            "execution_trace.json",
            "trace.json",
        }
        jobs.fkat("report", jobs.run_folder, **ASCII)
    found = contents(jobs.run_folder)
    assert [error for error in jobs.summary()["plugin_errors"] if "left for" not in error["message"]] == []
    for name in ("capture.bin", "flamegraph.html", "trace.json.gz"):
        assert b"--tokenizer=gpt2" in found[name], name
    for name in ("flamegraph.html", "allocations.json", "trace.json.gz", "trace.html", "trace.cvf"):
        assert b"api_key=" in found[name], name
        assert b"dict(token=" in found[name], name
    for name in ("pt.trace.json.gz", "execution_trace.json.gz", "operators.txt", "operators.csv"):
        assert b"fetch *** ***" in found[name], name
    assert json.loads(found["allocations.json"])["leaked"][0]["location"].startswith(("train.py:", "helper.py:"))
    assert len(found) == 11, found.keys()


def test_reports_that_exit_cut_short_can_be_made_again(jobs):
    """From the files as they are when each report has done its work, but has not been crossed off."""
    script = """
        import os, sys, torch, fkat_core
        sys.executable = os.path.abspath("twice")
        with fkat_core.Run() as run:
            for step in run.steps(range(8)):
                torch.ones(3).sum()
    """
    twice = "import sys; from fkat_core._delivery import report_process as process; once = process.make; "
    twice += "process.make = lambda job: (once(job), once(job)); process.serve(int(sys.argv[-1]))"
    launcher = f"""#!/bin/sh
        case "$*" in *report_process*) exec {sys.executable} -c "{twice}" "$@";; esac
        exec {sys.executable} "$@"
    """
    jobs.write(launcher, "twice").chmod(0o755)
    jobs.run(script, FKAT_REPORT_DEADLINE=120, FKAT_VIZTRACER_FORMATS="cvf", **ALL)
    assert jobs.summary()["plugin_errors"] == []
    found = contents(jobs.run_folder)
    assert found["capture.bin"].startswith(b"memray")
    assert found["pt.trace.json.gz"].count(b"ProfilerStep#") == 2


def test_windows_that_close_in_the_middle_of_a_step_give_sound_reports(jobs):
    script = """
        import torch, fkat_core
        def work():
            torch.ones(3).sum()
        with fkat_core.Run() as run:
            for step in run.steps(range(120), accumulate=20):
                work()
    """
    jobs.run(script, FKAT_REPORT_DEADLINE=120, **ALL)
    assert jobs.summary()["plugin_errors"] == []
    found = contents(jobs.run_folder)
    assert json.loads(found["allocations.json"]).items() >= {"steps": 0, "whole_steps": False}.items()
    assert re.search(rb"aten::ones .* 8\n.*ends in the middle of step \d", found["operators.txt"], re.DOTALL)
    events = json.loads(found["pt.trace.json.gz"])["traceEvents"]
    (step,) = [event for event in events if event["name"].startswith("ProfilerStep#")]
    assert all(0 < event["ts"] - step["ts"] < step["dur"] for event in events if event["name"] == "aten::ones")
    assert sum(event["name"].startswith("work (") for event in json.loads(found["trace.json.gz"])["traceEvents"]) == 8


MEASURED = """
    import torch, fkat_core
    def memory(name):
        return int(open("/proc/self/status").read().split(name + ":")[1].split()[0]) * 1024
    def call(): pass
    def batch():
        x = torch.ones(2)
        for _ in range(100_000):
            x = x * x
            call(), call(), call(), call(), call(), call(), call(), call(), call(), call()
    batch()
    with fkat_core.Run() as run:
        for step in run.steps(range(7)):
            if not step:
                before = memory("VmRSS")
            batch()
        print(memory("VmHWM") - before)
"""


def test_huge_batches_leave_the_default_windows_within_30_mb_together(jobs):
    job = jobs.run(MEASURED, fresh=True, **ALL)
    assert int(job.stdout) < 30_000_000
    assert "torchprof: a batch ran too many operators" in job.stderr
    assert {artifact["plugin"] for artifact in jobs.summary()["artifacts"]} >= {"memray", "viztracer"}
    assert jobs.summary()["plugin_errors"] == []


@pytest.mark.parametrize("plugin", PROFILERS)
def test_the_job_runs_as_without_it(jobs, plugin):
    script = """
        import cProfile, gc, os, pstats, signal, sys, threading, weakref, torch, fkat_core
        from torch.profiler import profile

        def work(): pass

        def deleted_model():
            model = torch.nn.Linear(2, 2)
            model(torch.ones(2)).sum().backward()
            alive = [weakref.ref(model), weakref.ref(model.weight)]
            del model
            assert [ref() for ref in alive] == [None, None]

        def blocked_signal():
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
            os.kill(os.getpid(), signal.SIGUSR2)
            assert signal.sigtimedwait([signal.SIGUSR2], 5)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR2])
            for task in set(os.listdir("/proc/self/task")) - {str(os.getpid())}:
                try:
                    mask = open(f"/proc/self/task/{task}/status").read().split("SigBlk:")[1].split()[0]
                except (FileNotFoundError, ProcessLookupError):  # the thread has ended
                    continue
                assert int(mask, 16) >> signal.SIGUSR2 - 1 & 1
            assert threading.enumerate() == [threading.current_thread()]

        def hook_put_back():
            earlier = sys.getprofile()
            sys.setprofile(lambda *_: None)
            sys.setprofile(earlier)
            work()

        def own_memray():
            import memray
            with memray.Tracker("own.bin"):
                kept = bytearray(5_000_000)
            work()
            assert memray.FileReader("own.bin").metadata.peak_memory >= 5_000_000

        def own_cprofile():
            theirs = cProfile.Profile()
            theirs.enable()
            yield
            work()
            theirs.disable()
            assert pstats.Stats(theirs).get_stats_profile().func_profiles["work"].ncalls == "1"

        def own_torch_profiler():
            with profile(with_stack=True) as theirs:
                yield
                work()
            theirs.export_chrome_trace("theirs.json")
            assert b": work" in open("theirs.json", "rb").read()

        gc.disable()
        cases = [deleted_model, blocked_signal, hook_put_back, own_memray, own_torch_profiler, own_cprofile]
        for case in cases:
            with fkat_core.Run(run_id=case.__name__) as run:
                for step in run.steps(range(1, 6)):
                    if step == 2:
                        rest = case() or iter(())
                    if step in (2, 5):  # inside the window, and after it
                        next(rest, None)
            assert all("left for" in error["message"] for error in fkat_core.summarize(run.folder)["plugin_errors"])
    """
    jobs.run(script, fresh=True, FKAT_PLUGINS=plugin, FKAT_REPORT_DEADLINE=0)


@pytest.mark.parametrize("plugin", ["memray", "viztracer"])
def test_on_a_torch_whose_profiler_it_could_break_it_records_only_when_asked(jobs, plugin):
    script = """
        import torch, fkat_core
        torch.__version__ = "2.7.1"
        with fkat_core.Run() as run:
            list(run.steps(range(5)))
    """
    jobs.run(script, FKAT_PLUGINS=plugin, FKAT_REPORT_DEADLINE=0)
    assert jobs.summary()["artifacts"] == jobs.summary()["unmade_reports"] == []
    assert [f"`fkat profile {plugin}`" in part["message"] for part in jobs.summary()["left_out"]] == [True]
    jobs.run(script, FKAT_PLUGINS=plugin, FKAT_REPORT_DEADLINE=0, **{f"FKAT_{plugin.upper()}_SCHEDULE": "steps 2"})
    assert jobs.summary()["artifacts"]


@pytest.mark.parametrize("plugin", PROFILERS)
def test_what_a_signal_handler_raises_inside_the_profiler_reaches_the_job(jobs, plugin):
    """The signal comes at each line in turn that the plugin runs to open and to close a window."""
    script = f"""
        import itertools, signal, sys, torch, fkat_core
        class TimeUp(Exception): pass
        def handler(*_): raise TimeUp
        signal.signal(signal.SIGALRM, handler)

        def trace(frame, event, _):
            global lines_left
            if not frame.f_code.co_filename.endswith("fkat_{plugin}/_plugin.py"):
                return None
            if event == "line" and frame.f_code.co_name == "on_schedule_fire" and not in_cleanup(frame):
                lines_left -= 1
                if not lines_left:
                    signal.raise_signal(signal.SIGALRM)
            return trace

        def in_cleanup(frame):
            lines = open(frame.f_code.co_filename).readlines()
            return any("finally:" in line or "yield" in line for line in lines[frame.f_lineno - 4 : frame.f_lineno - 1])

        for line in itertools.count(1):
            lines_left = line
            try:
                with fkat_core.Run(run_id=str(line)) as run:
                    sys.settrace(trace)
                    list(run.steps(range(4)))
                    sys.settrace(None)
                assert lines_left > 0 and line > 10
                break
            except TimeUp:
                pass
            assert sys.getprofile() is None and not torch.autograd._profiler_enabled(), line
    """
    jobs.run(script, FKAT_PLUGINS=plugin, FKAT_REPORT_DEADLINE=0)
