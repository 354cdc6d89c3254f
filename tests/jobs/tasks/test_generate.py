import logging
import shutil

from transformers import GenerationConfig

from shardgen import Job
from tests.support.prompts import generate_task


def test_the_checkpoints_format_is_honoured_and_its_preferences_are_named(zoo, tmp_path, caplog):
    path = shutil.copytree(zoo.path(), tmp_path / "model")
    config = GenerationConfig(
        eos_token_id=[7, 8], suppress_tokens=[9], do_sample=True, temperature=0.6, max_new_tokens=5
    )
    config.save_pretrained(path)
    job = Job(model={"name": path}, decoding={"stop": ["<|turn|>", "END"]}, output={"path": "out"})
    with caplog.at_level(logging.INFO, "shardgen"):
        decoding = generate_task(job).decoding
    assert (decoding.temperature, decoding.max_new_tokens) == (0, 256)
    assert (decoding.format.end_tokens, decoding.format.suppressed) == ({1, 2, 7, 8}, (9,))
    assert "do_sample=True, temperature=0.6, max_new_tokens=5" in caplog.text
