"""DINOv2's download, against a stand-in for the hub on this machine."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
from huggingface_hub import constants

from fapr_fast.repair.reader.hub import DINOV2, REVISIONS, WEIGHTS, weights_file

CONTENT = b"weights" * 100


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.asked.append(self.path)
        self.send_response(200)
        for name, value in {"X-Repo-Commit": REVISIONS[DINOV2], "ETag": '"e"', "Content-Length": len(CONTENT)}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(CONTENT[: self.server.sent])

    def do_CONNECT(self):
        self.send_error(403)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.asked, server.sent, server.address = [], len(CONTENT), f"127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    point_at(f"http://{server.address}", monkeypatch)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", constants.DEFAULT_ETAG_TIMEOUT)  # not the environment's
    monkeypatch.setattr("time.sleep", lambda _: None)  # between the hub's retries
    huggingface_hub.close_session()  # a session keeps the proxy that it began with
    yield server
    huggingface_hub.close_session()
    server.shutdown()
    server.server_close()


def point_at(endpoint, monkeypatch):
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")


def test_the_pinned_revision_is_fetched_once(hub):
    assert weights_file(DINOV2, "").read_bytes() == CONTENT
    assert f"/{DINOV2}/resolve/{REVISIONS[DINOV2]}/{WEIGHTS}" in hub.asked
    hub.asked.clear()
    assert weights_file(DINOV2, "").read_bytes() == CONTENT and not hub.asked


def test_another_model_is_also_taken_from_the_cache_first(hub):
    first = weights_file("someone/else", "")
    hub.asked.clear()
    assert weights_file("someone/else", "") == first and not hub.asked


def test_a_refusing_proxy_gives_one_line(hub, monkeypatch, caplog):
    point_at(f"https://{hub.address}", monkeypatch)
    monkeypatch.setenv("https_proxy", f"http://{hub.address}")
    with pytest.raises(FileNotFoundError, match=r"\A[^\n]*ProxyError: 403[^\n]*: name a copy\Z"):
        weights_file(DINOV2, "name a copy")
    assert not caplog.records


def test_a_cut_download_gives_one_line_and_is_not_taken_for_the_file(hub, caplog):
    hub.sent = 10
    with pytest.raises(FileNotFoundError, match=r"\A[^\n]*cannot be downloaded[^\n]*: name a copy\Z"):
        weights_file(DINOV2, "name a copy")
    assert not caplog.records
    hub.sent = len(CONTENT)
    assert weights_file(DINOV2, "").read_bytes() == CONTENT


def test_a_named_folder_never_reaches_the_hub(hub, tmp_path):
    for absent in (tmp_path, tmp_path / "elsewhere"):
        with pytest.raises(FileNotFoundError, match="are not at"):
            weights_file(str(absent), "")
    (tmp_path / WEIGHTS).write_bytes(CONTENT)
    assert weights_file(str(tmp_path), "") == weights_file(tmp_path / WEIGHTS, "") == tmp_path / WEIGHTS
    assert not hub.asked
