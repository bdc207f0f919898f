"""Reading a run's tags from a stand-in for W&B's server."""

import http.server
import json
import threading
from types import SimpleNamespace

import pytest

from fkat_wandb import _tags


def with_tags(tags):
    return {"data": {"project": {"run": {"tags": tags}}}}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        status, headers, body = self.server.answers.pop(0)
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def tag_list(server):
    import wandb

    settings = wandb.Settings(base_url=f"http://127.0.0.1:{server.server_port}", api_key="k" * 40)
    run = SimpleNamespace(tags=["old"], offline=False, settings=settings, entity="team", project="llm", id="mine")
    return _tags.TagList(run)


@pytest.mark.parametrize(
    ("status", "headers", "seconds"),
    [
        (429, {"RateLimit-Reset": "120.5"}, 120.5),
        (429, {"RateLimit-Reset": "2"}, 2),
        (429, {"RateLimit-Reset": "2", "Retry-After": "50"}, 50),
        (200, {"RateLimit-Reset": "7", "RateLimit-Remaining": "0"}, 7),
        (503, {"RateLimit-Reset": "nan", "Retry-After": "soon"}, 30),
        (429, {"RateLimit-Reset": "inf"}, 3600),
    ],
)
def test_a_busy_server_is_left_alone_for_as_long_as_it_asks(server, tag_list, monkeypatch, status, headers, seconds):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(_tags, "time", SimpleNamespace(monotonic=lambda: clock.now))
    server.answers = [(status, headers, with_tags(["old"])), (200, {}, with_tags(["new"]))]
    tag_list.read()
    clock.now = seconds - 0.1
    assert tag_list.read() == ["old"]
    clock.now = seconds
    assert tag_list.read() == ["new"]


@pytest.mark.parametrize(
    ("answer", "tags"),
    [({"data": {"project": {"run": None}}}, ["old"]), ({"data": {"project": None}}, ["old"]), (with_tags(None), [])],
)
def test_a_null_in_the_answer_is_no_error(server, tag_list, answer, tags):
    server.answers = [(200, {}, answer)]
    assert tag_list.read() == tags


def test_the_servers_own_reason_is_passed_on(server, tag_list):
    server.answers = [(200, {}, {"data": None, "errors": [{"message": "permission denied"}]})]
    with pytest.raises(RuntimeError, match="permission denied"):
        tag_list.read()
