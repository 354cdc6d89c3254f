"""An outage is retried, and is then exit 1: never a wrong job, and never a default in place of a file."""

import itertools
import json
import shutil
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import datasets
import pytest
import torch
from huggingface_hub import constants
from huggingface_hub.utils import _http
from transformers.utils.hub import hf_api

from pipeline.models import resolve_models
from pipeline.spec.resources import ModelSpec
from pipeline.storage import retry
from shardgen import JobError, RunError
from tests.support.commands import invoke
from tests.support.hub import COMMIT, Hub
from tests.support.projects import Project, rows
from tests.support.stand_in import without_ray
from workers.checkpoints.hub import load_tokenizer
from workers.models.weights.load import WeightConfig, load_model
from workers.protocol.engine import Checkpoint, SetupError, UnavailableError

NAME = "owner/model"
ON_THE_CPU = WeightConfig(torch.device("cpu"), torch.float32)


@pytest.fixture
def folder(zoo, tmp_path):
    folder = Path(shutil.copytree(zoo.path(), tmp_path / "model"))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, 7, 9]}))
    (folder / "chat_template.jinja").write_text("Q: {{ messages[-1].content }}")
    return folder


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    hub = Hub()
    hub.repositories[NAME] = folder
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(hf_api(), "endpoint", hub.url)
    monkeypatch.setattr(datasets.config, "HF_ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(_http, "time", SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None}))
    monkeypatch.setattr(retry, "FIRST_PAUSE_SECONDS", 0)

    def stay_on_loopback(request):
        if request.url.host != "127.0.0.1":
            pytest.fail(f"{request.url} is not the stand-in")

    make_client = _http.default_client_factory

    def make_guarded_client():
        client = make_client()
        client.event_hooks["request"].insert(0, stay_on_loopback)
        return client

    _http.set_client_factory(make_guarded_client)
    yield hub
    _http.set_client_factory(make_client)
    hub.close()


@pytest.fixture
def project(folder, tmp_path, monkeypatch):
    without_ray(monkeypatch)
    project = Project(tmp_path, str(folder))
    project.write("a.jsonl", rows(range(3)))
    return project


def refusing(name, status=429, times=None):
    count = itertools.count()
    return lambda path: status if path.endswith(name) and (times is None or next(count) < times) else None


@pytest.mark.parametrize(
    "name", ["/config.json", "generation_config.json", "chat_template.jinja", "tokenizer.json", "added_tokens.json"]
)
def test_a_file_that_cannot_be_reached_is_not_absent(hub, name):
    hub.refusal = refusing(name)
    with pytest.raises(RunError, match=f"cannot fetch {name.lstrip('/')}.*429"):
        resolve_models(ModelSpec(name=NAME))
    hub.refusal = refusing(name, 503, times=3)
    models = resolve_models(ModelSpec(name=NAME))
    assert (models.generation.eos_token_id, models.tokenizer.chat_template[:2]) == ([1, 7, 9], "Q:")


def test_what_the_hub_does_not_have_is_absent_and_a_warm_cache_outlasts_an_outage(hub, folder):
    (folder / "generation_config.json").unlink()
    expected = json.loads((folder / "config.json").read_text())["eos_token_id"]
    assert resolve_models(ModelSpec(name=NAME)).generation.eos_token_id == expected
    with pytest.raises(JobError, match="neither a folder nor a model on the Hub"):
        resolve_models(ModelSpec(name="owner/misspelt"))
    hub.refusal = lambda path: 503
    assert resolve_models(ModelSpec(name=NAME)).generation.eos_token_id == expected


def test_a_warm_cache_outlasts_a_hub_that_never_answers(hub, monkeypatch):
    resolve_models(ModelSpec(name=NAME))
    load_model(Checkpoint(NAME, COMMIT), ON_THE_CPU)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.05)
    done, waits = threading.Event(), []
    hub.refusal = lambda path: waits.append(done.wait(20)) or 503
    try:
        assert resolve_models(ModelSpec(name=NAME)).tokenizer.chat_template[:2] == "Q:"
        load_model(Checkpoint(NAME, COMMIT), ON_THE_CPU)
        assert waits == []
    finally:
        done.set()


