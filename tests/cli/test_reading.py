"""Files as people save them give the values of a clean file, or a sentence that says why not."""

import contextlib
import csv
import datetime as dt
import gzip
import io
import itertools
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest

from jaxhmm.cli.dataset.data import arrange
from jaxhmm.cli.dataset.labels import find_classes
from jaxhmm.cli.dataset.loading import data_to_fit
from jaxhmm.cli.dataset.recipe import Recipe
from jaxhmm.cli.dataset.roles import assign_roles
from jaxhmm.cli.files.cells import split_text
from jaxhmm.cli.files.reading import Reading
from jaxhmm.cli.files.sources import find_table, split_file
from jaxhmm.cli.options import InputOptions, SourceOptions

DAYS = [dt.date(2024, 1, 11) + dt.timedelta(days) for days in range(4)]
VALUES = [[1.5, 1200.0], [-0.25, 950.0], [np.nan, 13000.0], [4.125, 7.0]]
CLEAN = (
    "date,a,b\n2024-01-11,1.5,1200\n2024-01-12,-0.25,950\n2024-01-13,,13000\n2024-01-14,4.125,7\n"
)
HEADER, *ROWS = CLEAN.splitlines()
BODY = "\n".join(ROWS) + "\n"
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def dated(form):
    return HEADER + "".join(
        f'\n"{day:{form}}"{row[10:]}' for day, row in zip(DAYS, ROWS, strict=True)
    )


def read_path(path, recipe=None, **options):
    reading = Reading(path, **options)
    table = find_table(split_file(reading), reading, ())
    recipe = recipe or Recipe()
    if recipe.labels:
        recipe = replace(recipe, classes=find_classes(table, recipe.labels, None))
    return arrange(table, assign_roles(table, recipe))


