"""Models that take images, against their own uncached forward."""

import pytest

from tests.support.engines import make_engine, outcomes
from tests.support.vision import VISION_FAMILIES, assert_greedy, image_request, mixed_rows, vision_model


def greedy_requests(path, rows):
    return [image_request(path, row, parts, max_new_tokens=6, logprobs=True) for row, parts in enumerate(rows)]


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_first(zoo, family):
    path, rows = vision_model(zoo, family), mixed_rows()
    for with_images in True, False:
        engine = make_engine(path, with_images=with_images, chunk_tokens=7)
        print(family, type(engine.runner), engine.runner.attention)
        rows = rows if with_images else rows[-1:]
        for parts, (sample,) in zip(rows, outcomes(engine, greedy_requests(path, rows)), strict=True):
            assert_greedy(path, parts, sample)
