"""`shardgen plan`: what a run would do. Starts no Ray, loads no weights and writes nothing."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jinja2 import Environment, nodes

from cachelib.prefix import common_prefix_length
from jobs.commands.console import printable
from jobs.commands.estimate import describe_estimate
from jobs.sequence import Sweep
from jobs.tasks.registry import make_task
from pipeline.models import Models
from pipeline.output.causes import Causes
from pipeline.output.names import LAST_TRIAL
from pipeline.prompts.pooled import max_text_length
from pipeline.run.driver import open_output
from pipeline.run.feed import Batch, read_batches
from pipeline.run.passed_data import as_table_or_frame
from pipeline.run.plan import RunPlan
from pipeline.run.session import ModelCache
from pipeline.spec.job import Job
from pipeline.spec.loading import AnyJob, as_job
from workers.checkpoints.config import cached_values_per_token, has_attention_layers
from workers.checkpoints.config_file import longropes
from workers.protocol.engine import CPU_SEQUENCES, GPU_SEQUENCES
from workers.protocol.requests import Request

PROMPTS_SHOWN = 3
MAX_CHARACTERS_SHOWN = 2000
NOTABLE_FIXED_TOKENS = 32
CACHE_BITS = {"int8": 8.5, "int4": 5.25}  # for each value, scales included


@dataclass
class _Totals:
    num_shown: int
    rows: int = 0
    waiting: int = 0  # for an earlier answer, without which there is no prompt
    too_long: int = 0
    truncated: int = 0
    sent: int = 0
    tokens: int = 0
    shared_tokens: int = 0
    longest: int = 0
    max_new_tokens: int = 0
    sequences: int = 0
    causes: Causes = field(default_factory=Causes)
    first: list[Request] = field(default_factory=list)

    def add(self, batch: Batch) -> None:
        requests, repeats = batch.requests.requests(), [each for equal in batch.repeats.values() for each in equal]
        destinations = [*batch.requests.notes, *repeats]
        self.rows += len(destinations) + len(batch.errors) + len(batch.skipped) + len(batch.waiting)
        self.waiting += len(batch.waiting)
        self.truncated += sum(int(destination["truncated"]) for destination in destinations)
        for error in batch.errors:
            self.too_long += error.kind == "too_long"
            self.causes.add(error.kind, error.message)
        self.first += requests[: self.num_shown - len(self.first)]
        self.sent += len(requests)
        for request in requests:
            self.tokens += request.num_input_tokens
            self.longest = max(self.longest, request.num_input_tokens)
            self.max_new_tokens += request.max_new_tokens
            self.sequences += request.num_sequences
        # In sorted order, a prompt shares most with the one before it. An encoder shares nothing.
        prompts = sorted(request.prompt for request in requests if not request.encoder_inputs)  # type: ignore[type-var]
        self.shared_tokens += sum(map(common_prefix_length, prompts, prompts[1:]))


def plan(job: AnyJob, data: Any = None, *, rows: int = 100_000) -> str:
    """What `run(job, data)` would do, as text. About `rows` rows are tokenised, and the rest estimated."""
    job, data, resolve = as_job(job), as_table_or_frame(data), ModelCache().resolve
    if not job.sweep:
        return _describe(RunPlan(job, make_task, data, open_output(job), resolve=resolve), rows, PROMPTS_SHOWN)
    sweep = Sweep(job)
    lines = [f"a sweep of {len(sweep.jobs):,} runs, in this order"]
    for name, planned in sweep.plans(data, resolve):
        values = (f"{key}: {_printable(value)}" for key, value in job.runs[name].values.items())
        lines += ["", f"=== {name}", *values, _describe(planned, rows, 1)]
    return "\n".join(lines)


def _describe(planned: RunPlan, rows: int, num_prompts: int) -> str:
    totals = _Totals(max(num_prompts, len(planned.prepared.job.questions)))
    prepared, resume = planned.prepared, planned.resume
    for batch in read_batches(prepared, resume) if prepared.job.has_model else ():
        totals.add(batch)
        if totals.rows >= rows:
            break
    lines = [
        f"--- prompt {number} ({request.num_input_tokens:,} tokens)\n{_shown(request, prepared.models)}"
        for number, request in enumerate(totals.first, 1)
    ]
    total, to_do = resume.scan.num_rows, resume.rows_to_compute
    if lines:
        lines.append("---")
    if planned.shard:
        lines.append(f"these figures are of shard {planned.job.input.shard} alone")
    lines.append(f"rows: {total:,}; already done: {total - to_do:,}; to do: {to_do:,}")
    if repeats := to_do - resume.rows_to_request:
        lines.append(f"rows that repeat another, and are computed once: {repeats:,}")
    lines += planned.recomputed_rows()
    if planned.prepared.must_ask_about_reasoning:
        lines.append("this assumes that the model does not always reason, which a run asks it (prompt.always_reasons)")
    if planned.removed.num_dropped:
        lines.append(planned.removed.describe())
    if planned.removed.num_kept:
        lines.append(f"{planned.removed.num_kept:,} more rows are kept from earlier runs")
    if planned.outer_record:
        lines.append(f"this trial leaves the output as it is, and writes its own rows to {LAST_TRIAL}/ inside it")
    if planned.prepared.questions:
        lines += _questions(planned)
    if totals.rows:
        scale = resume.num_requests / totals.rows
        lines += _figures(totals, scale, prepared.job, prepared.models)
        lines += describe_estimate(planned, None if totals.waiting else totals.tokens * scale)
    return "\n".join(lines)


def _questions(planned: RunPlan) -> list[str]:
    first_samples = np.flatnonzero(planned.resume.scan.keys["sample"] == 0)
    names = list(planned.prepared.questions)
    is_new = np.logical_or.reduceat(planned.resume.is_new, first_samples)
    counts = is_new.reshape(-1, len(names)).sum(0).tolist()
    to_do = ", ".join(f"{name} {count:,}" for name, count in zip(names, counts, strict=True))
    return [f"to do by question: {to_do}", "below, a row counts once for each question that it is asked"]


def _shown(request: Request, models: Models) -> str:
    if models.kind == "speech":
        return f"(audio, in {request.num_windows} window(s))"
    tokens = request.encoder_inputs[0].data if request.encoder_inputs else request.prompt
    return _printable(str(models.tokenizer.decode(list(tokens))))


def _printable(text: str) -> str:
    half = MAX_CHARACTERS_SHOWN // 2
    return printable(text if len(text) <= MAX_CHARACTERS_SHOWN else f"{text[:half]}\n[...]\n{text[-half:]}")


def _figures(totals: _Totals, scale: float, job: Job, models: Models) -> list[str]:
    def count(value: int) -> str:
        return f"{value * scale:,.0f}"

    new_tokens = f"new tokens: at most {count(totals.max_new_tokens)}"
    lines = [f"from the first {totals.rows:,} rows to do, estimated for all:"] if scale > 1 else []
    lines += [
        f"prompt tokens: {count(totals.tokens)} (the longest prompt has {totals.longest:,}; the context is "
        + (f"{max_text_length(models):,})" if job.head else f"{models.context_length:,}); {new_tokens}"),
        f"rows too long: {count(totals.too_long)}; truncated: {count(totals.truncated)}; "
        f"failing for other reasons: {count(totals.causes.total - totals.too_long)}",
        *(f"{count(number):>9}  {cause}" for cause, number in totals.causes.commonest_first().items()),
    ]
    if totals.waiting:
        lines.append(f"not counted above: up to {count(totals.waiting)} follow-ups, whose prompts need earlier answers")
    if not totals.sent or models.is_encoder:
        return lines
    shared = totals.shared_tokens if job.engine.prefix_sharing else 0
    lines.append(f"prefix caching saves {shared / totals.tokens:.0%} of the prompt tokens")
    if models.kind == "decoder":
        lines += _hint(job, models)
    if longropes(models.config) and not job.model.long_context:
        lines.append("hint: this model has a longer context with model.long_context: true, which changes its answers")
    if has_attention_layers(models.config):
        is_cpu = job.cluster.gpus_per_actor == 0
        per_token = _cache_bytes_per_token(job, models, is_cpu=is_cpu)
        batch = min(_max_running(job), round(totals.sequences * scale))
        tokens = (totals.tokens - shared + totals.max_new_tokens) / totals.sequences * batch + shared / totals.sent
        longest = totals.longest + totals.max_new_tokens / totals.sequences
        lines.append(
            f"KV cache on a {'CPU' if is_cpu else 'GPU'}: about {_size(per_token * longest)} for the longest row, "
            f"and {_size(per_token * tokens)} for {batch:,} sequences at once ({_size(per_token)} a token)"
        )
    return lines


def _hint(job: Job, models: Models) -> list[str]:
    first_field, fixed = None, ""
    for source in filter(None, (job.prompt.system, job.prompt.template)):
        for node in Environment().parse(source).find_all((nodes.Name, nodes.TemplateData)):
            if isinstance(node, nodes.Name):
                first_field = first_field or node.name
            elif first_field and isinstance(node, nodes.TemplateData):
                fixed += node.data
    if (count := len(models.tokenizer.tokenize(fixed))) < NOTABLE_FIXED_TOKENS:
        return []
    return [
        f"hint: {count:,} tokens of fixed text come after {{{{ {first_field} }}}}, so every row computes them again; "
        "put the fixed text first"
    ]


def _max_running(job: Job) -> int:
    """On a CPU one step is in flight. With GPUs there is one for each, and one more."""
    gpus = 1 if job.cluster.gpus_per_actor == "auto" else math.ceil(job.cluster.gpus_per_actor)
    usual = GPU_SEQUENCES if gpus else CPU_SEQUENCES
    return (gpus + 1) * (usual if job.engine.max_sequences == "auto" else job.engine.max_sequences)


def _cache_bytes_per_token(job: Job, models: Models, *, is_cpu: bool) -> float:
    # On a CPU, int8 and fp8 have a KV cache in float32. On a GPU, int16 has.
    model_bits = 32 if job.model.dtype in ("float32", *(("int8", "fp8") if is_cpu else ("int16",))) else 16
    bits = CACHE_BITS.get(job.engine.cache_dtype, model_bits)
    return cached_values_per_token(models.config) * bits / 8


def _size(num_bytes: float) -> str:
    power = min(max(int(num_bytes).bit_length() - 1, 10) // 10, 3)
    return f"{num_bytes / 1024**power:,.1f} {' KMG'[power]}iB"
