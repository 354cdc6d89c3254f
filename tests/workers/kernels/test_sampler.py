from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers.generation import logits_process

from tests.support.sampling import assert_follows, sampling_batch
from tests.workers.kernels.conftest import TARGETS
from workers.checks import kernels as checks
from workers.kernels.compare import MismatchError
from workers.kernels.cpu.sampler import CpuSampler
from workers.kernels.gpu.sampler import TritonSampler
from workers.kernels.sampler import NO_MASK, NO_TOKEN, TorchSampler, apply_filters
from workers.sampling.picker import noise_key

# What release 0.1.0 picks from `random_scores(2, 5000, [1, 3])`, in float32 and in bfloat16.
RELEASED_PICKS = [
    ({"temperature": 0}, [3118, 2282, 3118, 2282, 3118, 2282]),
    ({"temperature": 1}, [3528, 615, 3794, 430, 200, 4193]),
    ({"temperature": 0.7, "top_p": 0.9}, [3528, 665, 3794, 2387, 110, 4193]),
    ({"temperature": 1.5, "top_k": 40}, [3447, 665, 3714, 2387, 3230, 4193]),
    ({"temperature": 1.2, "min_p": 0.1}, [3528, 665, 3714, 261, 110, 4193]),
    ({"temperature": 2, "top_k": 900, "top_p": 0.7, "min_p": 0.05}, [3528, 3678, 3714, 430, 110, 4193]),
]
# Triton's interpreter computes with numpy, which warns of the infinities that the kernels count on.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")
CPU = torch.device("cpu")


class OnCuda:
    """Runs a sampler on a GPU, for a test whose tensors are on the CPU."""

    def __init__(self, sampler):
        self._sampler, self.name = sampler, sampler.name

    def sample(self, scores, batch):
        return self._sampler.sample(scores.cuda(), batch).cpu()

    def log_totals(self, logits):
        return [part.cpu() for part in self._sampler.log_totals(logits.cuda())]


@pytest.fixture(params=["torch", pytest.param("torch-cuda", marks=pytest.mark.gpu), "triton", *TARGETS])
def sampler(request):
    torch.set_num_threads(2)  # so that the kernels' work is shared out
    if request.param == "triton":
        pytest.importorskip("triton")
        yield OnCuda(TritonSampler()) if torch.cuda.is_available() else TritonSampler()
    elif request.param in TARGETS:
        yield CpuSampler(TARGETS[request.param])
    else:
        yield TorchSampler() if request.param == "torch" else OnCuda(TorchSampler())
    torch.set_num_threads(1)


def random_scores(rows, vocabulary, spreads):
    normal = np.random.RandomState(0).standard_normal((rows, vocabulary))
    return torch.from_numpy(normal * np.reshape(spreads, (-1, 1))).float()


