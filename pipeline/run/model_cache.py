"""Spares a session's later jobs the seconds that finding a model and loading its tokenizer take."""

import os
from collections.abc import Hashable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from pipeline.models import Models, resolve_models
from pipeline.spec.resources import ModelSpec

MAX_MODELS = 4
CHECKPOINT_FILES = ("*", "additional_chat_templates/*")  # not deeper: outputs and other checkpoints may lie there


class ModelCache:
    """A Hub name stays at the revision that it first had. A folder is read again once it has changed."""

    def __init__(self) -> None:
        self._resolve = lru_cache(MAX_MODELS)(lambda spec, stamp: resolve_models(spec))

    def resolve(self, spec: ModelSpec) -> Models:
        models = self._resolve(spec, files_stamp(spec))
        if hasattr(models.tokenizer, "src_lang"):  # a job sets its source language there
            self._resolve.cache_clear()
        return models


def files_stamp(spec: ModelSpec) -> Hashable:
    """Changes whenever a file does in one of the local folders that the spec names."""
    stamps = []
    for name in filter(None, (spec.name, spec.tokenizer, spec.assistant, spec.adapter)):
        folder = Path(os.path.abspath(os.path.expanduser(name)))
        for path in sorted(path for pattern in CHECKPOINT_FILES for path in folder.glob(pattern)):
            with suppress(OSError):  # a trainer may be replacing it
                if path.is_file():
                    status = path.stat()  # a copy can keep the time of modification, but not that of change
                    stamps.append((path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return tuple(stamps)
