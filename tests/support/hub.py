"""A Hugging Face hub on the loopback interface, with its own cache, whose requests can be made to fail."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants, hf_api
from huggingface_hub.utils import _http


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits = {}  # (repository, commit or branch) -> (commit, {name: bytes})
        self.failing = None  # a pattern of the paths that get status 503
        self.is_mirror = False  # which lists no files, and sends none of the hub's error codes
        self.requests = []
        self.tokens = set()  # the Authorization header of every request

    def publish(self, repository, folder, branch="main"):
        files = {f.relative_to(folder).as_posix(): f.read_bytes() for f in folder.rglob("*") if f.is_file()}
        commit = hashlib.sha1(f"{repository} {len(self.commits)}".encode()).hexdigest()
        self.commits[repository, branch] = self.commits[repository, commit] = commit, files
        return commit

    def answer(self, path):
        """A status, headers and a body."""
        self.requests.append(path)
        if self.failing and re.search(self.failing, path):
            return 503, {}, b""
        if self.is_mirror and path.startswith("/api/"):
            return 404, {}, b""
        route = re.fullmatch(
            r"(?:/api/models)?/([^/]+/[^/]+)(?:/(resolve|tree|revision)/([^/]+)/?(.*))?", path
        )
        if route is None or (route[1], "main") not in self.commits:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        repository, kind, revision, name = route.groups()
        if (repository, revision or "main") not in self.commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        commit, files = self.commits[repository, revision or "main"]
        tags = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        if kind == "tree":
            inside = [file for file in files if file.startswith(name)]
            tree = [{"type": "file", "path": f, "size": len(files[f]), "oid": tags[f]} for f in inside]
            return 200, {}, json.dumps(tree).encode()
        if kind != "resolve":
            info = {"id": repository, "sha": commit, "siblings": [{"rfilename": file} for file in files]}
            return 200, {}, json.dumps(info).encode()
        if name not in files:
            return (
                404,
                {} if self.is_mirror else {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit},
                b"",
            )
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{tags[name]}"'}, files[name]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.tokens.add(self.headers.get("Authorization"))
        status, headers, body = self.server.answer(unquote(urlsplit(self.path).path))
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


def serve(tmp_path, monkeypatch):
    with Hub() as server:
        address = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub-cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        for api in filter(lambda api: isinstance(api, hf_api.HfApi), _shared_clients()):
            monkeypatch.setattr(api, "endpoint", address)
        # The client waits between its retries.
        monkeypatch.setattr(_http, "time", SimpleNamespace(**vars(_http.time) | {"sleep": lambda _: None}))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def _shared_clients():
    from transformers.utils import hub

    return [hf_api.api, hub.hf_api() if hasattr(hub, "hf_api") else None]