@pytest.fixture
def read(tmp_path):
    def read(text, recipe=None, **options):
        (tmp_path / "data.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_path(tmp_path / "data.csv", recipe, **options)

    return read


def assert_clean(data):
    assert [name.lower() for name in data.recipe.signals] == ["a", "b"]
    assert data.times.to_list() == DAYS
    np.testing.assert_array_equal(data.series[0].values, VALUES)


SAME = {
    "clean": CLEAN,
    "semicolons and decimal commas": GERMAN,
    "points for thousands": GERMAN.replace("1200", "1.200").replace("13000", "13.000"),
    "commas for thousands": CLEAN.replace("1200", '"1,200"').replace("13000", '"13,000"'),
    "spaces for thousands": CLEAN.replace("13000", "13\u202f000"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "aligned with spaces": CLEAN.replace(",,", ",NA,").replace(",", "   "),
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "title": "Rates, by day,\n,,\n" + CLEAN,
    "export details": "Exported,2023-08-27\nRate,100\nGain,2\n" + CLEAN,
    "comments": f"# Source: x, y, z\n{HEADER}\n{ROWS[0]}\n# restarted\n" + "\n".join(ROWS[1:]),
    "units": f"{HEADER}\nday,m/s,kg\n{BODY}",
    "dashes for units": f"{HEADER}\n,-,-\n{BODY}",
    "group names": f"When,What,\n{CLEAN}",
    "pandas' three rows": f"Price,a,b\nTicker,X,X\nDate,,\n{BODY}",
    "header again": "\n".join([HEADER, *ROWS[:2], HEADER, *ROWS[2:]]),
    "exports joined end to end": "\n".join(
        ["Rates", HEADER, *ROWS[:2], "", "Rates", HEADER, *ROWS[2:]]
    ),
    "a second table": CLEAN + f"\nAnnual\n{HEADER}\n2023,1,2\n2024,3,4\n",
    "a second table with no blank line": CLEAN + f"Annual,,\n{HEADER}\n2023,1,2\n",
    "a second table with other names": CLEAN + "\nstatistic,low,high,n\nrange,1,2,4\n",
    "a second table of later days": CLEAN + f"\nForecasts\n{HEADER}\n2024-01-15,1,2\n",
    "a second table under a numbered title": CLEAN + f"2. By year\n{HEADER}\n2023,1,2\n",
    "padded quotes": CLEAN.replace("1200", ' "1,200" '),
    "a remark of two lines": HEADER + ",note\n" + BODY.replace("\n", ',"a,\n""b"""\n'),
    "thousands as K": CLEAN.replace("1200", "1.20K").replace("13000", "0.013M"),
    "thousands as K, with decimal commas": GERMAN.replace("1200", "1,20K").replace("13000", "13k"),
    "R's row names": HEADER + "".join(f'\n"{n}",{row}' for n, row in enumerate(ROWS, 1)),
    "unnamed first column": f",{HEADER}" + "".join(f"\n{n},{row}" for n, row in enumerate(ROWS)),
    "unnamed dates": CLEAN.removeprefix("date"),
    "blank rows": CLEAN.replace("\n", "\n\n ,,\n"),
    "empty trailing columns": CLEAN.replace("\n", ",,\n"),
    "separator ends data rows": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "spaces and capitals": " DATE , A ,B \n" + BODY.replace(",", ", "),
    "other order": "\n".join(",".join(line.split(",")[::-1]) for line in CLEAN.splitlines()),
    "newest first": "\n".join([HEADER, *ROWS[::-1]]),
    "shuffled": "\n".join([HEADER, ROWS[2], ROWS[0], ROWS[3], ROWS[1]]),
    "total and source": CLEAN + "Total,5.375,15157\nSource: the bank\n",
    "remarks": HEADER + ",note\n" + BODY.replace("\n", ',5" of rain\n') + ",,,checked\n",
    "accountant's minus": CLEAN.replace("-0.25", "(0.25)"),
    "typographic minus": CLEAN.replace("-0.25", "\u2212.25"),
    "currency": CLEAN.replace("1.5", "$1.5").replace("-0.25", "-$0.25"),
    "per cent": CLEAN.replace("5,", "5%,"),
    "serial dates": HEADER + "".join(f"\n{45302 + n}{row[10:]}" for n, row in enumerate(ROWS)),
    **{
        f"missing as {mark}": CLEAN.replace(",,", f",{mark},")
        for mark in (".", "***", "NA", "#N/A", "nan")
    },
    **{
        f"dates as {form}": dated(form)
        for form in (
            *("%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%d-%m-%y", "%Y/%m/%d", "%Y%m%d", "%d-%b-%y"),
            *("%d %B %Y", "%b %d, %Y", "%a, %d %b %Y", "%Y-%m-%dT00:00:00", "%m/%d/%Y 12:00 AM"),
            *("%d%m%Y", "%m%d%Y", "%Y%b%d", "%d%b%Y", "%A, %B %dth, %Y", "%Y年%m月%d日"),
        )
    },
}


@pytest.mark.parametrize("text", SAME.values(), ids=SAME)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, text):
    assert_clean(read(text))


REFUSED = {
    "text among numbers": (
        CLEAN.replace("950", "low"),
        "line 3, column 'b': 'low' is not a number",
    ),
    "text in the first row": (CLEAN.replace("1.5", "about 1.5"), "line 2, column 'a'"),
    "text in a lone column": ("y\nabout 1.5\n2.5\n0.5\n1\n", "line 2, column 'y'"),
    "a word in a lone column": ("y\n1.5\nlow\n2.5\n0.5\n1\n", "line 3, column 'y'"),
    "infinity": (CLEAN.replace("950", "inf"), "line 3, column 'b': 'inf' is infinite"),
    "mixed marks": (GERMAN.replace("4,125", "4.12"), "line 5, column 'a'"),
    "repeated time": (CLEAN.replace("01-13", "01-12"), "line 4, column 'date'.* on line 3"),
    "no such day": (CLEAN.replace("01-13", "02-30"), "line 4, column 'date'.* not a time"),
    "no time": (CLEAN.replace("2024-01-12", ""), "line 3, column 'date'.* without a time"),
    "monthly US dates": ("date,y\n1/1/2020,1\n2/1/2020,3\n3/1/2020,2\n", "line 3.*--dates"),
    "either century": ("date,y\n1/31/99,1\n1/31/15,3\n1/31/25,2\n1/31/29,4\n", "four digits"),
    "either mark": ("y;z\n1.234;1\n2.500;5\n987;2\n", "line 2, column 'y'.*--decimal"),
    "unquoted decimal comma": ("date,y\n2024-01-11,1,5\n2024-01-12,2,5\n", "line 2: .*more cells"),
    "open quote": (CLEAN.replace("950", '"950'), "line 3: a quote is not closed"),
    "text after a long cell": ('y,note\n1.5,"a\nb"\n2.5,c\nlow,d\n3,e\n', "line 5, column 'y'"),
    "some zones": ("time,y\n2024-01-01 10:00Z,1\n2024-01-01 11:00,2\n", "line 3.*no time zone"),
    "past midnight": ("time,y\n23:59:58,1\n23:59:59,3\n00:00:00,2\n", "line 4.*earlier"),
    "not UTF-8": (CLEAN.replace("a,", "°,").encode("cp1252"), "--encoding"),
    "header only": (HEADER, "no rows"),
    "empty": ("", "no rows"),
}


@pytest.mark.parametrize(("text", "sentence"), REFUSED.values(), ids=REFUSED)
def test_a_doubtful_file_gets_a_sentence_that_names_the_place(read, text, sentence):
    with pytest.raises(ValueError, match=sentence):
        read(text)


def test_options_settle_what_a_file_leaves_open(read):
    monthly = read("date,y\n1/1/2020,1\n2/1/2020,3\n", dates="month-first")
    assert monthly.times.to_list() == [dt.date(2020, 1, 1), dt.date(2020, 2, 1)]
    assert read("y;z\n1.234;1\n987;2\n", decimal=",").series[0].values[0, 0] == 1234
    assert read("y;z\n1.234;1\n987;2\n", decimal=".").series[0].values[0, 0] == 1.234
    assert_clean(read(CLEAN.encode("utf-16"), encoding="utf-16"))


def test_day_and_month_need_no_option_where_both_readings_agree(read):
    assert read("date,y\n1/1/2020,1\n1/1/2021,3\n").times[1] == dt.date(2021, 1, 1)


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("y\n1,5\n2\n-0,25\n", [1.5, 2, -0.25]),
        ("y\nNA\n2.5\n1\n", [np.nan, 2.5, 1]),
        ('y\n2.5\n""\n1\nNA\n', [2.5, np.nan, 1, np.nan]),
        ("Rainfall\ny\n2.5\n1\n", [2.5, 1]),
        ("2.5\n1\n3\n", [2.5, 1, 3]),
        (",0\n0,2.5\n1,1\n2,3\n", [2.5, 1, 3]),
        ("date,10\n2024-01-01,2.5\n2024-01-02,1\n", [2.5, 1]),
    ],
)
def test_a_single_signal_loses_no_row(read, text, values):
    np.testing.assert_array_equal(read(text).series[0].values, np.array(values)[:, None])


