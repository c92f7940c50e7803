"""The guesses and the arithmetic behind samples, without a Trainer."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from lightning_hacks.analysis.samples.forms import Hints, guess_form
from lightning_hacks.analysis.samples.rules import CollapseDetector
from lightning_hacks.core.findings import Check, Finding
from lightning_hacks.render import media
from tests.helpers import digits


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def real_digits():
    return digits()[0].numpy()


@pytest.mark.parametrize(
    ("batch", "op", "kind", "shape"),
    [
        (noise(4, 3, 10, 12), "", "image", (10, 12, 3)),
        (noise(4, 10, 12, 3), "", "image", (10, 12, 3)),
        (noise(4, 13, 10, 6), "conv2d", "image", (10, 6, 13)),
        (noise(4, 28, 28), "", "image", (28, 28, 1)),
        (noise(4, 1, 7, 10, 12), "conv3d", "image", (10, 12, 1)),
        (noise(4, 7, 3, 10, 12), "", "image", (10, 12, 3)),
        (noise(4, 80, 200), "conv1d", "image", (80, 200, 1)),
        (noise(4, 2, 200), "conv1d", "signal", (2, 200)),
        (noise(4, 200, 3), "lstm", "signal", (3, 200)),
        (noise(64, 256).cumsum(1), "linear", "signal", (1, 256)),
        (noise(64, 64), "linear", "table", (64,)),
        (noise(64, 64) + noise(64, 1), "linear", "table", (64,)),
        (noise(4), "", "table", (1,)),
        (np.ones((4, 9), int), "embedding", "text", (9,)),
    ],
)
def test_the_form_follows_from_shape_values_and_first_layer(batch, op, kind, shape):
    form = guess_form(batch, Hints(), op)
    assert (form.kind, form.arrange(batch).shape[1:]) == (kind, shape)


def test_flat_pictures_are_told_from_the_same_columns_in_another_order():
    flat = real_digits().reshape(-1, 64)
    assert np.array_equal(guess_form(flat, Hints()).arrange(flat)[..., 0], real_digits()[:, 0])
    assert guess_form(flat[:, np.random.default_rng(0).permutation(64)], Hints()).kind == "table"


@given(arrays(np.float32, (3, 4, 2), elements=st.floats(width=32)))
def test_any_values_make_a_picture_in_their_order(image):
    rgb = media.colours(image, media.shown_range([image]))
    finite = np.isfinite(image[..., 0])
    assert (rgb[~finite] == media.NOT_FINITE).all()
    assert (np.diff(rgb[finite][image[finite][:, 0].argsort(), 0].astype(int)) >= 0).all()


def test_a_large_picture_is_stored_small_and_keeps_a_hot_pixel():
    strength = np.zeros((1500, 1000, 1))
    strength[701, 333] = 1
    assert media.heat(strength).max() > 250
    assert len(media.picture_url(media.colours(noise(1500, 1000, 3), (-1, 1)))) < 20_000


def ring(modes, seed):
    angle = np.random.default_rng(seed).choice(modes, 200) * np.pi / 4
    return 2 * np.stack([np.cos(angle), np.sin(angle)], 1) + 0.1 * noise(200, 2, seed=seed)


def verdicts(real, *rounds):
    detector = CollapseDetector()
    found = [detector.judge(made, real, 256 << n, last=made is rounds[-1])[0] for n, made in enumerate(rounds)]
    return [each.status if isinstance(each, Check) else "fired" for each in found]


def test_one_mode_of_eight_is_a_collapse_even_when_it_is_filled_well():
    assert verdicts(ring(8, 0), ring(8, 1), ring(1, 2), ring(8, 3)) == ["passed", "fired", "passed"]


def test_copies_of_a_few_samples_are_a_collapse_in_any_units():
    real = real_digits()
    few = real[np.arange(32) % 4] + 0.01 * noise(32, 1, 8, 8)
    assert verdicts(255 * real, real[:32], few) == ["passed", "fired"]
    assert verdicts(None, real[:32], few) == ["passed", "fired"]


def test_a_generator_may_start_without_variety_but_not_end_so():
    real = real_digits()
    blurred = real.mean(0) + 0.1 * (real[:32] - real.mean(0))
    assert verdicts(real, blurred, real[:32]) == ["skipped", "passed"]
    assert verdicts(real, blurred, blurred.copy()) == ["skipped", "fired"]


def test_noise_that_settles_into_samples_is_no_collapse():
    assert verdicts(None, 80 * noise(32, 1, 8, 8), real_digits()[:32]) == ["passed", "passed"]


def test_repeated_text_is_a_collapse():
    varied, same = np.array(list("abcdefgh"), object), np.array(list("aaaaaaab"), object)
    detector = CollapseDetector()
    assert isinstance(detector.judge(varied, None, 256, last=False)[0], Check)
    (finding,) = detector.judge(same, None, 512, last=False)
    assert isinstance(finding, Finding) and "14% of the variety of those at step 256" in finding.message
