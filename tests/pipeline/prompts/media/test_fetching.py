"""Files are fetched together, within bounds."""

import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from pipeline.prompts.media import fetching
from pipeline.resume import journal
from tests.support.commands import CHECKOUT
from tests.support.projects import Project
from tests.support.stand_in import without_ray
from tests.support.vision import vision_model


@pytest.fixture
def server():
    """It answers a path with `slow` in it once `may_answer()` is true, and notes whether it had to give up on that."""
    state = SimpleNamespace(may_answer=lambda: True, gave_up=False, seen=set())

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.seen.add(self.path)
            deadline = time.monotonic() + 20
            while "slow" in self.path and not (state.gave_up or state.may_answer()):
                state.gave_up = time.monotonic() > deadline
                time.sleep(0.01)
            file = CHECKOUT / "examples/images" / self.path.rpartition("/")[2]
            content = file.read_bytes() if file.exists() else b""
            self.send_response(200 if content else 404)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        state.url = f"http://127.0.0.1:{running.server_port}"
        yield state
        running.shutdown()


@pytest.fixture
def project(zoo, tmp_path, monkeypatch, server):
    monkeypatch.setattr(fetching, "PATIENCE_SECONDS", 0.02)
    project = Project(tmp_path, vision_model(zoo, "smolvlm"))
    project.asked = without_ray(monkeypatch)
    project.overrides = ["prompt.image_column=image", f"prompt.media_roots={server.url}", "output.max_error_rate=1"]

    def name_images(*paths):
        for number, path in enumerate(paths):  # a part for each
            project.write(f"{number}.jsonl", [{"prompt": "What?" + "?" * number, "image": f"{server.url}/{path}"}])

    project.name_images = name_images
    return project


def test_other_rows_are_answered_while_one_file_is_slow_and_each_keeps_its_own(project, server, monkeypatch):
    project.name_images("slow/1.png", "2.png", "none.png", "3.png")
    server.may_answer = lambda: len(project.asked) >= 2
    rows = project.run().table().to_pylist()
    assert (server.gave_up, [row["error"] is None for row in rows]) == (False, [True, True, False, True])
    images = {request.row: request.images[0].key for request in project.asked}
    project.asked.clear()
    server.may_answer = lambda: True
    monkeypatch.setattr(fetching, "MAX_ROW_BYTES", 10)  # so each is read in its turn
    assert project.fresh() == rows
    assert {request.row: request.images[0].key for request in project.asked} == images


@pytest.mark.parametrize(("module", "bound", "value"), [(fetching, "MAX_ROWS", 2), (journal, "BACKLOG_BYTES", 3000)])
def test_reading_ahead_of_slow_files_has_a_bound(project, server, monkeypatch, module, bound, value):
    monkeypatch.setattr(module, bound, value)
    project.name_images("slow/1.png", "slow/2.png", *(f"{number}.png" for number in range(3, 7)))
    seen_meanwhile = []
    timer = threading.Timer(0.3, lambda: seen_meanwhile.append(len(server.seen)))

    def may_answer():
        with lock:
            if not timer.ident:
                timer.start()
        return bool(seen_meanwhile)

    lock, server.may_answer = threading.Lock(), may_answer
    assert (project.run().rows_failed, seen_meanwhile[0] <= 2) == (0, True)
