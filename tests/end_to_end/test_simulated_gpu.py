import pytest
import torch

from tests.simulated_gpu.jobs import BFLOAT16, MILD
from tests.support.commands import job_file
from tests.support.models import byte_tokenizer
from tests.support.oracle import all_logits
from tests.support.simulated_gpu.command import run_command


@pytest.mark.simulated_gpu
@pytest.mark.skipif(torch.cuda.is_available(), reason="the actor would find the real GPU")
def test_a_job_runs_from_the_command_to_parquet_on_a_simulated_gpu(settings, zoo, tmp_path):
    path = zoo.path(**MILD, max_position_embeddings=64)
    settings |= {
        "model": {"name": path},
        "decoding": {"max_new_tokens": 4, "logprobs": True},
        "engine": {"max_sequences": 4, "chunk_tokens": 48},
        "cluster": {},
    }
    rows, actor = run_command(job_file(settings, tmp_path), tmp_path / "out")

    assert (actor["device"], actor["dtype"], actor["attention"]) == ("cuda:0", "bfloat16", "triton+graphs")
    assert (actor["warnings"], actor["batch_invariant"], actor["gpu_ids"]) == ([], True, ["0"])
    assert [row["id"] for row in rows] == list(range(6))
    for row in rows:
        messages, tokens = [{"role": "user", "content": row["prompt"]}], row["generated_tokens"]
        prompt = byte_tokenizer().apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        logprobs = all_logits(path, prompt + tokens[:-1])[-len(tokens) :].log_softmax(-1)
        chosen = logprobs[range(len(tokens)), tokens]
        torch.testing.assert_close(torch.tensor(row["logprobs"]), chosen, atol=BFLOAT16, rtol=0)
        torch.testing.assert_close(chosen, logprobs.max(-1).values, atol=BFLOAT16, rtol=0)
