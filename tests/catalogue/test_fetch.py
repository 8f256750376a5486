"""Fetching by name, with real pip and a package index on loopback."""

import hashlib
import http.server
import io
import os
import threading
import time
import zipfile

import pytest

from gpcalc import ModelError
from gpcalc.catalogue import download, fetch
from gpcalc.catalogue.entries import Entry, Licence, Wheel

WEIGHTS = b"weights" * 1000
FILENAME = "toyweights-1.0-py3-none-any.whl"


def build_wheel(weights):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as wheel:
        wheel.writestr("toyweights/net.pth", weights)
        wheel.writestr("toyweights-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: toyweights\nVersion: 1.0\n")
        wheel.writestr("toyweights-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
    return buffer.getvalue()


WHEEL = Wheel("toyweights", "1.0", len(build_wheel(WEIGHTS)))
ENTRY = Entry("toy", "toyweights/net.pth", Licence("MIT"), "", sha256=hashlib.sha256(WEIGHTS).hexdigest(), wheel=WHEEL)


class Index(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        if server.mode == "stalls":
            time.sleep(5)
        if server.mode in ("missing", "stalls"):
            return self.send_error(404)
        body = f'<!DOCTYPE html><a href="/{FILENAME}">{FILENAME}</a>'.encode()
        if self.path.endswith(".whl"):
            server.downloads += 1
            body = build_wheel(b"other" if server.mode == "tampered" else WEIGHTS)
            if server.mode == "truncated" or (server.mode == "truncated once" and server.downloads == 1):
                body = body[:500]
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def index(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Index) as server:
        server.mode = "good"
        server.downloads = 0
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        for name in [name for name in os.environ if name.startswith(("PIP_", "GPCALC_MODELS"))]:
            monkeypatch.delenv(name)
        variables = {"PIP_INDEX_URL": f"http://127.0.0.1:{server.server_port}/", "PIP_CONFIG_FILE": os.devnull}
        variables |= {"PIP_NO_CACHE_DIR": "1", "no_proxy": "127.0.0.1", "GPCALC_CACHE": str(tmp_path / "cache")}
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(fetch, "ENTRIES", (ENTRY,))
        yield server
        server.shutdown()


def test_fetched_once_with_a_bar_and_repaired_when_damaged(index, tmp_path, capsys):
    interrupted = tmp_path / "cache" / "downloads" / "partial-old"
    interrupted.mkdir(parents=True)
    assert fetch.fetch(ENTRY) == WEIGHTS
    assert "Fetching toyweights==1.0: 100%" in capsys.readouterr().err
    assert not interrupted.exists()

    index.mode = "missing"
    assert fetch.fetch(ENTRY) == WEIGHTS and index.downloads == 1

    index.mode = "good"
    cached = tmp_path / "cache" / "models" / "net.pth"
    cached.write_bytes(WEIGHTS[:100])
    assert fetch.fetch(ENTRY) == WEIGHTS == cached.read_bytes()


@pytest.mark.parametrize(
    ("mode", "cause"),
    [("missing", "pip failed"), ("truncated", "pip failed"), ("tampered", "SHA-256"), ("stalls", "nothing for 2 s")],
)
def test_with_no_route_the_error_says_which_file_goes_where(index, tmp_path, monkeypatch, mode, cause):
    index.mode = mode
    monkeypatch.setattr(download, "ATTEMPTS", 1)  # each one starts pip
    if mode == "stalls":
        monkeypatch.setattr(download, "STALL_LIMIT", 2)
    with pytest.raises(ModelError, match=f"{cause}.*unzip toyweights/net.pth.*cache/models/net.pth.*GPCALC_MODELS"):
        fetch.fetch(ENTRY)
    assert not (tmp_path / "cache" / "models").exists()


def test_a_passing_failure_is_retried(index):
    index.mode = "truncated once"
    assert fetch.fetch(ENTRY) == WEIGHTS and index.downloads == 2


def test_a_cache_that_cannot_be_written(index, tmp_path):
    (tmp_path / "cache").touch()  # unlike permission bits, this stops root too
    assert fetch.fetch(ENTRY) == WEIGHTS


def test_the_users_folder_and_the_makers_package_need_no_network(index, tmp_path, monkeypatch):
    index.mode = "missing"
    package = tmp_path / "toyweights"
    package.mkdir()
    (package / "__init__.py").write_text("raise RuntimeError('must not be imported')")
    (package / "net.pth").write_bytes(WEIGHTS)
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        assert fetch.fetch(ENTRY) == WEIGHTS

    monkeypatch.setenv("GPCALC_MODELS", str(package))
    assert fetch.fetch(ENTRY) == WEIGHTS
    (package / "net.pth").write_bytes(b"something else")
    with pytest.raises(ModelError, match=r"net\.pth is not toy"):
        fetch.fetch(ENTRY)
