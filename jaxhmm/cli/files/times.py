"""Dates and times of day, read by `strptime` and never guessing between day and month."""

import datetime as dt
import re
from collections.abc import Iterable

import polars as pl

from jaxhmm.cli.files.names import is_date_name, is_unnamed, suggests
from jaxhmm.cli.files.reading import CellError, Reading

DAY = 86_400_000_000  # in microseconds, as all times are

_ISO = [f"%Y-%m-%d{t}%H:%M:%S{fraction}" for fraction in ("", "%.f") for t in " T"]
# These are matched once `_fields` has put a dash between a date's numbers and words.
_DATES = "%Y-%m-%d %Y%m%d %Y-%b-%d %Y-%b %Y-%m %Y-m-%m %Y%m %m-%Y %b-%Y %b-%y %G-w-%V"
_DATES += " %d-%b-%Y %d-%b-%y %b-%d-%Y %b-%d-%y"
_ORDERS = {
    "day-first": "%d-%m-%Y %d-%m-%y %d%m%Y",
    "month-first": "%m-%d-%Y %m-%d-%y %m%d%Y",
    "year-first": "%y-%m-%d",
}
_CLOCKS = ("%H:%M:%S%.f", "%H:%M", "%H.%M.%S", "%I:%M:%S%.f %p", "%I:%M %p")

# What a time looks like. These decide which columns must be read as times, and read nothing.
YEAR = r"(1[7-9]|2[01])\d\d"
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(r?uary|ch|il|[eyt]|ust|t?[eo]m?ber)?"
_WEEKDAY = r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? "
_CLOCK = r"\d\d?(?::\d\d|\.\d\d\.\d\d\b).*"
_DATE_THEN_CLOCK = rf"^(.+?)(?:(?:T|,? +|_)({_CLOCK}))?$"
_DATE = re.compile(
    rf"(?i)(?=.*({YEAR}|{_MONTH}.*\d\d|\d.*{_MONTH}|\d[-/.]\d\d?[-/.]\d\d))({_WEEKDAY})?"
    rf"({_MONTH}|[-/.,:\d qmwh年月日]|fy|st|nd|rd|th)+"
)


def time_kind(cell: str, column: str = "") -> str | None:
    """Whether text looks like a "date", a "datetime" or a "clock"."""
    # 11.01.24 is a date unless the column's name says otherwise.
    timed = ":" in cell[:3] or re.search(r"(?i)(?<!date)time|zeit|hour", column)
    if timed and re.fullmatch(_CLOCK, cell):
        return "clock"
    parts = re.match(_DATE_THEN_CLOCK, cell)
    return ("datetime" if parts[2] else "date") if parts and _DATE.fullmatch(parts[1]) else None


def spell_dates(numbers: pl.Series) -> bool:
    """Whether numbers are dates such as 192607, 02012023 or 01.2015, and not amounts."""

    def share(pattern: str) -> float:
        return numbers.str.contains(f"^({pattern})$").sum() / len(numbers)

    year_first, year_last = rf"{YEAR}(0[1-9]|1[0-2])([0-3]\d)?", rf"\d\d?(\d\d|\.){YEAR}"
    if is_date_name(numbers.name):
        return share(rf"\d{{6}}(\d\d)?|{year_last}") > 0.5
    if suggests(numbers.name) in ("time", "maybe time") or is_unnamed(numbers.name):
        dated = share(year_first) > 0.5 and numbers.n_unique() > 24
        if dated or share(year_first) == 1:
            return True
    padded = numbers.str.contains(r"^0\d").any() and share(year_last) == 1
    return padded or (share(year_first) == 1 and numbers.n_unique() >= 8)


def strptime(cells: pl.Series, form: str) -> pl.Series:
    """Null where `form` fails. A period is dated by its start, and no year is after the next."""
    lacking = {"%M": "%[HIkl]", "%u": "%[UVW]", "%m": "%[Yy]", "%d": "%[Yy]"}
    settled = {"%M": "%M", "%u": "%[uwaA]", "%m": "%[mbBhjUVW]", "%d": "%[dejUVW]"}
    more = [f for f in lacking if re.search(lacking[f], form) and not re.search(settled[f], form)]
    cells = cells + "".join("|0" if field == "%M" else "|1" for field in more) if more else cells
    whole = "|".join([form.replace(".%f", "%.f"), *more])
    times = cells.str.to_datetime(whole, time_unit="us", strict=False, cache=False)
    if "%y" in form:
        late = times.dt.year() > dt.date.today().year + 1
        times = times.dt.offset_by("-100y").zip_with(late.fill_null(False), times)
    if not re.search("%[yYGFDsxc+]", form):
        return times.clear(len(times)) if re.search("%[dejmbB]", form) else times.dt.time()
    early = (times.dt.year() < 1000).fill_null(False)  # %Y also takes the 31 of 31-01-24
    times = times.clear(len(times)).zip_with(early, times) if early.any() else times
    return times if re.search("%[HIklRTXrsc+]", form) else times.dt.date()


