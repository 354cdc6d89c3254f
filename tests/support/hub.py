"""A stand-in for the Hub on loopback, which serves folders as repositories and can be told to fail."""

import hashlib
import re
import threading
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c" * 40


class Hub:
    def __init__(self, address="127.0.0.1"):
        self.repositories = {}  # folders by name
        self.refusal = lambda path: None  # an HTTP status, or None
        self.refusal_headers = {}
        self.requests = Counter()  # by the last part of the path
        hub = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                status, headers, body = hub._answer(self.path)
                self.send_response(status)
                for name, value in (headers | {"Content-Length": len(body)}).items():
                    self.send_header(name, str(value))
                self.end_headers()
                if self.command == "GET":
                    self.wfile.write(body)

            do_HEAD = do_GET

            def handle(self):
                with suppress(ConnectionError):  # the client has given up
                    super().handle()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer((address, 0), Handler)
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        self.url = f"http://{address}:{self._server.server_port}"

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def _answer(self, path):
        self.requests[path.rpartition("/")[2]] += 1
        if status := self.refusal(path):
            return status, self.refusal_headers, b""
        match = re.fullmatch(r"/([^/]+/[^/]+)/resolve/[^/]+/([^?]+)(\?.*)?", path)
        if match is None:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        if match[1] not in self.repositories:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        file = self.repositories[match[1]] / match[2]
        if not file.is_file():
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}, b""
        content = file.read_bytes()
        return 200, {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha256(content).hexdigest()}"'}, content
