"""A Hub on loopback, which answers the routes that the Hub's client asks to download a model."""

import hashlib
import http.server
import json
import threading
import urllib.parse

COMMIT = "c0ffee" * 6 + "c0de"
TOKEN = "hf_example"


class MockHub(http.server.ThreadingHTTPServer):
    """`repos` maps an id to its files. Those named gated or private need `TOKEN`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.downloads, self.requests = {}, [], 0
        self.failure = None  # A status with which to answer everything.
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": str(len(body))}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        self.server.requests += 1
        if self.server.failure:
            return self.reply(self.server.failure)
        path = urllib.parse.unquote(urllib.parse.urlparse(self.path).path)
        parts = path.removeprefix("/api/models").split("/", 5)[1:]
        repo = "/".join(parts[:2])
        route, revision, name = parts[2:] + ["revision", "main", ""][len(parts[2:]) :]
        is_allowed = self.headers["Authorization"] == f"Bearer {TOKEN}"
        if repo not in self.server.repos or ("private" in repo and not is_allowed):
            status = 404 if self.headers["Authorization"] else 401
            return self.reply(status, X_Error_Code="RepoNotFound")
        if revision not in ("main", "v2", COMMIT):
            return self.reply(404, X_Error_Code="RevisionNotFound")
        files = self.server.repos[repo]
        digests = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        if route == "revision":
            siblings = [{"rfilename": name} for name in files]
            access = {"private": "private" in repo, "gated": "gated" in repo and "auto"}
            return self.reply(200, {"id": repo, "sha": COMMIT, "siblings": siblings, **access})
        if route == "tree":
            tree = [
                {"type": "file", "path": n, "size": len(files[n]), "oid": digests[n]} for n in files
            ]
            return self.reply(200, tree)
        if "gated" in repo and not is_allowed:  # Its listing is public.
            return self.reply(401, X_Error_Code="GatedRepo")
        if name not in files:
            return self.reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=COMMIT)
        if self.command == "GET":
            self.server.downloads.append(name)
        self.reply(200, files[name], ETag=f'"{digests[name]}"', X_Repo_Commit=COMMIT)

    do_HEAD = do_GET
