"""Dates, periods, times of day and durations as people write them."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_YEAR = r"(\d{4}|\d\d)"
_DATE = (
    rf"\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/]\d\d?[-/]{_YEAR}|\d\d?\.\d\d?\.\d{{4}}|\d\d\.\d\d\.\d\d"
    rf"|\d\d?[- ]{_MONTH}[- ]{_YEAR}|\d\d{_MONTH}\d{{4}}|{_MONTH} \d\d?,? \d{{4}}"
)
_WEEKDAY = r"(mon|tue|wed|thu|fri|sat|sun)[a-z]*,? "
DATE_LIKE = rf"(?i)^({_WEEKDAY})?(?P<date>{_DATE})(,?[ T]+(?P<time>\d.*))?$"
ZONED = r"(?i)\d:\d\d.*(Z|UTC|GMT|[-+]\d\d(:?\d\d)?)$"

# A month, a quarter or a week, which counts as its first day.
PERIOD = (
    rf"(?i)^([12]\d{{3}}-(0[1-9]|1[0-2])|{_MONTH}[- ]\d{{4}}|\d{{4}}[- ]?Q[1-4]|Q[1-4][- ]\d{{4}}"
    r"|\d{4}-\d\d-\d\d/\d{4}-\d\d-\d\d)$"
)
SEASON = r"^\d{4}-(00|1[3-9]|[2-9]\d)$"  # beside 2012-13, 2011-12 is no month
CLOCK = r"(?i)^(?:(-?\d+) days?,? )?([-+]?)(\d+):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))? ?([AP]M)?$"

# Only slashes and dashes leave the order open; with dots, the day comes first.
_OVER_12 = r"(1[3-9]|2\d|3[01])"
DAY_FIRST = rf"^{_OVER_12}[-/]\d\d?[-/]"
MONTH_FIRST = rf"^\d\d?[-/]{_OVER_12}[-/]"
SHORT = r"^\d\d[-/]\d\d[-/]\d\d\b"
EITHER_FIRST = r"^\d\d?[-/]\d\d?[-/]"


@lru_cache(maxsize=4096)
def _iso_date(text: str, day_first: bool) -> str:
    first, second, third = re.findall(r"\d+|[A-Za-z]+", text)
    if first.isalpha():
        pattern = "%b %d"
        first = first[:3]
    elif second.isalpha():
        pattern = "%d %b"
        second = second[:3]
    elif len(first) == 4:
        pattern, first, second, third = "%m %d", second, third, first
    else:
        pattern = "%d %m" if day_first or "." in text else "%m %d"
    year = "%Y" if len(third) == 4 else "%y"
    return datetime.strptime(f"{first} {second} {third}", f"{pattern} {year}").date().isoformat()


def _iso_time(text: str) -> str:
    hour, _, rest = text.upper().removesuffix("UTC").removesuffix("GMT").replace(" ", "").partition(":")
    if rest.endswith(("AM", "PM")):
        return f"{int(hour) % 12 + 12 * rest.endswith('PM'):02}:{rest[:-2]}"
    return f"{int(hour):02}:{rest}"


def _first_day(period: str) -> str:
    if "/" in period:
        return period.partition("/")[0]
    year = max(re.findall(r"\d+", period), key=len)
    if quarter := re.search(r"(?i)Q(\d)", period):
        return f"{year}-{3 * int(quarter[1]) - 2}-1"
    return f"{period}-1" if period.startswith(year) else f"1 {period}"


def clock_seconds(text: str) -> float | None:
    """A time of day or a duration, such as 9:30, 9:30:05 PM or 2 days 09:30:05. None for other text."""
    if not (parts := re.match(CLOCK, text)):
        return None
    days, sign, hours, minutes, seconds, half = parts.groups()
    hour = int(hours) % 12 + 12 * (half.upper() == "PM") if half else int(hours)
    clock = 3600 * hour + 60 * int(minutes) + float(seconds or 0)
    return 86_400 * int(days or 0) + (-clock if sign == "-" else clock)


def epoch_seconds(text: str, day_first: bool) -> float | None:
    """None if `text` is no date. A time without a zone is taken as UTC."""
    text = _first_day(text) if re.match(PERIOD, text) else text
    if parts := re.match(DATE_LIKE, text):
        with suppress(ValueError):
            date = _iso_date(parts["date"], day_first)
            time = _iso_time(parts["time"] or "0:00")
            moment = datetime.fromisoformat(f"{date}T{time}")
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return None
