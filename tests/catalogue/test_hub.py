"""Gated repositories, against a local server that answers as Hugging Face does."""

import http.server
import os
import threading

import pytest

from tests.helpers import output_of, start_python

pytest.importorskip("huggingface_hub")


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        content = self.server.files.get(self.path.removeprefix("/facebook/UMA/resolve/main/"), b"")
        status = 404 if not content else 200 if self.headers["Authorization"] == "Bearer granted" else 401
        self.send_response(status)
        granted = {"X-Repo-Commit": "a" * 40, "ETag": f'"{len(content)}"'}
        headers = {"X-Error-Code": "GatedRepo"} if status == 401 else granted
        for name, value in (headers | {"Content-Length": str(len(content))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content * (self.command == "GET"))

    do_HEAD = do_GET


def test_a_refusal_says_how_to_get_access_and_a_token_opens_it(tmp_path, uma_models):
    code = """
        import os
        from gpcalc import ModelError
        from gpcalc.catalogue.source import resolve_model
        for name, token in (("uma-s-1p2", ""), ("uma-s-1p2.pt", "granted"), ("uma-m-1p1", "granted")):
            os.environ["HF_TOKEN"] = token
            try:
                source = resolve_model(name)
                print(len(source.content), source.table)
            except ModelError as error:
                print(error)
    """
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        weights = (uma_models / "uma-1.2.pt").read_bytes()
        server.files = {"checkpoints/uma-s-1p2.pt": weights, "references/iso_atom_elem_refs.yaml": b"table"}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        variables = {name: value for name, value in os.environ.items() if not name.upper().endswith("_PROXY")}
        variables |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        variables |= {"FAIRCHEM_CACHE_DIR": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "0"}
        try:
            refused, granted, absent = output_of(start_python(code, env=variables)).splitlines()
        finally:
            server.shutdown()
    assert "Ask for access at https://huggingface.co/facebook/UMA" in refused and "HF_TOKEN" in refused
    assert granted == f"{len(weights)} b'table'"
    assert "cannot fetch uma-m-1p1" in absent and "GPCALC_MODELS" in absent
