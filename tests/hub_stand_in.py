"""A stand-in for the Hub on loopback, with the routes that the real client calls to push and pull a model."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "stand-in-token"


@dataclass
class Repo:
    private: bool
    branches: dict = field(default_factory=lambda: {"main": {}})
    commits: int = 0

    def sha(self, branch):
        return hashlib.sha1(repr(sorted(self.branches[branch].items())).encode()).hexdigest()

    def branch(self, revision):
        return next((name for name in self.branches if revision in (name, self.sha(name))), None)


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, body, status=200, **headers):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(content), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    @property
    def is_signed_in(self):
        return self.headers.get("Authorization") == f"Bearer {TOKEN}"

    def do_POST(self):
        path, body = urlsplit(self.path).path, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if path == "/api/validate-yaml":
            refused = b"unheard-of" in body
            return self.reply({"errors": [{"message": "unknown licence"}]}, 400) if refused else self.reply({})
        if not self.is_signed_in:
            return self.reply({"error": "Invalid token"}, 401)
        if path == "/api/repos/create":
            request = json.loads(body)
            name = f"{request['organization']}/{request['name']}"
            is_private = bool(request.get("private")) or request.get("visibility") == "private"
            self.server.repos.setdefault(name, Repo(is_private))
            return self.reply({"url": f"{self.server.url}/{name}"})
        name, action, branch = re.fullmatch(r"/api/models/([^/]+/[^/]+)/(\w+)/(.+)", path).groups()
        repo = self.server.repos[name]
        if action == "branch":
            repo.branches.setdefault(branch, dict(repo.branches["main"]))
            return self.reply({})
        if action == "preupload":
            files = [
                {"path": one["path"], "uploadMode": "regular", "shouldIgnore": False}
                for one in json.loads(body)["files"]
            ]
            return self.reply({"files": files})
        if "full" in name:
            return self.reply({"error": "Storage is full"}, 403)
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                repo.branches[branch][line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del repo.branches[branch][line["value"]["path"]]
        repo.commits += 1
        return self.reply(
            {"commitUrl": f"{self.server.url}/{name}/commit/{repo.sha(branch)}", "commitOid": repo.sha(branch)}
        )

    def do_GET(self):
        route = re.fullmatch(
            r"(?:/api/models)?/([^/]+/[^/]+)(?:/(\w+)/([^/]+)/?(.*))?", unquote(urlsplit(self.path).path)
        )
        name, action, revision, file = route.groups() if route else [None] * 4
        repo = self.server.repos.get(name)
        if repo is None or (repo.private and not self.is_signed_in):
            return self.reply({}, 404, X_Error_Code="RepoNotFound")
        if (branch := repo.branch(revision or "main")) is None:
            return self.reply({}, 404, X_Error_Code="RevisionNotFound")
        files, sha = repo.branches[branch], repo.sha(branch)
        oids = {path: hashlib.sha1(content).hexdigest() for path, content in files.items()}
        if action in (None, "revision"):
            return self.reply(
                {"id": name, "sha": sha, "private": repo.private, "siblings": [{"rfilename": one} for one in files]}
            )
        if action == "tree" and not file:
            return self.reply(
                [{"type": "file", "path": one, "size": len(files[one]), "oid": oids[one]} for one in files]
            )
        if action == "resolve" and file in files:
            return self.reply(files[file], ETag=f'"{oids[file]}"', X_Repo_Commit=sha)
        return self.reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=sha)

    do_HEAD = do_GET


@contextmanager
def serve():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.repos, server.url = {}, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def client_environment(server, home, environment):
    """Variables that point a fresh process at the stand-in, with an empty cache and no token."""
    kept = {name: value for name, value in environment.items() if not name.startswith(("HF_", "HUGGING"))}
    return kept | {
        "HF_ENDPOINT": server.url,
        "HF_HOME": str(home),
        "HF_HUB_DISABLE_XET": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
