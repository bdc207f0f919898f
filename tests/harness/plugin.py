"""Fixtures for every test in the repository, loaded by `-p harness.plugin`."""

import os
import signal
import sys

import pytest
from hypothesis import settings

from harness.jobs import Jobs, Zygote

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

for name in [name for name in os.environ if name.upper().startswith(("FKAT_", "_FKAT_", "AWS_PROFILE"))]:
    del os.environ[name]
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-east-1",
    DO_NOT_TRACK="true",
    MLFLOW_DISABLE_TELEMETRY="true",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    HF_HUB_DISABLE_TELEMETRY="1",
    GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0",
    MASTER_ADDR="127.0.0.1",
    OMP_NUM_THREADS="1",
    OPENBLAS_NUM_THREADS="1",
)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process compiles fkat anew
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:  # as in a shell's background job, and jobs would inherit it
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not os.path.exists("/dev/nvidiactl"):
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _own_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def patient_exit(monkeypatch):
    """Gives a sink the time to import its tracker's client on a busy machine."""
    monkeypatch.setenv("FKAT_EXIT_DEADLINE", "150")


@pytest.fixture(scope="session")
def zygote():
    zygote = Zygote()
    yield zygote
    zygote.close()


@pytest.fixture
def jobs(tmp_path, zygote):
    """Runs scripts as real processes in this test's folder, and ends any that are left."""
    jobs = Jobs(tmp_path, zygote)
    yield jobs
    jobs.end_all()
