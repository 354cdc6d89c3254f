"""Replays the engine's answers through plain transformers, beam search included, and says how each differs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig, GenerationMixin, PreTrainedModel, StoppingCriteriaList

from workers.checkpoints.images import open_image
from workers.engine.detokenizer import Detokenizer
from workers.engine.stopping import Stops
from workers.kernels.sampler import GROUP_SIZE, TorchSampler
from workers.models.encoders.seq2seq import Encoder
from workers.models.reference import FIRST_ORDINARY_TOKEN, image_inputs, plain_logits
from workers.protocol.engine import Comparison, Difference
from workers.protocol.requests import Answer, Request, Sample, Scores
from workers.sampling.grammar import Guides
from workers.sampling.picker import Picker
from workers.sampling.rules import Draws, apply_rules
from workers.sequence import RequestState, SequenceGroup, SequenceTable

# How far rounding can move a logit or a log-probability.
NEAR_TIE = {"float32": 2e-3, "int16": 0.1, "float16": 0.1, "bfloat16": 0.6}
OPTIONS_COMPARED = 4  # a row's likeliest; each takes a forward pass of its own


class Replay:
    def __init__(
        self,
        model: PreTrainedModel,
        encoder: Encoder | None,
        context_length: int,
        detokenize: Detokenizer,
        guides: Guides,
        dtype: str,
        processor: Any = None,
    ) -> None:
        """`dtype` is the engine's. `processor` is for requests with images."""
        self._processor = processor
        self._model, self._encoder, self._context_length = model, encoder, context_length
        self._stops, self._sequences = Stops(detokenize, model.config.get_text_config().vocab_size), SequenceTable()
        self._picker = Picker(TorchSampler(), guides, self._sequences)
        self._tolerance = NEAR_TIE[dtype]

    @torch.inference_mode()
    def compare(self, request: Request, samples: Answer) -> Comparison:
        """The request has at most one encoder input and no prefix to detect, and asked for log-probabilities."""
        group, differences, error = SequenceGroup(RequestState(request), request, self._context_length), [], 0.0
        if isinstance(samples, Scores) and samples.reasoning_sample:
            return self._compare_reasoning_and_scores(request, samples.reasoning_sample, samples)
        if isinstance(samples, Scores):
            return self._compare_scores(group, samples)
        assert isinstance(samples, list)
        for index, sample in enumerate(samples):
            logits = self._logits(group, sample.tokens)
            expected = logits.log_softmax(-1).gather(1, torch.tensor(sample.tokens, device=logits.device)[:, None])
            errors = (expected[:, 0].cpu() - torch.tensor(sample.logprobs)).abs().nan_to_num(torch.inf)
            error = max(error, float(errors.max()))
            if errors.max() > self._tolerance:
                differences.append(
                    Difference(index, int(errors.argmax()), "log-probability", float(errors.max()), False)
                )
            if request.decoding.num_beams == 1:
                differences += self._compare_picks(group, index, sample.tokens, logits)
        if request.decoding.num_beams > 1:
            differences += self._compare_beams(group, samples)
        return Comparison(request.row, sum(len(sample.tokens) for sample in samples), error, differences)

    def _compare_reasoning_and_scores(self, request: Request, reasoning: Sample, scores: Scores) -> Comparison:
        first = self.compare(request, [reasoning])
        after_reasoning = replace(request, prompt=[*request.prompt, *reasoning.tokens], thinking=None)
        second = self.compare(after_reasoning, replace(scores, reasoning_sample=None))
        error = max(first.logprob_error, second.logprob_error)
        return Comparison(
            request.row, first.num_tokens + second.num_tokens, error, first.differences + second.differences
        )

    def _compare_scores(self, group: SequenceGroup, scores: Scores) -> Comparison:
        assert group.request.choices
        differences, error, num_tokens = [], 0.0, 0
        for index in sorted(range(len(scores.logprobs)), key=lambda index: -scores.logprobs[index])[:OPTIONS_COMPARED]:
            option = list(group.request.choices.options[index])
            expected = self._logits(group, option).log_softmax(-1)[range(len(option)), option].double().sum()
            gap = float((expected - scores.logprobs[index]).abs().nan_to_num(torch.inf)) / len(option) ** 0.5
            error, num_tokens = max(error, gap), num_tokens + len(option)
            if gap > self._tolerance:
                differences.append(Difference(index, 0, "log-probability", gap, False))
        return Comparison(group.request.row, num_tokens, error, differences)

    def _logits(self, group: SequenceGroup, answer: list[int]) -> torch.Tensor:
        """Before each token of the answer."""
        tokens = [*group.request.prompt, *answer[:-1]]
        if not group.request.images:
            return plain_logits(self._model, tokens, self._encoder, group.encoder_input)[-len(answer) :]
        ids = torch.tensor([tokens], device=self._model.device)
        # The model would look for features wherever the image token stands, so in an answer only its embedding does.
        masked = ids.clone()
        masked[0, group.prompt_length :] = FIRST_ORDINARY_TOKEN
        inputs = self._image_inputs(group, masked[0].tolist())
        with self._model.get_input_embeddings().register_forward_pre_hook(lambda *_: (ids,)):
            logits: torch.Tensor = self._model(input_ids=masked, **inputs, use_cache=False).logits
        return logits[0, -len(answer) :].float()

    def _image_inputs(self, group: SequenceGroup, tokens: Sequence[int]) -> dict[str, torch.Tensor]:
        images = [open_image(image.content) for image in group.request.images]
        return image_inputs(self._model, self._processor, tokens, images) if images else {}

    def _compare_picks(
        self, group: SequenceGroup, sample_index: int, answer: list[int], logits: torch.Tensor
    ) -> list[Difference]:
        """Each token is picked again after the engine's own earlier ones, so one tie does not spread."""
        draws = self._draws(group, sample_index, answer)
        differences = []
        for position, (ours, theirs) in enumerate(zip(answer, self._pick(logits, draws), strict=True)):
            if ours != theirs:
                gap = abs(float(logits[position, theirs] - logits[position, ours]))
                draw = draws.select(np.array([position]))._replace(rows=np.array([0]))
                is_tie = self._is_near_tie(logits[position], draw, ours, theirs)
                differences.append(Difference(sample_index, position, "token", gap, is_tie))
        return differences

    def _is_near_tie(self, logits: torch.Tensor, draw: Draws, ours: int, theirs: int) -> bool:
        """Whether logits within the tolerance would have given our token, with the same noise."""
        nudged, half = logits.clone(), self._tolerance / 2
        first = ours // GROUP_SIZE * GROUP_SIZE
        nudged[first : first + GROUP_SIZE] += half
        nudged[ours] = logits[ours] + 2 * half
        nudged[theirs] = logits[theirs] - half
        return self._pick(nudged[None], draw) == [ours]

    def _compare_beams(self, group: SequenceGroup, samples: list[Sample]) -> list[Difference]:
        differences = []
        expected = transformers_beam_search(
            self._model, self._encoder, group, self._stops, self._image_inputs(group, group.request.prompt)
        )
        for index, (sample, theirs) in enumerate(zip(samples, expected, strict=True)):
            if sample.tokens != theirs:
                position = next((i for i, (a, b) in enumerate(zip(sample.tokens, theirs, strict=False)) if a != b), 0)
                gap = self._beam_score(group, theirs) - self._beam_score(group, sample.tokens)
                differences.append(Difference(index, position, "beam", abs(gap), abs(gap) <= self._tolerance))
        return differences

    def _beam_score(self, group: SequenceGroup, answer: list[int]) -> float:
        logprobs = self._logits(group, answer).log_softmax(-1)
        ruled = apply_rules(logprobs, self._draws(group, 0, answer), self._sequences)
        return float(ruled[range(len(answer)), answer].sum() / len(answer) ** group.decoding.length_penalty)

    def _draws(self, group: SequenceGroup, sample_index: int, answer: list[int]) -> Draws:
        """One for each token of the answer."""
        sequence = self._sequences.start(group, sample_index)
        self._picker.start(sequence)
        self._sequences.tokens.extend(sequence.id, answer)
        self._sequences.set_reasoning(sequence, self._stops.reasoning_reader.read(group.request, np.array(answer)))
        rows = np.arange(len(answer))
        positions = group.prompt_length + rows
        return Draws(np.full(len(answer), sequence.id), rows, positions, positions)

    def _pick(self, logits: torch.Tensor, draws: Draws) -> list[int]:
        return self._picker.pick(logits, draws, with_logprobs=False)[0].tolist()


