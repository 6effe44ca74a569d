"""Dates and times of day, read by `strptime` and never guessing between day and month."""

import datetime as dt
import re

import polars as pl

from jaxhmm.cli.files.names import fold, is_date_name, is_unnamed, suggests
from jaxhmm.cli.files.reading import Reading, Refuse

DAY = 86_400_000_000  # in microseconds, as all times are
ADVICE = "give the column's form with --time-format, as in %d.%m.%Y"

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


def kind_of(cell: str, column: str = "") -> str | None:
    """Whether text looks like a "date", a "datetime" or a "clock"."""
    # 11.01.24 is a date unless the column's name says otherwise.
    timed = ":" in cell[:3] or re.search(r"(?i)(?<!date)time|zeit|hour", column)
    if timed and re.fullmatch(_CLOCK, cell):
        return "clock"
    parts = re.match(_DATE_THEN_CLOCK, cell)
    return ("datetime" if parts[2] else "date") if parts and _DATE.fullmatch(parts[1]) else None


def spell_dates(numbers: pl.Series, reading: Reading) -> bool:
    """Whether numbers are dates such as 192607, 02012023 or 01.2015, and not amounts."""
    habits, name, distinct = reading.habits, numbers.name, numbers.n_unique()
    if habits.get("time_format") == "number" or habits.get("numbered") == fold(name):
        return False
    patterns = rf"{YEAR}(0[1-9]|1[0-2])([0-3]\d)?", rf"\d\d?(\d\d|\.){YEAR}", r"\d{6}(\d\d)?"
    year_first, year_last, digits = (numbers.str.contains(f"^{own}$").sum() for own in patterns)
    if is_date_name(name):
        return 2 * max(year_last, digits) > len(numbers)
    hinted = suggests(name) in ("time", "maybe time") or is_unnamed(name)
    if year_first == len(numbers):
        return hinted or distinct >= 8
    padded = year_last == len(numbers) and numbers.str.contains(r"^0\d").any()
    return padded or (hinted and distinct > 24 and 2 * year_first > len(numbers))


def from_numbers(times: pl.Series, reading: Reading) -> pl.Series:
    """A spreadsheet counts days from 30 December 1899, in which seconds make odd fractions."""
    if times.is_between(10_000, 80_000).all() and reading.habits.get("time_format") != "number":
        seconds, odd = (times - 25569.0) * 86400, (times != times.round(6)).any()
        if is_date_name(times.name) or (odd and ((seconds - seconds.round()).abs() < 1e-3).all()):
            reading.note(f"Reading the numbers in {times.name!r} as a spreadsheet's dates.")
            return (seconds.round().cast(pl.Int64) * 1_000_000).cast(pl.Datetime("us"))
    reading.habits["numbered"] = fold(times.name)
    whole = (times == times.round()).all() and (times.abs() < 2**53).all()
    return times.cast(pl.Int64) if whole else times


def as_told(cells: pl.Series, reading: Reading) -> pl.Series | None:
    """The times by --time-format, or by the format seen before if that reads them all."""
    if (form := reading.habits.get("time_format", "number")) == "number":
        return None
    try:
        times = _strptime(cells, form)
    except pl.exceptions.PolarsError:
        raise ValueError(f"--time-format {form} is not a whole format, like %d.%m.%Y.") from None
    return times if reading.time_format or not times.has_nulls() else None


def _strptime(cells: pl.Series, form: str) -> pl.Series:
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


def from_text(cells: pl.Series, reading: Reading, refuse: Refuse) -> pl.Series:
    """Dates, datetimes or times of day; null for each cell that is none of them."""
    for form in _ISO:
        if _strptime(cells[:1], form).count() and not (times := _strptime(cells, form)).has_nulls():
            return times
    if kind_of(cells[0], cells.name) == "clock":
        times = (_microseconds(cells, refuse)[0] % DAY * 1000).cast(pl.Time)
        if ":" in cells[0] or not times.has_nulls():  # or 31.01.24 is a date after all
            return times
    days, clocks = cells.str.extract_groups(_DATE_THEN_CLOCK).struct.unnest()
    dates = _dates(days, reading, refuse)
    if not clocks.count():
        return dates
    microseconds, zoned = _microseconds(clocks.fill_null("0:00"), refuse)
    moments = dates.cast(pl.Datetime("us")) + microseconds.cast(pl.Duration("us"))
    return moments.dt.replace_time_zone("UTC") if zoned else moments


