import math

import numpy as np
import pytest

from stallscope import sequential


@pytest.mark.parametrize("count", [3, 4, 10, 1000])
def test_the_p_value_meets_the_error_rate_at_the_intervals_edge(count):
    assert sequential.p_value(count, sequential.critical(count)) == pytest.approx(sequential.ERROR_RATE)


def test_there_is_no_interval_below_the_fewest_repeats():
    assert sequential.critical(sequential.FEWEST_REPEATS - 1) == math.inf


@pytest.mark.parametrize("noise", ["normal", "heavy-tailed"])
def test_looking_after_every_trial_seldom_finds_a_difference_that_is_not_there(noise):
    generator, counts = np.random.default_rng(0), np.arange(1, 501)
    values = generator.normal(size=(2000, 500)) if noise == "normal" else generator.standard_t(2, (2000, 500))
    means = values.cumsum(axis=1) / counts
    variances = ((values**2).cumsum(axis=1) - counts * means**2)[:, 2:] / (counts[2:] - 1)
    t = np.abs(means[:, 2:]) / np.sqrt(variances / counts[2:])
    assert (t > [sequential.critical(count) for count in counts[2:]]).any(axis=1).mean() < sequential.ERROR_RATE
    assert (t[:, 30:] > 2.04).any(axis=1).mean() > 0.2  # as Student's interval would


def test_pairs_cancel_a_drift_that_is_larger_than_the_difference():
    base = {number: 10.0 * 1.3**number for number in range(8)}
    new = {number: time * (1.05 + 0.002 * (-1) ** number) for number, time in base.items() if number}
    found = sequential.paired_ratio(base, new)
    assert 1.04 < found.low < 1.05 < found.high < 1.06
    assert found.settles(0.02) and found.settles(0.1) and not found.settles(0.05)
