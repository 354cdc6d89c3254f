"""Fits a bias for each label, and a temperature, to a model's probabilities. Both problems are convex."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import softmax

from jobs.scoring.statistics import Indexes, Numbers
from pipeline.output.fits import Parameters

NUM_FOLDS = 10
MAX_BIAS = 200.0  # beyond the range of a stored probability, and within that of float64
SCALING_STEPS = 5
MIN_SHARPNESS = 0.01  # the inverse of the highest temperature
SHARED_PENALTY = 0.1  # on the two parameters that all labels share, where each label's own has 1


def corrected(probabilities: Numbers, parameters: Parameters) -> Numbers:
    """[rows, distributions, options], in and out."""
    logits = np.log(probabilities) / np.array(parameters.temperature)[:, None] + np.array(parameters.bias)
    return np.asarray(softmax(logits, axis=-1))


def fit_to_prior(probabilities: Numbers, prior: Numbers) -> Parameters:
    """The biases with which the mean probabilities are `prior`, [distributions, options]."""
    biases = [_biases_for(np.ascontiguousarray(probabilities[:, index]), shares) for index, shares in enumerate(prior)]
    return Parameters(bias=[bias.tolist() for bias in biases], temperature=[1.0] * len(prior))


def _biases_for(probabilities: Numbers, prior: Numbers) -> Numbers:
    def loss_and_gradient(bias: Numbers) -> tuple[float, Numbers]:
        weights = np.exp(bias)
        totals = probabilities @ weights
        means = weights * (np.reciprocal(totals) @ probabilities) / len(totals)
        return float(np.log(totals).mean() - prior @ bias), means - prior

    # A label that the model all but never picks has no gradient to speak of, so scaling brings it near first.
    bias = np.log(prior / probabilities.mean(0))
    for _ in range(SCALING_STEPS):
        bias -= np.log(np.maximum(loss_and_gradient(bias)[1] / prior + 1, 1e-12))
    bounds, options = [(-MAX_BIAS, MAX_BIAS)] * len(prior), {"gtol": 1e-6, "ftol": 0, "maxiter": 1000}
    bias = minimize(loss_and_gradient, bias - bias.mean(), jac=True, bounds=bounds, options=options).x
    return np.asarray(bias - bias.mean())


def fit_to_references(probabilities: Numbers, known: Indexes) -> Parameters:
    """`known` is [rows, distributions]: the right option of each."""
    fits = [_logistic_fit(np.log(probabilities[:, index]), known[:, index]) for index in range(known.shape[1])]
    return Parameters(bias=[bias.tolist() for bias, _ in fits], temperature=[1 / sharpness for _, sharpness in fits])


def fit_with_folds(probabilities: Numbers, known: Indexes) -> tuple[Parameters, list[Parameters]]:
    """To all references, and to those outside each fold."""
    fold_of = folds_of(probabilities)
    others = (fold_of != fold for fold in range(NUM_FOLDS))
    folds = [fit_to_references(probabilities[rows], known[rows]) for rows in others]
    return fit_to_references(probabilities, known), folds


def _logistic_fit(logprobs: Numbers, known: Indexes) -> tuple[Numbers, float]:
    """The likeliest biases and inverse temperature, under a Gaussian prior.

    A label with few references cannot show a large bias of its own. But its mean log-probability does, so one shared
    parameter says how much of every label's mean to keep, and the labels' own biases only have to add the rest.
    """
    means = logprobs.mean(0) - logprobs.mean()
    centred = logprobs - logprobs.mean(1, keepdims=True) - means
    # At unit scale, all parameters need steps of about one size.
    spread, mean_spread = max(float(centred.std()), 1e-6), max(float(means.std()), 1.0)
    centred, unit_means = centred / spread, means / mean_spread
    rows, counts = np.arange(len(known)), np.bincount(known, minlength=len(means))
    known_total = centred[rows, known].sum()
    penalties = np.array([SHARED_PENALTY, SHARED_PENALTY, *np.ones(len(means))])

    def loss_and_gradient(point: Numbers) -> tuple[float, Numbers]:
        logits = point[0] * centred + (point[1] * unit_means + point[2:])
        logits -= logits.max(1, keepdims=True)
        shares = np.exp(logits)
        totals = shares.sum(1)
        shares /= totals[:, None]
        excess = shares.sum(0) - counts
        loss = np.log(totals).sum() - logits[rows, known].sum() + penalties @ point**2 / 2
        gradient = np.array([np.vdot(shares, centred) - known_total, excess @ unit_means, *excess])
        return loss / len(rows), (gradient + penalties * point) / len(rows)

    bounds = [(MIN_SHARPNESS * spread, None), *[(None, None)] * (len(means) + 1)]
    point = minimize(loss_and_gradient, np.zeros(len(penalties)), jac=True, bounds=bounds).x
    sharpness = float(point[0] / spread)
    bias = point[1] * unit_means + point[2:] - sharpness * means
    return bias - bias.mean(), sharpness


def folds_of(probabilities: Numbers) -> Indexes:
    """By a hash of each row's probabilities, so that a row keeps its fold, and its copies share it."""
    words = probabilities.reshape(len(probabilities), -1).astype(np.float32).view(np.uint32).astype(np.uint64)
    odd_numbers = np.arange(1, 2 * words.shape[1], 2, dtype=np.uint64)
    hashes = (words @ odd_numbers) * np.uint64(0x9E3779B97F4A7C15)
    return ((hashes >> np.uint64(32)) % np.uint64(NUM_FOLDS)).astype(np.intp)


def cross_validated(probabilities: Numbers, folds: list[Parameters]) -> Numbers:
    """Each row is corrected by the parameters that were fitted without it."""
    result, fold_of = np.empty_like(probabilities), folds_of(probabilities)
    for fold, parameters in enumerate(folds):
        result[fold_of == fold] = corrected(probabilities[fold_of == fold], parameters)
    return result
