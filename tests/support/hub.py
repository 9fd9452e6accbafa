"""A Hugging Face hub on loopback, with as much of the real one's HTTP API as downloads use."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_API = r"/api/models/(?P<name>[^/]+/[^/]+)(/(?P<call>revision|tree)/(?P<revision>[^/]+))?"
_FILE = r"/(?P<name>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<file>.+)"


@dataclass
class Hub:
    url: str = ""
    token: str = "hf_right"
    gated: set[str] = field(default_factory=set)
    requests: list[tuple[str, str]] = field(default_factory=list)
    commits: dict[tuple[str, str], tuple[str, dict[str, bytes]]] = field(default_factory=dict)

    def publish(self, name, folder, branch="main"):
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        commit = _digest(repr(files).encode())
        self.commits[name, branch] = self.commits[name, commit] = commit, files
        return commit

    def answer(self, path, headers):
        """The status, the headers and the body."""
        token = headers.get("Authorization", "").removeprefix("Bearer ")
        if token not in ("", self.token):
            return 401, {"X-Error-Message": "Invalid credentials in Authorization header"}, b""
        if not (match := re.fullmatch(_API, path) or re.fullmatch(_FILE, path)):
            return 404, {}, b""
        name, revision = match["name"], match["revision"] or "main"
        if (name, "main") not in self.commits:
            return 404 if token else 401, {"X-Error-Code": "RepoNotFound"}, b""
        if (name, revision) not in self.commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        commit, files = self.commits[name, revision]
        if not (file := match.groupdict().get("file")):  # which a gated model shows to anyone
            tree = [
                {"type": "file", "path": each, "size": len(content), "oid": _digest(content)}
                for each, content in files.items()
            ]
            body = tree if match["call"] == "tree" else {"id": name, "sha": commit}
            return 200, {}, json.dumps(body).encode()
        if name in self.gated and not token:
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        if file not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        found = {"X-Repo-Commit": commit, "ETag": f'"{_digest(files[file])}"'}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", headers.get("Range", "")):
            return 206, found, files[file][int(span[1]) : int(span[2]) + 1]
        return 200, found, files[file]


@contextmanager
def running_hub():
    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlsplit(self.path).path)
            hub.requests.append((self.command, path))
            status, headers, body = hub.answer(path, self.headers)
            self.send_response(status)
            for header in (headers | {"Content-Length": len(body)}).items():
                self.send_header(*header)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        def do_HEAD(self):
            self.do_GET()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        hub.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            server.shutdown()


def _digest(content):
    return hashlib.sha1(content).hexdigest()
