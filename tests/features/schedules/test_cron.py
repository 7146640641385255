from datetime import UTC, datetime, timedelta
from itertools import islice, takewhile
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raygate.domain.schedules.cron import Cron, check_cron, check_timezone
from raygate.domain.schedules.raycronjob import split

BERLIN = ZoneInfo("Europe/Berlin")


def next_times(line, start, count):
    times = islice(Cron(line, "Europe/Berlin").after(datetime.fromisoformat(start).timestamp()), count)
    return [datetime.fromtimestamp(time, BERLIN).isoformat(" ", "minutes") for time in times]


def test_a_time_that_the_clock_skips_comes_right_after_the_change():
    assert next_times("30 2 * * *", "2027-03-27 12:00+01:00", 2) == ["2027-03-28 03:00+02:00", "2027-03-29 02:30+02:00"]
    assert next_times("0,30 2,3 * * *", "2027-03-28 00:00+01:00", 2) == [
        "2027-03-28 03:00+02:00",
        "2027-03-28 03:30+02:00",
    ]


def test_a_time_that_the_clock_repeats_comes_once():
    assert next_times("30 2 * * *", "2027-10-31 00:00+02:00", 2) == ["2027-10-31 02:30+02:00", "2027-11-01 02:30+01:00"]
    assert next_times("30 2 * * *", "2027-10-31 02:10+01:00", 1) == ["2027-11-01 02:30+01:00"]


def test_an_hourly_line_follows_the_real_hours():
    assert next_times("@hourly", "2027-10-31 01:30+02:00", 2) == ["2027-10-31 02:00+02:00", "2027-10-31 02:00+01:00"]


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    line=st.sampled_from(["*/20 * * * *", "30 2 * * *", "0,15,30 1-3 * * *", "0 0 * * *", "@weekly"]),
    zone=st.sampled_from(["UTC", "Europe/Berlin", "Australia/Lord_Howe", "America/Santiago"]),
    near=st.sampled_from(["2027-03-28 01:00", "2027-10-31 01:00", "2027-04-04 03:00", "2027-04-03 15:00"]),
    before=st.integers(0, 3 * 86400),
    after=st.integers(-7200, 7200),
    most=st.integers(1, 5),
)
def test_the_latest_times_are_the_last_of_all(line, zone, near, before, after, most):
    cron, end = Cron(line, zone), datetime.fromisoformat(near).replace(tzinfo=UTC).timestamp() + after
    every = list(takewhile(lambda time: time <= end, cron.after(end - before)))
    assert cron.latest_between(end - before, end, most) == every[-most:]


def test_a_gap_of_decades_is_not_walked():
    assert Cron("* * * * * *", "UTC").latest_between(0, 2e9, 2) == [2e9 - 1, 2e9]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("61 2 * * *", "the minute field '61'"),
        ("0 24 * * *", "the hour field '24'"),
        ("0 2 32 * *", "the day-of-month field '32'"),
        ("0 2 30 2 *", "the day-of-month field '30'"),
        ("0 2 * JANUARY *", "the month field 'JANUARY'"),
        ("0 2 * * FRI-MON", "the day-of-week field 'FRI-MON'"),
        ("0 2 * * 1#2,3/2x", "the day-of-week field"),
        ("0 2 * * 1L/2", "the day-of-week field"),
        ("*/0 * * * *", "the minute field '*/0'"),
        ("60 0 2 * * *", "the second field '60'"),
        ("0", "has 1 of the 5 fields"),
        ("0 2 * * * python train.py", "has 7 of the 5 fields"),
        ("@dayly", "did you mean '@daily'?"),
        ("CRON_TZ=UTC 0 2 * * *", "--timezone"),
        ("0 2 * * ? *", "AWS EventBridge"),
        ("0 2 ? * 2 *", "AWS EventBridge"),
        ("0 0 2 ? * 2-6", "Quartz"),
        ("@every 1h", "'*/15 * * * *'"),
        ("*/90 * * * *", "the minute field '*/90' of '*/90 * * * *' has a step above 60"),
        ("0 */48 * * *", "has a step above 24"),
        ("0 0 */45 * *", "has a step above 31"),
        ("0 0 * * 1/14", "has a step above 7"),
        ("0 0 */31 2 1#5", "names no date"),
    ],
)
def test_a_bad_line_is_refused_with_its_field(line, words):
    with pytest.raises(ValueError, match=words.replace("*", r"\*").replace("?", r"\?")):
        check_cron(line)


def test_lines_and_zones_as_people_write_them():
    assert check_cron(" 0\t2  ? * mon-fri\r\n") == "0 2 ? * mon-fri"
    for line in ("0 0 2 * * ?", "0 0 2 ? * MON#2", "*/60 */24 * * *"):
        assert check_cron(line) == line
    assert check_timezone("america/new york") == "America/New_York"
    for zone, advice in (("Berlin", "Europe/Berlin"), ("Asia/Tokio", "Asia/Tokyo"), ("../../etc/passwd", "unknown")):
        with pytest.raises(ValueError, match=advice):
            check_timezone(zone)


@pytest.mark.parametrize(
    ("days", "weekdays", "runs"),
    [
        ("*/7", "WED", lambda day, weekday: day % 7 == 1 or weekday == 3),
        ("?/2", "1", lambda day, weekday: day % 2 == 1 or weekday == 1),
        ("15", "*/3", lambda day, weekday: day == 15 or weekday % 3 == 0),
        ("*/10", "*/2", lambda day, weekday: day % 10 == 1 or weekday % 2 == 0),
        ("*/2", "?", lambda day, _: day % 2 == 1),
        ("*/1", "MON", lambda _, weekday: weekday == 1),
        ("1,*", "MON", lambda _, weekday: weekday == 1),
        ("*", "1/2", lambda _, weekday: weekday in (1, 3, 5)),
        ("*", "0,FRI/2", lambda _, weekday: weekday in (0, 5)),
        ("1-7", "1-5/2", lambda day, weekday: day <= 7 or weekday in (1, 3, 5)),
    ],
)
def test_a_raycronjob_runs_on_the_days_on_which_kuberay_runs_it(days, weekdays, runs):
    spec = {"schedule": f"0 0 {days} * {weekdays}", "jobTemplate": {"entrypoint": "true"}}
    line = check_cron(split({"kind": "RayCronJob", "spec": spec}, "cron.yaml")[0]["cron"])
    start = datetime(2027, 1, 1, tzinfo=UTC)
    year = [start + timedelta(days=count) for count in range(365)]
    wanted = [day.timestamp() for day in year if runs(day.day, day.isoweekday() % 7)]
    assert list(islice(Cron(line, "UTC").after(start.timestamp() - 1), len(wanted))) == wanted
