import io

import matplotlib.dates
import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib.text import Text
from support.command import known_model, simulated

import jaxhmm as jh
from jaxhmm.plot.marks import MOST_COLUMNS
from jaxhmm.plot.style import colours


@pytest.fixture(scope="module")
def y():
    frame = simulated()
    return frame.set_index(pd.to_datetime(frame.date))[["y"]]


def texts(figure):
    figure.savefig(io.BytesIO(), format="png", dpi=30)
    return {text.get_text() for text in figure.findobj(Text)}


def shaded_regimes(axes):
    """The regime whose tint is nearest to each column of the background."""
    tints = 1 - 0.3 * (1 - colours(2)[:, :3])
    background = np.asarray(axes.collections[0].get_array())[0]
    return np.abs(background[:, None] - tints).sum(axis=2).argmin(axis=1)


def test_each_row_is_shaded_by_its_regime_on_a_date_axis(y):
    posterior = known_model().smooth(y)
    figure = jh.plot.regimes(y, posterior, labels=np.arange(120) // 15 % 2)
    np.testing.assert_array_equal(shaded_regimes(figure.axes[0]), posterior.regimes)
    np.testing.assert_array_equal(figure.axes[0].lines[0].get_ydata(), y.y)
    assert {"y", "2004", "regime 1", "known"} <= texts(figure)
    assert figure._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "convert",
    [
        lambda y: y.y,
        lambda y: y.to_period("M"),
        lambda y: y.tz_localize("Asia/Tokyo"),
        lambda y: y.reset_index(),
        lambda y: pl.DataFrame({"date": y.index.to_numpy(), "y": y.y.to_numpy()}),
    ],
)
def test_dates_come_from_an_index_or_a_column(y, convert):
    figure = jh.plot.regimes(convert(y), np.full((120, 2), 0.5))
    np.testing.assert_allclose(
        figure.axes[0].lines[0].get_xdata(), matplotlib.dates.date2num(y.index)
    )


def test_a_million_rows_become_few_marks_and_keep_their_spike():
    values, regimes = np.zeros(10**6), np.arange(10**6) >= 250_000
    values[[123_457, 500]] = 9, np.nan
    axes = jh.plot.regimes(values, np.eye(2)[regimes.astype(int)]).axes[0]
    drawn = axes.lines[0].get_ydata()
    assert (len(drawn), drawn.max()) == (2 * MOST_COLUMNS, 9)
    assert shaded_regimes(axes).mean() == pytest.approx(0.75)


def test_names_are_drawn_as_they_are_written(y):
    names = {"names": ["$\\y$"], "regime_names": ["_$\\a$", "=1+1"], "title": 'a"b $\\t$'}
    model = known_model()
    for figure in (
        jh.plot.regimes(y, model.filter(y), **names),
        jh.plot.forecast(y, model.forecast(y, 3), **names),
        jh.plot.diagnostics(y, model, **names),
    ):
        assert {"$\\y$", "_$\\a$", "=1+1", 'a"b $\\t$'} <= texts(figure)


def test_the_fan_spans_the_forecast_s_quantiles_after_the_last_row(y):
    forecast = known_model().forecast(y, 3)
    band = jh.plot.forecast(y, forecast).axes[0].collections[0].get_paths()[0].vertices
    ahead = band[band[:, 0] > matplotlib.dates.date2num(y.index[-1]), 1]
    expected = forecast.quantiles([0.05, 0.95, 0.25, 0.75])[:2]
    np.testing.assert_allclose(np.unique(ahead), np.unique(expected))


def test_diagnostics_show_a_volatility_that_the_model_lacks():
    noise = np.random.default_rng(0).normal(size=(2, 120)) * [[1], [0.2]]
    noise[1, 40:80] *= 6
    panels = [jh.plot.diagnostics(np.minimum(own, 1.5), known_model()).axes[3] for own in noise]
    steady, changing = (np.mean([bar.get_height() for bar in p.containers[0][:5]]) for p in panels)
    assert abs(steady) < 0.1 < changing


def test_a_missing_row_is_a_gap_in_the_diagnostics_and_no_dip():
    values, gaps = simulated().y.to_numpy(), np.arange(120) % 7 == 3
    axes = jh.plot.diagnostics(np.where(gaps, np.nan, values), known_model()).axes[0]
    np.testing.assert_array_equal(np.isnan(axes.lines[0].get_ydata()), gaps)


def test_the_latent_plane_holds_every_state():
    states = np.random.default_rng(0).normal(size=(50, 2))
    posterior = jh.Posterior(
        np.full((50, 3), 1 / 3), 0.0, np.zeros(50), 0, extras={"latent": states}
    )
    points = jh.plot.latent(posterior).axes[-1].collections[0].get_offsets()
    np.testing.assert_array_equal(np.sort(points, axis=0), np.sort(states, axis=0))


def test_what_cannot_be_drawn_gets_a_sentence(y):
    posterior = known_model().filter(y)
    with pytest.raises(ValueError, match="has 50 rows"):
        jh.plot.regimes(y[:50], posterior)
    with pytest.raises(ValueError, match="one series"):
        jh.plot.regimes(np.zeros((2, 120, 1)), posterior)
    with pytest.raises(ValueError, match="particle engine"):
        jh.plot.latent(posterior)
