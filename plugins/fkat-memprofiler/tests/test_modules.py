"""Saved bytes equal a hand calculation, and the job cannot tell that they were measured."""

import copy
import gc
import json
import pickle
import weakref
from unittest import mock

import pytest
import torch
import yaml
from torch import nn
from torch.utils.checkpoint import checkpoint

from fkat_core import SettingsError
from fkat_core.testing import FakeRun
from fkat_memprofiler import profiled
from fkat_memprofiler._reports import REPORT, convert

ROW = 4 * 4  # the bytes of one feature in a batch of four
DATA = torch.randn(40, 16)


def mlp():
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 8), nn.GELU())


def observe(folder, model, step=None, tell=True, accumulate=1, batches=3, **options):
    step = step or (lambda batch: model(batch).sum().backward())
    with FakeRun(folder, {"memprofiler": None}, model=model if tell else None, memprofiler=options) as run:
        run.results = [step(batch) for batch in run.steps(DATA.split(4)[:batches], accumulate=accumulate)]
    assert run.summary()["plugin_errors"] == []
    hooks = nn.modules.module
    assert hooks._global_forward_hooks == hooks._global_forward_pre_hooks == {}
    return run


def file(run, suffix):
    [path] = [artifact.path for artifact in run.sink.artifacts if artifact.key.endswith(suffix)]
    return path


def report(run):
    return json.loads(file(run, "memory.json").read_text())


def column(run, name="saved_bytes"):
    return {path: row[name] for path, row in report(run)["modules"]["0.training_step.2"].items()}


@pytest.mark.parametrize("tell", [True, False])
def test_each_storage_counts_once_and_weights_not_at_all(tmp_path, tell):
    model = mlp()
    before = pickle.dumps(copy.deepcopy(model).to("meta"))
    run = observe(tmp_path, model, tell=tell)
    # The second Linear saves the ReLU's output too, and the batch is a slice of a larger tensor.
    assert column(run) == {"(root)": 56 * ROW, "0": 16 * ROW, "1": 32 * ROW, "2": 0, "3": 8 * ROW}
    assert column(run, "own_saved_bytes")["(root)"] == 0
    assert column(run, "saved_pre_forward")["3"] == 48 * ROW
    assert run.sink.series("memprofiler/saved_bytes") == [(2, 56 * ROW)]
    assert pickle.dumps(copy.deepcopy(model).to("meta")) == before


class Square(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x, None)
        return x * x

    @staticmethod
    def backward(context, gradient):
        return 2 * context.saved_tensors[0] * gradient


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared, self.frozen, self.norm = nn.Linear(16, 16), nn.Linear(16, 16), nn.BatchNorm1d(16)
        self.frozen.requires_grad_(False)

    def forward(self, x):
        x = self.norm(self.frozen(self.shared(self.shared(x))))
        return {"out": [Square.apply(x * 0.5)]}


