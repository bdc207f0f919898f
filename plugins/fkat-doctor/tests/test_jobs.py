import pytest

from fkat_core import Run, SettingsError

LOOP = """
import ctypes, os, sys, threading, time
import fkat_core

def work(step):
    {work}

with fkat_core.Run(plugins="doctor") as run:
    for step in run.steps(range(1, {steps} + 1)):
        time.sleep(0.002)
        work(step)
"""


def findings_of(jobs, work, steps=60):
    """A busy machine stalls a job now and then, and the doctor would be right to say so of a shorter pause."""
    jobs.run(LOOP.format(work=work, steps=steps), fresh=True, FKAT_DOCTOR_MIN_PAUSE=0.7)
    assert jobs.summary()["plugin_errors"] == []
    return jobs.summary()["findings"]


def test_a_call_that_holds_the_gil_is_caught_at_its_line(jobs):
    findings = findings_of(jobs, "step % 20 == 0 and ctypes.PyDLL(None).usleep(800_000)", steps=110)
    assert {found["kind"] for found in findings} == {"slow_step"}
    assert min(found["step"] for found in findings) == 20
    assert {found["location"] for found in findings} == {jobs.line("usleep")}


def test_it_is_reported_even_if_other_threads_get_the_gil_first(jobs):
    work = """if step == 1:
        for _ in range(8):
            threading.Thread(target=lambda: [time.sleep(0.05) for _ in range(999)], daemon=True).start()
    if step == 30:
        ctypes.PyDLL(None).usleep(1_500_000)"""
    (found,) = findings_of(jobs, work)
    assert (found["kind"], found["step"], found["location"]) == ("slow_step", 30, jobs.line("usleep"))
    assert found["cost"] > 1


def test_pauses_at_one_line_are_one_finding(jobs):
    (found,) = findings_of(jobs, "time.sleep(0.8 if step % 20 == 0 else 0)")
    assert found["step"] == 20
    assert "It happened at steps 20, 40, 60" in found["evidence"]


def test_warm_up_is_no_finding(jobs):
    assert findings_of(jobs, "time.sleep(0.8 if step == 2 else 0)") == []


def test_the_first_steps_of_a_slowdown_are_no_pauses(jobs):
    (found,) = findings_of(jobs, "time.sleep(0.8 if step > 30 else 0)", steps=38)
    assert (found["kind"], found["step"]) == ("slowdown", 31)


def test_a_finding_is_logged_while_the_job_runs(jobs):
    job = jobs.start(LOOP.format(work="time.sleep(1 if step == 20 else 0)", steps=10**9), fresh=True)
    jobs.wait_for(lambda summary: summary["findings"])
    assert job.returncode is None
    jobs.wait_for(lambda _: "Step 20 paused" in job.stderr)


def test_a_second_model_is_not_a_slowdown_of_the_first(jobs):
    jobs.run(
        """
        import time
        from harness.tiny import Model, loader, trainer

        class Larger(Model):
            def at(self, step):
                time.sleep(0.04)

        trainer().fit(Model(), loader(30))
        trainer().fit(Larger(), loader(30))
        """,
        FKAT_PLUGINS="doctor",
    )
    assert jobs.summary()["batches"]["train"] == 60
    assert jobs.summary()["findings"] == []


def test_a_loss_that_turns_nan_is_blamed_on_the_rank_that_had_it_first(jobs):
    jobs.run_ranks(
        2,
        """
        import time
        from harness.tiny import Model, loader, trainer

        class Diverging(Model):
            def loss(self, batch):
                time.sleep(0.1)
                return super().loss(batch) * float("nan" if (self.global_rank, self.global_step) == (1, 4) else 1)

        trainer().fit(Diverging(), loader(60))
        """,
        FKAT_PLUGINS="doctor",
    )
    assert [(f["kind"], f["rank"], f["step"]) for f in jobs.summary()["findings"]] == [("non_finite_loss", 1, 5)]


