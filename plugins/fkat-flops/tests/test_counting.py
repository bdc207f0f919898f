"""The count is exact, and the job cannot tell that it was counted."""

import contextlib
import json
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention.flex_attention import flex_attention
from torch.utils import flop_counter
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from fkat_core.testing import FakeRun

B, S, D, H, FFN = 2, 8, 16, 4, 32
ENCODER_LAYER = 8 * B * S * D * D + 4 * B * S * S * D + 4 * B * S * D * FFN


def observe(folder, step, stage="train", batches=3, accumulate=1, **options):
    with FakeRun(folder, {"flops": None}, flops=options) as run:
        results = [step() for _ in run.steps(range(batches), stage, accumulate)]
    assert run.summary()["plugin_errors"] == []
    assert torch._C._len_torch_dispatch_stack() == 0
    return run, results


def counted(run):
    return run.summary()["metrics"].get("flops/step")


def operators(run):
    return json.loads(run.sink.artifacts[0].path.read_text())


def encoder(dropout=0.0):
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(D, H, FFN, dropout, batch_first=True), 2)


class Checkpointed(nn.Linear):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=True)


MODELS = {
    "mlp": (lambda: nn.Sequential(nn.Linear(D, 32), nn.SiLU(), nn.Linear(32, 4), nn.Mish()), (B, D), 2 * B * 32 * 20),
    "conv": (lambda: nn.Conv2d(3, 8, 3), (B, 3, 10, 10), 2 * B * 8 * 64 * 27),
    "grouped conv": (lambda: nn.Conv2d(8, 8, 3, groups=4, stride=2), (B, 8, 9, 9), 2 * B * 8 * 16 * 18),
    "transposed conv": (lambda: nn.ConvTranspose1d(4, 6, 3, groups=2), (B, 4, 5), 2 * B * 4 * 5 * 9),
    "fused attention": (encoder, (B, S, D), 2 * ENCODER_LAYER),
    "attention with dropout": (lambda: encoder(0.1), (B, S, D), 2 * ENCODER_LAYER),
    "lstm": (lambda: nn.LSTM(D, 8, 2), (S, B, D), 2 * B * S * 32 * (D + 8 + 8 + 8)),
}


def first(output):
    return output[0] if isinstance(output, tuple) else output


@pytest.mark.parametrize("name", MODELS)
def test_training_equals_the_closed_form_and_leaves_gradients_alone(tmp_path, name):
    make, shape, forward = MODELS[name]
    model, x = make(), torch.randn(shape, requires_grad=True)

    def step():
        torch.manual_seed(0)
        return torch.autograd.grad(first(model(x)).square().sum(), [x, *model.parameters()])

    run, (plain, observed, _) = observe(tmp_path, step)
    assert counted(run) == 3 * forward
    assert all(map(torch.equal, plain, observed))
    assert operators(run)["uncounted_matmul_like"] == {}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", MODELS)
def test_evaluation_equals_the_closed_form_on_fast_paths_too(tmp_path, name, mode):
    make, shape, forward = MODELS[name]
    model, x = make().eval(), torch.randn(shape)
    run, (plain, observed, _) = observe(tmp_path, mode()(lambda: first(model(x))), "predict")
    assert counted(run) == run.summary()["metrics"]["flops/predict/step"] == forward
    assert torch.equal(plain, observed)
    if "attention" in name:
        assert list(operators(run)["counted"]) == ["aten._transformer_encoder_layer_fwd"]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_padding_that_the_fast_path_drops_is_not_counted(tmp_path, mode):
    model, x = encoder().eval(), torch.randn(B, S, D)
    padding = torch.arange(S) >= torch.tensor([[S], [3]])
    run, (plain, observed, _) = observe(tmp_path, mode()(lambda: model(x, src_key_padding_mask=padding)), "test")
    assert counted(run) == 2 * sum(8 * n * D * D + 4 * n * n * D + 4 * n * D * FFN for n in (S, 3))
    assert torch.equal(plain, observed)


def test_cpu_attention_is_counted_and_products_without_a_formula_are_listed(tmp_path):
    q, bilinear = torch.randn(B, H, S, D), nn.Bilinear(D, D, 2)
    run, _ = observe(tmp_path, lambda: (F.scaled_dot_product_attention(q, q, q), bilinear(q, q).relu()))
    assert counted(run) == 4 * B * H * S**2 * D
    assert operators(run)["uncounted_matmul_like"] == {"aten._trilinear": 1}
    assert operators(run)["uncounted"]["aten.relu"] == 1


def test_recomputation_is_counted(tmp_path):
    model, x = Checkpointed(D, D), torch.randn(B, D, requires_grad=True)
    assert counted(observe(tmp_path, lambda: model(x).sum().backward())[0]) == 4 * 2 * B * D * D


@pytest.mark.parametrize(
    "function", [lambda x: x.prod(1), lambda x: x.prod(), lambda x: x.cumprod(1), torch.det, torch.logdet]
)
def test_gradients_that_torch_computes_differently_under_a_mode_stay_the_same(tmp_path, function):
    torch.manual_seed(1)
    x = (torch.rand(8, 8) + 2 * torch.eye(8)).requires_grad_()
    run, (plain, observed, _) = observe(tmp_path, lambda: torch.autograd.grad(function(x @ x / 4).sum(), x)[0])
    assert torch.equal(plain, observed)
    assert counted(run) == 3 * 2 * 8**3


def test_torch_func(tmp_path):
    weight, x = torch.randn(D, D), torch.randn(B, D)
    per_sample = torch.func.vmap(torch.func.grad(lambda w, row: F.silu(row @ w).sum()), (None, 0))
    run, (plain, observed, _) = observe(tmp_path, lambda: per_sample(weight, x))
    assert torch.equal(plain, observed)
    assert counted(run) == 2 * 2 * B * D * D


