"""The tokens that Whisper's decoder starts with: the job's language and task, or else the checkpoint's."""

from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from pipeline.errors import JobError, suggestion
from pipeline.models import Models
from pipeline.spec.prompt import PromptSpec
from workers.protocol.requests import DetectedPrefix

TASKS = ("transcribe", "translate")
MIN_MULTILINGUAL_VOCABULARY = 51865  # the English-only tokenizer has language tokens too, but one token fewer


def decoder_start(spec: PromptSpec, models: Models) -> tuple[list[int], DetectedPrefix | None]:
    # Generation configs of before 2024 lack the tables, and the tokenizer has the same tokens.
    config, vocabulary = models.generation, models.tokenizer.get_vocab()
    language_tokens = getattr(config, "lang_to_id", None)
    is_multilingual = bool(language_tokens) or models.vocabulary_size >= MIN_MULTILINGUAL_VOCABULARY
    language_tokens = language_tokens or vocabulary
    languages = {code: language_tokens[f"<|{code}|>"] for code in LANGUAGES if f"<|{code}|>" in language_tokens}
    no_timestamps = getattr(config, "no_timestamps_token_id", None) or vocabulary.get("<|notimestamps|>")
    start = [config.decoder_start_token_id]
    ending = [] if no_timestamps is None else [no_timestamps]

    if not languages or not getattr(config, "is_multilingual", is_multilingual):
        if _code(spec.language) not in (None, "en") or spec.task == "translate":
            raise JobError("this Whisper checkpoint knows only English; remove prompt.language and prompt.task")
        return start + ending, None

    tasks = getattr(config, "task_to_id", None) or {task: vocabulary[f"<|{task}|>"] for task in TASKS}
    saved_language, saved_task = _saved_choices(models, languages, tasks)
    rest = [tasks[spec.task or saved_task or "transcribe"], *ending]
    language = spec.language or saved_language
    if not (code := _code(language)):
        return start, DetectedPrefix(tuple(languages.values()), tuple(rest))
    if code not in languages:
        hint = suggestion(code, [*languages, *TO_LANGUAGE_CODE])
        raise JobError(f"prompt.language: Whisper has no '{language}'{hint}; use a code such as en, or a name")
    return [*start, languages[code], *rest], None


def _saved_choices(models: Models, languages: dict[str, int], tasks: dict[str, int]) -> tuple[str | None, str | None]:
    """In transformers' order: `language` and `task`, then either config's `forced_decoder_ids`."""
    language, task = getattr(models.generation, "language", None), getattr(models.generation, "task", None)
    if language or task:
        return language, task
    places = getattr(models.generation, "forced_decoder_ids", None) or getattr(
        models.config, "forced_decoder_ids", None
    )
    forced = {token for _, token in places or ()}
    language = next((code for code, token in languages.items() if token in forced), None)
    return language, next((name for name, token in tasks.items() if token in forced), None)


def _code(language: str | None) -> str | None:
    """Of a name, a code or a token."""
    if not language:
        return None
    name = language.lower().strip("<|>")
    code: str = TO_LANGUAGE_CODE.get(name, name)
    return code
