import html
import json
import os
import random
import re
import shutil
import subprocess
from pathlib import Path
from urllib.parse import unquote

import pytest

from fkat_core import Finding
from fkat_core._cli import main
from fkat_core.testing import FakeRun
from harness.jobs import wait_until

MARKUP = '<img src=x onerror="document.title=1"></script><b>[red]bold</b>'


def job(name, steps=60, seed=0, slow_step=None, **phases):
    chance = random.Random(seed)
    with FakeRun("fkat-runs", run_id=name) as run:
        for step in run.steps(range(1, steps + 1)):
            for phase, seconds in ({"input": 0.01, "forward": 0.05, "backward": 0.1} | phases).items():
                with run.phase(phase):
                    run.clock.advance(seconds * chance.uniform(0.8, 1.2) + 5 * (step == slow_step))
    return run


def rendered(page):
    """The page's DOM after its scripts have run in Chromium."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium:
        assert not os.environ.get("CI"), "CI needs Chromium"
        pytest.skip("needs Chromium")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    command = [
        chromium,
        *(f"--{flag}" for flag in flags.split()),
        "--disable-sync",
        f"--user-data-dir={Path('c').absolute()}",
    ]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND", *["--no-sandbox"] * (os.geteuid() == 0)]
    dom = subprocess.run([*command, "--dump-dom", page.as_uri()], capture_output=True, text=True, timeout=200).stdout
    return re.sub(r"<script.*?</script>", "", dom, flags=re.DOTALL)


def test_in_a_browser_charts_are_drawn_and_markup_stays_text(capsys):
    with pytest.raises(ValueError, match="bold"), FakeRun("fkat-runs") as run:  # noqa: PT012
        for step in run.steps(range(1, 30)):
            run.clock.advance(1)
            run.log_metrics({MARKUP: step})
        run.add_finding(Finding("slow_step", MARKUP, location=MARKUP, source=MARKUP, advice=MARKUP, evidence=[MARKUP]))
        run.log_artifact("odd/a #1?<b>.txt", b"linked")
        raise ValueError(MARKUP)
    assert main(["report", "-o", "elsewhere/page.html"]) == 0
    page = Path(capsys.readouterr().out.strip())
    dom = rendered(page)
    assert f"<title>{run.id} · fkat</title>" in dom
    assert "<img" not in dom
    assert "<b>" not in dom
    assert dom.count(html.escape(MARKUP, quote=False)) >= 9
    assert re.findall(r'id="([\w-]+)" class="chart[^"]*js-plotly-plot', dom) == ["times", "memory", "heat", "metric-0"]
    (link,) = re.findall(r'<a href="(\.[^"]+)"', dom)
    assert (page.parent / unquote(link)).read_bytes() == b"linked"


def chart_data(run):
    assert main(["report", str(run.folder)]) == 0
    page = (run.folder / "report.html").read_text()
    assert len(page) < 10_000_000
    return json.loads(re.search(r'<script id="data"[^>]*>(.*?)</script>', page)[1])


def test_one_slow_step_among_many_stays_visible():
    data = chart_data(job("long", steps=30_000, slow_step=12_345))
    assert len(data["times"]["steps"]) <= 1000
    assert [step["step"] for step in data["times"]["slowest"] if step["ms"] > 1000] == [12_345]
    assert sum(value > 1000 for value in data["ranks"]["max"][0]) == 1
    assert data["times"]["phases"]["forward"][0] == pytest.approx(50, rel=0.1)


def test_a_run_without_steps_and_one_that_went_back_have_reports():
    with FakeRun("fkat-runs") as empty:
        pass
    assert chart_data(empty)["times"]["slowest"] == []
    with FakeRun("fkat-runs") as resumed:
        resumed.simulate(4, forward=1)
        resumed.resume(2)
        resumed.simulate(3, forward=3)
    assert chart_data(resumed)["times"]["phases"]["forward"] == [1000, 1000, 2000, 2000, 3000]


def test_watch_follows_a_run_to_its_end(jobs):
    script = f"""
        import itertools, os, time, fkat_core
        with fkat_core.Run() as run:
            run.log_metrics({{{MARKUP!r}: 1}})
            for _ in run.steps(itertools.takewhile(lambda _: not os.path.exists("done"), itertools.count())):
                time.sleep(0.01)
    """
    jobs.start(script, fresh=True, FKAT_PLUGINS="none")
    jobs.wait_for(lambda summary: summary["steps"] > 3)
    watching = jobs.start_fkat("watch", COLUMNS=100)
    wait_until(lambda: "Run run running" in watching.stdout)
    (jobs.folder / "done").touch()
    assert "Run run finished" in watching.wait().stdout
    assert MARKUP in watching.stdout
