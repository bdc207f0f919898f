"""What the doctor makes a sweep wait for."""

from unittest import mock

import pytest

from fkat_core.testing import FakeRun
from fkat_doctor._evidence.sampler import Sampler


@pytest.mark.parametrize(("seconds_spent", "waits"), [(0, 5), (3600, 0)])
def test_a_trial_waits_for_the_last_ones_samples_only_while_there_is_time(tmp_path, seconds_spent, waits):
    with FakeRun(tmp_path, {"doctor": None}) as run:
        run.budget.account("doctor between trials", advance=60).spend(seconds_spent)
        run.simulate(3)
        with mock.patch.object(Sampler, "catch_up") as catch_up:
            for _ in range(5):
                run.start_trial()
                run.simulate(3)
    assert catch_up.call_count == waits
    assert run.summary()["plugin_errors"] == []