@pytest.mark.parametrize(
    ("text", "last"),
    [
        ("period,y\n1959Q4,1\n1960Q1,2\n", dt.date(1960, 1, 1)),
        ("month,y\n1959M12,1\n1960M01,2\n", dt.date(1960, 1, 1)),
        ("month,y\nDec-59,1\nJan-60,2\n", dt.date(1960, 1, 1)),
        ("year,quarter,y\n1959.0,4.0,1\n1960.0,2.0,2\n", dt.date(1960, 4, 1)),
        ("Month,Year,y\n12,1959,1\n2,1960,2\n", dt.date(1960, 2, 1)),
        ("year,month,day,hour,y\n2010,1,2,3,1\n2010,1,2,4,2\n", dt.datetime(2010, 1, 2, 4)),
        (
            "Date,Time,y\n3/14/2020,9:00 AM,1\n3/14/2020,1:30 PM,2\n",
            dt.datetime(2020, 3, 14, 13, 30),
        ),
        ("Time (s),y\n0.5,1\n0.75,2\n", 0.75),
        ("time,y\n1700000000000000001,1\n1700000000000000002,2\n", 1700000000000000002),
        (
            "time,y\n2023-11-05 01:30:00-04:00,1\n2023-11-05 01:30:00-05:00,2\n",
            dt.datetime(2023, 11, 5, 6, 30, tzinfo=dt.UTC),
        ),
    ],
)
def test_times_are_understood_and_are_no_signal(read, text, last):
    data = read(text)
    assert (data.recipe.signals, data.times[-1]) == (("y",), last)


def test_counters_ids_and_labels_are_skipped_aloud(read, capsys):
    rows = [
        f"{n},{n * 37 % 11},{n % 3},{n % 2},{n * 0.1:.1f},{n * n % 7 + 0.5},ok" for n in range(11)
    ]
    data = read("\n".join(["n,packet_id,label,open,secs_in,T,status", *rows]))
    assert data.recipe.signals == ("T",)
    notice = capsys.readouterr().err
    assert all(repr(name) in notice for name in ("n", "packet_id", "label", "open", "status"))


