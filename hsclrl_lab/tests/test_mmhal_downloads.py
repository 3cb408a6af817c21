"""The downloads, from a server on loopback."""

import io
import os
import subprocess
import sys
import threading
import zipfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from hsclrl_lab.files import UserError
from hsclrl_lab.mmhal import coco, downloads


@pytest.fixture
def server(coco_directory, monkeypatch):
    """/a to /d are photos, and any other path a zip. The first faults[path] bodies are cut off."""
    hub = pytest.importorskip("huggingface_hub")
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for path in coco_directory.rglob("*.json"):
            archive.write(path, path.relative_to(coco_directory))
        for name in ("annotations/instances_train2017.json", "response_template.json", "images/a"):
            archive.writestr(name, "")

    def get_body(path):
        return (
            (coco_directory / "val2017/0.jpg").read_bytes() if len(path) == 2 else data.getvalue()
        )

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            self.send_header("Content-Length", len(get_body(self.path)))
            self.send_header("ETag", '"1"')
            self.send_header("X-Repo-Commit", "1" * 40)
            self.end_headers()

        def do_GET(self):
            server.served[self.path] += 1
            self.do_HEAD()
            is_complete = server.served[self.path] > server.faults.get(self.path, 0)
            self.wfile.write(get_body(self.path) if is_complete else b"half")

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.served = Counter()
        server.faults = {}
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        hub.close_session()
        monkeypatch.setattr(downloads, "COCO_URL", f"{server.url}/coco")
        monkeypatch.setattr(downloads, "VQA_URL", server.url + "/{}")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.slow
def test_two_runs_share_one_download_of_only_what_is_needed(server, tmp_path):
    server.faults["/coco"] = 1
    with ThreadPoolExecutor() as threads:
        list(
            threads.map(
                lambda f: f(tmp_path), [downloads.fetch_coco_labels, downloads.fetch_vqa] * 2
            )
        )
    assert server.served == {"/coco": 2, "/Questions": 1, "/Annotations": 1}
    names = {path.name for path in tmp_path.rglob("[!.]*.*")}
    assert names == {"instances_val2017.json", "captions_val2017.json", *coco.VQA_FILES}


@pytest.mark.slow
def test_benchmark_download_uses_hf_endpoint(server, tmp_path):
    code = (
        "from hsclrl_lab.mmhal import downloads, data; downloads.fetch_mmhal(data.DATA_DIRECTORY)"
    )
    hub = {
        "HF_ENDPOINT": server.url,
        "HF_HOME": "hub",
        "PYTHONPATH": str(Path(__file__).parents[2]),
    }
    # The user's token, timeouts and offline mode are for the real hub.
    environment = {name: x for name, x in os.environ.items() if not name.startswith("HF_")} | hub
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, check=True)
    assert (tmp_path / "data/mmhal/images/a").exists()


def test_failed_photo_is_retried_and_does_not_stop_the_others(server, tmp_path, monkeypatch):
    monkeypatch.setattr(downloads, "RETRIES", 0)
    urls = {tmp_path / name: f"{server.url}/{name}" for name in "abcd"}
    server.faults = {"/a": 1, "/b": 2}
    with pytest.raises(UserError, match=r"cannot download .*/b"):
        downloads.fetch_photos(urls)
    assert sorted(os.listdir(tmp_path)) == ["a", "c", "d"]
    downloads.fetch_photos(urls)
    assert server.served == {"/a": 2, "/b": 3, "/c": 1, "/d": 1}


def test_offline_mode_of_the_hub_does_not_block_other_servers(server, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert (downloads.fetch_coco_labels(tmp_path) / "annotations").exists()


def test_page_that_is_not_the_word_list_is_not_saved(server, tmp_path, monkeypatch):
    monkeypatch.setattr(downloads, "CHAIR_URL", f"{server.url}/page")
    with pytest.raises(UserError, match="did not return the word list"):
        downloads.fetch_chair_words(tmp_path)
    assert os.listdir(tmp_path) == []


def test_page_that_is_not_an_image_is_not_saved(server, tmp_path):
    with pytest.raises(UserError, match="/page did not return an image"):
        downloads.fetch_photos({tmp_path / "a.jpg": f"{server.url}/page"})
    assert os.listdir(tmp_path) == []


def test_zip_without_the_expected_file_is_reported(server, tmp_path, monkeypatch):
    monkeypatch.setattr(downloads, "VQA_FILES", ("other.json", "more.json"))
    with pytest.raises(UserError, match=r"has no .*other\.json"):
        downloads.fetch_vqa(tmp_path)
