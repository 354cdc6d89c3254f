"""Times sentence-transformers: `python sentence.py MODEL BACKEND BATCH_SIZE RESULT.npz`, with texts as JSON on stdin.

A batch size of 0 asks for the fastest. It imports nothing of ours, since ONNX and OpenVINO need another transformers.
"""

import json
import sys
import time

import numpy as np
from sentence_transformers import SentenceTransformer

BATCH_SIZES = (8, 16, 32, 64, 128)
TRIAL_SHARE = 4  # one text in so many

if __name__ == "__main__":
    name, backend, size, result = sys.argv[1:]
    texts, model = json.load(sys.stdin), SentenceTransformer(name, backend=backend, device="cpu")

    def timed(some: list[str], batch_size: int) -> tuple[float, np.ndarray]:
        start = time.perf_counter()
        vectors = model.encode(some, batch_size=batch_size)
        return time.perf_counter() - start, vectors

    timed(texts[:64], 32)
    # Every text of a stretch of lengths, so that a batch has as little padding as in the whole run.
    trial = sorted(texts, key=len)[len(texts) // 3 :][: len(texts) // TRIAL_SHARE]
    best = int(size) or min(BATCH_SIZES, key=lambda batch_size: timed(trial, batch_size)[0])
    seconds, vectors = timed(texts, best)
    np.savez(result, seconds=seconds, batch_size=best, vectors=vectors)
