"""What the engine must equal: an uncached transformers forward of each sequence alone."""

import functools

import torch
from transformers import AutoModelForCausalLM


@functools.cache
def plain_model(path):
    return AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32, attn_implementation="eager")


@torch.inference_mode()
def all_logits(path, tokens):
    return plain_model(path)(input_ids=torch.tensor([tokens]), use_cache=False).logits[0]


@functools.cache
def _greedy(path, prompt, max_new_tokens, end_tokens, processors):
    tokens = list(prompt)
    while len(tokens) < len(prompt) + max_new_tokens:
        scores = all_logits(path, tokens)[-1:].clone()
        for processor in processors:
            scores = processor(torch.tensor([tokens]), scores)
        tokens.append(int(scores.argmax()))
        if tokens[-1] in end_tokens:
            break
    return tokens[len(prompt) :]


def greedy(path, prompt, max_new_tokens, end_tokens=(), processors=()):
    return list(_greedy(path, tuple(prompt), max_new_tokens, tuple(end_tokens), tuple(processors)))
