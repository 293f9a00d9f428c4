"""The part of the Hugging Face hub's HTTP API that downloads use, on loopback."""

import json
import re
import threading
from contextlib import contextmanager
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPOSITORY = "example/model"


class MockHub(ThreadingHTTPServer):
    """Serves `REPOSITORY`. `downloads` lists the name of each file that was sent."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files_by_commit, self.commits_by_revision, self.downloads = {}, {}, []

    def push_commit(self, files, branch="main"):
        """`files` maps names to bytes or JSON values. Returns the commit's hash."""
        commit = sha1(str(len(self.files_by_commit)).encode()).hexdigest()
        self.files_by_commit[commit] = {
            name: content if isinstance(content, bytes) else json.dumps(content).encode()
            for name, content in files.items()
        }
        self.commits_by_revision |= {branch: commit, commit: commit}
        return commit

    def stop(self):
        self.shutdown()
        self.server_close()


@contextmanager
def run_mock_hub():
    hub = MockHub()
    threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield hub
    finally:
        hub.stop()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        pattern = rf"(?:/api/models)?/{REPOSITORY}(?:/(revision|tree|resolve)/([^/]+)(?:/(.+))?)?"
        if not (match := re.fullmatch(pattern, unquote(urlsplit(self.path).path))):
            return self._send_reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        route, revision, name = match.groups()
        if not (commit := self.server.commits_by_revision.get(revision or "main")):
            return self._send_reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        files = self.server.files_by_commit[commit]
        if route == "resolve":
            if self.command == "GET":
                self.server.downloads.append(name)
            headers = {"X-Repo-Commit": commit, "ETag": sha1(files[name]).hexdigest()}
            return self._send_reply(200, files[name], headers)
        if route == "tree":
            body = [
                {"type": "file", "path": path, "size": len(content), "oid": sha1(content).hexdigest()}
                for path, content in files.items()
            ]
        else:
            body = {"id": REPOSITORY, "sha": commit, "siblings": [{"rfilename": path} for path in files]}
        self._send_reply(200, json.dumps(body).encode(), {})

    do_HEAD = do_GET

    def _send_reply(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
