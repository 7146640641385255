from datetime import UTC, date, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raygate.domain.errors import Invalid
from raygate.domain.usage.budgets import Budget
from raygate.domain.usage.days import DAY, date_of, parse_days
from raygate.domain.usage.totals import MOST_KEYS, Entry

NOW = datetime(2024, 3, 10, 8, tzinfo=UTC).timestamp()


@pytest.mark.parametrize(
    ("since", "until", "days"),
    [
        ("30d", None, ("2024-02-09", "2024-03-10")),
        ("1H", None, ("2024-03-10", "2024-03-10")),
        ("9h", None, ("2024-03-09", "2024-03-10")),
        ("2024-02", "2024-02", ("2024-02-01", "2024-02-29")),
        (" 2024-1-5 ", "1d", ("2024-01-05", "2024-03-09")),
    ],
)
def test_a_period_is_whole_days(since, until, days):
    found = parse_days(since, until, NOW)
    assert (str(date_of(found[0])), str(date_of(found[-1]))) == days


@pytest.mark.parametrize("text", ["", "30", "2024", "last month", "2024-13", "2023-02-29", "-1d", "0000-01", "9999-12"])
def test_what_is_not_a_day_is_refused(text):
    with pytest.raises(Invalid, match=r"until: .* write it like 30d"):
        parse_days("30d", text, NOW)


def test_a_period_must_not_end_before_it_begins():
    with pytest.raises(Invalid, match="before it begins on 2024-04-01"):
        parse_days("2024-04", None, NOW)


@pytest.mark.parametrize(
    ("per", "first", "following"),
    [
        ("day", "2025-12-31", "2026-01-01"),
        ("week", "2025-12-29", "2026-01-05"),
        ("month", "2025-12-01", "2026-01-01"),
        ("quarter", "2025-10-01", "2026-01-01"),
        ("year", "2025-01-01", "2026-01-01"),
    ],
)
def test_a_budget_follows_the_calendar(per, first, following):
    assert tuple(map(str, Budget(amount=1, per=per).period(date(2025, 12, 31)))) == (first, following)


def test_a_budgets_marks():
    assert [Budget(amount=50).level(spent) for spent in (0, 39.99, 40, 49.99, 50, 99)] == [0, 0, 80, 80, 100, 100]


@settings(derandomize=True, database=None, max_examples=50, deadline=None)
@given(admitted=st.integers(0, 5 * DAY), length=st.integers(0, 5 * DAY))
def test_an_attempts_days_add_up_to_the_attempt(admitted, length):
    entry = Entry("p", "u", "q", "f", {"cpu": 2, "memory": 2**31}, {}, admitted - 1800, admitted, admitted + length)
    days = [totals for _, totals in entry.by_day({"cpu": 1, "memory": 0.5})]
    hours = length / 3600
    assert [sum(column) for column in zip(*days, strict=True)] == pytest.approx(
        [1, 2 * hours, 0, 2 * hours, 0.5, 3 * hours]
    )
    assert all(totals.cpu_hours <= 48 for totals in days)


def test_an_attempt_adds_a_bounded_number_of_labels():
    metadata = {"k" * 65: "long key"} | {f"key-{number}": "v" * 999 for number in range(99)}
    labels = Entry("p", "u", "q", "f", {}, metadata, 0, 0, 0).labels()
    assert (len(labels), len(labels["metadata.key-0"])) == (4 + MOST_KEYS, 200)
