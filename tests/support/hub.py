"""A model hub on loopback, with one public repository whose main branch can move."""

import json
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

API, FILES = "/api/models/maker/model", "/maker/model/resolve/"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.commits, self.main = f"http://127.0.0.1:{self.server_port}", {}, None
        threading.Thread(target=self.serve_forever, args=[0.05]).start()

    def push(self, folder):
        self.main = sha1(str(folder).encode()).hexdigest()
        files = (each for each in Path(folder).rglob("*") if each.is_file())
        self.commits[self.main] = {str(x.relative_to(folder)): x.read_bytes() for x in files}
        return self.main

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        if path.startswith(FILES):
            kind, (revision, name) = "file", path.removeprefix(FILES).split("/", 1)
        else:
            _, kind, revision = (path.removeprefix(API).rstrip("/") or "/revision/main").split("/")
        commit = self.server.main if revision == "main" else revision
        if (files := self.server.commits.get(commit)) is None:
            return self._send(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        if kind == "file":
            headers = {"ETag": sha1(files[name]).hexdigest(), "X-Repo-Commit": commit}
            return self._send(200, files[name], headers)
        listing = [
            {"type": "file", "path": name, "size": len(data), "oid": sha1(data).hexdigest()}
            for name, data in files.items()
        ]
        info = {"id": "maker/model", "sha": commit, "siblings": [{"rfilename": x} for x in files]}
        return self._send(200, json.dumps(listing if kind == "tree" else info).encode(), {})

    do_HEAD = do_GET

    def _send(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass
