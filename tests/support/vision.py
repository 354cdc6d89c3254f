"""Tiny random-weight checkpoints of the families that take images, and images for them."""

import functools
import hashlib
import io
import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, GenerationConfig

from tests.support.families import DELTA_NET, EXPERTS, FAMILIES, GROUPED, MIXED
from tests.support.models import SIZES, byte_tokenizer
from workers.checkpoints.images import PROCESSORS, load_processor
from workers.protocol.engine import Checkpoint
from workers.protocol.requests import Decoding, ImageInput, Request

FIRST_ID = 259  # of a family's own tokens, after those of the byte tokenizer
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
NORMALIZED = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}


@dataclass(frozen=True)
class VisionFamily:
    text: dict
    vision: dict
    wrapper: dict
    tokens: list  # the first stands for a feature
    placeholder: str  # what the chat template writes for an image
    image_processor: dict
    processor: dict = field(default_factory=dict)
    named_tokens: dict = field(default_factory=dict)


def smolvlm(image_processor_type):
    return VisionFamily(
        text=GROUPED | {"model_type": "llama"},
        vision=TOWER | {"image_size": 24},
        wrapper={"image_token_id": FIRST_ID, "scale_factor": 2},
        tokens=["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
        + [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)],
        placeholder="<image>",
        image_processor={
            "image_processor_type": image_processor_type,
            "size": {"longest_edge": 48},
            "max_image_size": {"longest_edge": 24},
        },
        processor={"image_seq_len": 9},
    )


def qwen(text, vision, sections=(2, 3, 3), **rope):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": list(sections), **rope}
    return VisionFamily(
        text=text | {"rope_parameters": rope},
        vision={"depth": 2, "num_heads": 2, "patch_size": 4} | vision,
        wrapper={
            "image_token_id": FIRST_ID,
            "video_token_id": FIRST_ID + 1,
            "vision_start_token_id": FIRST_ID + 2,
            "vision_end_token_id": FIRST_ID + 3,
        },
        tokens=["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"],
        placeholder="<|vision_start|><|image_pad|><|vision_end|>",
        image_processor={
            "image_processor_type": "Qwen2VLImageProcessor",
            "patch_size": 4,
            "size": {"shortest_edge": 16 * 16, "longest_edge": 48 * 48},
        },
    )


def gemma4(text, vision, image_processor_type):
    tokens = {"image": "<|image|>", "boi": "<|image>", "eoi": "<image|>", "audio": "<|audio|>"}
    tokens |= {"boa": "<|audio>", "eoa": "<audio|>", "video": "<|video|>"}
    patches = {"patch_size": 2, "pooling_kernel_size": 2}
    pixels = {"image_processor_type": image_processor_type, "max_soft_tokens": 70} | patches  # its fewest
    return VisionFamily(
        text=text | {"pad_token_id": 2, "use_bidirectional_attention": "vision", "sliding_window": 40},
        vision=vision | patches,
        wrapper={f"{name}_token_id": FIRST_ID + index for index, name in enumerate(tokens)},
        tokens=list(tokens.values()),
        placeholder="<|image|>",
        image_processor=pixels,
        processor={
            "image_processor": pixels,
            "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"},
            "video_processor": {"video_processor_type": "Gemma4VideoProcessor"},
        },
        named_tokens={f"{name}_token": token for name, token in tokens.items()} | {"pad_token": "<|turn|>"},
    )