def test_a_capture_changes_no_weight_and_leaves_nothing_behind(jobs):
    script = """
        import gc, json, multiprocessing, os, sys, threading, time
        import fkat_core, torch
        from harness.tiny import fingerprint, loader, network

        def collate(rows):
            time.sleep(0.03)
            return [column + torch.rand(()) for column in torch.utils.data.default_collate(rows)]

        def state():
            settings = sorted(multiprocessing.current_process()._config)
            return [sys.getswitchinterval(), len(gc.callbacks), gc.isenabled(), settings.count("fkat_doctor")]

        before, model = state(), network()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with fkat_core.Run(plugins=sys.argv[1], run_id=sys.argv[1]) as run:
            for features, _ in run.steps(loader(30, collate_fn=collate, num_workers=1)):
                model(features).square().mean().backward()
                optimizer.step()
        assert state() == before
        assert not [thread for thread in threading.enumerate() if thread.name.startswith("fkat")]
        print(fingerprint(model))
    """
    assert jobs.run(script, "doctor").stdout == jobs.run(script, "none").stdout
    (found,) = jobs.summary(jobs.run_folder.with_name("doctor"))["findings"]
    assert found["location"] == jobs.line("time.sleep")


def test_dynamo_compiles_nothing_of_the_doctors(jobs):
    jobs.run(
        """
        import ctypes, gc
        import fkat_core, torch

        hold_the_gil, graphs = ctypes.PyDLL(None).usleep, []

        @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
        def forward(x):
            x = x.sin()
            hold_the_gil(200_000)
            gc.collect(0)
            return x.cos()

        with torch._dynamo.config.patch(error_on_recompile=True):
            forward(torch.ones(2))
            expected = len(graphs)
            with fkat_core.Run(plugins="doctor") as run:
                for _ in run.steps(range(5)):
                    forward(torch.ones(2))
        assert len(graphs) == expected == 2
        """
    )
    assert jobs.summary()["plugin_errors"] == []


def test_a_budget_given_in_percent_is_refused(tmp_path):
    with pytest.raises(SettingsError, match=r"0\.01 means 1%"), Run(plugins="doctor", doctor={"budget": 5}):
        pass


@pytest.mark.gpu
def test_on_a_gpu_a_leak_and_a_nan_are_found_without_synchronising(jobs):
    jobs.run(
        """
        import time
        import fkat_core, torch

        model, kept = torch.nn.Linear(8, 1).cuda(), []
        with fkat_core.Run(plugins="doctor,loop") as run:
            for step in run.steps(range(1, 101)):
                torch.cuda.set_sync_debug_mode("error")
                kept.append(torch.empty(1_000_000, device="cuda"))
                (model(torch.ones(8, device="cuda")).sum() * float("nan" if step >= 70 else 1)).backward()
                time.sleep(0.02)
            torch.cuda.set_sync_debug_mode("default")
        """,
        fresh=True,
    )
    found = {finding["kind"]: finding for finding in jobs.summary()["findings"]}
    assert found["non_finite_loss"]["step"] == 70
    assert found["memory_leak"]["location"] == jobs.line("kept.append")


def test_memray_windows_survive_the_doctor_amid_constant_garbage_collection(jobs):
    """Python's debug allocator turns any use of a dead frame into a crash."""
    jobs.run(
        """
        import gc, sys
        import fkat_core

        sys.setswitchinterval(1e-4)
        fkat_core.Window.report_with = lambda *_, **__: None
        gc.set_threshold(5, 10**6, 10**6)

        def descend(depth):
            lists, buffer = [[number] for number in range(20)], bytearray(2000)
            return descend(depth - 1) if depth else sum(number for number in range(30))

        with fkat_core.Run(plugins="doctor,memray", memray={"schedule": "every 4 steps for 3"}) as run:
            for _ in run.steps(range(100)):
                list(descend(8) for _ in range(6))
        """,
        fresh=True,
        PYTHONMALLOC="debug",
    )
    assert len(jobs.artifacts("memray", "capture.bin")) >= 20
