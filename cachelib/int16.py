"""The format of an int16 KV cache, which the CPU kernels multiply without converting it.

One head's block is the codes of its 16 tokens, and then a float32 scale for each token. A 32-bit word holds the two
codes that one multiply-add sums over: two features of a key, or one feature of two neighbouring tokens' values.
"""

import torch

SCALE_BYTES = 4
# Both keep attention's sums within int32. workers/kernels/cpu/int16.h and softmax_int16.c say how.
MAX_KEY_NORM, MAX_VALUE_CODE = 46000, 8191
MIN_SCALE = 1e-20


def row_bytes(dim: int) -> int:
    return dim * torch.int16.itemsize + SCALE_BYTES


def quantize(rows: torch.Tensor, *, are_keys: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """[..., dim] to its codes and its scales [...]."""
    norms, largest = rows.norm(dim=-1), rows.abs().amax(-1)
    least = torch.maximum(norms / MAX_KEY_NORM, largest / 32767) if are_keys else largest / MAX_VALUE_CODE
    scales = least.clamp(min=MIN_SCALE) + norms * 0  # an overflow must reach the logits
    return (rows / scales[..., None]).round().to(torch.int16), scales


def split_blocks(blocks: torch.Tensor, *, are_keys: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Views of uint8 [pages, heads, tokens, row_bytes].

    The codes are [pages, heads, tokens / 2, 2, dim / 2, 2], and the scales [pages, heads, tokens].
    """
    num_tokens, num_scale_bytes = blocks.shape[2], blocks.shape[2] * SCALE_BYTES
    codes, scales = blocks.flatten(2).tensor_split([-num_scale_bytes], dim=2)
    codes, scales = codes.view(torch.int16), scales.view(torch.float32)
    if are_keys:
        return codes.unflatten(2, (-1, num_tokens // 2, 2, 2)).movedim(2, 4), scales
    return codes.unflatten(2, (num_tokens // 2, -1, 2, 2)).movedim(5, 3), scales
