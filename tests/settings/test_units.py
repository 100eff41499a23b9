import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stallscope import units
from stallscope.errors import InputError

quick = settings(derandomize=True, database=None, deadline=None, max_examples=100)
PARSERS = (units.parse_bandwidth, units.parse_size, units.parse_duration, units.parse_fraction, units.parse_count)


@pytest.mark.parametrize(
    "text",
    ["1Gbit", "1 Gbps", "1000mbit", "125MB/s", "125 MBps", "1gbps", "1Gb/s", "1e3 Mbit/s", "1\u00a0gigabit", "1GBIT"],
)
def test_a_gigabit_has_many_spellings(text):
    assert units.parse_bandwidth(text) == 1e9


@pytest.mark.parametrize(
    ("parse", "text", "value"),
    [
        (units.parse_bandwidth, "Unlimited", None),
        (units.parse_bandwidth, "1MiB/s", 8 * 2**20),
        (units.parse_size, "25MiB", 25 * 2**20),
        (units.parse_size, "25 mb", 25_000_000),
        (units.parse_size, "0.5Gi", 2**29),
        (units.parse_duration, 90, 90),
        (units.parse_duration, "1h 30m", 5400),
        (units.parse_duration, "1.5 min", 90),
        (units.parse_duration, "1e3ms", 1),
        (units.parse_fraction, "5 %", 0.05),
        (units.parse_fraction, "0.05", 0.05),
        (units.parse_count, "1e3", 1000),
        (units.parse_count, "1_000", 1000),
        (units.parse_count, "010", 10),
    ],
)
def test_quantities_are_read_as_people_mean_them(parse, text, value):
    assert parse(text) == value


@pytest.mark.parametrize(
    ("parse", "text", "advice"),
    [
        (units.parse_bandwidth, 10, "10Gbit or 10Mbit"),
        (units.parse_bandwidth, "1G", "1Gbit for bits or 1GB/s for bytes"),
        (units.parse_bandwidth, "1GB", "1Gbit for bits or 1GB/s for bytes"),
        (units.parse_bandwidth, "100mb/s", "100Mbit for bits"),
        (units.parse_bandwidth, "1,5Gbit", "comma"),
        (units.parse_bandwidth, "0", "unlimited"),
        (units.parse_bandwidth, "-1Gbit", "such as 1Gbit"),
        (units.parse_size, "25", "25MiB or 25MB"),
        (units.parse_size, "4k", "4KiB"),
        (units.parse_size, "25MB/s", "a size"),
        (units.parse_duration, "1h30", "a duration"),
        (units.parse_fraction, "5", "5%"),
        (units.parse_count, "2.5", "whole number"),
        (units.parse_count, "1e999999999", "whole number"),
    ],
)
def test_what_is_unclear_is_refused_with_the_value_and_the_fix(parse, text, advice):
    with pytest.raises(InputError) as error:
        parse(text)
    assert str(text) in str(error.value) and advice in str(error.value)


@quick
@given(st.integers(1, 10**13))
def test_formatting_and_parsing_undo_each_other(number):
    assert units.parse_bandwidth(units.format_bandwidth(number)) == number
    assert units.parse_size(units.format_size(number)) == number


@quick
@given(st.integers(1, 10**5), st.sampled_from("kMG"), st.sampled_from(["", " "]))
def test_a_byte_is_eight_bits(number, prefix, space):
    assert units.parse_bandwidth(f"{number}{space}{prefix}B/s") == units.parse_bandwidth(f"{8 * number}{prefix}bps")


@quick
@given(st.text(max_size=12) | st.from_regex(r"[0-9_.e+-]{1,6} ?[kKmMgGiIbBtps/%h]{0,5}", fullmatch=True))
def test_any_text_gives_a_quantity_or_a_message(text):
    for parse in PARSERS:
        with contextlib.suppress(InputError):
            assert (parse(text) or 0) >= 0
