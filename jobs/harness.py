"""A model for lm-evaluation-harness that runs on shardgen's actors. It tokenises as the `hf` backend does."""

import sys
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from typing import Any

from lm_eval.__main__ import cli_evaluate
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from jobs.tasks.generate import GenerateTask, decoding_of
from jobs.tasks.registry import make_task
from jobs.tasks.scored import NO_DECODING, Chooser
from pipeline.errors import BadRowError, JobError, RunError
from pipeline.process import overriding
from pipeline.prompts.prompt import Prompt, PromptNeeds
from pipeline.run.one_off import answer_all
from pipeline.run.prepare import PreparedJob
from pipeline.run.reasoning import always_reasons, as_always_reasoning
from pipeline.run.session import Session
from pipeline.sources.combined import Input
from pipeline.spec.job import Job
from pipeline.spec.loading import set_key
from workers.protocol.requests import Answer, Choices, Request, RowError, Scores

SECTIONS = (
    "model.",
    "engine.",
    "cluster.",
    "decoding.",
    "prompt.reasoning",
    "prompt.always_reasons",
    "prompt.template_args.",
)
Pair = tuple[list[int], list[int]]


@register_model("shardgen")
class HarnessModel(TemplateLM):  # type: ignore[misc]
    def __init__(
        self,
        pretrained: str | None = None,
        batch_size: Any = None,
        max_batch_size: Any = None,
        device: Any = None,
        trust_remote_code: bool = False,
        **keys: Any,
    ) -> None:
        """The harness always passes a batch size and a device; `engine` and `cluster` keys decide those here."""
        super().__init__()
        settings: dict[str, Any] = {"model": {"name": pretrained, "trust_remote_code": trust_remote_code}}
        settings["decoding"] = {"leading_space": False}  # as in the `hf` backend
        for key, value in keys.items():
            if not key.startswith(SECTIONS):
                raise JobError(
                    f"'{key}' is not a model argument; give pretrained=NAME, and job keys such as model.dtype=float32"
                )
            set_key(settings, key, value)
        # The harness's limits are meant for the answer, so the thinking budget is added.
        decoding = Job(**settings).decoding
        self._max_answer_tokens, self._max_thinking_tokens = decoding.max_new_tokens, decoding.max_thinking_tokens or 0
        set_key(settings, "decoding.max_new_tokens", self._max_answer_tokens + self._max_thinking_tokens)
        self._prepared = PreparedJob(Job(**settings), make_task, Input.of([], None), datetime.now())
        if self._prepared.models.kind != "decoder":
            raise JobError("the harness backend runs decoder-only models")
        self.tokenizer: Any = self._prepared.models.tokenizer
        self.max_length = self._prepared.models.context_length
        self._session = Session(keeps_actors=True)  # the harness calls once for each kind of request
        weakref.finalize(self, self._session.close)

    def close(self) -> None:
        """Releases the actors, as dropping the model or Python's exit does."""
        self._session.close()

    @property
    def eot_token_id(self) -> int:
        return int(self.tokenizer.eos_token_id)

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.tokenizer.bos_token_id is None else int(self.tokenizer.bos_token_id)

    @property
    def tokenizer_name(self) -> str:
        return str(self.tokenizer.name_or_path).replace("/", "__")

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        ending = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": not add_generation_prompt,
        }
        arguments = self._prepared.job.prompt.template_args | ending
        return str(self.tokenizer.apply_chat_template(chat_history, tokenize=False, **arguments))

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self.tokenizer.decode(self.prefix_token_id))
        return list(self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False))

    def _encode_pair(self, context: str, continuation: str) -> Pair:
        if answer_opening := self._choice_needs.answer_opening:
            context += answer_opening(context)
        pair: Pair = super()._encode_pair(context, continuation)
        return pair

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], **unused: Any
    ) -> list[tuple[float, bool]]:
        found = self._score([(context, continuation) for _, context, continuation in requests], self._chooser)
        for (key, _, _), score in zip(requests, found, strict=True):
            self.cache_hook.add_partial("loglikelihood", key, score)
        return found

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        texts = (self.tok_encode(request.args[0]) for request in requests)
        windows = [
            list(map(make_disjoint_window, get_rolling_token_windows(tokens, self.prefix_token_id, self.max_length, 1)))
            for tokens in texts
        ]
        found = iter(self._score([pair for text_windows in windows for pair in text_windows]))
        return [sum(next(found)[0] for _ in text_windows) for text_windows in windows]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        job, task, asked = self._prepared.job, self._knowing_reasoning.asks[0].task, []
        assert isinstance(task, GenerateTask)
        for row, request in enumerate(requests):
            options = dict(normalize_gen_kwargs(request.args[1], self._max_answer_tokens))
            max_new_tokens = options.pop("max_gen_toks") + self._max_thinking_tokens
            keys = {"max_new_tokens": max_new_tokens, "stop": list(filter(None, options.pop("until")))}
            temperature = options.pop("temperature", 1)
            keys["temperature"] = temperature if options.pop("do_sample") else 0
            spec = job.decoding_with(options | keys)
            if spec.max_new_tokens >= self.max_length:
                raise JobError(
                    f"max_gen_toks ({spec.max_new_tokens}) must be below the model's context ({self.max_length})"
                )
            prompt = self.tok_encode(request.args[0])[spec.max_new_tokens - self.max_length :] or [self.prefix_token_id]
            decoding = decoding_of(spec, job, self._prepared.models)
            with _refusing():
                asked.append(task.request_with(decoding, row, Prompt(prompt), b"%d" % row, 0))
        # The text of a row that was cut off in its reasoning is empty.
        return [samples[0].text for samples in self._answer(asked) if isinstance(samples, list)]

    @cached_property
    def _knowing_reasoning(self) -> PreparedJob:
        """`_prepared`, once the model has been asked whether it always reasons, if its template cannot tell."""
        prepared, form = self._prepared, self._prepared.chat.reasoning
        if form and form.is_left_to_model and prepared.job.prompt.always_reasons == "auto":
            with self._session.turn():
                if always_reasons(prepared, self._session, 1):
                    return PreparedJob(as_always_reasoning(prepared.job), make_task, prepared.input, prepared.chat.now)
        return prepared

    @cached_property
    def _chooser(self) -> Chooser:
        job = self._knowing_reasoning.job
        rendered = job.prompt.model_copy(update={"chat": False})  # by the harness, if at all
        chat = replace(self._prepared.chat, spec=rendered)
        return Chooser(job.model_copy(update={"prompt": rendered}), self._prepared.models, chat, None)

    @cached_property
    def _choice_needs(self) -> PromptNeeds:
        return self._chooser.reasoning.added_to(PromptNeeds(answer_room=0))

    def _score(self, pairs: list[Pair], chooser: Chooser | None = None) -> list[tuple[float, bool]]:
        """Continuations of one context become one request, so it is computed once. A chooser adds the reasoning."""
        max_length = self.max_length - min(self._choice_needs.answer_room if chooser else 0, self.max_length // 2)
        by_context: dict[tuple[int, ...], list[int]] = {}
        for index, (context, continuation) in enumerate(pairs):
            if not 0 < len(continuation) <= max_length:
                raise JobError(f"a continuation has {len(continuation)} tokens, but must have 1 to {max_length}")
            by_context.setdefault(tuple(context[len(continuation) - max_length - 1 :]), []).append(index)
        asked = []
        for row, (tokens, members) in enumerate(by_context.items()):
            choices = Choices(tuple(tuple(pairs[index][1]) for index in members))
            if chooser:
                with _refusing():
                    asked.append(chooser.request(row, Prompt(tokens), choices, b"%d" % row))
            else:
                asked.append(Request(row, tokens, NO_DECODING, choices=choices))
        found: dict[int, tuple[float, bool]] = {}
        for members, scores in zip(by_context.values(), self._answer(asked), strict=True):
            assert isinstance(scores, Scores)
            found.update(zip(members, zip(scores.logprobs, scores.is_likeliest, strict=True), strict=True))
        return [found[index] for index in range(len(pairs))]

    def _answer(self, requests: list[Request]) -> Iterable[Answer]:
        for outcome in answer_all(self._prepared, requests, self._session):
            if isinstance(outcome, RowError):
                raise RunError(f"a request of the harness failed: {outcome.message}")
            yield outcome


@contextmanager
def _refusing() -> Iterator[None]:
    """The harness has no error rows."""
    try:
        yield
    except BadRowError as error:
        raise JobError(f"a request of the harness cannot run: {error}") from None


def run_command(arguments: list[str]) -> None:
    if arguments and arguments[0] not in ("ls", "validate"):
        arguments = [*arguments, "--model", "shardgen"]
    with overriding(sys, "argv", ["shardgen harness", *arguments]):
        cli_evaluate()