def test_interleaved_sequences_keep_their_rows_places(read):
    data = read("ticker,t,y\nB,0,5\nA,0,6\nB,1,8\nA,1,7\n")
    assert {one.name: one.values.ravel().tolist() for one in data.series} == {
        "B": [5, 8],
        "A": [6, 7],
    }
    table = data.results(data.series, pl.DataFrame(np.vstack([one.values for one in data.series])))
    assert table.rows() == [("B", 0, 5), ("A", 0, 6), ("B", 1, 8), ("A", 1, 7)]


@pytest.mark.parametrize(
    ("cells", "classes", "codes"),
    [
        (["weak", "", "none", "NA"], ("none", "weak"), [1, -1, 0, -1]),
        (["1", "-1", "0.0", "1.0"], (), [1, -1, 0, 1]),
        (["10", "2", "10", ""], ("2", "10"), [1, 0, 1, -1]),
        (["é", "e\u0301", "a", "a"], ("a", "é"), [1, 1, 0, 0]),
    ],
)
def test_labels_may_be_words_or_any_numbers(read, cells, classes, codes):
    text = "y,tag" + "".join(f"\n{n * n}.5,{cell}" for n, cell in enumerate(cells))
    data = read(text, Recipe(labels="tag"))
    assert (data.recipe.classes, data.series[0].labels.tolist()) == (classes, codes)


def test_a_rare_spelling_of_a_label_is_refused(read):
    with pytest.raises(
        ValueError, match=r"line 7, column 'tag': 'Calm' is elsewhere spelled 'calm'"
    ):
        read("y,tag\n" + "1.5,calm\n" * 5 + "2.5,Calm\n", Recipe(labels="tag"))


def test_gzip_parquet_and_workbooks_read_like_csv(tmp_path):
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    a, b = np.transpose(VALUES)
    pl.DataFrame({"b": b.astype(int), "date": DAYS, "a": a}).write_parquet(
        tmp_path / "a [1].parquet"
    )
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        pd.DataFrame({"About": ["rates"]}).to_excel(book, sheet_name="Read me")
        pd.DataFrame({"a": a, "b": b}, pd.to_datetime(DAYS)).to_excel(book, startrow=2, startcol=1)
    for name in ("a.csv.gz", "a [1].parquet", "a.xlsx"):
        assert_clean(read_path(tmp_path / name))


def test_a_workbook_keeps_the_digits_of_small_numbers(tmp_path):
    book, values = openpyxl.Workbook(), [1.234567890123e-12, 1.234, 3.0]
    for cell in ["y", *values]:
        book.active.append([cell])
    book.save(tmp_path / "a.xlsx")
    assert read_path(tmp_path / "a.xlsx").series[0].values.ravel().tolist() == values


@pytest.mark.parametrize(
    "frequency", ["Y", "Y-JUN", "Q", "Q-MAR", "M", "2M", "W", "W-WED", "D", "h", "min", "s"]
)
def test_a_period_in_parquet_is_dated_by_its_start_as_in_pandas(tmp_path, frequency):
    index = pd.period_range("1969-12-30", periods=4, freq=frequency, name="when")
    pd.DataFrame({"y": [1.5, 4, 2, 3]}, index).to_parquet(tmp_path / "a.parquet")
    data = read_path(tmp_path / "a.parquet")
    assert data.recipe.signals == ("y",)
    np.testing.assert_array_equal(data.times, index.start_time)


def test_parquet_may_hold_an_offset_and_columns_of_any_type(tmp_path):
    index = pd.date_range("2024-01-01T09:00+05:30", periods=2, freq="h")
    others = {
        "blob": [b"\xff", b""],
        "list": [[1], []],
        "none": None,
        "bin": pd.interval_range(0, 2),
    }
    pd.DataFrame({"y": [1.5, 4]} | others, index).to_parquet(tmp_path / "a.parquet")
    data = read_path(tmp_path / "a.parquet")
    assert (data.recipe.signals, data.times.to_list()) == (("y",), index.to_list())


