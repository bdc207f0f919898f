"""Whole jobs, as real processes."""

import json

LIGHTNING = """
    from harness import tiny

    model = tiny.Model()
    tiny.trainer().fit(model, tiny.loader(4), tiny.loader(2))
    print(tiny.fingerprint(model), [sorted(vars(module)) for module in model.modules()])
"""

FSDP = """
    import sys, torch
    from torch.distributed.fsdp import fully_shard
    from fkat_core import Run

    torch.distributed.init_process_group("gloo")
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    linear = lambda: torch.nn.Linear(16, 16, bias=False)
    model = torch.nn.Sequential(linear(), torch.nn.Sequential(linear(), torch.nn.SiLU()))
    for module in (model[0], model[1][0], model):
        fully_shard(module, mesh=mesh)
    model[0].register_forward_hook(lambda *_: None)
    hooks = lambda: [[*module._forward_pre_hooks.items(), *module._forward_hooks.items()] for module in model.modules()]
    before, optimizer = hooks(), torch.optim.AdamW(model.parameters())
    with Run(model=model, plugins=sys.argv[1], memprofiler={"fsdp": True, "units": "B"}) as run:
        for number, batch in enumerate(run.steps(torch.randn(8, 4, 16), accumulate=2)):
            model.set_requires_gradient_sync(number % 2 == 1)
            loss = model(batch).sum()
            (loss + model(batch * 2).sum() if number % 2 else loss).backward()
            if number % 2:
                optimizer.step()
                optimizer.zero_grad()
            if number == 3:
                with torch.inference_mode():
                    list(run.steps(range(2), "validation"))
        assert hooks() == before and torch._C._len_torch_dispatch_stack() == 0
    print([weight.to_local().tolist() for weight in model.parameters()])
    torch.distributed.destroy_process_group()
"""


def test_a_lightning_job_gets_one_snapshot_and_is_unchanged(jobs):
    plain, observed = jobs.run(LIGHTNING), jobs.run(LIGHTNING, FKAT_PLUGINS="memprofiler")
    assert plain.stdout == observed.stdout
    assert "memprofiler" not in observed.stderr
    [path] = jobs.artifacts("memprofiler", "memory.json")
    report = json.loads(path.read_text())
    assert list(report["snapshots"]) == [f"0.training_step.2.{moment}" for moment in ("start", "after_forward", "end")]
    saved = {name: row["saved_bytes"] // 16 for name, row in report["modules"]["0.training_step.2"].items()}
    assert saved == {"net": 112, "net.0": 16, "net.1": 32, "net.2": 32, "net.3": 32}


def test_fsdp2_on_two_ranks(jobs):
    plain, observed = jobs.run_ranks(2, FSDP, "none", FKAT_RUN_ID="plain"), jobs.run_ranks(2, FSDP, "memprofiler")
    assert [job.stdout.splitlines()[-1] for job in plain] == [job.stdout.splitlines()[-1] for job in observed]
    assert jobs.summary()["plugin_errors"] == []
    for rank in range(2):
        [path] = jobs.artifacts("memprofiler", "memory.json", rank=rank)
        report, key, weight = json.loads(path.read_text()), f"{rank}.training_step.2", 16 * 16 * 4
        tracked = report["fsdp"][key]["modules"]
        assert list(tracked) == ["0"]  # the root has no weights of its own, and "1.0" is too deep
        gathered = tracked["0"]["After Pre-Forward"][0]["cpu"]
        assert (gathered["Sharded Param"], gathered["Unsharded Param"]) == (weight, weight)
        assert report["modules"][key]["(root)"]["saved_bytes"] == 3 * 4 * 16 * 4
        assert len(report["fsdp"][f"{key}#2"]["modules"]["0"]["After Pre-Forward"]) == 2
        [table] = jobs.artifacts("memprofiler", "fsdp.txt", rank=rank)
        assert "1,024" in table.read_text()


def test_a_job_without_torch_is_left_alone(jobs):
    script = """
        import sys
        from fkat_core import Run

        with Run(plugins="memprofiler") as run:
            list(run.steps(range(5)))
        assert "torch" not in sys.modules
    """
    assert "memprofiler" not in jobs.run(script, fresh=True).stderr
    assert jobs.summary()["artifacts"] == jobs.summary()["plugin_errors"] == []
