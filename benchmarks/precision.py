"""How far int16 and transformers' bfloat16 move log-probabilities: `python -m benchmarks.precision --help`."""

import gc
from collections.abc import Callable, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Annotated, Any

import torch
import typer
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from transformers import AutoModelForCausalLM, AutoTokenizer

from workers.checks.quantization import Text, logprobs
from workers.engine.hardware import Hardware
from workers.loading import load_runner
from workers.models.reference import in_float32
from workers.protocol.engine import Checkpoint


class _Float32Sums(TorchFunctionMode):
    """bfloat16 matmuls sum in float32 and round once. So does this, many times faster on a CPU without bfloat16."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Sequence[Any] = (), options: Any = None
    ) -> Any:
        if function not in (functional.linear, functional.scaled_dot_product_attention):
            return function(*arguments, **options or {})
        upcast = tree_map_only(torch.Tensor, lambda x: x.float() if x.is_floating_point() else x, arguments)
        return function(*upcast, **options or {}).to(arguments[0].dtype)


@torch.inference_mode()
def main(
    file: Annotated[
        Path | None, typer.Option(help="Is cut into texts. By default, Python's language reference.")
    ] = None,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    texts: int = 4,
    tokens: Annotated[int, typer.Option(help="In each text.")] = 256,
    scored: Annotated[int, typer.Option(help="The last so many of each text count.")] = 255,
) -> None:
    """Over the whole vocabulary, against transformers in float32."""
    text = file.read_text() if file else "\n".join(topics.values())
    encoded = AutoTokenizer.from_pretrained(model).encode(text, verbose=False)
    if len(encoded) < texts * tokens or scored >= tokens:
        raise SystemExit(f"the text has {len(encoded):,} tokens; ask for no more, and score fewer than a text has")
    rows = [encoded[start : start + tokens] for start in range(0, texts * tokens, tokens)]

    def stock(*, is_exact: bool) -> torch.Tensor:
        plain = AutoModelForCausalLM.from_pretrained(model, dtype="auto" if is_exact else torch.bfloat16)
        with in_float32(plain) if is_exact else _Float32Sums():
            found = [plain(torch.tensor([row[:-1]]), use_cache=False, logits_to_keep=scored).logits[0] for row in rows]
        return torch.cat(found).float().log_softmax(-1)

    def ours() -> torch.Tensor:
        runner = load_runner(Checkpoint(model), Hardware(torch.device("cpu")).weight_config("int16"), print)
        return torch.cat([part for row in rows for part, _ in logprobs(runner, None, Text(row, tokens - scored))])

    exact, errors = stock(is_exact=True), []
    for title, run in (("transformers in bfloat16", lambda: stock(is_exact=False)), ("shardgen in int16", ours)):
        gc.collect()  # of the model before
        found = run()
        errors.append(functional.mse_loss(found, exact))
        divergence, same = (exact.exp() * (exact - found)).sum(1).mean(), (exact.argmax(1) == found.argmax(1)).sum()
        largest = (exact - found).gather(1, exact.topk(5).indices).abs().max()
        print(
            f"{title}: mean squared error {errors[-1]:.1e}, KL divergence {divergence:.1e}, largest error of a top-5 "
            f"token {largest:.2g}, the same likeliest token at {same} of {len(exact)}",
            flush=True,
        )
    print(f"bfloat16's mean squared error is {errors[0] / errors[1]:.0f} times int16's")


if __name__ == "__main__":
    typer.run(main)