def test_shared_and_frozen_weights_buffers_and_custom_functions(tmp_path):
    model = Odd()
    run = observe(tmp_path, model, lambda batch: model(batch)["out"][0].sum().backward())
    statistics = 2 * 16 * 4
    expected = {"(root)": 16 * ROW, "shared": 32 * ROW, "frozen": 0, "norm": 16 * ROW + statistics}
    assert column(run, "own_saved_bytes") == expected
    assert column(run, "calls")["shared"] == 2


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.stem, self.block, self.reentrant = nn.Linear(16, 16), mlp(), reentrant

    def forward(self, x):
        return checkpoint(self.block, self.stem(x), use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_saves_only_its_input_and_is_recomputed_once(tmp_path, reentrant):
    model, forwards = Checkpointed(reentrant), []
    model.block[0].register_forward_hook(lambda *_: forwards.append(1))
    run = observe(tmp_path, model)
    saved = column(run)
    assert (saved["(root)"], saved["stem"], saved["block.1"], saved["block.3"]) == (32 * ROW, 16 * ROW, 0, 0)
    assert (len(forwards), column(run, "calls")["block"]) == (2 * 3, 1)


@pytest.mark.parametrize("options", [{}, {"saved_tensor_hooks": ["torch.clone"]}])
def test_the_check_for_in_place_changes_survives(tmp_path, options):
    model = nn.Sequential(nn.Linear(16, 4), nn.Sigmoid())

    def step(batch):
        model(batch).sum().backward()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            model(batch).mul_(2).sum().backward()

    assert column(observe(tmp_path, model, step, **options), "calls")["1"] == 2


def test_torch_func_inside_a_module(tmp_path):
    class Forces(nn.Module):
        def __init__(self):
            super().__init__()
            self.energy = mlp()

        def forward(self, x):
            return torch.func.vmap(torch.func.grad(lambda row: self.energy(row).sum()))(x)

    model = Forces()
    run = observe(tmp_path, model, lambda _: torch.autograd.grad(model(DATA[:4]).sum(), model.energy[0].weight)[0])
    assert torch.equal(*run.results[:2])
    assert column(run)["(root)"] > 0


def test_the_jobs_own_saved_tensor_hooks_keep_running(tmp_path):
    model, packed = mlp(), []

    def step(batch):
        packed.append(0)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: packed.append(packed.pop() + 1) or [t.data], min):
            model(batch).sum().backward()

    observe(tmp_path, model, step, saved_tensor_hooks=["torch.clone"])
    assert packed[1] == packed[0] > 0


def test_a_graph_that_never_reaches_backward_is_freed_at_once(tmp_path):
    model = nn.Sequential(nn.Linear(16, 4), nn.Sigmoid())
    gc.disable()
    try:
        run = observe(tmp_path, model, lambda batch: weakref.ref(model(batch).untyped_storage())())
    finally:
        gc.enable()
    assert run.results == [None] * 3


def test_the_encoders_fast_path_stays_on(tmp_path, monkeypatch):
    model, calls = nn.TransformerEncoderLayer(16, 2, 8, batch_first=True).eval(), []
    monkeypatch.setattr(torch, "_transformer_encoder_layer_fwd", lambda x, *_: calls.append(1) or x)
    observe(tmp_path, model, torch.inference_mode()(lambda batch: model(batch[None])))
    assert len(calls) == 3


class Block(nn.Module):
    def __init__(self, breaks):
        super().__init__()
        self.layers, self.breaks = mlp(), breaks

    def forward(self, x):
        x = self.layers(x)
        if self.breaks:
            torch._dynamo.graph_break()
        return x + 1


class Net(nn.Module):
    def __init__(self, breaks):
        super().__init__()
        self.blocks = nn.ModuleList([Block(breaks)])

    def forward(self, x):
        for block in self.blocks:
            x = block(x + 1)
        return x


@pytest.mark.filterwarnings("error:Using `torch.compile")
@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("how", ["module", "in place", "one block", "marked function", "graph break"])
def test_compiled_code_is_left_alone(tmp_path, how, step):
    def train(folder, schedule):
        torch._dynamo.reset()
        graphs, model = [], Net(how == "graph break")
        settings = {
            "backend": lambda graph, _: graphs.append(graph) or graph.forward,
            "fullgraph": how != "graph break",
        }

        @profiled
        def forward(batch):
            with profiled("block"):
                return model(batch)

        if how in ("in place", "one block"):
            (model if how == "in place" else model.blocks[0]).compile(**settings)
        else:
            forward = torch.compile(forward if how == "marked function" else model, **settings)
        run = observe(folder, model, lambda batch: forward(batch).sum().backward(), schedule=schedule, formats="json")
        return run, (len(graphs), torch._dynamo.convert_frame.FRAME_COUNTER)

    run, compiles = train(tmp_path / "on", f"steps {step}-{step}")
    assert compiles == train(tmp_path / "off", "never")[1]
    assert "ompiled" in report(run)["notes"][0]
    if step == 2 and how != "marked function":
        assert run.sink.series("memprofiler/saved_bytes") == [(2, 56 * ROW)]
    torch._dynamo.reset()


