"""A model's vision tower: prepares images with the checkpoint's processor, and encodes them in batches."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, cast

import numpy as np
import numpy.typing as npt
import torch
from accelerate.hooks import remove_hook_from_submodules
from PIL import Image
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from cachelib.layout import AttentionType
from cachelib.transfer import upload
from workers.checkpoints.config import tower_modules
from workers.checkpoints.images import preprocess
from workers.kernels.interface import Kernels
from workers.models.encoders.attention import MAX_CPU_TOKENS, EncoderAttention
from workers.models.encoders.host_tensors import UploadOnUse
from workers.models.hooks import WITHOUT_MASKS, bind_attention
from workers.models.matching.swap import swap_modules

MAX_GPU_PATCHES = 16384  # in one pass, unless a crop has more


class Crop(NamedTuple):
    """What attends to nothing outside itself: a tile, or else a whole image."""

    inputs: dict[str, npt.NDArray[Any]]  # of `get_image_features`, for a batch of one
    num_patches: int


class Pixels(NamedTuple):
    crops: list[Crop]
    num_features: int


class Tower:
    def __init__(self, model: PreTrainedModel, processor: Any, kernels: Kernels) -> None:
        """Takes the tower's modules out of the model."""
        config = model.config
        self.image_token: int = config.image_token_id
        self.has_axes = hasattr(model.base_model, "get_rope_index")
        self.bidirectional_layers = _take_bidirectional_layers(config)
        # Qwen3-VL adds more of the tower's outputs to the hidden states, after each of this many first layers.
        self.num_deep_layers = len(getattr(config.vision_config, "deepstack_visual_indexes", ()))
        self._processor, self._patch_size = processor, config.vision_config.patch_size
        self._dtype, self._attention = model.dtype, EncoderAttention(kernels)

        # The base model's own method runs the tower, so a copy of it gets the modules.
        self._base: Any = copy.copy(model.base_model)
        self._base._modules = {name: module for name, module in take_tower(model).items() if "audio" not in name}
        self._device = next(self._base.parameters()).device
        for module in self._base.children():
            remove_hook_from_submodules(module)  # accelerate's hooks would move the grids to the GPU
            module.to(self._device)
        config.vision_config._attn_implementation = WITHOUT_MASKS
        bind_attention(self._base, self._attention)
        swap_modules(self._base, kernels, self._dtype, self._device)

    def with_padding_for_media(self, tokens: torch.Tensor) -> torch.Tensor:
        """Gemma 4 embeds its padding token in place of any that stands for an image, a video or a sound."""
        config = self._base.config
        if config.model_type.startswith("gemma4"):
            for token in (config.image_token_id, config.video_token_id, config.audio_token_id):
                tokens = tokens.masked_fill(tokens == token, config.text_config.pad_token_id)
        return tokens

    def prepare(self, image: Image.Image, **options: Any) -> Pixels:
        """Any thread may call it. Raises ImageError."""
        inputs = preprocess(self._processor, image, **options)
        return Pixels(list(self._crops(inputs)), int((inputs["input_ids"] == self.image_token).sum()))

    @torch.inference_mode()
    def encode(self, images: Sequence[Pixels]) -> list[torch.Tensor]:
        """For each image, [features, 1 + deep layers, width]."""
        batches = self._batches([crop for image in images for crop in image.crops])
        features = torch.cat([self._encode_batch(batch) for batch in batches])
        # Copies, so that each can be freed by itself.
        return [part.clone() for part in features.split([image.num_features for image in images])]

    def _crops(self, inputs: Any) -> Iterator[Crop]:
        values = inputs["pixel_values"]
        if "image_grid_thw" in inputs:  # [patches, values of a patch]
            yield Crop({"pixel_values": values, "image_grid_thw": inputs["image_grid_thw"]}, len(values))
            return
        if "image_position_ids" in inputs:  # [1, patches, values of a patch], with padding at the end
            is_real = inputs["image_position_ids"][0, :, 0] >= 0
            positions = inputs["image_position_ids"][0, is_real]
            yield Crop({"pixel_values": values[0, is_real], "image_position_ids": positions}, len(positions))
            return
        num_patches = values.shape[-2] // self._patch_size * (values.shape[-1] // self._patch_size)
        if "image_sizes" in inputs:  # [1, channels, height, width]
            yield Crop({"pixel_values": values, "image_sizes": np.asarray(inputs["image_sizes"])}, num_patches)
            return
        for tile in np.split(values, values.shape[-4], axis=-4):  # [..., tiles, channels, height, width]
            yield Crop({"pixel_values": tile}, num_patches)

    def _batches(self, crops: list[Crop]) -> Iterator[list[Crop]]:
        max_patches = MAX_CPU_TOKENS if self._device.type == "cpu" else MAX_GPU_PATCHES
        batch: list[Crop] = []
        num_patches = 0
        for crop in crops:
            if batch and num_patches + crop.num_patches > max_patches:
                yield batch
                batch, num_patches = [], 0
            batch.append(crop)
            num_patches += crop.num_patches
        yield batch

    def _encode_batch(self, crops: list[Crop]) -> torch.Tensor:
        inputs = {name: _joined([crop.inputs[name] for crop in crops]) for name in crops[0].inputs}
        pixels = upload(inputs.pop("pixel_values"), self._device).to(self._dtype)  # grids and sizes stay on the host
        lengths = [crop.num_patches for crop in crops]
        if "image_position_ids" in inputs:
            positions = upload(inputs["image_position_ids"], self._device)
            return self._encode_patches(pixels[None], positions[None], lengths)[:, None]
        if hasattr(self._base, "connector"):
            return self._encode_tiles(pixels[:, 0]).flatten(0, 1)[:, None]
        # Pixtral lays its images end to end, and keeps them apart only by a mask.
        self._attention.lengths = lengths if "image_sizes" in inputs else None
        with UploadOnUse() if pixels.is_cuda and inputs else nullcontext():
            output = self._base.get_image_features(pixel_values=pixels, **inputs, return_dict=True)
        levels = [output.pooler_output, *getattr(output, "deepstack_features", ())]
        return torch.stack([torch.cat(list(by_crop)) for by_crop in levels], dim=1)

    def _encode_patches(self, patches: torch.Tensor, positions: torch.Tensor, lengths: list[int]) -> torch.Tensor:
        """For Gemma 4, with the images end to end. Its own method pads each, and waits as it drops the padding."""
        if not (tower := getattr(self._base, "vision_tower", None)):  # the unified kind only embeds each patch
            return cast(torch.Tensor, self._base.embed_vision(patches, positions).pooler_output[0])
        self._attention.lengths, is_padding = lengths, torch.zeros_like(positions[..., 0], dtype=torch.bool)
        hidden = tower.encoder(tower.patch_embedder(patches, positions, is_padding), None, positions).last_hidden_state
        by_image = zip(*(tensor.split(lengths, dim=1) for tensor in (hidden, positions, is_padding)), strict=True)
        area = tower.config.pooling_kernel_size**2
        pooled = torch.cat([tower.pooler(*parts, parts[0].shape[1] // area)[0][0] for parts in by_image])
        if tower.config.standardize:
            pooled = (pooled - tower.std_bias.float()) * tower.std_scale.float()
        return cast(torch.Tensor, self._base.embed_vision(inputs_embeds=pooled.to(self._dtype)))

    def _encode_tiles(self, tiles: torch.Tensor) -> torch.Tensor:
        """For Idefics3 and SmolVLM. Their own method first searches the pixels for padding, which would wait."""
        rows, columns = (size // self._patch_size for size in tiles.shape[2:])
        is_real = tiles.new_ones(len(tiles), rows, columns, dtype=torch.bool)
        output = self._base.vision_model(pixel_values=tiles, patch_attention_mask=is_real, return_dict=True)
        features: torch.Tensor = self._base.connector(output.last_hidden_state)
        return features


def _take_bidirectional_layers(config: PreTrainedConfig) -> tuple[AttentionType, ...]:
    """The kinds of layer in which an image's tokens see each other."""
    if config.model_type == "gemma3":
        return "full", "window"
    text = config.get_text_config()
    if getattr(text, "use_bidirectional_attention", None) != "vision":
        return ()
    text.use_bidirectional_attention = None  # the attention plan sees to that now, and not the model's masks
    return ("window",)


def take_tower(model: PreTrainedModel) -> dict[str, nn.Module]:
    """What is left still runs text, and takes embeddings for images."""
    modules = tower_modules(model)
    for name in modules:
        delattr(model.base_model, name)
    return modules


def _joined(arrays: list[npt.NDArray[Any]]) -> torch.Tensor:
    """Along the first axis, and padded at the end of the others. Only Pixtral's differ, and it drops the padding."""
    sizes = np.max([array.shape[1:] for array in arrays], axis=0)
    padded = [np.pad(array, [(0, 0), *((0, extra) for extra in sizes - array.shape[1:])]) for array in arrays]
    return torch.from_numpy(np.concatenate(padded))
