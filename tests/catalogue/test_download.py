"""Fetching from an address, with a server on loopback."""

import contextlib
import dataclasses
import hashlib
import http.server
import io
import os
import pickle
import socket
import ssl
import subprocess
import threading
import types
import warnings
import zipfile

import pooch.core
import pytest

from gpcalc import GPCalculator, GPCalcWarning, ModelError
from gpcalc.catalogue import download, source
from gpcalc.catalogue.entries import Entry, Licence, find_entry
from gpcalc.catalogue.fetch import fetch
from tests.helpers import output_of, start_python


def build_checkpoint():
    """An archive that is recognised as SevenNet's."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps({"config": {}, "model_state_dict": b"weights" * 50_000}))
    return buffer.getvalue()


CONTENT = build_checkpoint()
SHA256 = hashlib.sha256(CONTENT).hexdigest()
BODIES = {
    "page": b"<html>Please log in</html>",
    "json": b'{"message": "rate limit exceeded"}',
    "other": CONTENT.replace(b"weights", b"heights"),
}
STATUSES = {"missing": 404, "busy": 503}


class Releases(http.server.BaseHTTPRequestHandler):
    """The folder in a path says how to answer, unless the server has `faults` left, which go one to a request."""

    def do_GET(self):
        server = self.server
        server.paths.append(self.path)
        mode = server.faults.pop(0) if server.faults else self.path.split("/")[-2]
        if mode == "dropped":
            return
        if mode in STATUSES:
            return self.send_error(STATUSES[mode])
        if mode in ("moved", "loop"):
            self.send_response(302)
            self.send_header("Location", self.path.replace("moved", "good"))
            return self.end_headers()
        body = BODIES.get(mode, CONTENT)
        self.send_response(200)
        if mode not in ("closed", "unsized"):
            self.send_header("Content-Length", len(body))
        self.end_headers()
        if mode not in ("truncated", "closed", "stalls"):
            return self.wfile.write(body)
        self.wfile.write(body[:100_000])
        if mode == "stalls":
            server.stalling.set()
            server.go_on.wait(60)
            with contextlib.suppress(OSError):  # the client may have gone
                self.wfile.write(body[100_000:])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy") or name == "GPCALC_MODELS"]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GPCALC_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(pooch.core, "time", types.SimpleNamespace(sleep=lambda _: None))  # between attempts
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Releases) as server:
        server.root = f"http://127.0.0.1:{server.server_port}"
        server.paths = []
        server.faults = []
        server.stalling = threading.Event()
        server.go_on = threading.Event()
        server.entry = lambda mode, sha256=None: toy_entry(f"{server.root}/{mode}/toy.model", sha256)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.go_on.set()
        server.shutdown()


def toy_entry(address, sha256=None):
    return Entry("toy", address, Licence("MIT"), "", sha256=sha256)


@pytest.mark.parametrize("sha256", [None, SHA256], ids=["unpinned", "pinned"])
def test_redirected_fetched_once_and_repaired(server, tmp_path, capsys, sha256):
    entry = server.entry("moved", sha256)
    assert fetch(entry) == fetch(entry) == CONTENT and len(server.paths) == 2
    assert "Fetching toy: 100%" in capsys.readouterr().err
    cached = tmp_path / "cache" / "models" / "toy.model"
    cached.write_bytes(BODIES["other"])
    assert fetch(entry) == CONTENT == cached.read_bytes()


def test_a_server_that_gives_no_size(server):
    assert fetch(server.entry("unsized")) == CONTENT


@pytest.mark.parametrize(
    ("mode", "sha256", "cause"),
    [
        ("missing", None, "404"),
        ("loop", None, "redirect"),
        ("truncated", None, "IncompleteRead"),
        ("closed", None, "not a whole checkpoint"),
        ("page", None, "not a whole checkpoint"),
        ("json", None, "not a whole checkpoint"),
        ("stalls", None, "timed out"),
        ("other", SHA256, "SHA256 hash .* does not match"),
    ],
)
def test_a_failure_says_which_file_goes_where(server, tmp_path, monkeypatch, mode, sha256, cause):
    if mode == "stalls":
        monkeypatch.setattr(download, "STALL_LIMIT", 0.5)
    entry = server.entry(mode, sha256)
    with pytest.raises(
        ModelError, match=f"(?s){cause}.*download {entry.address} and put it as toy.model .*GPCALC_MODELS"
    ):
        fetch(entry)
    assert not (tmp_path / "cache" / "models").exists()
    (tmp_path / "toy.model").write_bytes(CONTENT)
    monkeypatch.setenv("GPCALC_MODELS", str(tmp_path))
    assert fetch(entry) == CONTENT


@pytest.mark.parametrize(
    ("faults", "sha256"),
    [(["busy", "dropped"], None), (["truncated", "closed"], None), (["other"], SHA256), (["stalls"], None)],
)
def test_a_passing_failure_is_retried(server, monkeypatch, faults, sha256):
    monkeypatch.setattr(download, "STALL_LIMIT", 2)
    server.faults += faults
    assert fetch(server.entry("good", sha256)) == CONTENT
    assert len(server.paths) == len(faults) + 1


def test_a_lasting_failure_gets_three_attempts(server):
    with pytest.raises(ModelError, match="503"):
        fetch(server.entry("busy"))
    assert len(server.paths) == 3


def test_a_proxy_is_used_and_a_dead_host_or_proxy_is_named(server, monkeypatch):
    with socket.socket() as deaf:  # it holds a port on which nobody listens
        deaf.bind(("127.0.0.1", 0))
        unreachable = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        entry = toy_entry(f"{unreachable}/good/toy.model")
        with pytest.raises(ModelError, match="Connection refused"):
            fetch(entry)
        monkeypatch.setenv("http_proxy", unreachable)
        with pytest.raises(ModelError, match=r"(?i)connect to proxy.*Connection refused"):
            fetch(server.entry("good"))
        monkeypatch.setenv("http_proxy", server.root)
        assert fetch(entry) == CONTENT and server.paths == [entry.address]


def test_a_certificate_is_checked_against_those_that_python_trusts(server, tmp_path, monkeypatch):
    certificate = tmp_path / "site.pem"
    key = tmp_path / "site.key"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=site -addext subjectAltName=IP:127.0.0.1".split()  # noqa: SIM905
    subprocess.run(["openssl", *request, "-out", certificate, "-keyout", key], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    server.get_request = lambda: (context.wrap_socket(server.socket.accept()[0], server_side=True), None)
    entry = toy_entry(f"https://127.0.0.1:{server.server_port}/good/toy.model")
    with pytest.raises(ModelError, match="CERTIFICATE_VERIFY_FAILED"):
        fetch(entry)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    assert fetch(entry) == CONTENT


def start_fetching(entry, scratch):
    """A process that prints the file's size, and whether it imported pooch."""
    code = f"""
        import sys
        from gpcalc.catalogue.entries import Entry, Licence
        from gpcalc.catalogue.fetch import fetch
        print(len(fetch({entry!r})), "pooch" in sys.modules)
    """
    return start_python(code, env=os.environ | {"TMPDIR": str(scratch)})