def test_compiled_code_can_be_run_eagerly_for_the_window(tmp_path):
    graphs, model = [], mlp()
    compiled = torch.compile(lambda batch: model(batch), backend=lambda graph, _: graphs.append(graph) or graph)
    run = observe(tmp_path, model, lambda batch: compiled(batch).sum().backward(), compiled="eager")
    assert (column(run)["(root)"], len(graphs)) == (56 * ROW, 1)
    torch._dynamo.reset()


def test_the_users_own_hooks_and_attributes(tmp_path):
    model, resets, packed = mlp(), [], []

    def after(module, args, output):
        module.width = output.shape[1]

    run = observe(
        tmp_path,
        model,
        pre_forward_hooks=[lambda module, args: {"peak": args[0].new_tensor(float("inf"))}],
        post_forward_hooks=after,
        reset_hooks=[lambda *arguments: resets.append(arguments)],
        saved_tensor_hooks=[lambda tensor: packed.append(1) or [tensor], min],
        attributes="saved_bytes, width",
    )
    row = {"type": "ReLU", "calls": 1, "saved_bytes": 32 * ROW, "width": 32, "peak": "inf"}
    assert report(run)["modules"]["0.training_step.2"]["1"] == row
    assert resets == [(model, ["saved_bytes", "width"])]
    assert len(packed) == 5
    assert not any(hasattr(module, "width") for module in model.modules())


def test_a_hook_that_raises_costs_a_warning(tmp_path, capfd):
    observe(tmp_path, mlp(), post_forward_hooks="math.sqrt")
    assert "memprofiler: measuring Linear failed with TypeError" in capfd.readouterr().err


def test_a_hook_that_cannot_be_found_is_named(tmp_path):
    with FakeRun(tmp_path, {"memprofiler": None}, memprofiler={"reset_hooks": "math.nothing"}) as run:
        run.simulate(3)
    assert 'reset_hooks: cannot find "math.nothing"' in run.summary()["plugin_errors"][0]["message"]


def test_both_kinds_of_hook_can_be_switched_off(tmp_path):
    rows = report(observe(tmp_path / "a", mlp(), saved_tensors=False))["modules"]["0.training_step.2"]
    assert list(rows["0"]) == ["type", "calls", "rss_pre_forward", "rss_post_forward", "rss_diff"]
    assert report(observe(tmp_path / "b", mlp(), module_hooks=False))["modules"] == {}


def test_rss_shows_the_module_that_allocates(tmp_path):
    class Hungry(nn.Module):
        def forward(self, x):
            self.kept = [*getattr(self, "kept", []), torch.ones(2**24)]
            return x

    run = observe(tmp_path, nn.Sequential(nn.Linear(16, 2), Hungry()), batches=2)
    assert column(run, "rss_diff")["1"] > 2**25 > column(run, "rss_diff")["0"]
    assert report(run)["snapshots"]["0.training_step.2.end"]["rss_diff"] > 2**25


@pytest.mark.skipif(not yaml.__with_libyaml__, reason="PyYAML was built without libyaml")
def test_yaml_is_not_written_by_the_slow_emitter_in_python(tmp_path):
    content = {"modules": {}, "fsdp": {}, "snapshots": {"naïve": 1}}
    (tmp_path / REPORT).write_text(json.dumps(content))
    with mock.patch.object(yaml.emitter.Emitter, "emit") as emit:
        convert(tmp_path, ["yaml"], "auto", fsdp_table=False)
    assert (emit.call_count, yaml.safe_load((tmp_path / "memory.yaml").read_bytes())) == (0, content)


def test_warm_up_last_iteration_accumulation_and_formats(tmp_path):
    options = {"schedule": "steps 2-3", "formats": "yaml,pickle", "units": "kib", "output_dir": tmp_path / "copy"}
    run = observe(tmp_path, mlp(), accumulate=2, batches=8, **options)
    loaded = yaml.safe_load(file(run, ".yaml").read_text())
    assert loaded == pickle.loads(file(run, ".pickle").read_bytes())
    assert list(loaded["modules"]) == [f"0.training_step.{step}" for step in ("2", "2#2", "3", "3#2")]
    assert {rows["(root)"]["saved_bytes"] for rows in loaded["modules"].values()} == {56 * ROW}
    assert file(run, "modules.txt").read_text().splitlines()[4].split()[:4] == ["1", "ReLU", "1", "0.50"]
    assert sorted(path.suffix for path in tmp_path.glob("copy/*/*")) == [".pickle", ".txt", ".yaml"]


