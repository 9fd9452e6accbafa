"""What counts as progress, in an actor and in the pool."""

import threading
from pathlib import Path

from expert_actors.progress import Progress
from moeray.checkpoint.files import ModelFiles
from tests.support.served import wait_until


def test_a_start_progresses_while_its_own_thread_computes():
    progress, working, done = Progress(), threading.Event(), threading.Event()

    @progress.starting(ModelFiles("model", Path()))
    def start():
        working.wait()
        while not done.is_set():
            pass

    threading.Thread(target=start).start()
    try:
        sum(range(20_000_000))
        assert progress.read() == 0
        working.set()
        wait_until(lambda: progress.read() > 1)
    finally:
        working.set()
        done.set()


def test_a_start_progresses_while_its_download_grows(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    blobs, progress = tmp_path / "models--org--model" / "blobs", Progress()
    with progress.starting(ModelFiles("org/model", Path(), revision="0" * 40)):
        before = progress.read()
        blobs.mkdir(parents=True)
        (blobs / "weights.incomplete").write_bytes(b"x" * (1 << 20))
        assert progress.read() >= before + (1 << 20) // 512
