import base64
import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import urlopen

import pytest
from prometheus_client.parser import text_string_to_metric_families

from fkat_core import Finding, Run, SettingsError
from fkat_core._text.units import parse_seconds
from fkat_core.testing import FakeRun
from fkat_prometheus._address import gateway_url
from fkat_prometheus._series import METRICS
from harness.jobs import free_port, wait_until

JOBS = Path(__file__).with_name("jobs")
HERE = Path(__file__).parent
EXAMPLES = HERE.parent / "examples"
pytestmark = pytest.mark.usefixtures("patient_exit")


def program(name):
    return shutil.which(name) or pytest.skip(f"needs {name}, from Debian's prometheus and prometheus-pushgateway")


def get(url):
    with urlopen(url, timeout=60) as answer:
        return answer.read().decode()


@contextlib.contextmanager
def server(name, *arguments):
    def is_ready():
        assert process.poll() is None, Path(f"{name}.log").read_text()
        with contextlib.suppress(OSError):
            return get(f"http://{address}/-/ready")

    address = f"127.0.0.1:{free_port()}"
    command = [program(name), f"--web.listen-address={address}", *arguments]
    with open(f"{name}.log", "w") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            wait_until(is_ready)
            yield f"http://{address}"
        finally:
            process.kill()


@pytest.fixture
def gateway():
    with server("prometheus-pushgateway", "--persistence.file=") as url:
        yield url


@pytest.fixture
def stand_in():
    """A gateway that keeps the requests that it takes, and answers with what `status` returns."""

    class Handler(BaseHTTPRequestHandler):
        def do_PUT(self):
            body = self.rfile.read(int(self.headers["Content-Length"])).decode()
            if (status := httpd.status()) == 200:
                httpd.taken.append((self.path, self.headers["Authorization"], body))
            with contextlib.suppress(OSError):
                self.send_response(status)
                if status == 400:  # with a complaint that is cut short
                    self.send_header("Transfer-Encoding", "chunked")
                self.end_headers()

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        httpd.taken, httpd.status, httpd.address = [], lambda: 200, f"127.0.0.1:{httpd.server_port}"
        threading.Thread(target=httpd.serve_forever, args=[0.05], daemon=True).start()
        yield httpd
        httpd.shutdown()


class Series:
    """Ours, at a gateway or in a file."""

    def __init__(self, place):
        text = ""
        with contextlib.suppress(FileNotFoundError):
            text = place.read_text() if isinstance(place, Path) else get(f"{place}/metrics")
        families = text_string_to_metric_families(text)
        self.all = [sample for family in families for sample in family.samples if sample.name.startswith("fkat_")]

    def by(self, label, name):
        return {sample.labels[label]: sample.value for sample in self.all if sample.name == name}

    def __getitem__(self, name):
        return next((sample.value for sample in self.all if sample.name == name), None)

    @property
    def state(self):
        return "".join(state for state, value in self.by("state", "fkat_run_state").items() if value)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "textfiles" / "job.prom"


def fake_run(folder, run_id="run", **options):
    return FakeRun(folder, {"prometheus": None}, run_id=run_id, prometheus=options)


def test_prometheus_has_our_series_and_alerts_while_the_gil_is_held(jobs, gateway):
    rules = (EXAMPLES / "alerts.yml").read_text()
    Path("alerts.yml").write_text(rules.replace("> 10 * 60", "> 2").replace("> 5 * 60", "> 2"))
    scrape = {"job_name": "gateway", "honor_labels": True, "static_configs": [{"targets": [gateway[7:]]}]}
    often = {"scrape_interval": "300ms", "evaluation_interval": "300ms"}
    config = {"global": often, "rule_files": ["alerts.yml"], "scrape_configs": [scrape]}
    Path("prometheus.yml").write_text(json.dumps(config))
    os.mkfifo("release")
    script = JOBS / "hangs_on_request.py"

    def query(expression):
        return json.loads(get(f"{prometheus}/api/v1/query?{urlencode({'query': expression})}"))["data"]["result"]

    def firing():
        return {one["metric"]["alertname"] for one in query('ALERTS{alertstate="firing", run="run"}')}

    with server("prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data") as prometheus:
        settings = {"FKAT_PROMETHEUS_URL": gateway, "FKAT_PROMETHEUS_INTERVAL": 1, "FKAT_CRASH_HANG_TIMEOUT": 2}
        job = jobs.start(script, fresh=True, FKAT_PLUGINS="prometheus,crash", **settings)
        wait_until(lambda: Series(gateway)["fkat_step"])
        Path("hang").touch()
        wait_until(lambda: firing() == {"FkatRunStalled", "FkatRunSilent", "FkatRankHung", "FkatFinding"})
        wait_until(lambda: query(f'fkat_step{{job="fkat", run="run"}} == {jobs.summary()["steps"]}'))

        dashboard = json.loads((EXAMPLES / "dashboard.json").read_text())
        for expression in (target["expr"] for panel in dashboard["panels"] for target in panel["targets"]):
            expression = expression.replace("$run", "run").replace("$__rate_interval", "5m")
            assert wait_until(lambda expression=expression: query(expression), 60)

        Path("release").write_text("")
        wait_until(lambda: firing() == {"FkatFinding"})
        Path("end").touch()
        assert "fkat: prometheus" not in job.wait().stderr
        wait_until(lambda: query('fkat_run_state{state="finished"} == 1'))


