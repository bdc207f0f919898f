"""The device side of the reports, on events in the form that Kineto writes for CUDA."""

import csv
import json
import subprocess
import sys


def span(category, name, start, duration, number, tid=1):
    return {"ph": "X", "cat": category, "name": name, "tid": tid, "ts": start, "dur": duration} | {
        "args": {"External id": number}
    }


def test_kernels_count_towards_the_operators_that_launched_them_and_torch_stays_out(tmp_path):
    events = [
        span("user_annotation", "my; block", 0, 100, 1),
        span("cpu_op", "aten::linear", 10, 50, 2),
        span("cpu_op", "aten::addmm", 20, 30, 3),
        span("cuda_runtime", "cudaLaunchKernel", 25, 5, 3),
        span("kernel", "gemm<float, 8>", 40, 700, 3, tid=7),
        span("gpu_user_annotation", "my; block", 40, 700, 1, tid=7),
        span("gpu_memcpy", "Memcpy HtoD", 800, 9, 99, tid=7),
    ]
    (tmp_path / "pt.trace.json").write_text(json.dumps({"traceEvents": events}))
    script = """if True:
        import pathlib, sys
        from fkat_torchprof import _reports, _timeline
        _reports.summarize_trace(pathlib.Path(), "auto", 10, False, 0, True)
        assert "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script], check=True)
    with (tmp_path / "operators.csv").open() as file:
        metrics = ("self_cpu_time_total", "self_device_time_total", "device_time_total")
        rows = {row["name"]: tuple(float(row[metric]) for metric in metrics) for row in csv.DictReader(file)}
    assert rows == {
        "aten::addmm": (25, 700, 700),
        "gemm<float, 8>": (0, 700, 700),
        "Memcpy HtoD": (0, 9, 9),
        "aten::linear": (20, 0, 700),
        "cudaLaunchKernel": (5, 0, 0),
        "my; block": (50, 0, 700),
    }
    assert "Self device time total: 709.000us" in (tmp_path / "operators.txt").read_text()
    assert (tmp_path / "device_stacks.folded").read_text() == (
        "Memcpy_HtoD 9\nmy__block;aten::linear;aten::addmm;gemm<float,_8> 700\n"
    )