@pytest.mark.parametrize("schedule", ["steps 2-2", "steps 2-3", "every 5 batches"])
def test_a_step_includes_all_of_its_batches(tmp_path, schedule):
    x = torch.ones(4, 4)
    run, _ = observe(tmp_path, lambda: x @ x, batches=9, accumulate=3, schedule=schedule)
    assert {flops for _, flops in run.sink.series("flops/step")} == {3 * 128}


@pytest.mark.parametrize("enabled", [True, False])
def test_a_validation_in_inference_mode_may_cut_the_window(tmp_path, enabled):
    x = torch.ones(4, 4)
    with FakeRun(tmp_path, {"flops": None}) as run:
        for step in run.steps(range(1, 6)):
            x @ x @ x
            if step == 2:
                with torch.inference_mode(enabled):
                    for _ in run.steps(range(3), "validation"):
                        x @ x
                assert (x + 1).sum() == 32
        assert torch._C._len_torch_dispatch_stack() == 0
    assert run.sink.series("flops/step") == [(3, 256)]
    assert run.summary()["metrics"]["flops/validation/step"] == 128


def test_the_jobs_own_modes_need_not_nest_with_the_window(tmp_path):
    class Theirs(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    x, ending, beginning = torch.ones(4, 4), contextlib.ExitStack(), contextlib.ExitStack()
    ending.enter_context(Theirs())
    with FakeRun(tmp_path, {"flops": None}) as run:
        for step in run.steps(range(1, 4)):
            if step == 2:
                ending.close()
                theirs = beginning.enter_context(Theirs())
            x @ x
    assert torch.utils._python_dispatch._get_current_dispatch_mode_stack() == [theirs]
    beginning.close()
    assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()
    assert counted(run) == 128


def test_a_crash_in_the_window_leaves_no_mode_and_no_figure(tmp_path):
    run, x = FakeRun(tmp_path, {"flops": None}), torch.ones(4, 4)

    def train():
        with run:
            for size in run.steps([4, 3]):
                x @ x[:size]

    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        train()
    assert torch._C._len_torch_dispatch_stack() == 0
    assert (counted(run), run.summary()["plugin_errors"]) == (None, [])


@pytest.mark.parametrize("compiled", ["graph", "eager", "compiled"])
@pytest.mark.parametrize("schedule", ["steps 1-1", "steps 2-2"])
def test_compiled_models_stay_compiled(tmp_path, schedule, compiled):
    torch._dynamo.reset()
    graphs, runs = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return lambda *inputs: runs.append(1) or graph(*inputs)

    model, x = torch.compile(nn.Linear(D, D), backend=backend, fullgraph=True), torch.randn(B, D)
    run, _ = observe(tmp_path, lambda: model(x).sum().backward(), batches=4, schedule=schedule, compiled=compiled)
    assert counted(run) == 2 * 2 * B * D * D
    assert (len(graphs), len(runs)) == (1, 3 if compiled == "eager" else 4)


def test_the_jobs_own_stance_survives(tmp_path):
    torch._dynamo.reset()
    with FakeRun(tmp_path, {"flops": None}, flops={"compiled": "eager"}) as run:
        for step in run.steps(range(1, 4)):
            if step == 2:
                theirs = torch.compiler.set_stance("fail_on_recompile")
    assert torch._dynamo.eval_frame._stance.stance == "fail_on_recompile"
    theirs.__exit__(None, None, None)
    assert torch._dynamo.eval_frame._stance.stance == "default"


def test_control_flow_operators_keep_their_gradients(tmp_path):
    torch._dynamo.reset()
    model, x = nn.Linear(D, D), torch.randn(B, D, requires_grad=True)

    def step():
        result = torch.cond(x.sum() < 1e9, lambda x: model(x), lambda x: x.sin(), [x])
        return torch.autograd.grad((result @ model.weight).sum(), [x, *model.parameters()])

    run, (plain, observed, _) = observe(tmp_path, step)
    assert all(map(torch.equal, plain, observed))
    assert "higher_order.cond" in operators(run)["uncounted_matmul_like"]


def test_compiled_flex_attention_is_never_run_eagerly(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(torch.fx.graph_module._loader, "eval_cache", {})
    runs, q = [], torch.randn(B, H, S, D)
    attend = torch.compile(flex_attention, backend=lambda graph, _: lambda *inputs: runs.append(1) or graph(*inputs))
    run, _ = observe(tmp_path, lambda: attend(q, q, q), "predict", compiled="eager")
    assert (len(runs), counted(run)) == (3, 4 * B * H * S**2 * D)
    assert "stays compiled" in capfd.readouterr().err


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_on_cuda(tmp_path, name):
    make, shape, forward = MODELS[name]
    model, x = make().cuda().half(), torch.randn(shape, device="cuda").half().requires_grad_()
    run, _ = observe(tmp_path, lambda: first(model(x)).sum().backward())
    assert counted(run) == 3 * forward
    assert operators(run)["hardware"][0]["device"] == torch.cuda.get_device_name()


def test_plain_products_are_counted_without_torchs_formulas_which_walk_all_arguments(tmp_path):
    def step():
        torch.mm(torch.ones(2, 3), torch.ones(3, 5))
        torch.bmm(torch.ones(7, 2, 3), torch.ones(7, 3, 5))

    with mock.patch.object(flop_counter, "tree_map", wraps=flop_counter.tree_map) as tree_map:
        run, _ = observe(tmp_path, step)
    assert (counted(run), tree_map.call_count) == (8 * 2 * 2 * 3 * 5, 0)
