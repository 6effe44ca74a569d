import numpy as np
import pandas as pd
from statsmodels.datasets import macrodata

import jaxhmm as jh


def test_gdp_growth_is_that_of_statsmodels_series():
    gdp, source = jh.datasets.us_gdp(), macrodata.load().data
    np.testing.assert_allclose(gdp.growth, 100 * np.diff(np.log(source.realgdp)), atol=1e-12)
    np.testing.assert_array_equal(gdp.date, pd.date_range("1959-04", "2009-07", freq="QS"))


def test_recessions_run_from_the_nber_s_peaks_to_its_troughs():
    gdp = jh.datasets.us_gdp()
    quarters = pd.PeriodIndex(pd.DatetimeIndex(gdp.date), freq="Q").astype(str)
    starts, stops = np.flatnonzero(np.diff(gdp.recession, prepend=0)).reshape(-1, 2).T
    assert " ".join(quarters[starts] + "-" + quarters[stops - 1]) == (
        "1960Q2-1961Q1 1969Q4-1970Q4 1973Q4-1975Q1 1980Q1-1980Q3 "
        "1981Q3-1982Q4 1990Q3-1991Q1 2001Q1-2001Q4 2007Q4-2009Q2"
    )


def test_vasilyev_s_regimes_have_unit_variance():
    emission = jh.datasets.vasilyev.model().emission
    np.testing.assert_allclose(emission.sd**2 / (1 - emission.ar[:, 0] ** 2), 1, atol=2e-4)
