"""Faults of many kinds: what the first run says, and what the window that it advises then names."""

import re
import shutil

import pytest

GRADIENT, OPERATION, LOSS = "non_finite_gradient", "non_finite_operation", "non_finite_loss"


def says(finding, *phrases):
    assert [phrase for phrase in phrases if phrase not in finding["message"]] == [], finding["message"]


CASES = {
    "NaN in the batch": (
        """
        X[43, 2] = math.nan
        fit(lambda x, y: F.mse_loss(net(x), y))  # here
        """,
        (LOSS, 6, "The batch came first", "batch[0] holds NaN in row 3"),
        "addmm was given NaN",
    ),
    "an outlier overflows": (
        """
        X[43, 2] = 1e6
        fit(lambda x, y: (net(x) * x.exp()).mean())  # here
        """,
        (LOSS, 6, "The loss came first", "a huge value, 1e+06"),
        "exp made inf",
    ),
    "an empty mask": (
        """
        mask = torch.arange(8).expand(96, 8) < 5
        mask[43] = False
        def loss(x, mask):
            scores = (net(x) * x).masked_fill(~mask, -math.inf)
            weights = scores.softmax(-1)  # here
            return (weights * net(x)).sum()
        fit(loss, X, mask)
        """,
        (LOSS, 6, "batch[1] is empty (all 0) in row 3"),
        "softmax made NaN of the -inf that masked_fill put in",
    ),
    "the branch that where drops": (
        """
        Y = Y.abs()
        Y[43] = -1
        def loss(x, y):
            unused = torch.zeros(3).log()
            roots = (net(x).exp() * y).sqrt()  # here
            return torch.where(y > 0, roots, 0).mean()
        fit(loss)
        """,
        (GRADIENT, 6, "with a finite loss", "batch[1] holds a negative value in row 3"),
        "sqrt made NaN",
    ),
    "the update itself": (
        """
        optimizer = torch.optim.Adam(net.parameters(), eps=0)
        X[:8, 0] = 0
        loader = DataLoader(X, 8)
        for x in loader:
            net(x).mean().backward()
            optimizer.step()  # here
        """,
        (LOSS, 2, "The weights came first", "module 0 were NaN after the update of step 1"),
        "addcdiv, in step() at adam.py",
    ),
    "no optimizer": (
        """
        for step in range(1, 12):
            loss = (net(X).abs() * (step != 6)).sqrt().mean()  # here
            loss.backward()
            for parameter in net.parameters():
                parameter.data -= parameter.grad / 100
                parameter.grad = None
        """,
        (GRADIENT, 6, "with a finite loss", "did not survive"),
        "the backward of sqrt",
    ),
    "sparse gradients": (
        """
        table = nn.Embedding(96, 4, sparse=True, _weight=torch.randn(96, 4) * (torch.arange(96) != 43)[:, None])
        optimizer = torch.optim.SparseAdam(table.parameters())
        fit(lambda rows: table(rows).square().sum(1).sqrt().mean(), torch.arange(96), optimizer=optimizer)  # here
        """,
        (GRADIENT, 6, "with a finite loss"),
        "the backward of sqrt",
    ),
    "the first of two optimizers": (
        """
        critic = nn.Linear(1, 1)
        first, second = torch.optim.Adam(critic.parameters()), torch.optim.Adam(net.parameters())
        for step, (x, y) in enumerate(DataLoader(TensorDataset(X, Y), 8), 1):
            first.zero_grad()
            (critic(y).sigmoid() * (step != 6)).log().mean().backward()  # here
            first.step()
            second.zero_grad()
            critic(net(x)).mean().backward()
            second.step()
        """,
        (GRADIENT, 6, "in module critic."),
        "log made",
    ),
    "a checkpointed layer": (
        """
        from torch.utils.checkpoint import checkpoint
        def layer(hidden, scale):
            return (net[2](hidden).abs() * scale).sqrt()  # here
        Y = torch.ones(96, 1).index_fill(0, torch.tensor(43), 0)
        fit(lambda x, y: checkpoint(layer, net[0](x), y, use_reentrant=True).mean())
        """,
        (GRADIENT, 6, "batch[1] is 0 in row 3"),
        "the backward of sqrt",
    ),
    "compiled": (
        """
        @torch.compile(backend="eager", fullgraph=True)
        def loss(x, y):
            return (net(x) / y).mean()  # here
        Y[43] = 0
        fit(loss)
        """,
        (LOSS, 6, "The loss came first"),
        "div made",
    ),
    "an update that the job skips": (
        """
        net.insert(1, nn.BatchNorm1d(16))
        X[43, 0] = math.inf
        skip = lambda: nn.utils.clip_grad_norm_(net.parameters(), 1).isfinite() or net.zero_grad()
        fit(lambda x, y: F.mse_loss(net(x), y), before_update=skip)  # here
        """,
        (LOSS, 6, "The weights survived, but the running statistics of module 1 did not"),
        "addmm was given inf",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_fault_is_described_and_the_advised_window_names_its_operation(jobs, findings, case):
    script, (kind, step, *phrases), operation = CASES[case]
    found = findings(script)
    assert {kind: finding["step"] for kind, finding in found.items()} == {kind: step}
    says(found[kind], *phrases)
    shutil.rmtree(jobs.run_folder)  # or the rerun would be a second attempt of the same run
    found = findings(script, window=re.search(r'"steps (.*?)"', found[kind]["advice"])[1])
    assert list(found) == [OPERATION]
    says(found[OPERATION], operation, *phrases)
    assert found[OPERATION]["location"] == jobs.line("# here")
