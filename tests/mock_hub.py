"""A Hugging Face hub on loopback."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

COMMIT = "c0" * 20


class Hub(BaseHTTPRequestHandler):
    """A hub on loopback that holds one model, under any name that starts with org/tiny."""

    def do_GET(self):
        self.server.paths.append(path := unquote(self.path.partition("?")[0]))
        name = path.partition("/resolve/")[2].partition("/")[2]
        if "org/gated" in path:
            self.reply(403, b"{}", error="GatedRepo")
        elif "org/tiny" not in path:
            self.reply(404, b"{}", error="RepoNotFound")
        elif re.fullmatch(r"/api/models/org/[\w-]+(/revision/(main|v1))?", path):
            self.reply(200, json.dumps({"id": "org/tiny", "sha": COMMIT}).encode())
        elif "/tree/" in path:
            tree = [
                {"type": "file", "path": file, "size": len(data), "oid": digest(data)}
                for file, data in self.server.files.items()
            ]
            self.reply(200, json.dumps(tree).encode())
        elif name in self.server.files and (wanted := self.headers["Range"]):
            first, last = map(int, re.findall(r"\d+", wanted))
            self.reply(206, self.server.files[name][first : last + 1])
        elif name in self.server.files:
            self.server.downloads += [name] * (self.command == "GET")
            self.reply(200, self.server.files[name])
        else:
            self.reply(404, b"{}", error="EntryNotFound" if name else "RevisionNotFound")

    do_HEAD = do_GET

    def reply(self, status, body, error=""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", digest(body))
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


@contextmanager
def mock_hub(files, home, program):
    """Its `open_models` runs the program with arguments, and gives the lines that it prints."""

    def open_models(*arguments):
        # The hub's client reads its settings once, on import, so it needs a process of its own.
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("HF_", "HUGGING")) and "proxy" not in name.lower()
        }
        environment["HF_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
        environment |= {"HF_HOME": str(home), "HF_HUB_DISABLE_TELEMETRY": "1"}
        command = [sys.executable, "-c", program, *arguments]
        return subprocess.check_output(command, env=environment, text=True).splitlines()

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.paths, server.open_models = [], open_models
        server.files, server.downloads = files, []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()
