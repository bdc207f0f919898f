"""A metric that is never reset is both a leak and a slowdown."""

import pytest

VALIDATING = """
    import time, torch
    from harness.tiny import Model, loader, trainer

    class Scored(Model):
        def __init__(self):
            super().__init__()
            self.scores = []

        def at(self, step):
            time.sleep(0.02)

        def validation_step(self, batch, index):
            self.scores.append(torch.ones({size}))  # gathering
            time.sleep({pause})

        def on_validation_epoch_end(self):
            time.sleep(0.01 * len(self.scores))  # computing
            if {clears}:
                self.scores.clear()

    trainer(max_epochs={epochs}, num_sanity_val_steps=0).fit(Scored(), loader(10), loader({batches}))
"""


@pytest.mark.parametrize("clears", [False, True])
def test_a_metric_that_is_never_reset_takes_ever_more_memory_and_time(jobs, clears):
    jobs.run(VALIDATING.format(size=500_000, pause=0, clears=clears, epochs=12, batches=4), FKAT_PLUGINS="doctor")
    found = {(one["kind"], one["location"]) for one in jobs.summary()["findings"]}
    expected = {("memory_leak", jobs.line("# gathering")), ("slowdown", jobs.line("# computing"))}
    assert found & expected == (set() if clears else expected)