def test_cells_are_split_as_python_s_csv_module_wrote_them():
    random = np.random.default_rng(0)
    pieces = np.array(["a", "1", ",", ";", '"', "\n", " x", "é"])
    for separator, quoting in itertools.product(",;\t", (csv.QUOTE_MINIMAL, csv.QUOTE_ALL)):
        rows = [
            ["q" + "".join(random.choice(pieces, 4)) + "z" for _ in range(n)]
            for n in random.integers(1, 5, 40)
        ]
        text = io.StringIO()
        csv.writer(text, delimiter=separator, quoting=quoting, lineterminator="\n").writerows(rows)
        cells = split_text(text.getvalue(), Reading(Path("a")), separator)
        assert [list(filter(None, row)) for row in cells.grid.rows()] == rows
        assert cells.widths.tolist() == list(map(len, rows))


@pytest.mark.slow
def test_no_damage_to_a_file_ends_in_a_traceback(read):
    random = np.random.default_rng(0)
    scraps = ["", "\n", "\n\n", ",", ";", '"', " ", "#", "x", "-", ".", ":", "0", "99", "\0", "K"]
    for text in random.choice(list(SAME.values()), 400):
        for _ in range(random.integers(1, 5)):
            at = random.integers(len(text) + 1)
            text = text[:at] + random.choice(scraps) + text[at + random.choice([0, 1, 5, 60]) :]
        with contextlib.suppress(ValueError):
            read(text)


@pytest.mark.parametrize("name", ["a.csv.gz", "a.parquet", "a.xlsx"])
def test_a_file_that_is_not_what_its_name_says_is_refused(tmp_path, name):
    (tmp_path / name).write_text(CLEAN)
    with pytest.raises(ValueError, match=f"{name} is not a"):
        read_path(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "shape", "missing", "column", "ends", "last_time"),
    [
        ("fred_dgs10.csv", (300, 1), 14, "DGS10", (4.06, 3.95), dt.date(1963, 2, 25)),
        ("air_quality_uci.csv", (300, 13), 0, "T", (13.6, 8.8), dt.datetime(2004, 3, 23, 5)),
        (
            "occupancy_r_export.txt",
            (300, 5),
            0,
            "Temperature",
            (23.7, 21.32333),
            dt.datetime(2015, 2, 2, 19, 18),
        ),
        ("nasa_gistemp.csv", (138, 18), 8, "Jan", (-0.31, 0.97), 2017),
        ("french_factors.csv", (1138, 4), 0, "Mkt-RF", (2.96, 4.94), dt.date(2021, 4, 1)),
        ("yfinance_made_up.csv", (300, 5), 0, "Close", (100.10716, 45.07775), dt.date(2024, 2, 26)),
    ],
)
def test_real_downloads_are_read_rightly(
    shared_data, name, shape, missing, column, ends, last_time
):
    data = read_path(shared_data / "as-saved" / name)
    values = data.series[0].values
    assert (values.shape, np.isnan(values).sum(), data.times[-1]) == (shape, missing, last_time)
    np.testing.assert_allclose(values[[0, -1], data.recipe.signals.index(column)], ends, rtol=1e-6)


@pytest.mark.parametrize(
    "text",
    [
        "sky\n" + "sun\nrain\n" * 4 + "hail\n",
        "Weather\nsky,id\n" + "sun,a\nrain,a\n" * 4 + "hail,a\n",
    ],
)
def test_a_file_of_words_alone_loses_no_row(tmp_path, text):
    (tmp_path / "a.csv").write_text(text)
    data = data_to_fit(tmp_path / "a.csv", SourceOptions(columns="sky"), InputOptions())
    assert data.recipe.alphabets == (("hail", "rain", "sun"),)
    assert data.series[0].values[:, 0].tolist() == [2, 1] * 4 + [0]


def test_a_note_above_the_header_names_no_column(read):
    assert read("From Smith, Inc.\n\n,y,z\n202401,1.5,2\n202402,4,1\n").times.name == "date"


def test_the_manual_s_example_is_read_as_it_says(tmp_path, capsys):
    page = (Path(__file__).parents[2] / "docs" / "files.md").read_text("utf-8")
    text, notices = re.findall(r"```text\n(.*?)```", page, re.DOTALL)
    (tmp_path / "rates.csv").write_text(text)
    (series,) = data_to_fit(tmp_path / "rates.csv", SourceOptions(), InputOptions()).series
    np.testing.assert_array_equal(series.values, [[1.0987, 11250], [np.nan, 9800], [1.0945, 12500]])
    assert capsys.readouterr().err == notices
