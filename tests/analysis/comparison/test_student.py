import pytest
from scipy import stats

from stallscope.analysis.comparison.statistics import critical, p_value


@pytest.mark.parametrize("freedom", [1, 2, 3, 4, 5, 8, 31, 400, 4001])
def test_students_distribution_is_scipys(freedom):
    assert critical(freedom) == pytest.approx(stats.t.ppf(0.975, freedom), rel=1e-9)
    for t in (0, 0.3, -2, 5, 40, 1e12):
        assert p_value(freedom, t) == pytest.approx(2 * stats.t.sf(abs(t), freedom), abs=1e-11)