QWEN_TOWER = {"hidden_size": 32, "intermediate_size": 48, "out_hidden_size": 64}
QWEN3_TOWER = QWEN_TOWER | {"num_position_embeddings": 36}
DEEPSTACK = QWEN3_TOWER | {"deepstack_visual_indexes": [0, 1]}
THREE_LAYERS = GROUPED | {"num_hidden_layers": 3}  # so that the last features of a deep stack still reach attention
QWEN3_5_ROPE = {"sections": (2, 1, 1), "partial_rotary_factor": 0.5}
VISION_FAMILIES = {
    "idefics3": smolvlm("Idefics3ImageProcessor"),
    "smolvlm": smolvlm("SmolVLMImageProcessor"),
    "gemma3": VisionFamily(
        text=FAMILIES["gemma3_text"],
        vision=TOWER | {"image_size": 40, "vision_use_head": False},
        wrapper={
            "image_token_index": FIRST_ID,
            "boi_token_index": FIRST_ID + 1,
            "eoi_token_index": FIRST_ID + 2,
            "mm_tokens_per_image": 25,  # more than the sliding window
        },
        tokens=["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        placeholder="<start_of_image>",
        image_processor={"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 40, "width": 40}},
        processor={"image_seq_length": 25},
        named_tokens={
            "image_token": "<image_soft_token>",
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
        },
    ),
    "gemma4": gemma4(
        FAMILIES["gemma4_text"],
        TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 160, "standardize": True},
        "Gemma4ImageProcessor",
    ),
    "gemma4_unified": gemma4(
        GROUPED | MIXED | {"global_head_dim": 32},
        {"mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 80},
        "Gemma4UnifiedImageProcessor",
    ),
    "mistral3": VisionFamily(
        text=GROUPED | {"model_type": "mistral", "sliding_window": None},
        vision=TOWER | {"model_type": "pixtral", "image_size": 48},
        wrapper={"image_token_index": FIRST_ID, "spatial_merge_size": 2},
        tokens=["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
        placeholder="[IMG]",
        image_processor={
            "image_processor_type": "PixtralImageProcessor",
            "patch_size": 4,
            "size": {"longest_edge": 48},
        },
        processor={"patch_size": 4, "spatial_merge_size": 2},
    ),
    "qwen2_vl": qwen(GROUPED, {"embed_dim": 32, "hidden_size": 64, "mlp_ratio": 2}),
    "qwen2_5_vl": qwen(GROUPED, QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]}),
    "qwen3_vl": qwen(THREE_LAYERS, DEEPSTACK, (4, 2, 2)),
    "qwen3_vl_moe": qwen(THREE_LAYERS | EXPERTS, DEEPSTACK, (4, 2, 2)),
    "qwen3_5": qwen(DELTA_NET, QWEN3_TOWER, **QWEN3_5_ROPE),
    "qwen3_5_moe": qwen(
        {key: value for key, value in DELTA_NET.items() if key != "intermediate_size"}
        | EXPERTS
        | {"shared_expert_intermediate_size": 32},
        QWEN3_TOWER,
        **QWEN3_5_ROPE,
    ),
}


def save_vision_model(path, family, chat_template=None, **text_overrides):
    """`chat_template` replaces one that only writes the family's placeholder for each image."""
    parts, path = VISION_FAMILIES[family], Path(path)
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        family,
        text_config=SIZES | parts.text | text_overrides,
        vision_config=parts.vision | {"initializer_range": 0.2},
        tie_word_embeddings=False,
        **parts.wrapper,
    )
    model = AutoModelForImageTextToText.from_config(config)
    for parameter in model.parameters():
        # Norms start at one, and biases and Gemma's projector at zero, which would hide code that ignores them.
        if parameter.ndim == 1 or not parameter.any():
            parameter.data += torch.randn_like(parameter) * 0.1
    for name, buffer in model.named_buffers():
        if "std_" in name:
            buffer += torch.rand_like(buffer)
    # An uncached forward cannot take an answer with an image's token, nor Gemma 4's with one for sound or video.
    model.lm_head.weight.data[FIRST_ID : None if "gemma4" in family else FIRST_ID + 1] = 0
    model.save_pretrained(path)

    template = chat_template or CHAT_TEMPLATE.replace("IMAGE", parts.placeholder)
    tokenizer = byte_tokenizer(template)
    tokenizer.add_tokens(parts.tokens, special_tokens=True)
    tokenizer.save_pretrained(path)
    named = {"processor_class": PROCESSORS[family]}
    settings = json.loads((path / "tokenizer_config.json").read_text()) | parts.named_tokens
    (path / "tokenizer_config.json").write_text(json.dumps(settings))
    (path / "preprocessor_config.json").write_text(json.dumps(NORMALIZED | parts.image_processor | named))
    (path / "processor_config.json").write_text(json.dumps(parts.processor | named))
    return str(path)