def _first_of(cells: pl.Series, forms: list[str]) -> pl.Series:
    """Each cell by the first format that reads it."""
    found = _strptime(cells, forms[0])
    return (
        found.fill_null(_first_of(cells, forms[1:])) if forms[1:] and found.has_nulls() else found
    )


def _microseconds(cells: pl.Series, refuse: Refuse) -> tuple[pl.Series, bool]:
    """The time after midnight, in UTC if the cells have zones, and whether they do."""
    distinct = cells.unique()
    text = distinct.str.replace("(?i)utc|gmt", "Z").str.replace(",", ".")
    if zoned := text.str.contains("[-+Zz]").any():
        refuse(~cells.str.contains("(?i)[-+z]|utc|gmt"), "has no time zone, and other rows do")
    text = ("1970-01-01 " + text).str.replace("01 24:", "02 00:")
    times = _first_of(text, [f"%F {form}" + "%#z" * zoned for form in _CLOCKS])
    return cells.replace_strict(distinct, times.to_physical()), zoned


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


def _dates(cells: pl.Series, reading: Reading, refuse: Refuse) -> pl.Series:
    """Each distinct spelling is parsed once, since a log repeats its date many times."""
    text = _fields(distinct := cells.unique())
    dates = cells.replace_strict(distinct, plain := _first_of(text, _DATES.split()))
    if plain.has_nulls():
        found = {key: plain.fill_null(_first_of(text, own.split())) for key, own in _ORDERS.items()}
        readings = {order: cells.replace_strict(distinct, own) for order, own in found.items()}
        dates = readings[_settle_order(cells[0], readings, reading, refuse)]
    if not text.str.contains(r"\d{4}").all():
        refuse(dates.dt.year().diff().abs() > 80, "could be in either century: write four digits")
    return dates


def _settle_order(cell: str, dates: dict[str, pl.Series], reading: Reading, refuse: Refuse) -> str:
    """The option decides; else which reads the most cells; else the data seen before."""
    most, habit = max(own.count() for own in dates.values()), reading.habits.get("dates", "")
    best = [order for order, own in dates.items() if own.count() == most]
    if "year-first" in best:
        conventional = habit != "year-first" and bool(re.search("[/.]", cell))
        best = _with_or_without_year_first({order: dates[order] for order in best}, conventional)
    if reading.dates or len(best) == 1:
        reading.habits["dates"] = reading.dates or best[0]
        return reading.habits["dates"]
    if (differing := dates[best[0]].ne_missing(dates[best[-1]])).any() and habit in best:
        reading.note(f"Reading dates as {habit}, like the data seen before; --dates changes that.")
        return habit
    doubt = "the day or the month first: pass --dates day-first or --dates month-first"
    doubt = f"the year first or last: {ADVICE}" if "year-first" in best else doubt
    refuse(differing, f"could have {doubt}")
    return best[0]


def _with_or_without_year_first(dates: dict[str, pl.Series], conventional: bool) -> list[str]:
    """Most dates such as 15-01-21 read either way, but the wrong way puts the rows out of order."""
    steps = {order: own.to_physical().diff() for order, own in dates.items()}
    turns = {order: min((own > 0).sum(), (own < 0).sum()) for order, own in steps.items()}
    first, others, rows = turns.pop("year-first"), list(turns), len(dates["year-first"])
    if min(first, last := min(turns.values(), default=rows)) > max(rows // 4 - 1, 0):
        return list(dates) if others else ["day-first"]
    if first != last:
        return ["year-first"] if first < last else others
    closer = steps[others[0]].abs().sum() < steps["year-first"].abs().sum()
    return others if closer or conventional else list(dates)
