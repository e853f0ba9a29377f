"""Finding a model's files, through the real client and a small hub on loopback."""

import hashlib
import http.server
import json
import threading
import urllib.parse

import huggingface_hub
import pytest
from huggingface_hub import constants

import patchweave
from patchweave.models import hub
from support import flat

OLD, NEW = "a" * 40, "b" * 40
COMMITS = {
    OLD: {"config.json": b'{"age": "old"}', "pytorch_model.bin": b"pickle"},
    NEW: {"config.json": b'{"age": "new"}', "chat_template.jinja": b"{{ messages }}", "tokenizer.json": b"{}"},
}


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path = urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
        self.server.asked.append(path)
        action, *rest = path.partition("/us/model/")[2].split("/")
        revision = rest[0] if rest else "main"
        commit = self.server.refs.get(revision, revision)
        files = COMMITS.get(commit)
        if self.server.refuses or files is None:
            return self.reply(403 if self.server.refuses else 404, b"", commit)
        if action == "resolve":
            return self.reply(200, files[rest[1]], commit)
        tree = [
            {"type": "file", "path": n, "size": len(d), "oid": hashlib.sha1(d).hexdigest()} for n, d in files.items()
        ]
        info = {"id": "us/model", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return self.reply(200, json.dumps(tree if action == "tree" else info).encode(), commit)

    do_HEAD = do_GET

    def reply(self, status, body, commit):
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": commit}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.refs, server.asked, server.refuses = {"main": NEW, "v1": OLD}, [], False
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
        yield server
        server.shutdown()


def test_a_revision_is_followed_and_its_commit_known(server):
    assert [hub.read_config(name, "config.json")["age"] for name in ("us/model", "us/model@v1")] == ["new", "old"]
    assert hub.commit_of("us/model@v1") == OLD and hub.pinned("us/model") == f"us/model@{NEW}"
    with pytest.raises(hub.HubError, match="v2"):
        hub.find_file("us/model@v2", "config.json")


def test_all_files_are_of_one_commit_though_the_branch_moves(server):
    hub.find_file("us/model", "config.json")
    server.refs["main"] = OLD
    assert hub.find_file("us/model", "tokenizer.json").parent.name == NEW


def test_a_refusal_is_not_taken_for_a_missing_file(server):
    hub.find_file("us/model", "config.json")
    server.refuses = True
    assert hub.find_file("us/model", "chat_template.json") is None
    with pytest.raises(hub.HubError, match=r"chat_template\.jinja"):
        hub.find_file("us/model", "chat_template.jinja")


def test_a_snapshot_serves_offline_and_a_partial_one_says_what_it_lacks(server, monkeypatch):
    huggingface_hub.snapshot_download("us/model", allow_patterns="*.json")
    server.asked.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert hub.read_config("us/model", "config.json") == {"age": "new"} and hub.commit_of("us/model") == NEW
    assert hub.read_config("us/model", "processor_config.json") == {}
    with pytest.raises(hub.HubError, match=r"chat_template\.jinja"):
        hub.find_file("us/model", "chat_template.jinja")
    assert server.asked == []


def test_pickled_weights_are_refused_with_advice_and_never_fetched(server, tmp_path):
    with pytest.raises(patchweave.UsageError, match=r"\.bin.*save_pretrained"):
        patchweave.build(flat(tmp_path / "a.png", "red"), tmp_path / "out", weights="us/model@v1")
    assert not any(path.endswith(".bin") for path in server.asked)