def masks_allowing(token_lists, vocabulary):
    allowed = np.zeros((len(token_lists), -(-vocabulary // 32) * 32), bool)
    for row, tokens in enumerate(token_lists):
        allowed[row, tokens] = True
    return np.packbits(allowed, axis=1, bitorder="little").view(np.uint32)


def test_draws_follow_the_distribution_across_groups_of_tokens():
    scores = random_scores(1, 1000, 2)
    scores[0, 256:512] -= 2
    draws = range(20_000)
    keys, positions = [noise_key(0, b"", draw // 4) for draw in draws], [draw % 4 for draw in draws]
    batch = sampling_batch([0] * len(draws), temperature=1.3, keys=keys, positions=positions)
    counts = Counter(TorchSampler().sample(scores, batch).tolist())
    assert_follows(counts, dict(enumerate((scores[0] / 1.3).softmax(-1).tolist())))


@pytest.mark.parametrize("spread", [0.3, 4])
def test_filters_keep_what_transformers_keeps(spread):
    settings = [{"top_k": 7}, {"top_p": 0.9}, {}, {"min_p": 0.4}, {"top_k": 900, "top_p": 0.7, "min_p": 0.05}]
    warpers = {
        "top_k": logits_process.TopKLogitsWarper,
        "top_p": logits_process.TopPLogitsWarper,
        "min_p": logits_process.MinPLogitsWarper,
    }
    scores = random_scores(len(settings), 5000, spread).double()
    columns = [
        np.array([row.get(name, off) for row in settings]) for name, off in zip(warpers, (0, 1.0, 0.0), strict=True)
    ]
    for row, found, row_settings in zip(scores, apply_filters(scores, *columns), settings, strict=True):
        expected = row[None]
        for name, value in row_settings.items():
            expected = warpers[name](value)(None, expected)
        assert torch.equal(found, expected[0])


def test_noise_is_the_same_in_every_release(sampler):
    batch = sampling_batch([0] * 4, keys=[noise_key(7, b"row", 0)] * 4)
    assert sampler.sample(torch.zeros(1, 5000), batch).tolist() == [3528, 3888, 4331, 2663]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_released_seeds_give_the_same_tokens_with_all_settings_in_one_batch(sampler, dtype):
    scores = random_scores(2, 5000, [1, 3]).to(dtype)
    before = scores.clone()
    columns = {
        name: [settings.get(name, off) for settings, _ in RELEASED_PICKS for _ in range(6)]
        for name, off in {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}.items()
    }
    keys = [noise_key(7, b"row", draw) for draw in range(6)]
    batch = sampling_batch([0, 1] * 18, keys=keys * 6, positions=list(range(6)) * 6, **columns)
    assert sampler.sample(scores, batch).view(6, 6).tolist() == [picks for _, picks in RELEASED_PICKS]
    assert torch.equal(scores, before)


def test_ties_stay_together_and_greedy_takes_the_first(sampler):
    scores = torch.full((1, 700), -1.0)
    scores[0, [299, 301, 650]] = torch.tensor([-0.0, 0.0, 0.0])
    assert sampler.sample(scores, sampling_batch([0], temperature=0)).tolist() == [299]
    for setting in ({"top_k": 1}, {"top_p": 1e-4}, {"min_p": 1}):
        assert set(sampler.sample(scores, sampling_batch([0] * 8, **setting)).tolist()) == {299, 301, 650}


def test_a_mask_is_as_good_as_minus_infinity(sampler):
    scores, allowed = random_scores(1, 1001, 2), [[0, 31, 32, 1000], list(range(250, 1001, 3))]
    banned = torch.full((3, 1001), -torch.inf)
    for row, tokens in enumerate([*allowed, list(range(1001))]):
        banned[row, tokens] = scores[0, tokens]
    settings = {"temperature": [0, 0, 0, 1, 1, 1, 3, 3, 3], "top_k": [0] * 6 + [9] * 3, "top_p": 0.9}
    masks = masks_allowing([[*tokens, 1001, 1100] for tokens in allowed], 1101)  # a tokenizer may have more tokens
    found = sampler.sample(scores, sampling_batch([0] * 9, mask=[0, 1, NO_MASK] * 3, masks=masks, **settings))
    assert torch.equal(found, TorchSampler().sample(banned, sampling_batch([0, 1, 2] * 3, **settings)))


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"top_k": 5, "top_p": 0.5, "min_p": 0.1}])
def test_there_is_no_token_unless_the_allowed_scores_are_numbers(sampler, settings):
    scores = random_scores(4, 300, 1)
    scores[0, 299], scores[1, 7], scores[2] = torch.nan, torch.inf, -torch.inf
    masks = masks_allowing([[], [8]], 300)
    batch = sampling_batch([0, 1, 2, 3, 0, 1], mask=[NO_MASK] * 3 + [0, 1, 1], masks=masks, **settings)
    assert sampler.sample(scores, batch).tolist() == [NO_TOKEN] * 4 + [8, 8]


def test_a_tiny_temperature_is_greedy(sampler):
    scores = random_scores(2, 600, 9)
    batch = sampling_batch([0, 1], temperature=np.finfo(np.float32).tiny, top_p=[1, 0.9], top_k=[0, 5])
    assert torch.equal(sampler.sample(scores, batch), scores.argmax(-1))


def test_no_draws_give_no_tokens(sampler):
    assert sampler.sample(torch.zeros(0, 9), sampling_batch([])).shape == (0,)
    assert [part.shape for part in sampler.log_totals(torch.zeros(0, 9))] == [(0,), (0,)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_log_totals_are_exact_and_depend_on_no_other_row(sampler, dtype):
    logits = random_scores(4, 5100, [0.1, 3, 30, 1]).to(dtype)[:, :5003]
    logits[0, :300], logits[3, 9] = -torch.inf, torch.nan
    highest, log_totals = sampler.log_totals(logits)
    assert torch.equal(highest[:3], logits[:3].amax(-1).float())
    torch.testing.assert_close(highest + log_totals, logits.double().logsumexp(-1).float(), equal_nan=True)
    assert [sampler.log_totals(row)[1].item() for row in logits[:3].split(1)] == log_totals[:3].tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_floors_tell_neighbouring_scores_apart(sampler, dtype):
    """With so high a temperature, a token that a filter wrongly keeps is soon picked."""
    scores = torch.tensor([[3.0], [-3.0]]).repeat(1, 40)
    scores[:, 2:] -= 2 * torch.finfo(dtype).eps  # the next number down
    batch = sampling_batch([0, 1, 0, 1], temperature=100, top_k=[2, 2, 0, 0], top_p=[1, 1, 0.04, 0.04])
    assert set(sampler.sample(scores.to(dtype), batch).tolist()) == {0, 1}


def test_the_last_groups_of_a_large_vocabulary_are_reached(sampler):
    scores = random_scores(1, 70_001, 1)
    scores[0, 65_000:] += 3
    batch = sampling_batch([0] * 4, temperature=[0, 1, 1, 1])
    tokens = sampler.sample(scores, batch)
    assert torch.equal(tokens, TorchSampler().sample(scores, batch))
    assert tokens[1:].min() < 65_536 < tokens[1:].max()


def test_the_c_kernel_picks_what_torch_picks_under_random_settings(target_flags):
    random, count = np.random.RandomState(1), 600
    scores = random_scores(20, 3001, np.geomspace(0.1, 9, 20))
    scores[::2] = scores[::2].bfloat16().float()  # many ties
    choices = {
        "temperature": [0, 0.3, 1, 4],
        "top_k": [0, 0, 1, 50, 2000, 2**40],
        "top_p": [1, 0.3, 0.9, 0.999],
        "min_p": [0, 0, 0.001, 0.5],
        "mask": [NO_MASK, 0, 1],
    }
    settings = {name: random.choice(values, count) for name, values in choices.items()}
    masks = masks_allowing([random.choice(3001, size) for size in (30, 2000)], 3001)
    batch = sampling_batch(random.choice(20, count), masks=masks, **settings)
    assert torch.equal(CpuSampler(target_flags).sample(scores, batch), TorchSampler().sample(scores, batch))


def test_draws_that_a_kernel_would_misread_are_refused():
    scores, short_masks = torch.zeros(2, 64), np.zeros((1, 1), np.uint32)
    with pytest.raises(ValueError, match="outside the 2 rows"):
        CpuSampler().sample(scores, sampling_batch([2]))
    for masks in (None, short_masks):
        with pytest.raises(ValueError, match="do not cover"):
            CpuSampler().sample(scores, sampling_batch([0], mask=0, masks=masks))


def test_every_sampler_passes_the_self_check(sampler):
    checks.check_sampler(sampler, CPU)


class Forgetful(TorchSampler):
    def __init__(self, setting, value):
        self._setting, self._value = setting, value

    def sample(self, scores, batch):
        wrong = np.full_like(getattr(batch, self._setting), self._value)
        return super().sample(scores, replace(batch, **{self._setting: wrong}))


@pytest.mark.parametrize(
    ("setting", "value"),
    {"temperatures": 1, "top_ks": 0, "top_ps": 1, "min_ps": 0, "positions": 0, "mask_rows": NO_MASK}.items(),
)
def test_the_self_check_notices_a_setting_that_is_ignored(setting, value):
    with pytest.raises(MismatchError, match="wrong tokens"):
        checks.check_sampler(Forgetful(setting, value), CPU)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_kernel_is_chosen(device):
    assert checks.load_sampler(torch.device(device), pytest.fail).name != "torch"


def test_a_wrong_kernel_is_replaced_with_a_warning(monkeypatch):
    monkeypatch.setitem(checks.SAMPLER_KERNELS, "cpu", lambda: Forgetful("top_ps", 1))
    monkeypatch.setattr(checks, "_checked_kernel", checks._checked_kernel.__wrapped__)  # without its cache
    warnings = []
    assert type(checks.load_sampler(CPU, warnings.append)) is TorchSampler
    assert "picks wrong tokens" in warnings[0]
