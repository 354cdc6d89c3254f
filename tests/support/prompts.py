"""Real chat templates, and a job's prompts without its run."""

import functools
import importlib.util
import re
from datetime import datetime
from pathlib import Path

import pyarrow as pa

from jobs.tasks.generate import GenerateTask
from pipeline.models import resolve_models
from pipeline.prompts.chat.format import ChatFormat
from pipeline.prompts.few_shot import FewShot
from pipeline.prompts.media.files import with_media
from pipeline.prompts.media.roots import MediaRoots
from pipeline.prompts.prompt import PromptNeeds
from pipeline.prompts.recipe import PromptRecipe
from pipeline.spec.prompt import PromptSpec
from pipeline.spec.resources import ModelSpec
from tests.support.models import byte_tokenizer

TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]


def real_template(name):
    """As trl installs it."""
    return (Path(importlib.util.find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text("utf-8")


def real_tokenizer(name):
    """Bytes, and the template's own tokens. As in real checkpoints, tags are not special, nor DeepSeek's roles."""
    source = real_template(name)
    tokenizer = byte_tokenizer(source)
    special = re.findall(r"<\|\w+\|?>|<\w+\|>|<\w+_of_\w+>|\[/?[A-Z_]+\]", source)
    tokenizer.add_tokens(sorted(set(special)), special_tokens=True)
    tokenizer.add_tokens(TAGS + sorted(set(re.findall("<\uff5c[\\w\u2581]+\uff5c>", source))))
    return tokenizer


@functools.cache
def models_of(path):
    return resolve_models(ModelSpec(name=path))


def generate_task(job):
    models = resolve_models(job.model)
    return GenerateTask(job, models, ChatFormat(job.prompt, models.tokenizer, datetime.now()))


def recipe_of(models, rows, needs=None, is_batch=False, **keys):
    spec = PromptSpec(**keys)
    schema = pa.Table.from_pylist(rows).schema
    chat = ChatFormat(spec, models.tokenizer, datetime.now())
    return PromptRecipe(spec, schema, is_batch, models, chat, needs or PromptNeeds(), FewShot(spec))


def built(models, rows, needs=None, is_batch=False, **keys):
    """Each row's prompt or error. The rows pass through Arrow, which pads their structs."""
    prompts = recipe_of(models, rows, needs, is_batch, **keys).make()
    rows, roots = pa.Table.from_pylist(rows).to_pylist(), MediaRoots(keys.get("media_roots", ["/"]))
    rows = [with_media(row, prompts.media_references(row), [], roots)[0] for row in rows]
    return [prompt for prompt, _ in prompts.build(rows)]