def test_processes_that_fetch_at_once_share_one_download(server, tmp_path):
    entry = server.entry("stalls")
    first = start_fetching(entry, tmp_path)
    assert server.stalling.wait(60)
    threading.Timer(0.5, server.go_on.set).start()
    assert fetch(entry) == CONTENT
    assert output_of(first).split() == [str(len(CONTENT)), "True"]
    assert len(server.paths) == 1


def test_a_killed_download_leaves_nothing_that_looks_whole(server, tmp_path):
    server.faults.append("stalls")
    with start_fetching(server.entry("good"), tmp_path) as process:
        assert server.stalling.wait(60)
        process.kill()
    assert not list(tmp_path.rglob("toy.model*"))
    assert fetch(server.entry("good")) == CONTENT


def test_a_cache_that_an_earlier_release_filled_needs_neither_the_network_nor_pooch(server, tmp_path):
    models = tmp_path / "cache" / "models"
    models.mkdir(parents=True)
    (models / "toy.model").write_bytes(CONTENT)
    assert fetch(server.entry("missing", SHA256)) == CONTENT
    (models / "toy.model.sha256").write_text(SHA256)
    assert output_of(start_fetching(server.entry("missing"), tmp_path)).split() == [str(len(CONTENT)), "False"]
    assert server.paths == []


def test_a_cache_that_cannot_be_written(server, tmp_path):
    (tmp_path / "cache").touch()  # unlike permission bits, this stops root too
    assert fetch(server.entry("good")) == CONTENT


def test_a_non_commercial_licence_is_shown_once(server, monkeypatch):
    entry = dataclasses.replace(find_entry("mace-omat-0"), address=server.entry("good").address)
    monkeypatch.setattr(source, "find_entry", lambda _: entry)
    with pytest.warns(GPCalcWarning, match="mace-omat-0-medium is under the Academic .* forbids commercial use"):
        GPCalculator("mace-omat-0")
    with warnings.catch_warnings(action="error"):
        GPCalculator("mace-omat-0")