def parse_times(cells: pl.Series, reading: Reading) -> pl.Series:
    """Dates, datetimes or times of day; null for each cell that is none of them."""
    for form in _ISO:
        if strptime(cells[:1], form).count() and not (times := strptime(cells, form)).has_nulls():
            return times
    if time_kind(cells[0], cells.name) == "clock":
        return (_microseconds(cells)[0] % DAY * 1000).cast(pl.Time)
    days, clocks = cells.str.extract_groups(_DATE_THEN_CLOCK).struct.unnest()
    dates = _dates(days, reading)
    if not clocks.count():
        return dates
    microseconds, zoned = _microseconds(clocks.fill_null("0:00"))
    moments = dates.cast(pl.Datetime("us")) + microseconds.cast(pl.Duration("us"))
    return moments.dt.replace_time_zone("UTC") if zoned else moments


def _first_of(cells: pl.Series, forms: Iterable[str]) -> pl.Series:
    """Each cell by the first format that reads it."""
    found = None
    for form in forms:
        found = strptime(cells, form) if found is None else found.fill_null(strptime(cells, form))
        if not found.has_nulls():
            break
    assert found is not None
    return found


def _microseconds(cells: pl.Series) -> tuple[pl.Series, bool]:
    """The time after midnight, in UTC if the cells have zones, and whether they do."""
    distinct = cells.unique()
    text = distinct.str.replace("(?i)utc|gmt", "Z").str.replace(",", ".")
    zoned = text.str.contains("[-+Zz]")
    if zoned.any() and not zoned.all():
        row = cells.is_in(distinct.filter(~zoned).to_list()).arg_true()[0]
        raise CellError(row, "has no time zone, and other rows do")
    text = ("1970-01-01 " + text).str.replace("01 24:", "02 00:")
    times = _first_of(text, (f"%F {form}" + "%#z" * zoned.any() for form in _CLOCKS))
    return cells.replace_strict(distinct, times.to_physical()), zoned.any()


def _fields(cells: pl.Series) -> pl.Series:
    """`Tue, 2nd January 2024` as `2-jan-2024`, and `2024Q2` as `2024-apr`."""
    text = cells.str.to_lowercase().str.replace(_WEEKDAY, "").str.replace(r"^(\d{7})$", "0$1")
    text = text.str.replace(r"(\d)(st|nd|rd|th)\b", "$1").str.replace(r"([a-z]{3})[a-z]+", "$1")
    if 10 * text.str.contains(f"^{YEAR}(0[1-9]|1[0-2])$").sum() < 9 * len(text):
        text = text.str.replace(r"^(\d\d)(\d\d)(\d\d)$", "$1-$2-$3")
    text = text.str.extract_all(r"\d+|[\p{L}--[年月日]]+").list.join("-")
    for quarter, month in enumerate(("jan", "apr", "jul", "oct"), 1):
        text = text.str.replace(rf"\bq-{quarter}\b|\b{quarter}-q\b", month)
    return text


def _dates(cells: pl.Series, reading: Reading) -> pl.Series:
    """Each distinct spelling is parsed once, since a log repeats its date many times."""
    distinct = cells.unique()
    text = _fields(distinct)

    def read(forms: str) -> pl.Series:
        return cells.replace_strict(distinct, _first_of(text, forms.split()))

    dates = read(_DATES)
    if dates.has_nulls():
        readings = {order: dates.fill_null(read(forms)) for order, forms in _ORDERS.items()}
        if any(other.count() > dates.count() for other in readings.values()):
            dates = readings[_settle_order(cells, readings, reading)]
    if not text.str.contains(r"\d{4}").all():
        for row in (dates.dt.year().diff().abs() > 80).arg_true().head(1):
            raise CellError(row, "could be in either century: write years with four digits")
    return dates


def _settle_order(cells: pl.Series, readings: dict[str, pl.Series], reading: Reading) -> str:
    """The option decides; else which reads the most cells; else the data seen before."""
    most = max(dates.count() for dates in readings.values())
    best = [order for order, dates in readings.items() if dates.count() == most]
    if "year-first" in best and not reading.dates:
        best = _with_or_without_year_first(cells, {o: readings[o] for o in best}, reading)
    if reading.dates or len(best) == 1:
        reading.habits["dates"] = reading.dates or best[0]
        return reading.habits["dates"]
    differing = readings[best[0]].ne_missing(readings[best[-1]]).arg_true()
    if not len(differing):
        return best[0]
    if (order := reading.habits.get("dates", "")) in best:
        reading.note(f"Reading dates as {order}, like the data seen before; --dates changes that.")
        return order
    doubt = "the day or the month first: pass --dates day-first or --dates month-first"
    if "year-first" in best:
        doubt = "the year first or last: pass --time-format, as in %y-%m-%d or %d-%m-%y"
    raise CellError(differing[0], f"could have {doubt}")


def _with_or_without_year_first(
    cells: pl.Series, readings: dict[str, pl.Series], reading: Reading
) -> list[str]:
    """Most dates such as 15-01-21 read either way, but the wrong way puts the rows out of order."""
    steps = {order: dates.to_physical().diff() for order, dates in readings.items()}
    turns = {order: min((own > 0).sum(), (own < 0).sum()) for order, own in steps.items()}
    first, others = turns.pop("year-first"), list(turns)
    last = min(turns.values(), default=len(cells))
    if min(first, last) > max(len(cells) // 4 - 1, 0):
        return list(readings) if others else ["day-first"]
    if first != last:
        return ["year-first"] if first < last else others
    closer = steps[others[0]].abs().sum() < steps["year-first"].abs().sum()
    usual = closer or re.search("[/.]", cells[0])
    return others if usual and reading.habits.get("dates") != "year-first" else list(readings)
