"""How a text encoder-decoder starts its answer, and how translation models are told the languages."""

import re
from dataclasses import dataclass
from typing import Any

from pipeline.errors import JobError, suggestion
from pipeline.models import Models
from pipeline.spec.prompt import PromptSpec

# M2M100, mBART, NLLB and Marian, in that order.
LANGUAGE_TOKEN = re.compile(r"__(\w+)__|([a-z]{2}_[A-Z]{2})|([a-z]{3}_[A-Z][a-z]{3})|>>([\w-]+)<<")


@dataclass(frozen=True)
class Opening:
    start: int  # the decoder's first token
    forced: int | None = None  # its first generated token
    source_prefix: tuple[int, ...] = ()


def opening(spec: PromptSpec, models: Models) -> Opening:
    config, languages = models.generation, _language_tokens(models)
    start = next((token for token in (config.decoder_start_token_id, config.bos_token_id) if token is not None), None)
    if spec.language is None:
        is_told = config.forced_bos_token_id is not None or config.decoder_start_token_id in languages.values()
        if len(languages) > 1 and not is_told:
            raise JobError(
                f"{models.target.name} translates into several languages; set prompt.language to {_some(languages)}"
            )
    else:
        token = _find("prompt.language", spec.language, languages)
        if models.config.model_type == "marian" and start is not None:
            return Opening(start, None, (token,))
        # The first mBART starts with the language; later models, with a start token and then the language.
        is_first = config.decoder_start_token_id is None or start in languages.values()
        return Opening(token) if is_first or start is None else Opening(start, token)
    if start is None:
        raise JobError(f"{models.target.name} has no decoder_start_token_id; add it to its generation_config.json")
    return Opening(start, config.forced_bos_token_id)


def set_source_language(spec: PromptSpec, models: Models) -> None:
    if spec.source_language is None:
        return
    tokenizer: Any = models.tokenizer
    if not hasattr(tokenizer, "src_lang"):
        raise JobError("prompt.source_language: this model is not told the language of its input; remove it")
    _find("prompt.source_language", spec.source_language, _language_tokens(models))
    tokenizer.src_lang = spec.source_language


def _language_tokens(models: Models) -> dict[str, int]:
    tokenizer = models.tokenizer
    # Other vocabularies have ordinary pieces such as `__init__`.
    tokens = tokenizer.get_vocab() if models.config.model_type == "marian" else tokenizer.get_added_vocab()
    codes: dict[str, int] = getattr(tokenizer, "lang_code_to_id", None) or {}
    matches = ((LANGUAGE_TOKEN.fullmatch(token), number) for token, number in tokens.items())
    return codes or {"".join(match.groups("")): number for match, number in matches if match}


def _find(key: str, language: str, languages: dict[str, int]) -> int:
    if not languages:
        raise JobError(f"{key}: this model has no language tokens; remove it, or ask for the language in the template")
    if language not in languages:
        raise JobError(f"{key}: the model has no '{language}'{suggestion(language, languages)}; use {_some(languages)}")
    return languages[language]


def _some(languages: dict[str, int]) -> str:
    return f"one of {', '.join(sorted(languages))}"
