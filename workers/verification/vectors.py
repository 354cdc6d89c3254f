"""Compares embeddings and a classifier's logits with those of transformers in float32, on each text alone."""

import gc
from dataclasses import replace
from typing import get_args

import numpy as np
import torch

from workers.engine.build import build_any_engine
from workers.engine.hardware import Hardware
from workers.engine.pooling import pool
from workers.kernels.compare import QUANTIZED, logit_tolerance
from workers.kernels.linear import Quantization
from workers.models.heads import load_projection
from workers.models.reference import in_float32
from workers.models.runners.encoder import Text, padded_inputs, plain_forward
from workers.models.weights.load import load_model
from workers.protocol.engine import Comparison, Difference, EngineSettings, Verification
from workers.protocol.requests import Answer, Request, RowError, Vector


@torch.inference_mode()
def verify_vectors(settings: EngineSettings, hardware: Hardware, requests: list[Request]) -> Verification:
    requests = [request.window(window) for request in requests for window in range(request.num_windows)]
    engine, info = build_any_engine(settings, hardware)
    for number, request in enumerate(requests):
        engine.add(replace(request, row=number))
    outcomes: dict[int, Answer | RowError] = {}
    while engine.has_work:
        outcomes |= {result.row: result.outcome for result in engine.step()}
    del engine  # the plain model needs its memory
    gc.collect()
    hardware.release_memory()

    weights = hardware.weight_config(settings.dtype)
    tolerance = logit_tolerance(torch.int16 if info.dtype == "int16" else weights.dtype)
    if info.dtype in get_args(Quantization) or settings.cache_bits:
        tolerance = QUANTIZED.logits
    model, _ = load_model(settings.model, replace(weights, quantization=None, is_int16=False))
    projection, comparisons = load_projection(settings.model, model), []
    for number, request in enumerate(requests):
        if not isinstance(outcome := outcomes[number], Vector) or not request.pooling:
            continue
        with in_float32(model):
            states, logits = plain_forward(model, padded_inputs(model, [Text.of(request)]))
        length = np.array([len(request.prompt)])
        pooled = pool(states[0], [request], 0 * length, length) if request.pooling.modes else logits
        assert pooled is not None
        expected = projection(pooled.float().cpu().reshape(1, -1))[0].numpy()
        # A logit may be near 0 because large terms cancel, so logits are measured against at least 1.
        size = max(float(np.linalg.norm(expected)), float(settings.model.head == "classify"))
        error = float(np.linalg.norm(np.frombuffer(outcome.values, np.float32) - expected)) / size
        differences = [] if error <= tolerance else [Difference(0, 0, "vector", error, is_near_tie=False)]
        comparisons.append(Comparison(request.row, len(request.prompt), error, differences))
    errors = [outcome.message for outcome in outcomes.values() if isinstance(outcome, RowError)]
    return Verification(info, comparisons, errors, None)