@profiled
def augment(batch):
    """Doubles."""
    return 2 * batch


def test_marks_do_nothing_without_a_run():
    with profiled("block"):
        assert (augment(2), augment.__doc__) == (4, "Doubles.")


@pytest.mark.parametrize(
    ("options", "functions"),
    [
        ({}, {"training_step", "augment", "my block"}),
        ({"functions": "training_step", "host_functions": "aug*"}, {"training_step", "augment"}),
    ],
)
def test_marked_functions_get_snapshots_in_the_window(tmp_path, options, functions):
    def step(batch):
        with profiled("my block"):
            augment(batch)

    keys = set(report(observe(tmp_path, None, step, **options))["snapshots"])
    assert keys == {f"0.{function}.2.{moment}" for function in functions for moment in ("start", "end")}


def test_marked_functions_outside_the_steps(tmp_path):
    with FakeRun(tmp_path, {"memprofiler": None}, memprofiler={"max_calls": 2}) as run:
        assert [augment(number) for number in range(3)] == [0, 2, 4]
    assert list(report(run)["snapshots"])[::2] == ["0.augment.0.start", "0.augment.0#2.start"]


def test_a_crash_keeps_the_modules_that_had_run(tmp_path):
    model = mlp()
    run = FakeRun(tmp_path, {"memprofiler": None}, model=model)

    def train():
        with run:
            for layer in run.steps([nn.Linear(32, 8), nn.Linear(5, 8)]):
                model[2] = layer
                model(DATA[:4])

    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        train()
    assert column(run)["1"] == 32 * ROW
    assert not nn.modules.module._global_forward_hooks


@pytest.mark.skipif(torch.cuda.is_initialized(), reason="CUDA is in use")
def test_cuda_options_are_dropped_with_one_warning(tmp_path, capfd):
    observe(tmp_path, mlp(), allocator_history=True, cuda_functions="augment", schedule="every 2 steps", batches=4)
    assert capfd.readouterr().err.count("CUDA options are dropped") == 1


@pytest.mark.gpu
def test_on_cuda(tmp_path):
    model = mlp().cuda()
    run = observe(tmp_path, model, lambda batch: model(batch.cuda()).sum().backward(), allocator_history=True)
    assert column(run)["(root)"] == 56 * ROW
    assert report(run)["snapshots"]["0.training_step.2.after_forward"]["allocated_bytes.all.current_diff"] > 0
    assert any(pickle.loads(file(run, ".allocator.pickle").read_bytes())["device_traces"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"formats": "yml"}, "yaml"),
        ({"reset_hooks": [1]}, "callables or dotted paths"),
        ({"reset_hooks": "a.b", "module_hooks": False}, "module_hooks is off"),
    ],
)
def test_bad_options(tmp_path, options, message):
    with pytest.raises(SettingsError, match=message):
        observe(tmp_path, None, **options)


def test_a_default_window_that_closes_in_the_middle_of_a_step(tmp_path):
    model = mlp()
    with FakeRun(tmp_path, {"memprofiler": None}, model=model) as run:
        for batch in run.steps([DATA[:4]] * 96, accumulate=32):
            model(batch).sum().backward()
    found = report(run)
    assert list(found["modules"]) == ["0.training_step.2", *(f"0.training_step.2#{call}" for call in range(2, 9))]
    assert {rows["(root)"]["saved_bytes"] for rows in found["modules"].values()} == {56 * ROW}
    assert found["notes"][-1] == "The window closed in the middle of step 2, after batch 8."
    assert not nn.modules.module._global_forward_hooks