def test_the_rules_fire_at_their_thresholds_and_name_only_our_metrics():
    for command in (["check", "rules", EXAMPLES / "alerts.yml"], ["test", "rules", HERE / "alerts_test.yml"]):
        done = subprocess.run([program("promtool"), *command], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    for page in (EXAMPLES / "alerts.yml", EXAMPLES / "dashboard.json", HERE.parent / "README.md"):
        named = {re.sub("_(sum|count|bucket)$", "", name) for name in re.findall(r"fkat_\w+", page.read_text())}
        assert named == set(METRICS) if page.suffix == ".md" else named < set(METRICS)


def test_the_rate_panels_have_values_if_prometheus_scrapes_once_a_minute(tmp_path):
    dashboard = json.loads((EXAMPLES / "dashboard.json").read_text())
    rates = [target for panel in dashboard["panels"] for target in panel["targets"] if "rate(" in target["expr"]]
    names = {name for target in rates for name in re.findall(r"fkat_\w+", target["expr"])}
    series = [
        {"series": f'{name}{{run="run", le="{bound}"}}', "values": "0+60x10"}
        for name in names
        for bound in ("1.0", "+Inf")
    ]
    checks = []
    for target in rates:
        window = 4 * parse_seconds(target.get("interval", "15s"))  # Grafana's shortest, and its default step
        query = target["expr"].replace("$run", "run").replace("$__rate_interval", f"{window:.0f}s")
        checks.append({"expr": f"absent({query})", "eval_time": "9m30s", "exp_samples": []})
    test = {"interval": "1m", "input_series": series, "promql_expr_test": checks}
    (tmp_path / "rates.yml").write_text(json.dumps({"tests": [test]}))
    done = subprocess.run([program("promtool"), "test", "rules", tmp_path / "rates.yml"], capture_output=True)
    assert (done.returncode, len(checks)) == (0, 4), done.stdout + done.stderr


def test_another_user_can_read_the_textfile_whatever_the_jobs_umask(jobs):
    script = JOBS / "private_umask.py"
    folder = jobs.folder / "collector"
    jobs.run(script, fresh=True, FKAT_PLUGINS="prometheus", FKAT_PROMETHEUS_TEXTFILE=folder)
    assert [path.stat().st_mode & 0o777 for path in (folder, folder / "fkat.prom")] == [0o755, 0o644]
    assert jobs.run_folder.stat().st_mode & 0o777 == 0o700


def test_a_short_jobs_figures_arrive_at_exit_and_follow_the_naming_rules(tmp_path, file):
    began = time.time()
    with contextlib.suppress(ZeroDivisionError), fake_run(tmp_path, textfile=file, labels="team=vision") as run:
        run.resume(100)
        run.simulate(6, input=0.25, forward=0.5)
        run.simulate(3, "validation", forward=2)
        run.simulate(2, forward=4)
        run.add_finding(Finding("straggler", "Rank 3 is slow.", rank=3, cost=12.5))
        raise ZeroDivisionError
    found = Series(file)
    assert (found.state, found["fkat_step"], found["fkat_last_step_duration_seconds"]) == ("failed", 108, 4)
    assert found.by("stage", "fkat_steps_total") == {"train": 8, "validation": 3, "test": 0, "predict": 0}
    spent = {phase: seconds for phase, seconds in found.by("phase", "fkat_phase_seconds_total").items() if seconds}
    assert spent == {"input": 1.5, "forward": 11, "validation": 6}
    assert not {"backward", "optimizer"} & found.by("phase", "fkat_phase_seconds_total").keys()  # not measured
    buckets = found.by("le", "fkat_step_duration_seconds_bucket")
    assert [buckets[bound] for bound in ("0.5", "1.0", "2.5", "5.0", "+Inf")] == [0, 6, 6, 8, 8]
    assert (found["fkat_step_duration_seconds_sum"], found["fkat_step_duration_seconds_count"]) == (12.5, 8)
    assert began <= found["fkat_last_step_timestamp_seconds"] <= found["fkat_heartbeat_timestamp_seconds"]
    assert (found.by("kind", "fkat_finding_rank"), found["fkat_finding_cost_seconds"]) == ({"straggler": 3}, 12.5)
    assert found.by("cause", "fkat_crash_step") == {"exception": 108}
    assert {(sample.labels["run"], sample.labels["team"]) for sample in found.all} == {("run", "vision")}
    assert set(re.findall(r"# TYPE (\w+)", file.read_text())) == set(METRICS)
    assert os.listdir(file.parent) == [file.name]
    done = subprocess.run([program("promtool"), "check", "metrics"], input=file.read_bytes(), capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_finding_that_is_withdrawn_takes_its_series_along(tmp_path, gateway, file):
    leak, slow = Finding("leak", "It leaks."), Finding("slow", "It is slow.", rank=2, location="a.py:1")
    with fake_run(tmp_path, url=gateway, textfile=file) as run:
        for finding in (leak, Finding("slow", "It is slow here too.", rank=1), slow):
            run.add_finding(finding)
        wait_until(lambda: Series(gateway).by("kind", "fkat_finding_rank") == {"leak": 0, "slow": 2})
        run.withdraw_finding(leak)
        run.withdraw_finding(slow)
    for found in (Series(gateway), Series(file)):
        assert found.by("kind", "fkat_finding_rank") == {"slow": 1}


def test_start_up_validation_and_work_after_the_loop_are_no_stall(tmp_path, file):
    with fake_run(tmp_path, textfile=file, interval=1) as run:
        run.simulate(2, "validation")  # as Lightning's sanity check
        for step in run.steps(range(2)):
            wait_until(lambda step=step: Series(file).state == ("starting", "running")[step])
            if step:
                trained = Series(file)["fkat_last_step_timestamp_seconds"]
                run.simulate(1, "validation")
                wait_until(lambda trained=trained: Series(file)["fkat_last_step_timestamp_seconds"] > trained)
        wait_until(lambda: Series(file).state == "idle")
        run.request_stop("enough")
        for _ in run.steps(iter(int, 1)):
            time.sleep(0.01)
    assert Series(file).state == "stopped"


def test_a_kill_a_restart_and_a_sync_keep_the_figures(jobs, gateway, file):
    script = JOBS / "killed_and_resumed.py"
    settings = {"FKAT_PLUGINS": "prometheus,crash", "FKAT_PROMETHEUS_URL": gateway, "FKAT_PROMETHEUS_TEXTFILE": file}

    def figures(place):
        found = Series(place)
        counts = found["fkat_step"], found["fkat_step_duration_seconds_count"], found["fkat_restarts_total"]
        return found.state, *counts, found.by("cause", "fkat_crash_step"), found.by("kind", "fkat_finding_rank")

    news = {"signal": 8}, {"leak": 0}
    jobs.run(script, "first", fresh=True, expect=-signal.SIGKILL, **settings)
    wait_until(lambda: not jobs.survivors())
    assert figures(gateway) == figures(file) == ("failed", 7, 7, 0, *news)
    size = len(Series(gateway).all)

    job = jobs.start(script, "second", fresh=True, **settings)
    wait_until(lambda: figures(gateway) == ("starting", 7, 0, 1, *news))
    jobs.fkat("sync", **{**settings, "FKAT_PROMETHEUS_TEXTFILE": "synced.prom"})
    assert figures(Path("synced.prom")) == ("", None, None, None, *news)  # the first attempt's progress is stale
    Path("loaded").touch()
    job.wait()
    assert figures(gateway) == figures(file) == ("finished", 9, 4, 1, *news)
    assert len(Series(gateway).all) == len(Series(file).all) == size

    live = Series(file)
    file.unlink()
    jobs.fkat("sync", **settings)
    assert figures(file) == ("finished", 9, 4, 1, *news)
    for name in ("fkat_last_step_timestamp_seconds", "fkat_start_timestamp_seconds"):
        assert Series(file)[name] == live[name]
    assert Series(file).by("phase", "fkat_phase_seconds_total") == pytest.approx(
        live.by("phase", "fkat_phase_seconds_total")
    )


def test_a_crash_that_the_script_gets_over_is_withdrawn(tmp_path, gateway, file):
    with fake_run(tmp_path, url=gateway, textfile=file) as run:
        run.driver.fail(MemoryError())
        wait_until(lambda: Series(gateway).by("cause", "fkat_crash_rank") == {"oom": 0})
        run.simulate(1)
    for found in (Series(gateway), Series(file)):
        assert (found.state, found["fkat_crash_rank"]) == ("finished", None)


def test_of_1024_ranks_one_sends_progress_and_any_its_findings_and_its_crash(jobs, gateway, file):
    script = JOBS / "one_of_many_ranks.py"
    settings = {"FKAT_PLUGINS": "prometheus", "FKAT_PROMETHEUS_URL": gateway, "FKAT_PROMETHEUS_TEXTFILE": file.parent}
    ranks = [jobs.start(script, fresh=True, RANK=rank, WORLD_SIZE=1024, **settings) for rank in (0, 1, 2, 1023)]
    assert [job.wait(None).returncode for job in ranks] == [0, 0, 1, 1]
    for found in (Series(gateway), Series(file.parent / "fkat.prom")):
        assert (found["fkat_step"], found["fkat_ranks"]) == (3, 1024)
        assert found.by("cause", "fkat_crash_rank") == {"exception": 1023, "lost_peer": 2}
        assert (set(kinds := found.by("kind", "fkat_finding_rank")), kinds["leak"]) == ({"slow_rank", "leak"}, 2)
        assert len(found.all) == 45 + 2 * 2 + 2 * 3  # the loop has measured only its input
    assert jobs.survivors() == []


def test_any_text_gets_through_and_kinds_are_bounded_until_old_runs_are_pruned(tmp_path, gateway, file):
    odd = 'é +%2F"\\n\\ {a="b"},#?\n.'
    run_id = 'é +%2F" {a="b"},#?.'
    options = {"url": f"{gateway[7:]}/metrics/", "textfile": file, "job": "a/b c", "labels": {"team": odd + "\udc80"}}
    with fake_run(tmp_path, run_id, **options) as run:
        for kind in [f"a/{odd}", "", *(f"{number}th" for number in range(100))]:
            run.add_finding(Finding(kind, "Odd."))
    with fake_run(tmp_path, "next", textfile=file):  # which reads the first one's back
        pass
    for found in (Series(gateway), Series(file)):
        assert found.by("run", "fkat_step")[run_id] == 0
        assert {one.labels["team"] for one in found.all if one.labels["run"] == run_id} == {odd + "\\udc80"}
        assert len(kinds := found.by("kind", "fkat_finding_rank")) == 32
        assert {f"a/{odd}", "other", "0th"} < set(kinds)
    prune = [sys.executable, EXAMPLES / "prune_gateway.py", gateway, "--job=a/b c"]
    subprocess.run(prune, check=True)
    assert Series(gateway).by("job", "fkat_step") == {"a/b c": 0}
    subprocess.run([*prune, "--days=0"], check=True)
    assert Series(gateway).all == []


def test_a_textfile_keeps_a_few_recent_runs_and_is_replaced_whole(tmp_path, file):
    def write(ages):
        lines = (f'fkat_heartbeat_timestamp_seconds{{run="{age}"}} {time.time() - age * 3600}\n' for age in ages)
        file.write_text("".join(lines))

    file.parent.mkdir()
    for ages, kept in (([25, 23], [23]), (range(20), range(15))):
        write(ages)
        with file.open() as reader, fake_run(tmp_path, textfile=file) as run:
            run.finish()
            assert 'run="run"' not in reader.read()
        assert set(Series(file).by("run", "fkat_heartbeat_timestamp_seconds")) == {"run", *map(str, kept)}


def test_a_gateway_that_is_stuck_and_then_down_blocks_nothing_loses_nothing_and_tells_no_secret(
    tmp_path, stand_in, file, capfd
):
    reached, released, statuses = threading.Event(), threading.Event(), [200, 503]

    def status():
        reached.set()
        released.wait()
        return statuses.pop() if len(statuses) > 1 else 200

    stand_in.status, password = status, "12/hunter 2@#"
    with fake_run(tmp_path, url=f"me:{password}@{stand_in.address}/prefix", textfile=file) as run:
        run.add_finding(Finding("leak", "It leaks."))
        reached.wait()
        run.simulate(50)
        assert (stand_in.taken, Series(file).state) == ([], "starting")
        released.set()
    paths, logins, bodies = zip(*stand_in.taken, strict=True)
    assert all(path.startswith("/prefix/metrics/job@") for path in paths)
    assert set(logins) == {f"Basic {base64.b64encode(f'me:{password}'.encode()).decode()}"}
    assert 'fkat_step{run="run"} 50.0' in "".join(bodies)
    assert 'fkat_finding_rank{kind="leak",run="run"} 0.0' in "".join(bodies)
    assert f"http://{stand_in.address}/prefix" in (said := capfd.readouterr().err)
    assert "hunter" not in said + "".join(p.read_text(errors="replace") for p in tmp_path.rglob("*") if p.is_file())


@pytest.mark.parametrize("status", [400, 401])
def test_a_refusal_does_not_hold_up_the_exit_and_sync_delivers_later(tmp_path, jobs, stand_in, capfd, status):
    stand_in.status = lambda: status
    with fake_run(tmp_path, url=stand_in.address) as run:
        run.simulate(3)
    assert f"answered {status}" in capfd.readouterr().err
    assert run.summary()["plugin_errors"] == []  # which a wait until the deadline would leave
    stand_in.status = lambda: 200
    jobs.fkat("sync", run.folder, FKAT_PLUGINS="prometheus")
    assert 'fkat_step{run="run"} 3.0' in stand_in.taken[-1][2]


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("gateway:9091/", "http://gateway:9091"),
        ("HTTPS://gateway/push/metrics", "https://gateway/push"),
        ("[::1]:9091", "http://[::1]:9091"),
        ("http://me:a%40b@gateway", "http://me:a%40b@gateway"),
    ],
)
def test_ordinary_variations_of_a_url(given, meant):
    assert gateway_url(given) == meant


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"url": "ftp://me:hunter2@127.0.0.1"}, "expected a Pushgateway's address"),
        ({"url": "127.0.0.1:port"}, "expected a Pushgateway's address"),
        ({"url": "http://"}, "expected a Pushgateway's address"),
        ({"url": "127.0.0.1:1/metrics/job/mine"}, "FKAT_PROMETHEUS_JOB"),
        ({"labels": "my-team=a"}, "names of labels"),
        ({"labels": "run=a"}, "fkat's own"),
        ({"interval": "10m"}, "at most 60 s"),
        ({"job": ""}, "needs a name"),
    ],
)
def test_a_bad_setting_is_refused_at_once(options, complaint):
    with pytest.raises(SettingsError, match=complaint) as caught, Run(plugins="prometheus", prometheus=options):
        pass
    assert "hunter2" not in str(caught.value)


