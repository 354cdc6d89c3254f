"""llama.cpp with 16-bit or Q8_0 weights and flash attention, batched continuously through its C API."""

from collections import deque

import llama_cpp as api
import numpy as np

from benchmarks.peers import THREADS, Generate, Tokens, Trial

# With a longer common prefix, rows share one cache buffer; otherwise a buffer each is faster.
WORTH_SHARING = 256
HALF, Q8 = "f16.gguf", "q8_0.gguf"


def convert(trial: Trial) -> None:
    from benchmarks.peers.gguf_export import export  # torch stays out of the timed process

    for name, is_q8 in ((HALF, False), (Q8, True)):
        if not (path := trial.scratch / name).exists():
            export(trial.model, path, is_q8=is_q8)


def load(trial: Trial, name: str = HALF) -> Generate:
    api.llama_backend_init()
    api.llama_log_set(_ignore_log, None)
    model = api.llama_model_load_from_file(bytes(trial.scratch / name), api.llama_model_default_params())
    return _Session(model, trial).generate


def load_q8(trial: Trial) -> Generate:
    return load(trial, Q8)


@api.llama_log_callback
def _ignore_log(level: int, text: bytes, user: object) -> None:
    """llama.cpp would print every tensor's name."""


class _Session:
    """Sequence ids 0 to batch - 1 are seats for rows; the id after them keeps the common prefix."""

    def __init__(self, model: object, trial: Trial) -> None:
        self._trial = trial
        pairs = zip(min(trial.prompts)[:-1], max(trial.prompts)[:-1], strict=False)
        self._shared = int(np.cumprod([a == b for a, b in pairs]).sum())
        length = max(map(len, trial.prompts)) + trial.max_new_tokens

        settings = api.llama_context_default_params()
        settings.n_threads = settings.n_threads_batch = THREADS
        settings.flash_attn_type = 1
        settings.n_seq_max = trial.batch + 1
        settings.n_batch = trial.batch * length
        settings.kv_unified = self._shared > WORTH_SHARING
        settings.n_ctx = settings.n_seq_max * length
        if settings.kv_unified:
            settings.n_ctx = self._shared + trial.batch * (length - self._shared)
        self._context = api.llama_init_from_model(model, settings)
        self._batch = api.llama_batch_init(settings.n_batch, 0, 1)
        self._vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))

    def generate(self) -> list[Tokens]:
        trial, cache = self._trial, api.llama_get_memory(self._context)
        if self._shared:
            self._decode([(trial.batch, trial.prompts[0][: self._shared], 0)])
        answers: list[Tokens] = [[] for _ in trial.prompts]
        queue = deque(zip(trial.prompts, answers, strict=True))
        seats: list[tuple[Tokens, Tokens] | None] = [None] * trial.batch
        while queue or any(seats):
            feeds = []
            for seat in range(trial.batch):
                if row := seats[seat]:
                    prompt, answer = row
                    feeds.append((seat, answer[-1:], len(prompt) + len(answer) - 1))
                elif queue:
                    prompt, _ = seats[seat] = queue.popleft()
                    api.llama_memory_seq_cp(cache, trial.batch, seat, -1, -1)
                    feeds.append((seat, prompt[self._shared :], self._shared))
            for (seat, _, _), token in zip(feeds, self._decode(feeds), strict=True):
                _, answer = seats[seat]
                answer.append(token)
                if token == trial.end_token or len(answer) == trial.max_new_tokens:
                    api.llama_memory_seq_rm(cache, seat, -1, -1)
                    seats[seat] = None
        return answers

    def _decode(self, feeds: list[tuple[int, Tokens, int]]) -> list[int]:
        """Runs (seat, tokens, first position) feeds, and returns the likeliest token after each."""
        batch, size, ends = self._batch, 0, []
        for seat, tokens, start in feeds:
            for position, token in enumerate(tokens, start):
                batch.token[size], batch.pos[size], batch.logits[size] = token, position, False
                batch.n_seq_id[size], batch.seq_id[size][0] = 1, seat
                size += 1
            batch.logits[size - 1] = True
            ends.append(size - 1)
        batch.n_tokens = size
        if status := api.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        rows = (api.llama_get_logits_ith(self._context, end) for end in ends)
        return [int(np.ctypeslib.as_array(row, [self._vocabulary]).argmax()) for row in rows]
