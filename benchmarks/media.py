"""How fast the driver fetches images from a slow web server: `python -m benchmarks.media --help`.

The server runs in a process of its own, on this machine. No image is decoded, and no model runs.
"""

import io
import multiprocessing
import time
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Annotated

import numpy as np
import typer
from PIL import Image

from pipeline.prompts.media.fetching import MediaFetcher
from pipeline.prompts.media.files import with_media
from pipeline.prompts.media.roots import MediaRoots

app = typer.Typer(add_completion=False)
STALL_SECONDS = 5


def serve(delay, ports):
    image = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(256, size=(384, 384, 3), dtype=np.uint8)).save(image, "JPEG")

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_HEAD(self):
            time.sleep(STALL_SECONDS if "slow" in self.path and self.command == "GET" else delay)
            self.send_response(200)
            self.send_header("Content-Length", str(image.tell()))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(image.getvalue())

        def log_message(self, *_):
            pass

    ThreadingHTTPServer.request_queue_size = 256
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        ports.put(server.server_port)
        server.serve_forever()


def fetch_together(urls, roots):
    """Each row's number of bytes."""
    with closing(MediaFetcher()) as fetcher:
        for url in urls:
            fetcher.add(url, {}, [url], [], roots)
            while fetcher.is_full or (url is urls[-1] and fetcher.oldest):
                yield from (num_bytes for _, (_, num_bytes) in filter(None, fetcher.take()))


def fetch_in_turn(urls, roots):
    return (with_media({}, [url], [], roots)[1] for url in urls)


@app.command()
def main(
    images: int = 3000,
    delay: Annotated[float, typer.Option(help="Seconds that the server waits before each answer.")] = 0.05,
):
    ports = multiprocessing.Queue()
    multiprocessing.Process(target=serve, args=(delay, ports), daemon=True).start()
    origin = f"http://127.0.0.1:{ports.get()}"
    urls = [f"{origin}/{number}.jpg" for number in range(images)]
    cases = {
        "one at a time": (fetch_in_turn, urls[: images // 50 + 1]),
        "together": (fetch_together, urls),
        f"together; the first takes {STALL_SECONDS} s": (fetch_together, [f"{origin}/slow.jpg", *urls[1:]]),
    }
    for name, (fetch, wanted) in cases.items():
        started, cpu_started = time.perf_counter(), time.process_time()
        sizes = list(fetch(wanted, MediaRoots([origin])))
        assert len(sizes) == len(wanted)
        assert all(sizes)
        rate, cpu = len(sizes) / (time.perf_counter() - started), (time.process_time() - cpu_started) / len(sizes)
        print(f"{name}: {rate:,.1f} images of {sizes[0]:,} bytes a second; {cpu * 1000:.1f} ms of CPU for each")


if __name__ == "__main__":
    app()
