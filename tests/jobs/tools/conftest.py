"""A checkpoint with Qwen3's real chat template, which answers by its random weights, or by a script."""

import shutil

import pytest

from tests.support.models import byte_tokenizer
from tests.support.projects import Project
from tests.support.prompts import real_template
from tests.support.responses import sample_saying
from tests.support.stand_in import RealEngine, StandIn, without_ray
from workers.checkpoints import hub


class Scripted(StandIn):
    """Says what the prompt has between SAY( and )SAY, and ends it as the engine would."""

    def _samples(self, request):
        tokenizer = hub.load_tokenizer(self._settings.tokenizer)
        said = tokenizer.decode(request.prompt).partition("SAY(")[2].partition(")SAY")[0]
        return [sample_saying(tokenizer, request, [*tokenizer.encode(said), tokenizer.eos_token_id], 2048)]


@pytest.fixture
def project(zoo, tmp_path, monkeypatch):
    folder = shutil.copytree(zoo.path(max_position_embeddings=2048), tmp_path / "model")
    tokenizer = byte_tokenizer(real_template("qwen3"))
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.save_pretrained(folder)
    without_ray(monkeypatch, RealEngine)
    project = Project(tmp_path, str(folder))
    project.tokenizer, project.overrides = tokenizer, ["output.max_error_rate=1", "engine.cache_memory=32MiB"]
    return project


@pytest.fixture
def scripted(project, monkeypatch):
    without_ray(monkeypatch, Scripted)
    return project
