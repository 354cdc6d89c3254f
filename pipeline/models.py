"""Checks a job's models without loading their weights, and pins each to one revision."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import xxhash
from huggingface_hub import errors as hub_errors
from huggingface_hub import is_offline_mode
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from pipeline.errors import JobError, RunError, first_line, require_extra
from pipeline.spec.resources import ModelSpec
from workers.checkpoints import hub
from workers.checkpoints.config import ModelKind, check_supported, context_length, is_encoder, model_kind, weight_bytes
from workers.checkpoints.config_file import longropes, read_config
from workers.checkpoints.quantization import check_quantized, unreadable
from workers.checkpoints.sentence_files import SentenceFiles, read_sentence_files
from workers.protocol.engine import Checkpoint, HeadName, SetupError, UnavailableError

log = logging.getLogger("shardgen")

WEIGHT_PATTERNS = ("*.safetensors", "*model*.bin")
TOKENIZER_PROBE = " It's 12345.67,  UnBelievably\tso!\n\nCafe\u0301 \ufb01n \u4e16\u754c \U0001f642 snake_case(x) "
OTHER_HEADS = re.compile(r"For(TokenClassification|QuestionAnswering|MultipleChoice|\w*RewardModel)$")
UNMERGEABLE_ADAPTER_KEYS = ("alora_invocation_tokens", "layer_replication", "arrow_config")


@dataclass(frozen=True)
class Models:
    target: Checkpoint
    assistant: Checkpoint | None
    tokenizer_source: Checkpoint
    tokenizer: PreTrainedTokenizerBase
    config: PreTrainedConfig
    generation: GenerationConfig
    context_length: int
    vocabulary_size: int
    weight_bytes: int  # an estimate, for target and assistant together
    sentence_files: SentenceFiles = field(default_factory=SentenceFiles)  # read only for a checkpoint with a head
    known_weights: str | None = None  # their fingerprint, for a run that only takes answers that they gave

    @property
    def kind(self) -> ModelKind:
        return model_kind(self.config)

    @property
    def is_encoder(self) -> bool:
        return bool(self.target.head) and is_encoder(self.config)

    def fingerprints(self) -> dict[str, str | None]:
        return dict(self._fingerprints)

    @cached_property
    def _fingerprints(self) -> dict[str, str | None]:
        # By what the tokenizer does: how it serialises changes with its library.
        saved = self.tokenizer
        if hub.has_corrected_pattern(saved):  # the rows' keys have a mark for that, so that earlier folders still open
            with _loading("the tokenizer", self.tokenizer_source.name):
                saved = hub.load_tokenizer(self.tokenizer_source, as_saved=True)
        rules = json.dumps([sorted(saved.get_vocab().items()), saved.encode(TOKENIZER_PROBE)])
        files = self.sentence_files
        return {
            **({"way_of_pooling": hashlib.sha256(repr(files).encode()).hexdigest()} if self.target.head else {}),
            "weights": self.known_weights or _fingerprint(self.target, [layer.folder for layer in files.dense]),
            "adapter": _fingerprint(self.target.adapter) if self.target.adapter else None,
            "tokenizer": hashlib.sha256(rules.encode()).hexdigest(),
        }


Resolver = Callable[[ModelSpec, HeadName | None], Models]


def resolve_models(spec: ModelSpec, head: HeadName | None = None, known_weights: str | None = None) -> Models:
    target, config = _resolve_model("model.name", spec.name, spec.revision, spec, head)
    if not known_weights:
        _check_has_weights("model.name", target)
    if spec.long_context and not longropes(config):
        raise JobError(f"model.long_context: {spec.name} has no LongRoPE, and its full context already; remove the key")
    with _loading("model.name", spec.name):
        sentence_files = read_sentence_files(target) if head else SentenceFiles()
    try:
        check_quantized(spec.name, config, spec.dtype, has_adapter=bool(spec.adapter))
    except SetupError as error:
        raise JobError(f"model.name: {error}") from None
    source = target
    if spec.adapter:
        target = replace(target, adapter=_resolve_adapter(spec.adapter))
    if spec.tokenizer:
        source = _pin("model.tokenizer", spec.tokenizer, None, spec.trust_remote_code, "tokenizer_config.json")
    tokenizer = _load_tokenizer(source)
    if tokenizer is None:
        raise JobError(f"{source.name} has no tokenizer; set model.tokenizer to a Hub name or folder that has one")
    vocabulary_size = config.get_text_config().vocab_size
    if target.adapter:
        if not spec.tokenizer:
            source, tokenizer = _tokenizer_with_adapter(target.adapter, source, tokenizer)
        vocabulary_size = max(vocabulary_size, len(tokenizer))

    assistant = None
    value_bytes = 2 if spec.dtype in ("bfloat16", "float16") else 4
    num_bytes = weight_bytes(config, value_bytes)
    if spec.assistant:
        assistant, assistant_config = _resolve_model("model.assistant", spec.assistant, None, spec)
        _check_has_weights("model.assistant", assistant)
        num_bytes += weight_bytes(assistant_config, value_bytes)
        if model_kind(assistant_config) != model_kind(config):
            raise JobError(
                f"model.assistant: {assistant.name} ({assistant_config.model_type}) and {target.name} "
                f"({config.model_type}) are different kinds of model; choose an assistant from the same family"
            )
        _check_same_tokens(assistant, target, tokenizer)
    return Models(
        target=target,
        assistant=assistant,
        tokenizer_source=source,
        tokenizer=tokenizer,
        config=config,
        generation=_generation_config(target, config),
        context_length=context_length(config),
        vocabulary_size=vocabulary_size,
        weight_bytes=num_bytes,
        sentence_files=sentence_files,
        known_weights=known_weights,
    )


def _resolve_model(
    key: str, name: str, revision: str | None, spec: ModelSpec, head: HeadName | None = None
) -> tuple[Checkpoint, PreTrainedConfig]:
    trust = spec.trust_remote_code
    checkpoint = replace(_pin(key, name, revision, trust, "config.json"), head=head, long_context=spec.long_context)
    with _loading(key, name):
        config = read_config(checkpoint)
    _check_head(key, name, config, head)
    try:
        check_supported(name, config, head, trusts_code=trust)
    except SetupError as error:
        raise JobError(f"{key}: {error}") from None
    with _loading(key, name):
        hub.fetch_all(checkpoint, hub.FEATURE_FILES if model_kind(config) == "speech" else ())
    return checkpoint, config


def _check_has_weights(key: str, checkpoint: Checkpoint) -> None:
    if checkpoint.revision is None and not _weight_files(Path(checkpoint.name)):
        raise JobError(f"{key}: the folder {checkpoint.name} holds no weights ({' or '.join(WEIGHT_PATTERNS)})")


def _check_head(key: str, name: str, config: PreTrainedConfig, head: HeadName | None) -> None:
    """Without its own head, or with a random one, a model still gives answers, but they mean nothing."""
    architecture = next(iter(config.architectures or ()), "")
    is_classifier = architecture.endswith("ForSequenceClassification")
    if is_classifier != (head == "classify") and (architecture or not head):
        fitting = "embed" if is_encoder(config) and not config.is_encoder_decoder else "generate, label or eval"
        raise JobError(
            f"{key}: {name} is a {architecture}, whose head does not fit this task; "
            f"set task to {'classify' if is_classifier else fitting}"
        )
    is_masked = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not config.is_encoder_decoder
    if not head and is_masked and not getattr(config, "is_decoder", False):
        raise JobError(f"{key}: {name} is an encoder ({config.model_type}), and cannot generate; set task to embed")
    if not head and (other := OTHER_HEADS.search(architecture)):
        raise JobError(f"{key}: {name} has a head for {other[1]}, which no task runs; name another model")


def _resolve_adapter(name: str) -> Checkpoint:
    require_extra("lora", "adapters", "peft")
    adapter = _pin("model.adapter", name, None, False, hub.ADAPTER_CONFIG)
    with _loading("model.adapter", name):
        settings = json.loads(Path(str(hub.fetch(adapter, hub.ADAPTER_CONFIG))).read_bytes())
        kind = settings["peft_type"]
    if kind != "LORA":
        raise JobError(f"model.adapter: {name} is of type {kind}, and only LoRA can be merged")
    if unmergeable := next(filter(settings.get, UNMERGEABLE_ADAPTER_KEYS), None):
        raise JobError(f"model.adapter: {name} uses {unmergeable}, which cannot be merged into the weights")
    if settings.get("task_type") not in (None, "CAUSAL_LM", "SEQ_2_SEQ_LM"):
        raise JobError(f"model.adapter: {name} was trained for {settings['task_type']}; use one that generates text")
    if adapter.revision is None and not _weight_files(Path(adapter.name)):
        raise JobError(f"model.adapter: the folder {adapter.name} holds no weights")
    return adapter


def _tokenizer_with_adapter(
    adapter: Checkpoint, source: Checkpoint, tokenizer: PreTrainedTokenizerBase
) -> tuple[Checkpoint, PreTrainedTokenizerBase]:
    """The adapter's own, if it was trained with more tokens or another chat template; otherwise the model's."""
    with _loading("model.adapter", adapter.name):
        has_tokenizer = hub.fetch(adapter, "tokenizer_config.json")
    trained = _load_tokenizer(adapter) if has_tokenizer else None
    if trained is None:
        return source, tokenizer
    is_own = len(trained) > len(tokenizer) or trained.chat_template not in (None, tokenizer.chat_template)
    return (adapter, trained) if is_own else (source, tokenizer)


def _pin(key: str, name: str, revision: str | None, trust: bool, marker: str) -> Checkpoint:
    """An absolute folder, or a Hub name at a commit, so that every actor loads the same files."""
    folder = Path(os.path.abspath(os.path.expanduser(name)))
    if folder.suffix == ".gguf" and not folder.is_dir():
        raise _gguf_error(key, name)
    if folder.is_dir():
        if revision:
            raise JobError(f"model.revision applies to Hub names, but {name} is a folder; remove it")
        if not (folder / marker).exists():
            if any(folder.glob("*.gguf")):
                raise _gguf_error(key, name)
            raise JobError(f"{key}: the folder {folder} has no {marker}; name a folder made by save_pretrained")
        return Checkpoint(str(folder), None, trust)
    if name.startswith((".", "/", "~")) or name.count("/") > 1 or folder.exists():
        raise JobError(f"{key}: there is no folder {folder}; give a model's folder or its Hub name")
    with _loading(key, name):
        path = hub.download(name, revision, marker)
    if path is None:
        if "gguf" in name.lower():
            raise _gguf_error(key, name)
        where = "in the cache, and HF_HUB_OFFLINE is set" if is_offline_mode() else "on the Hub"
        raise JobError(f"{key}: cannot load '{name}': it is no folder, and has no {marker} {where}; check the name")
    return Checkpoint(name, path.parent.name, trust)  # the cache keeps snapshots/COMMIT/FILE


def _gguf_error(key: str, name: str) -> JobError:
    """That format needs no config.json, so only its files or its name show it."""
    return JobError(f"{key}: {unreadable(name, 'its weights are in GGUF')}")


def _load_tokenizer(checkpoint: Checkpoint) -> PreTrainedTokenizerBase | None:
    if checkpoint.revision is None and not any(
        any(Path(checkpoint.name).glob(pattern)) for pattern in ("tokenizer*", "vocab*", "*.model", "tekken.json")
    ):
        return None
    with _loading("the tokenizer", checkpoint.name):
        tokenizer = hub.load_tokenizer(checkpoint)
    # Without its files, transformers builds a tokenizer of special tokens alone.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) else None


def _check_same_tokens(assistant: Checkpoint, target: Checkpoint, tokenizer: PreTrainedTokenizerBase) -> None:
    assistant_tokenizer = _load_tokenizer(assistant)
    if assistant_tokenizer is None:
        log.warning("%s has no tokenizer, so it is taken to share that of %s", assistant.name, target.name)
        return
    # Base and instruct models of one family differ in their added tokens, which does no harm.
    added = assistant_tokenizer.added_tokens_decoder.keys() | tokenizer.added_tokens_decoder.keys()
    differing = assistant_tokenizer.get_vocab().items() ^ tokenizer.get_vocab().items()
    if any(token_id not in added for _, token_id in differing):
        raise JobError(
            f"model.assistant: {assistant.name} and {target.name} have different tokenizers; "
            "choose an assistant from the same family"
        )


def _generation_config(checkpoint: Checkpoint, config: PreTrainedConfig) -> GenerationConfig:
    with _loading("model.name", checkpoint.name):
        if path := hub.fetch(checkpoint, "generation_config.json"):
            return GenerationConfig.from_pretrained(path.parent)
    return GenerationConfig.from_model_config(config)


@contextmanager
def _loading(key: str, name: str) -> Iterator[None]:
    try:
        yield
    except UnavailableError as error:
        raise RunError(f"{key}: {error}") from None
    except SetupError as error:
        raise JobError(f"{key}: cannot use '{name}': {error}") from None
    except Exception as error:  # transformers and the Hub client raise many unrelated types
        if hub.is_outage(error):
            raise RunError(f"{key}: {hub.unavailable(name, error)}") from None
        raise JobError(f"{key}: cannot load '{name}': {_reason(error)}") from None


def _reason(error: Exception) -> str:
    cause = error if isinstance(error, hub_errors.HfHubHTTPError) else error.__cause__
    if "trust_remote_code" in str(error):
        return "it brings its own code; set model.trust_remote_code to true if you trust it"
    refusal = next((each for each in hub.causes_of(error) if isinstance(each, hub_errors.HfHubHTTPError)), None)
    if refusal and refusal.response.status_code == 403 and "authorization" in refusal.response.request.headers:
        said = f" ({' '.join(refusal.server_message.split()).rstrip('.')})" if refusal.server_message else ""
        return (
            f"the Hub refused your token{said}. Check that its account has accepted the model's terms, "
            "and that the token may read gated repositories"
        )
    if isinstance(cause, hub_errors.GatedRepoError):
        return "it is gated; accept its terms on the Hub, then run `hf auth login` or set HF_TOKEN"
    if isinstance(cause, hub_errors.RevisionNotFoundError):
        return "the Hub has no such revision; check model.revision"
    if isinstance(cause, hub_errors.RepositoryNotFoundError):
        return "it is neither a folder nor a model on the Hub; check the name, or set HF_TOKEN if it is private"
    return f"{first_line(error).rstrip('.')}. Check the name, and that its files can be reached"


def _weight_files(folder: Path) -> list[Path]:
    return sorted(file for pattern in WEIGHT_PATTERNS for file in folder.glob(pattern))


def _fingerprint(checkpoint: Checkpoint, subfolders: Iterable[str] = ()) -> str:
    if checkpoint.revision:
        return checkpoint.revision
    digest, folder = xxhash.xxh3_128(), Path(checkpoint.name)
    names = ("config.json", "generation_config.json", hub.ADAPTER_CONFIG)
    configs = (path for name in names for path in folder.glob(name))
    for path in [*configs, *(file for inner in ("", *subfolders) for file in _weight_files(folder / inner))]:
        with path.open("rb") as file:
            while block := file.read(1 << 24):
                digest.update(block)
    return digest.hexdigest()
