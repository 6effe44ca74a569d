"""What a column's name suggests, whatever its letter case, spacing or unit."""

import re
import unicodedata

CALENDAR = ("year", "month", "day", "hour", "minute", "second")

_TIME = re.compile(
    r"(\w+ )?(date|time|timestamp|datetime|datum|fecha|zeit)s?"
    r"( (stamp|utc|gmt|local|index|period|s|sec|secs|seconds|ms|us|ns|min|h|hours|days))?"
)
_EXACT_TIME = re.compile(r"(date|time|timestamp|datetime|datum|fecha|zeit)( .*)?")
_MAYBE_TIME = re.compile(
    r"t|ts|t (s|ms)|(year|quarter|month|week|day|hour|minute|second|sec|step|frame|sample)s?"
    r"|yr|epoch|period|tick|cycle|elapsed|unix"
)
_ID = re.compile(
    r"(sequence|seq|series|subject|participant|patient|trial|session|run|recording|ticker|symbol"
    r"|country|station|device|animal)( (id|no|number|name))?|(.+ )?id"
)
_ROW = re.compile(r"index|idx|row|rownames|row (id|no|number)|no|nr|obs")
_LABEL = re.compile(r"(.+ )?(labels?|regime)|class|state|target|stage|truth|recession|split|fold")
_UNNAMED = re.compile(r"|unnamed \d+|index level \d+|column \d+")


def fold(name: str) -> str:
    """The form in which two spellings of one name are equal."""
    return re.sub(r"[\s_]|(?<=[a-z])-(?=[a-z])", "", unicodedata.normalize("NFKC", name).casefold())


def natural_order(name: str) -> list[str]:
    """A sort key that puts S2 before S10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", fold(name))]


def words_of(name: str) -> str:
    """ "subjectID" as "subject id", and "Time (s)" as "time"."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"[(\[].*", "", spaced).casefold()))


def suggests(name: str) -> str | None:
    """One of "time", "maybe time", "row", "id" and "label", or None for any other name.

    "maybe time" is for names that are also measurements, such as T or `reaction time`.
    """
    words = words_of(name)
    if _TIME.fullmatch(words):
        return "time" if _EXACT_TIME.fullmatch(words) else "maybe time"
    roles = {"maybe time": _MAYBE_TIME, "row": _ROW, "id": _ID, "label": _LABEL}
    return next((role for role, pattern in roles.items() if pattern.fullmatch(words)), None)


def is_date_name(name: str) -> bool:
    return re.fullmatch(r"(\w+ )?(date|datum|fecha)( \w+)?|month", words_of(name)) is not None


def is_unnamed(name: str) -> bool:
    """Whether a name is one that this reader, R or pandas made up for a blank."""
    return _UNNAMED.fullmatch(words_of(name)) is not None and not name.startswith(("(", "["))
