"""US real GDP, 1959 to 2009, with the NBER's recessions.

`us_gdp.csv` is in billions of chained 2005 dollars, seasonally adjusted at an annual rate. It is
the public-domain `realgdp` column of statsmodels' `macrodata`, which Skipper Seabold compiled from
FRED (Federal Reserve Bank of St. Louis) on 15 December 2009.
"""

from importlib.resources import files
from typing import NamedTuple

import numpy as np

# The first month of the peak's quarter and of the trough's, from the NBER's business cycle dates.
PEAKS_AND_TROUGHS = (
    ("1960-04", "1961-01"),
    ("1969-10", "1970-10"),
    ("1973-10", "1975-01"),
    ("1980-01", "1980-07"),
    ("1981-07", "1982-10"),
    ("1990-07", "1991-01"),
    ("2001-01", "2001-10"),
    ("2007-10", "2009-04"),
)


class GDP(NamedTuple):
    """One entry per quarter, from 1959Q2 to 2009Q3.

    Attributes:
        date: The quarter's first day.
        growth: 100 times the change in log GDP since the quarter before.
        recession: 1 from a peak's quarter to its trough's, both included; else 0.
    """

    date: np.ndarray
    growth: np.ndarray
    recession: np.ndarray


def us_gdp() -> GDP:
    """Quarterly growth of US real GDP, and which quarters the NBER puts in a recession."""
    lines = files("jaxhmm.datasets").joinpath("us_gdp.csv").read_text("utf-8").split()
    dates, levels = zip(*(line.split(",") for line in lines[1:]), strict=True)
    date = np.array(dates[1:], "datetime64[D]")
    peaks, troughs = np.array(PEAKS_AND_TROUGHS, "datetime64[D]").T
    recession = ((date[:, None] >= peaks) & (date[:, None] <= troughs)).any(axis=1)
    return GDP(date, 100 * np.diff(np.log(np.array(levels, float))), recession.astype(int))