def test_a_bad_url_whose_password_the_core_would_quote_and_a_file_that_node_exporter_would_pass_over(tmp_path, capfd):
    with contextlib.suppress(SettingsError), fake_run(tmp_path, url="me:hunter2@127.0.0.1:port"):
        pass
    with fake_run(tmp_path, textfile="metrics.txt"):
        pass
    said = capfd.readouterr().err
    assert "expected a Pushgateway's address" in said
    assert "hunter2" not in said
    assert "only files that end in .prom" in said


def test_it_is_idle_without_a_destination_and_never_imports_the_client_into_the_job(jobs, file):
    script = JOBS / "shows_what_is_loaded.py"
    job = jobs.run(script, fresh=True, FKAT_PLUGINS="prometheus")
    assert (job.stdout, job.complaints) == ("[] False\nFalse\n", [])
    os.mkdir("theirs")
    settings = {"FKAT_PROMETHEUS_TEXTFILE": file, "PROMETHEUS_MULTIPROC_DIR": "theirs"}
    job = jobs.run(script, fresh=True, FKAT_PLUGINS="prometheus", **settings)
    assert (job.stdout, job.complaints) == ("['prometheus'] True\nFalse\n", [])
    assert (Series(file)["fkat_step"], os.listdir("theirs")) == (3, [])
