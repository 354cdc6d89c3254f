"""Checkpoints that keep their vocabulary or their chat template outside the tokenizer's usual files."""

import base64
import json
import pickle
import shutil

import pytest
from tokenizers import Regex, Tokenizer, pre_tokenizers
from tokenizers.models import BPE
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.utils import is_mistral_common_available

from pipeline.errors import JobError
from tests.pipeline.prompts.chat.test_conversations import say, stock, tokens, tool, with_call
from tests.support.models import byte_tokenizer
from tests.support.projects import Project, as_before_marks
from tests.support.prompts import models_of, real_template
from tests.support.stand_in import without_ray
from tests.support.vision import vision_model

SPECIAL = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]", "[ARGS]", "[CALL_ID]"),
)
PIECES = [bytes([byte]) for byte in range(256)] + [b"Hi"]


def tekken_model(zoo, folder, version="v7", keeps_tokenizer=False):
    ignored = shutil.ignore_patterns() if keeps_tokenizer else shutil.ignore_patterns("tokenizer*", "chat*")
    shutil.copytree(zoo.path("mistral", max_position_embeddings=2048, vocab_size=320), folder, ignore=ignored)
    sizes = {"num_vocab_tokens": len(PIECES), "default_vocab_size": len(PIECES) + 30, "default_num_special_tokens": 30}
    vocabulary = {
        "config": {"pattern": r" ?\w+|\s+|[^\w\s]+", "version": version, **sizes},
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
            for rank, piece in enumerate(PIECES)
        ],
        "special_tokens": [{"rank": rank, "token_str": text, "is_control": True} for rank, text in enumerate(SPECIAL)],
    }
    (folder / "tekken.json").write_text(json.dumps(vocabulary))
    return str(folder)


@pytest.mark.skipif(is_mistral_common_available(), reason="mistral-common then gives the template")
def test_without_mistral_common_the_checkpoint_needs_its_own_template(zoo, tmp_path):
    path = tekken_model(zoo, tmp_path / "model")
    with pytest.raises(JobError, match="pip install 'mistral-common"):
        models_of(path)
    (tmp_path / "model/chat_template.jinja").write_text("{{ bos_token }}[INST]{{ messages[0].content }}[/INST]")
    hi, as_text = 30 + 256, [30 + byte for byte in b"[INST]"]
    assert tokens(models_of(path), [{"prompt": "Hi"}, {"prompt": "[INST]"}]) == [[1, 3, hi, 4], [1, 3, *as_text, 4]]
    assert tokens(models_of(path), [{"prompt": "Hi"}], chat=False) == [[1, hi]]


@pytest.mark.skipif(not is_mistral_common_available(), reason="needs mistral-common")
@pytest.mark.parametrize(("version", "keeps_tokenizer"), [("v3", False), ("v7", True), ("v11", False), ("v13", False)])
def test_prompts_are_those_of_mistral_common(zoo, tmp_path, version, keeps_tokenizer):
    models = models_of(tekken_model(zoo, tmp_path / "model", version, keeps_tokenizer))
    native, tools = AutoTokenizer.from_pretrained(models.target.name), [tool("weather", "town")]
    chats = [
        [say("user", "Hi [INST] é")],
        [say("system", "Be brief"), say("user", "Hi"), say("assistant", "Yes? "), say("user", "Bye")],
        [say("user", [{"type": "text", "text": text} for text in ("a ", "b")]), say("user", " c")],
        with_call("weather", '{"town": "Oslo"}'),
        with_call("weather", '{"town":"Tromsø"}', "12"),
        with_call("weather", "{}", 'say "hi"\n'),
    ]
    for offered in (None, tools):
        expected = [native.apply_chat_template(chat, tools=offered)["input_ids"] for chat in chats]
        assert tokens(models, [{"messages": json.dumps(chat)} for chat in chats], tools=offered) == expected
    assert tokens(models, [{"prompt": "Hi"}], chat=False) == [native.encode("Hi")]


def with_gpt_4s_pattern(zoo, folder, special, size=272):
    """A vocabulary in which the two patterns give other tokens."""
    shutil.copytree(zoo.path("mistral"), folder)
    pieces = [*byte_tokenizer().get_vocab().items(), ("Th", 259), ("The", 260), ("nB", 261)]
    unused = [(f"unused{number}", number) for number in range(263, size)]
    backend = Tokenizer(BPE(dict([*pieces, (special, 262), *unused]), [("T", "h"), ("Th", "e"), ("n", "B")]))
    split = pre_tokenizers.Split(Regex(r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|\s+"), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.add_special_tokens([special])
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text()) | {"transformers_version": "4.50.0"}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


@pytest.mark.parametrize(("special", "is_mistrals"), [("[INST]", True), ("<|eot_id|>", False)])
def test_only_mistrals_vocabulary_gets_mistrals_pattern(zoo, tmp_path, special, is_mistrals):
    """transformers fixes only a large one."""
    path, text = with_gpt_4s_pattern(zoo, tmp_path / "model", special, 100_100), "'The unBound 1234/\n/"
    saved, fixed = (AutoTokenizer.from_pretrained(path, fix_mistral_regex=fix).encode(text) for fix in (False, True))
    assert saved != fixed
    tokenizer = models_of(path).tokenizer
    assert (
        tokenizer.encode(text)
        == pickle.loads(pickle.dumps(tokenizer)).encode(text)
        == (fixed if is_mistrals else saved)
    )


def test_an_output_with_the_wrong_pattern_opens_and_is_computed_again(zoo, tmp_path, monkeypatch):
    asked, project = without_ray(monkeypatch), Project(tmp_path, with_gpt_4s_pattern(zoo, tmp_path / "m", "[INST]"))
    project.write("a.jsonl", [{"id": 0, "prompt": "'The"}])
    with monkeypatch.context() as earlier:
        as_before_marks(earlier)
        earlier.setattr("workers.checkpoints.hub._correct_tekken_pattern", lambda tokenizer: None)
        project.run()
    assert [project.run().rows_computed for _ in range(2)] == [1, 0]
    assert [260 in request.prompt for request in asked] == [False, True]


def test_the_processors_template_comes_before_the_tokenizers(zoo, tmp_path):
    shutil.copytree(
        vision_model(zoo, "gemma3", chat_template="{{ messages[0].content }}"), folder := tmp_path / "model"
    )
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": real_template("gemma3")}))
    models = models_of(str(folder))
    assert tokens(models, [{"prompt": "Hi"}]) == [
        stock(models, [say("user", "Hi")], chat_template=real_template("gemma3"))
    ]
