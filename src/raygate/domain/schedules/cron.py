"""Checks cron lines, and works out the times that they name in a time zone."""

import functools
import re
import zoneinfo
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import islice, takewhile

from cronsim import CronSim, CronSimError

from raygate.domain.errors import unknown

_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
# By cronsim's names for the fields, in the order of a line with six.
_FIELDS = {
    "second": "0-59",
    "minute": "0-59",
    "hour": "0-23",
    "day-of-month": "1-31 as far as the month has them, or L for the last",
    "month": "1-12 or JAN-DEC",
    "day-of-week": "0-7 or SUN-SAT",
}
_SIZES = dict(zip(_FIELDS, (60, 60, 24, 31, 12, 7), strict=True))


@dataclass(frozen=True)
class Cron:
    """A cron line and a time zone that have passed `check_cron` and `check_timezone`.

    Times are seconds since the epoch.
    """

    line: str
    timezone: str

    def after(self, moment: float) -> Iterator[float]:
        """Yield the times that the cron line names after `moment`, in order."""
        # On the night of a clock change cronsim can give a time twice, or one that has passed.
        for time in self._times(moment, reverse=False):
            if time > moment:
                yield (moment := time)

    def latest_between(self, start: float, end: float, most: int) -> list[float]:
        """Return the last `most` times that the line names after `start` and up to `end`, oldest first.

        A long gap costs no more than a short one.
        """
        recent = takewhile(lambda time: time > start, islice(self._times(end, reverse=True), most + 1))
        first = min(recent, default=end)
        return list(takewhile(lambda time: time <= end, self.after(max(start, first - 3600))))[-most:]

    def _times(self, moment: float, reverse: bool) -> Iterator[float]:
        start = datetime.fromtimestamp(moment, zoneinfo.ZoneInfo(self.timezone))
        return (time.timestamp() for time in CronSim(_expanded(self.line), start, reverse))


def check_cron(line: str) -> str:
    """Return a valid cron line with single spaces, or raise ValueError that names the field at fault."""
    line = " ".join(line.split())
    if line.lower().startswith("@every"):
        raise ValueError(
            "@every counts from whenever it was set, and a schedule follows the clock; "
            "write the times, such as '*/15 * * * *' for every 15 minutes or '0 */2 * * *' for every 2 hours"
        )
    if line.startswith("@") and line.lower() not in _NICKNAMES:
        raise ValueError(unknown("nickname", line, _NICKNAMES))
    if line.upper().startswith(("TZ=", "CRON_TZ=")):
        raise ValueError("give the time zone apart from the line, as --timezone")
    fields = _expanded(line).split()
    if len(fields) not in (5, 6):
        raise ValueError(
            f"{line!r} has {len(fields)} of the 5 fields minute, hour, day-of-month, month and day-of-week; "
            "in a shell, quote it, as in '0 2 * * *'"
        )
    if len(fields) == 6 and "?" in line:
        _check_dialect(line)
    try:
        next(CronSim(" ".join(fields), datetime.now(UTC)))
    except CronSimError as error:
        name = str(error).removeprefix("Bad ")
        given = dict(zip(reversed(_FIELDS), reversed(fields), strict=False))[name]
        raise ValueError(f"the {name} field {given!r} of {line!r} is not valid; it takes {_FIELDS[name]}") from None
    except StopIteration:
        raise ValueError(f"{line!r} names no date that exists; check its day-of-month, month and day-of-week") from None
    _check_steps(line, fields)
    return line


def _check_dialect(line: str) -> None:
    """Raise ValueError for a line of six fields that seems to come from AWS EventBridge or Quartz.

    It would name other times here. Their lines all contain a question mark.
    """
    second, minute, hour, _, month, weekdays = line.split()
    if "?" in second + minute + hour + month:
        raise ValueError(
            f"{line!r} seems to end in a year, as in AWS EventBridge, but here the first of six fields is the second; "
            "leave the year out, and write weekdays as SUN-SAT"
        )
    if re.search(r"(^|[,-])[0-9]", weekdays):
        raise ValueError(
            f"{line!r} seems to come from Quartz, where day-of-week 1 is Sunday, but here it is Monday; "
            "write weekdays as SUN-SAT, or * in place of ?"
        )


def _check_steps(line: str, fields: list[str]) -> None:
    """Raise ValueError for a step that is larger than its field, such as */90 minutes, which would tick every 60."""
    for (name, size), field in zip(reversed(_SIZES.items()), reversed(fields), strict=False):
        if any(int(step) > size for step in re.findall(r"/([0-9]+)", field)):
            raise ValueError(
                f"the {name} field {field!r} of {line!r} has a step above {size}, but a step starts again "
                "whenever its field does; list the times, or put the step in a larger field"
            )


def check_timezone(name: str) -> str:
    """Return a time zone's name as the time zone database spells it, or raise ValueError if it is unknown."""
    zones, wanted = _zones(), name.strip().lower().replace(" ", "_")
    if wanted in zones:
        return zones[wanted]
    of_city = sorted(zone for key, zone in zones.items() if key.endswith(f"/{wanted}"))
    if of_city:
        raise ValueError(f"unknown time zone {name!r}; did you mean {of_city[0]!r}?")
    advice = unknown("time zone", name, zones.values())
    raise ValueError(advice if advice.endswith("?") else f"unknown time zone {name!r}; write it like Europe/Berlin")


def _expanded(line: str) -> str:
    return _NICKNAMES.get(line.lower(), line).replace("?", "*")  # Kubernetes takes ? for *.


@functools.cache
def _zones() -> dict[str, str]:
    return {zone.lower(): zone for zone in zoneinfo.available_timezones() - {"localtime"}}