def vision_model(zoo, family, **options):
    """The folder of a checkpoint that is saved once for a `ModelZoo`."""
    return _saved(Path(zoo.path()).parent, family, json.dumps(options))


@functools.cache
def _saved(root, family, options):
    return save_vision_model(root / f"{family}-vision-{_saved.cache_info().currsize}", family, **json.loads(options))


@functools.cache
def processor_of(path):
    return load_processor(Checkpoint(path), AutoConfig.from_pretrained(path))


def image_file(seed, width=40, height=24, image_format="PNG"):
    """The bytes of a picture of coloured squares."""
    colours = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(colours).resize((width, height), Image.Resampling.NEAREST).save(file, image_format)
    return file.getvalue()


@functools.cache
def processed(path, parts):
    """The processor's own inputs for a prompt of texts and images' bytes."""
    processor, family = processor_of(path), VISION_FAMILIES[AutoConfig.from_pretrained(path).model_type]
    text = "".join(part if isinstance(part, str) else family.placeholder for part in parts)
    images = [Image.open(io.BytesIO(part)) for part in parts if isinstance(part, bytes)]
    return dict(processor(images=[images] if images else None, text=[text], return_tensors="pt"))


def image_request(path, row, parts, choices=None, fork_length=0, **decoding):
    tokens = processed(path, parts)["input_ids"][0].tolist()
    places, images = np.flatnonzero(np.array(tokens) == FIRST_ID).tolist(), []
    for content in (part for part in parts if isinstance(part, bytes)):
        alone = processed(path, (content,))
        count, grid = int((alone["input_ids"] == FIRST_ID).sum()), None
        if "image_grid_thw" in alone:
            grid = tuple((alone["image_grid_thw"][0] // torch.tensor([1, 2, 2])).tolist())
        images.append(ImageInput(hashlib.md5(content).digest(), content, places[0], places[count - 1] + 1, grid))
        del places[:count]
    options = {"choices": choices, "images": tuple(images), "fork_length": fork_length}
    return Request(row, tokens, Decoding(**decoding), b"row %d" % row, **options)


@functools.cache
def plain_vision_model(path):
    model = AutoModelForImageTextToText.from_pretrained(path, dtype=torch.float32, attn_implementation="eager")
    model.generation_config = GenerationConfig()
    return model


@torch.inference_mode()
def plain_logprobs(path, parts, answer):
    """Before each token of the answer, by the model's own uncached forward."""
    inputs = dict(processed(path, parts))
    del inputs["attention_mask"]
    for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
        inputs[name] = torch.nn.functional.pad(inputs[name], (0, len(answer)))
    inputs["input_ids"] = torch.cat([inputs["input_ids"], torch.tensor([list(answer)])], dim=1)
    model = plain_vision_model(path)
    if model.config.model_type == "gemma4_unified":  # the masks that it generates with, which are Gemma 4's
        blank, types = torch.empty(*inputs["input_ids"].shape, 0), inputs["mm_token_type_ids"]
        inputs["attention_mask"] = model.create_masks_for_generate(model.config, blank, None, None, None, types)
    return model(**inputs, use_cache=False).logits[0, -len(answer) - 1 : -1].log_softmax(-1)


def assert_greedy(path, parts, sample):
    """The sample has log-probabilities."""
    best = plain_logprobs(path, parts, sample.tokens).max(-1)
    assert sample.tokens == best.indices.tolist()
    torch.testing.assert_close(torch.tensor(sample.logprobs), best.values, atol=1e-3, rtol=0)


def mixed_rows():
    """Prompts that differ only in an image, one that repeats another's image, two images, and plain text."""
    wide, other, tall = image_file(0), image_file(1), image_file(2, 20, 48)
    return [
        ("Look: ", wide, "What is it?"),
        ("Look: ", other, "What is it?"),
        ("Look: ", wide, "Why?"),
        ("A", tall, "and", wide, "?"),
        ("Look: no image at all",),
    ]
