"""Enough of the Hugging Face Hub's HTTP interface to push a folder and fetch it, on 127.0.0.1."""

import base64
import hashlib
import http.server
import json
import os
import re
import threading


class LocalHub(http.server.ThreadingHTTPServer):
    def __init__(self, user):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.user, self.files, self.private = user, {}, {}
        self.announced_commit = (
            None  # A mirror may be behind the commit that it gives as the newest.
        )
        # For a path that holds a key: a status and an error code, or None to stall.
        self.refusals = {}
        self.downloaded, self.closing = [], threading.Event()
        self.address = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def environment(self, home):
        settings = {
            "HF_ENDPOINT": self.address,
            "HF_HOME": str(home),
            "HF_TOKEN": "local",
            "HF_HUB_DISABLE_XET": "1",
        }
        settings["JAXDIFF_CACHE"] = str(home / "jaxdiff")
        return {
            name: value for name, value in os.environ.items() if not name.startswith("HF_HUB_CACHE")
        } | settings

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()


def _digest(value):
    return hashlib.sha1(repr(value).encode()).hexdigest()


class _Handler(http.server.BaseHTTPRequestHandler):
    def reply(self, value, status=200, **headers):
        body = value if isinstance(value, bytes) else json.dumps(value).encode()
        self.send_response(status)
        for name, header in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), header)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def do_GET(self):
        found = re.fullmatch(
            r"(?:/api/models)?/([^/]+/[^/]+)(?:/(\w+)/[^/]+(?:/(.*))?)?",
            self.path.partition("?")[0],
        )
        files = self.server.files.get(found and found[1])
        refusals = [refusal for key, refusal in self.server.refusals.items() if key in self.path]
        if refusals == [None]:
            self.server.closing.wait()
        elif refusals:
            self.reply({"error": "refused"}, refusals[0][0], X_Error_Code=refusals[0][1])
        elif files is None:
            self.reply({"error": "no such repository"}, 404, X_Error_Code="RepoNotFound")
        elif f"/tree/{self.server.announced_commit}" in self.path:
            self.reply({}, 404)
        elif found[2] == "resolve":
            self.server.downloaded.append(found[3])
            self.reply(files[found[3]], ETag=_digest(files[found[3]]), X_Repo_Commit=_digest(files))
        elif found[2] == "tree":
            self.reply(
                [
                    {"type": "file", "path": name, "size": len(x), "oid": _digest(x)}
                    for name, x in files.items()
                ]
            )
        else:
            commit = self.server.announced_commit or _digest(files)
            self.reply(
                {"id": found[1], "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            )

    do_HEAD = do_GET

    def do_POST(self):
        hub, parts = self.server, self.path.partition("?")[0].split("/")
        lines = [
            json.loads(line)
            for line in self.rfile.read(int(self.headers["Content-Length"])).splitlines()
        ]
        if parts[2] == "repos":
            name, request = f"{lines[0]['organization']}/{lines[0]['name']}", lines[0]
            if request["organization"] != hub.user:
                return self.reply({"error": "not your name"}, 403)
            hub.files.setdefault(name, {})
            hub.private.setdefault(
                name, request.get("private") or request.get("visibility") == "private"
            )
            return self.reply({"url": f"{hub.address}/{name}"})
        if parts[2] == "validate-yaml":
            return self.reply({})
        name = "/".join(parts[3:5])
        if parts[5] == "preupload":
            modes = [
                {"path": file["path"], "uploadMode": "regular", "shouldIgnore": False}
                for file in lines[0]["files"]
            ]
            return self.reply({"files": modes})
        for line in lines[1:]:
            hub.files[name].pop(line["value"]["path"], None)
            if line["key"] == "file":
                hub.files[name][line["value"]["path"]] = base64.b64decode(line["value"]["content"])
        commit = _digest(hub.files[name])
        return self.reply(
            {"commitUrl": f"{hub.address}/{name}/commit/{commit}", "commitOid": commit}
        )

    def log_message(self, *_):
        pass
