"""Fetches a checkpoint's files so that only "not found" means absent.

transformers takes an optional file that it cannot reach for one that does not exist. At a pinned
commit it trusts the cache, which also records what is absent, so each such file is fetched here
first. The Hub's client does the retrying.
"""

import errno
import importlib
import json
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import httpx2
from huggingface_hub import constants, errors, get_session, hf_hub_download, is_offline_mode, try_to_load_from_cache
from tokenizers import Regex, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer
from transformers.utils.import_utils import is_mistral_common_available

from workers.protocol.engine import Checkpoint, UnavailableError

TOKENIZER_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja")
VOCABULARY_FILES = (  # of tokenizers without a tokenizer.json
    *("vocab.json", "merges.txt", "vocab.txt", "tekken.json", "tokenizer.model", "spiece.model"),
    *("sentencepiece.bpe.model", "source.spm", "target.spm", "target_vocab.json"),
)
FEATURE_FILES = ("processor_config.json", "preprocessor_config.json")
# In the order that the loaders try them.
SAFETENSORS_FILES = ("model.safetensors", "model.safetensors.index.json")
WEIGHT_FILES = (*SAFETENSORS_FILES, "pytorch_model.bin", "pytorch_model.bin.index.json")
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# mistral-common does this when it encodes, but the templates that it writes do not.
STRIP_ASSISTANT_TURNS = (
    "{% set stripped = namespace(messages=[]) %}{% for m in messages %}"
    "{% if m.role == 'assistant' and m.content is string %}{% set m = dict(m, content=m.content.rstrip(' ')) %}"
    "{% endif %}{% set stripped.messages = stripped.messages + [m] %}{% endfor %}{% set messages = stripped.messages %}"
)
TEKKEN_PATTERN = (  # as in Mistral's tekken.json
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PARALLEL_DOWNLOADS = 8
REFUSALS = (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.DisabledRepoError, ValueError)
HTTP_ERRORS = (errors.HfHubHTTPError, httpx2.HTTPStatusError)
MACHINE_ERRNOS = (errno.EIO, errno.ENOSPC, errno.EDQUOT, errno.ESTALE, errno.ENOMEM, errno.EMFILE)


def download(repository: str, revision: str | None, name: str) -> Path | None:
    """None if the Hub has no such file, or under HF_HUB_OFFLINE if the cache has none."""
    try:
        return Path(hf_hub_download(repository, name, revision=revision))
    except REFUSALS:
        raise
    except Exception as error:  # the HTTP client, the Xet client and the disk each have their own
        # By the status: a mirror's "not found" lacks the header from which the client knows it.
        status = next((cause.response.status_code for cause in causes_of(error) if isinstance(cause, HTTP_ERRORS)), 0)
        if status == 404 or is_offline_mode():
            return None
        if status in (401, 403):
            raise
        raise unavailable(f"{name} of {repository}", error) from error


def fetch(checkpoint: Checkpoint, name: str) -> Path | None:
    """A file of a pinned checkpoint, or None if it has none. Asks the Hub only what the cache does not know."""
    if checkpoint.revision is None and Path(checkpoint.name).is_absolute():
        if not Path(checkpoint.name).is_dir():
            raise UnavailableError(f"the folder {checkpoint.name} is not on this node; every node needs it")
        path = Path(checkpoint.name, name)
        return path if path.exists() else None
    if cached := try_to_load_from_cache(checkpoint.name, name, revision=checkpoint.revision):
        return Path(cached) if isinstance(cached, str) else None
    return download(checkpoint.name, checkpoint.revision, name)


def fetch_all(checkpoint: Checkpoint, names: Iterable[str]) -> None:
    with ThreadPoolExecutor(PARALLEL_DOWNLOADS) as threads:
        list(threads.map(partial(fetch, checkpoint), names))


def fetch_first(checkpoint: Checkpoint, names: tuple[str, ...]) -> Path | None:
    return next(filter(None, (fetch(checkpoint, name) for name in names)), None)


def fetch_weights(checkpoint: Checkpoint, names: tuple[str, ...] = WEIGHT_FILES) -> list[Path]:
    """The first of these files that the checkpoint has, or the shards that it lists if it is an index."""
    first = fetch_first(checkpoint, names)
    if first is None:
        return []
    if first.suffix != ".json":
        return [first]
    shards = sorted(set(json.loads(first.read_bytes())["weight_map"].values()))
    fetch_all(checkpoint, shards)
    return [first.parent / name for name in shards]


def load_tokenizer(checkpoint: Checkpoint, *, as_saved: bool = False) -> PreTrainedTokenizerBase:
    """Unless `as_saved`, a wrong splitting pattern is corrected."""
    fetch_all(checkpoint, ("config.json", *TOKENIZER_FILES))
    if not (has_json := fetch(checkpoint, "tokenizer.json")):
        fetch_all(checkpoint, VOCABULARY_FILES)
    tekken = fetch(checkpoint, "tekken.json") if is_mistral_common_available() or not has_json else None
    if tekken and not has_json:
        return _from_tekken(checkpoint, tekken)
    config, options = fetch(checkpoint, "config.json"), checkpoint.options
    model_type = config and PreTrainedConfig.get_config_dict(config.parent)[0].get("model_type")
    if model_type == "mistral3" and not (tekken or as_saved):
        options["fix_mistral_regex"] = False  # or it warns. Its own fix goes by Hub tags, and so is not reliable
    if model_type == "kimi_k2":
        options["config"] = PreTrainedConfig()  # only Kimi's own code reads its config.json
    tokenizer: PreTrainedTokenizerBase = load_fetched(AutoTokenizer, checkpoint.name, **options)
    if tekken and type(tokenizer).__name__ == "MistralCommonBackend":
        return _from_tekken(checkpoint, tekken)
    if not as_saved and (model_type == "mistral3" or "[INST]" in tokenizer.get_added_vocab()):
        _correct_tekken_pattern(tokenizer)
    if config and b'"vision_config"' in config.read_bytes() and not fetch(checkpoint, "chat_template.jinja"):
        tokenizer.chat_template = _processor_template(checkpoint) or tokenizer.chat_template
    return tokenizer


def has_corrected_pattern(tokenizer: PreTrainedTokenizerBase) -> bool:
    return "corrected_pattern" in vars(tokenizer)


def _correct_tekken_pattern(tokenizer: PreTrainedTokenizerBase) -> None:
    """Some copies of Mistral's vocabulary, such as Mistral Small 3.1's, were saved with GPT-4's splitting pattern."""
    steps = getattr(getattr(tokenizer, "backend_tokenizer", None), "pre_tokenizer", None)
    if not isinstance(steps, pre_tokenizers.Sequence) or not isinstance(steps[0], pre_tokenizers.Split):
        return
    if [piece for piece, _ in steps[0].pre_tokenize_str("'The")] == ["'T", "he"]:
        steps[0] = pre_tokenizers.Split(Regex(TEKKEN_PATTERN), "isolated")
        vars(tokenizer)["corrected_pattern"] = TEKKEN_PATTERN


def load_fetched(loader: Any, name: str, **options: Any) -> Any:
    """`from_pretrained`, for a tokenizer or a processor whose files have been fetched.

    These list the repository's files even at a pinned commit, and would wait for ever on a Hub that does not answer.
    """

    def limit_time(request: httpx2.Request) -> None:
        if request.extensions.get("timeout", {}).get("read") is None:
            request.extensions["timeout"] = httpx2.Timeout(constants.HF_HUB_ETAG_TIMEOUT).as_dict()

    hooks = get_session().event_hooks["request"]
    hooks.append(limit_time)
    try:
        return loader.from_pretrained(name, **options)
    except httpx2.TimeoutException:
        return loader.from_pretrained(name, **options, local_files_only=True)
    finally:
        hooks.remove(limit_time)


def _processor_template(checkpoint: Checkpoint) -> str | None:
    """Where older checkpoints keep the chat template that knows images."""
    file = fetch(checkpoint, "chat_template.json")
    return json.loads(file.read_bytes())["chat_template"] if file else None


def _from_tekken(checkpoint: Checkpoint, file: Path) -> PreTrainedTokenizerBase:
    """An ordinary tokenizer and chat template with mistral-common's tokens. Its own class lacks what grammars need."""
    if is_mistral_common_available():
        templates = importlib.import_module("mistral_common.integrations.chat_templates.chat_templates")
        template = STRIP_ASSISTANT_TURNS + templates.convert_tokenizer_to_chat_template(file)
    else:
        shipped = fetch(checkpoint, "chat_template.jinja")
        template = shipped.read_text("utf-8") if shipped else _processor_template(checkpoint)
        if template is None or "special_tokens" not in json.loads(file.read_bytes()):
            raise ValueError("its tekken.json needs `pip install 'mistral-common>=1.11.7'` on every node")
    tokenizer: PreTrainedTokenizerBase = convert_tekken_tokenizer(str(file), template)
    tokenizer.add_bos_token = True
    return tokenizer


def is_outage(error: BaseException) -> bool:
    """Whether the network, the Hub or the disk is behind an error, whatever a library has wrapped it in."""
    is_offline = any(isinstance(cause, errors.OfflineModeIsEnabled) for cause in causes_of(error))
    return not is_offline and any(map(_is_transient, causes_of(error)))


def unavailable(what: str, error: BaseException) -> UnavailableError:
    cause = next(filter(_is_transient, causes_of(error)), error.__cause__ or error)
    reason = str(cause).strip().partition("\n")[0].rstrip(".") or type(cause).__name__
    return UnavailableError(f"cannot fetch {what}: {reason}. Run the same command again once it can be reached")


def causes_of(error: BaseException | None) -> Iterator[BaseException]:
    """The error itself first."""
    while error:
        yield error
        error = error.__cause__ or error.__context__


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, HTTP_ERRORS):
        return error.response.status_code in (408, 429) or error.response.status_code >= 500
    is_network = isinstance(error, httpx2.TransportError | ConnectionError | TimeoutError | errors.FileMetadataError)
    return is_network or (isinstance(error, OSError) and error.errno in MACHINE_ERRNOS)