@pytest.mark.parametrize("headers", [{}, {"X-Error-Code": "GatedRepo"}])
def test_a_refused_token_is_named_with_the_hubs_reason(hub, monkeypatch, headers):
    monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    hub.refusal, hub.refusal_headers = lambda path: 403, headers | {"X-Error-Message": "Your request awaits review."}
    with pytest.raises(JobError, match=r"refused your token \(Your request awaits review\)"):
        resolve_models(ModelSpec(name=NAME))


def test_a_mirrors_bare_404_is_absent_too(hub):
    hub.refusal = refusing("added_tokens.json", 404)
    assert resolve_models(ModelSpec(name=NAME)).generation.eos_token_id == [1, 7, 9]
    for status in (403, 404):
        hub.refusal = refusing("config.json", status)
        with pytest.raises(JobError, match="owner/other"):
            resolve_models(ModelSpec(name="owner/other"))


def test_a_damaged_generation_config_is_not_replaced_by_defaults(folder):
    (folder / "generation_config.json").write_text('{"eos_token_id": [1, 7')
    with pytest.raises(JobError, match=r"generation_config\.json"):
        resolve_models(ModelSpec(name=str(folder)))


def test_an_actor_tells_an_outage_from_a_wrong_checkpoint(hub, folder):
    checkpoint = Checkpoint(NAME, COMMIT)
    hub.refusal = refusing("tokenizer_config.json")
    with pytest.raises(UnavailableError, match="tokenizer_config"):
        load_tokenizer(checkpoint)

    model, _ = load_model(Checkpoint(str(folder)), ON_THE_CPU)
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="20KB")
    for name in ("model.safetensors.index.json", next(folder.glob("model-00002*")).name):
        hub.refusal = refusing(name, 503)
        with pytest.raises(UnavailableError, match="503"):
            load_model(checkpoint, ON_THE_CPU)

    with pytest.raises(UnavailableError, match="is not on this node"):
        load_model(Checkpoint(str(folder / "elsewhere")), ON_THE_CPU)
    for file in folder.glob("model*"):
        file.unlink()
    hub.repositories["owner/empty"] = folder
    with pytest.raises(SetupError, match="cannot load the weights") as refusal:
        load_model(Checkpoint("owner/empty", COMMIT), ON_THE_CPU)
    assert not isinstance(refusal.value, UnavailableError)


@pytest.mark.parametrize("override", [f"model.name={NAME}", "input.path=owner/rows", "input.path={url}/a.jsonl"])
@pytest.mark.parametrize("fault", ["503", "no answer"])
def test_an_outage_is_exit_1(hub, project, override, fault):
    hub.refusal = lambda path: 503
    if fault == "no answer":
        hub.close()
    result = invoke("run", project.job_file(override.format(url=hub.url)))
    assert result.exit_code == 1, result.stderr
    assert not project.out.exists()


def test_an_input_over_http_outlasts_a_hiccup_and_leaves_no_secret(hub, project, caplog):
    hub.repositories["owner/rows"] = project.data
    with (project.data / "a.jsonl").open("a") as file:
        file.write("not JSON\n")
    url = f"{hub.url}/owner/rows/resolve/main/a.jsonl?SECRET".replace("://", "://bob:p@SECRET@")
    hub.refusal = refusing("SECRET", 503, times=5)
    result = invoke("run", project.job_file(f"input.path={url}", "output.max_error_rate=1"))
    assert (result.exit_code, len(project.listed())) == (0, 4)
    assert "trying again" in result.stderr
    assert b"SECRET" not in b"".join(project.files().values()) + f"{result.output}{project.listed()}".encode()

    with pytest.raises(JobError, match="nothing at") as refusal:
        project.run(f"input.path={url.replace('a.jsonl', 'b.jsonl')}")
    assert "SECRET" not in str(refusal.value)
