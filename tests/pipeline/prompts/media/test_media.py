"""Which files a row may name, and that they are decoded as a person would see or hear them."""

import io
import os
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import soundfile
from PIL import Image

from pipeline.prompts.media.audio import read_waveform
from pipeline.prompts.media.files import MediaFile, is_converted, with_media
from pipeline.prompts.media.roots import MediaRoots
from pipeline.prompts.prompt import ROW_FILES
from pipeline.storage.files import File, locate
from workers.checkpoints.images import ImageError, open_image


def read(reference, roots=None, beside=None):
    """The file's content, or the error's message."""
    beside = beside and File(*locate(str(beside)))
    row, _ = with_media(
        {}, [str(reference)], [beside] if beside else [], MediaRoots(roots, files=[beside] if beside else [])
    )
    file = row[ROW_FILES][str(reference)]
    return file.content if isinstance(file, MediaFile) else file.message


@pytest.fixture
def folders(tmp_path, monkeypatch):
    for name in ("work", "data", "database"):
        (tmp_path / name).mkdir()
        (tmp_path / name / f"{name}.png").write_text(name)
        with zipfile.ZipFile(tmp_path / name / "all.zip", "w") as archive:
            archive.writestr("a.png", name)
    (tmp_path / "data/link.png").symlink_to(tmp_path / "database/database.png")
    (tmp_path / "work/linked").symlink_to(tmp_path / "database")
    monkeypatch.chdir(tmp_path / "work")
    return tmp_path


@pytest.mark.parametrize(
    "reference", ["{}/data/data.png", "data.png", "../data/data.png", "zip://a.png::../data/all.zip"]
)
def test_the_inputs_folder_and_the_working_folder_are_the_default_roots(folders, reference):
    assert read(reference.format(folders), beside=folders / "data/rows.csv") == b"data"
    assert read("work.png", beside=folders / "data/rows.csv") == b"work"
    assert "prompt.media_roots" in read("work.png", [f"{folders}/data"])


@pytest.mark.parametrize(
    "reference",
    [
        "{}/database/database.png",
        "file://{}/database/database.png",
        "file:{}/database/database.png",
        "{}/data/../database/database.png",
        "../database/database.png",
        "link.png",
        "linked/database.png",
        "zip://a.png::{}/database/all.zip",
    ],
)
def test_a_file_elsewhere_needs_its_root_and_does_not_show_that_it_exists(folders, reference):
    reference, beside = reference.format(folders), folders / "data/rows.csv"
    refusal = read(reference, beside=beside)
    assert f"in {folders}/database, add that to prompt.media_roots" in refusal
    assert read(reference, [f"{folders}/database"], beside) == b"database"
    for file in (folders / "database").iterdir():
        file.unlink()
    assert read(reference, beside=beside) == refusal


def test_other_chains_of_urls_are_refused(folders):
    assert "may chain URLs only" in read(f"simplecache::{folders}/database/database.png")


@pytest.fixture
def server():
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            target = self.path.partition("?to=")[2]
            self.send_response(302 if target else 200)
            self.send_header("Location", target)
            self.send_header("Content-Length", "2")
            self.end_headers()
            self.wfile.write(b"ok")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{running.server_port}", asked
        running.shutdown()


def test_a_url_needs_a_root_and_so_does_its_redirect(server):
    url, asked = server
    assert f"in {url}/open, add that to prompt.media_roots" in read(f"{url}/open/a.png")
    assert not asked
    for path in ("a.png", "a.png?to=/open/b.png"):
        assert read(f"{url}/open/{path}", [f"{url}/open/"]) == b"ok"
    for path in ("../shut/a.png", "%2e%2e/shut/a.png", "a.png?to=/shut/a.png"):
        assert f"in {url}/shut, add that" in read(f"{url}/open/{path}", [f"{url}/open"])
        assert f"in {url}/shut, add that" in read(path, [f"{url}/open"], beside=f"{url}/open/rows.csv")
    assert not any(path.startswith("/shut") or ".." in path for path in asked)
    assert read("a.png", beside=f"{url}/open/rows.csv") == read(f"{url}/shut/a.png", ["http://"]) == b"ok"


@pytest.mark.parametrize(
    ("head", "size", "message"),
    [
        (b"", 1 << 29, "not an image or a recording"),
        (b"\x89PNG\r\n\x1a\n", 1 << 30, "larger than 512 MiB"),
        (b"RIFF", 12 << 30, "larger than 4,096 MiB"),
        (None, None, "not a regular file"),
    ],
)
def test_a_file_is_refused_by_its_type_size_or_first_bytes(folders, head, size, message):
    if head is None:
        os.mkfifo("a.png")
    else:
        (folders / "work/a.png").write_bytes(head)
        os.truncate("a.png", size)
    assert message in read("a.png")
    with pytest.raises(ValueError, match=message):  # the scan asks this before it hashes a file
        is_converted(File(*locate("a.png")))


def saved(values, kind="PNG", mode=None, **options):
    image = Image.fromarray(values)
    (image.convert(mode) if mode else image).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


GRAYS = np.uint8([[0, 127, 255]])
CLEAR = np.uint8([[[0, 0, 0, 255], [0, 0, 0, 128], [0, 0, 0, 0]]])


@pytest.mark.parametrize(
    "content",
    [
        saved(CLEAR),
        saved(CLEAR, mode="LA"),
        saved(CLEAR, "WEBP", lossless=True),
        saved(np.uint8([[0, 127, 9]]), transparency=9),
        saved(np.uint8([[0, 127, 9]]), "GIF", transparency=9),
        *(saved(GRAYS * np.uint16(257), kind) for kind in ("PNG", "TIFF", "PPM")),
        saved(np.uint16([[0, 127 * 257, 9]]), transparency=9),
        saved(GRAYS / np.float32(255), "TIFF"),
    ],
    ids=range(10),
)
def test_transparency_is_white_and_deep_images_are_scaled(content):
    assert np.asarray(open_image(content)).tolist() == [[[0] * 3, [127] * 3, [255] * 3]]
    assert is_converted(content)


def test_other_images_are_left_alone_unless_their_range_is_unknown():
    assert not any(is_converted(saved(GRAYS, kind)) for kind in ("PNG", "TIFF", "JPEG"))
    for values in (np.int32([[-5, 900]]), np.float32([[0, 900]])):
        with pytest.raises(ImageError, match="no standard range"):
            open_image(saved(values, "TIFF"))


@pytest.mark.parametrize(
    ("rate", "channels", "tag"), [(16_000, 1, b""), (44_100, 2, b"ID3\3\0\0\0\0\1\0" + bytes(128))]
)
def test_an_mp3_that_states_no_length_is_decoded_to_its_end(rate, channels, tag):
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, (rate // 2, channels))
    sound = np.concatenate([noise, np.zeros((5 * rate, channels)), noise])
    soundfile.write(file := io.BytesIO(), sound, rate, format="MP3", bitrate_mode="VARIABLE", compression_level=0.2)
    whole = file.getvalue()
    unstated = tag + whole[whole.index(whole[:2], whole.index(b"Xing") + 150) :]
    expected, found = (read_waveform(MediaFile("a.mp3", content), rate) for content in (whole, unstated))
    assert soundfile.info(io.BytesIO(unstated)).frames < len(sound) / 2
    assert len(expected) <= len(found) < len(expected) + 3 * 1152  # the encoder's delay and padding stay
    assert np.square(found[-rate:]).sum() == pytest.approx(np.square(expected[-rate:]).sum(), rel=0.02)
