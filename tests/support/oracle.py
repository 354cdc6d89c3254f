"""What the engine must equal: uncached transformers, on each sequence alone."""

import functools

import torch
from transformers import AutoConfig, AutoFeatureExtractor, GenerationConfig, GenerationMixin

from tests.support.models import model_class


@functools.cache
def plain_model(path):
    loader = model_class(AutoConfig.from_pretrained(path))
    model = loader.from_pretrained(path, dtype=torch.float32, attn_implementation="eager")
    model.generation_config = GenerationConfig()
    return model


@functools.cache
def encoder_inputs(path, source):
    if plain_model(path).config.model_type != "whisper":
        return {"input_ids": torch.tensor([list(source.data)])}
    return dict(AutoFeatureExtractor.from_pretrained(path)(source.data, sampling_rate=16000, return_tensors="pt"))


def model_inputs(path, tokens, source):
    ids = torch.tensor([list(tokens)])
    return {"decoder_input_ids": ids, **encoder_inputs(path, source)} if source else {"input_ids": ids}


@torch.inference_mode()
def all_logits(path, tokens, source=None):
    return plain_model(path)(**model_inputs(path, tokens, source), use_cache=False).logits[0]


@functools.cache
def _greedy(path, prompt, max_new_tokens, end_tokens, processors, source):
    tokens = list(prompt)
    while len(tokens) < len(prompt) + max_new_tokens:
        scores = all_logits(path, tokens, source)[-1:].clone()
        for processor in processors:
            scores = processor(torch.tensor([tokens]), scores)
        tokens.append(int(scores.argmax()))
        if tokens[-1] in end_tokens:
            break
    return tokens[len(prompt) :]


def greedy(path, prompt, max_new_tokens, end_tokens=(), processors=(), source=None):
    return list(_greedy(path, tuple(prompt), max_new_tokens, tuple(end_tokens), tuple(processors), source))


def beam_search(path, prompt, source=None, end_tokens=(), **options):
    inputs = model_inputs(path, prompt, source)
    if "input_ids" in inputs:
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    ends = {"eos_token_id": list(end_tokens) or None, "pad_token_id": 0, "decoder_start_token_id": prompt[0]}
    config = GenerationConfig(use_cache=False, **ends, **options)
    answers = GenerationMixin.generate(plain_model(path), **inputs, generation_config=config)[:, len(prompt) :].tolist()
    return [
        answer[: next((i + 1 for i, token in enumerate(answer) if token in end_tokens), None)] for answer in answers
    ]
