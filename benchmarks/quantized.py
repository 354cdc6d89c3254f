"""The memory that a 4-bit model takes, loading included: `python -m benchmarks.quantized`.

The models have real shapes, random codes and a tiny vocabulary, so nearly all their weights are in quantized layers.
"""

import json
import multiprocessing
import resource
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import psutil
import torch
import typer
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.core_model_loading import revert_weight_conversion

from workers.engine.hardware import Hardware
from workers.loading import load_runner
from workers.protocol.engine import Checkpoint

GROUP = 128
COMMON = {"vocab_size": 256, "max_position_embeddings": 2048, "hidden_size": 2048, "head_dim": 64}
HEADS = {"num_attention_heads": 32, "num_key_value_heads": 4}
DENSE = {"model_type": "llama", "num_hidden_layers": 48, "intermediate_size": 5632} | COMMON | HEADS
MIXTURE = {"model_type": "qwen3_moe", "num_hidden_layers": 24, "num_experts": 16} | COMMON | HEADS
GPT_OSS = {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 8, "intermediate_size": 2048} | COMMON
Tensors = dict[str, torch.Tensor]


def _words(*shape: int) -> torch.Tensor:
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def _scales(*shape: int) -> torch.Tensor:
    return torch.full(shape, 0.003, dtype=torch.float16)


def _awq(width: int, depth: int) -> Tensors:
    groups = depth // GROUP
    return {
        "qweight": _words(depth, width // 8),
        "qzeros": _words(groups, width // 8),
        "scales": _scales(groups, width),
    }


def _gptq(width: int, depth: int) -> Tensors:
    order = torch.randperm(depth, generator=torch.Generator().manual_seed(0))
    return _awq(width, depth) | {"qweight": _words(depth // 8, width), "g_idx": order.int() // GROUP}


def _compressed(width: int, depth: int) -> Tensors:
    packed, scales = _words(width, depth // 8), _scales(width, depth // GROUP)
    return {"weight_packed": packed, "weight_scale": scales, "weight_shape": torch.tensor([width, depth])}


def _mxfp4(num_experts: int, depth: int, width: int) -> Tensors:
    shape = num_experts, width, depth // 32
    return {"_blocks": _words(*shape, 4).view(torch.uint8), "_scales": torch.full(shape, 119, dtype=torch.uint8)}


class Case(NamedTuple):
    model: dict[str, Any]
    quantization: dict[str, Any]
    write: Callable[..., Tensors]  # from the shape of a weight
    ending: str = "_proj.weight"  # of the names of those that are quantized


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": True}
W4A16 = {"weights": {"num_bits": 4, "strategy": "group", "group_size": GROUP}, "format": "pack-quantized"}
CASES = {
    "awq": Case(DENSE, {"quant_method": "awq", "group_size": GROUP}, _awq),
    "gptq": Case(DENSE, GPTQ, _gptq),
    "w4a16": Case(DENSE, {"quant_method": "compressed-tensors", "config_groups": {"all": W4A16}}, _compressed),
    "gptq-experts": Case(MIXTURE, GPTQ, _gptq),
    "mxfp4": Case(
        GPT_OSS | {"num_attention_heads": 2, "num_key_value_heads": 1}, {"quant_method": "mxfp4"}, _mxfp4, "_proj"
    ),
}


def main(
    case: Annotated[list[str] | None, typer.Option(help=f"{', '.join(CASES)}; all by default.")] = None,
    layers: Annotated[int | None, typer.Option(help="In place of each model's own number.")] = None,
) -> None:
    """On the first GPU, or else on the CPU, where it counts all the memory of the process."""
    for name in case or CASES:
        with tempfile.TemporaryDirectory() as folder:
            small, large = Path(folder, "small"), Path(folder, "large")
            _save(small, CASES[name], hidden_size=GROUP, num_hidden_layers=2)
            num_weights = _save(large, CASES[name], **({"num_hidden_layers": layers} if layers else {}))
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                peak = fresh.submit(_peak_bytes, small, large).result()
        share = peak / (2 * num_weights)
        print(
            f"{name}: {num_weights / 1e9:.2f} billion weights, peak {peak / 1e6:,.0f} MB, {share:.1%} of 16 bits",
            flush=True,
        )


def _save(folder: Path, case: Case, **sizes: int) -> int:
    """Returns how many weights are quantized. Each layer has a file, so that no whole model is in memory."""
    config = AutoConfig.for_model(**case.model | sizes)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    shapes = {key: weight.shape for key, weight in revert_weight_conversion(model, model.state_dict()).items()}
    config.quantization_config = case.quantization
    config.save_pretrained(folder)
    files = {}
    for number, tensors in enumerate(_layers(shapes, case)):
        save_file(tensors, folder / f"{number}.safetensors")
        files |= dict.fromkeys(tensors, f"{number}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return sum(shape.numel() for key, shape in shapes.items() if key.endswith(case.ending))


def _layers(shapes: dict[str, torch.Size], case: Case) -> Iterator[Tensors]:
    for _, keys in groupby(sorted(shapes), lambda key: key.split(".")[:3]):
        tensors = {}
        for key in keys:
            if key.endswith(case.ending):
                written = case.write(*shapes[key])
                tensors |= {key.removesuffix("weight") + suffix: tensor for suffix, tensor in written.items()}
            else:
                tensors[key] = (torch.randn(shapes[key]) * 0.02 + ("norm" in key)).bfloat16()
        yield tensors


def _peak_bytes(small: Path, large: Path) -> int:
    """While the large model is loaded and probed, as in an actor. The small one first brings in the libraries."""
    hardware = Hardware(torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu"))

    def load(folder: Path) -> None:
        load_runner(Checkpoint(str(folder)), hardware.weight_config("auto"), print)

    load(small)
    if hardware.device.type == "cuda":
        return hardware.peak_bytes(lambda: load(large))
    before = psutil.Process().memory_info().rss
    load(large)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return (peak if sys.platform == "darwin" else peak * 1024) - before


if __name__ == "__main__":
    typer.run(main)