def transformers_beam_search(
    model: PreTrainedModel,
    encoder: Encoder | None,
    group: SequenceGroup,
    stops: Stops,
    image_inputs: dict[str, torch.Tensor],
) -> list[list[int]]:
    decoding, output, prompt = group.decoding, group.decoding.format, list(group.request.prompt)

    def has_stopped(answer: list[int]) -> bool:
        tokens = np.array(answer)
        reasoning = stops.reasoning_reader.read(group.request, tokens)
        return answer[-1] in output.end_tokens or stops.has_stop_string(group.request, reasoning, tokens)

    def stopped(ids: torch.Tensor, *_: object, **unused: object) -> torch.Tensor:
        return torch.tensor([has_stopped(tokens[len(prompt) :]) for tokens in ids.tolist()], device=ids.device)

    model.generation_config = GenerationConfig()  # the job decides, not the checkpoint's preferences
    config = GenerationConfig(
        use_cache=False,
        num_beams=decoding.num_beams,
        num_return_sequences=decoding.n,
        length_penalty=decoding.length_penalty,
        max_new_tokens=group.max_length - len(prompt),
        min_new_tokens=decoding.min_new_tokens or None,
        repetition_penalty=decoding.repetition_penalty,
        no_repeat_ngram_size=decoding.no_repeat_ngram_size,
        sequence_bias=[[[token], bias] for token, bias in decoding.logit_bias] or None,
        eos_token_id=sorted(output.end_tokens) or None,
        pad_token_id=min(output.end_tokens, default=0),
        decoder_start_token_id=prompt[0],
        suppress_tokens=list(output.suppressed) or None,
        begin_suppress_tokens=list(output.suppressed_first) or None,
        bad_words_ids=list(map(list, output.banned_runs)) or None,
        forced_bos_token_id=output.forced_start,
        forced_eos_token_id=list(output.forced_end) or None,
    )
    ids = torch.tensor([prompt], device=model.device)
    inputs = {"input_ids": ids, **image_inputs}
    if encoder and group.encoder_input:
        inputs = {"decoder_input_ids": ids, **encoder.inputs([group.encoder_input])}
    if "input_ids" in inputs:
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    # Not `model.generate`, which Whisper overrides to build a prompt of its own.
    found = GenerationMixin.generate(
        model, **inputs, generation_config=config, stopping_criteria=StoppingCriteriaList([stopped])
    )
    answers = [tokens[len(prompt) :] for tokens in found.tolist()]
    return [next((a[:end] for end in range(1, len(a)) if has_stopped(a[:end])), a) for a in answers]  # without padding
