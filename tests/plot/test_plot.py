import io

import jax
import matplotlib.dates
import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib.text import Text
from scipy import special, stats
from scipy.spatial import distance
from support.blocks import make
from support.command import known_model, simulated

import jaxhmm as jh
from jaxhmm.plot.marks import MOST_COLUMNS
from jaxhmm.plot.style import colours, perceived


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
    ("labels", "legend"),
    [
        ([0, 1, 4, 5, -1], ["label 4", "label 5"]),
        ([0, 1, 7, 2**30, np.nan], ["label 7", f"label {2**30}"]),
        (["calm", "wild", "asleep", "lost", None], ["asleep", "lost"]),
    ],
)
def test_labels_that_the_model_lacks_have_their_own_colours_and_names(labels, legend):
    probs, names = np.full((5, 2), 0.5), ["calm", "wild"]
    figure = jh.plot.regimes(np.arange(5.0), probs, labels=labels, regime_names=names)
    strip = np.asarray(figure.axes[-1].collections[0].get_array())[0]
    np.testing.assert_allclose(strip, [*colours(4)[:, :3], [1, 1, 1]], atol=1e-6)
    (key,) = figure.legends
    assert [text.get_text() for text in key.get_texts()] == names + legend
    np.testing.assert_allclose([patch.get_facecolor() for patch in key.get_patches()], colours(4))


def test_labels_that_are_all_different_are_refused():
    with pytest.raises(jh.InputError, match="over 500 different values"):
        jh.plot.regimes(np.zeros(600), np.full((600, 2), 0.5), labels=np.arange(600))


def test_novelty_is_drawn_wherever_a_posterior_s_probabilities_are(y):
    model, novelty = known_model(), np.linspace(0, 1, 120)
    plain = model.filter(y)
    posterior = plain.replace(extras={"novelty": novelty})
    for figure, expected in [
        (jh.plot.regimes(y, posterior), novelty),
        (jh.plot.regimes([y, y], [posterior] * 2), np.tile(novelty, 2)),
        (jh.plot.forecast(y, model.forecast(y, 3), posterior, history=7), novelty[-7:]),
    ]:
        np.testing.assert_allclose(figure.axes[-1].lines[0].get_ydata(), expected)
        assert figure.legends[0].get_texts()[-1].get_text() == "novelty"
    assert not jh.plot.regimes(y, plain).axes[-1].lines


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


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["garch", "counts", "channels"])
def test_diagnostics_show_no_clusters_in_what_the_model_foresaw(kind):
    slow, exog = np.sin(np.arange(2000) / 60)[:, None], None
    emission = jh.Garch([0.02], [0.03], [0.88], gamma=[0.12], dof=[7])
    if kind == "counts":
        emission, exog = jh.Poisson([0.3], exog=[[3.0]]), slow
    elif kind == "channels":
        emission = jh.Gaussian([[0.0, 0.0]], [[1.0, 50.0]])
    model = jh.HMM(jh.MarkovChain([[1.0]]), emission)
    y = np.array(model.sample(jax.random.key(0), 2000, exog=exog)[1])
    y[:, 1:] = np.where(slow > 0, y[:, 1:], np.nan)  # a second channel is there only at times
    panels = jh.plot.diagnostics(y, model, exog=exog).axes
    bars = next(axes for axes in panels if axes.get_xlabel() == "lag").containers[0]
    assert sum(abs(bar.get_height()) > 1.96 / 2000**0.5 for bar in bars) <= 4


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


def test_a_state_with_a_covariance_is_drawn_in_its_band():
    extras = {"latent": np.ones((50, 2)), "latent_cov": np.tile(np.diag([4.0, 9]), (50, 1, 1))}
    posterior = jh.Posterior(np.full((50, 2), 0.5), 0.0, np.zeros(50), 0, extras=extras)
    (axes,) = jh.plot.latent(posterior, names=["factor"]).axes
    heights = axes.collections[0].get_paths()[0].vertices[:, 1]
    np.testing.assert_allclose([heights.min(), heights.max()], [-2.2897, 4.2897], atol=1e-4)
    assert axes.get_ylabel() == "factor"


def test_what_cannot_be_drawn_gets_a_sentence(y):
    posterior = known_model().filter(y)
    with pytest.raises(ValueError, match="has 50 rows"):
        jh.plot.regimes(y[:50], posterior)
    with pytest.raises(ValueError, match="one series"):
        jh.plot.regimes(np.zeros((2, 120, 1)), posterior)
    with pytest.raises(ValueError, match="particle engine"):
        jh.plot.latent(posterior)


def test_a_forecast_takes_its_posterior_by_position(y):
    model = known_model()
    figure = jh.plot.forecast(y, model.forecast(y, 3), model.filter(y))
    assert len(figure.axes[-1].collections) == 4


def test_a_list_lies_end_to_end_and_no_spell_crosses_its_joins(y):
    parts, model = [y[:10], y[:12]], known_model()
    figure = jh.plot.regimes(parts, model, labels=[np.zeros(10, int), None])
    np.testing.assert_array_equal(figure.axes[0].lines[0].get_ydata(), pd.concat(parts).y)
    spells = jh.plot.diagnostics(parts, model).axes[2]
    assert max(max(line.get_xdata()) for line in spells.lines) <= 12
    with pytest.raises(ValueError, match="list of 2 series"):
        jh.plot.regimes(parts, model.smooth(y))


def test_the_histogram_keeps_its_tails_under_each_regime_s_density():
    model = jh.HMM(jh.MarkovChain(0.998 * np.eye(2) + 0.001), jh.Gaussian([0, 9], [1, 2]))
    rng, regimes = np.random.default_rng(0), np.arange(2000) >= 1500
    values = rng.normal(9 * regimes, 1 + regimes)
    figure = jh.plot.diagnostics(values, model)
    for line, share, mean, sd in zip(
        figure.axes[1].lines, (0.75, 0.25), (0, 9), (1, 2), strict=False
    ):
        x, density = line.get_data()
        np.testing.assert_allclose(density, share * stats.norm.pdf(x, mean, sd), atol=4e-3)
    normal, found = figure.axes[4].lines[0].get_data()
    assert np.abs(found - normal)[np.abs(normal) < 2].max() < 0.4
    values[7] = 500
    axes = jh.plot.diagnostics(values, model).axes[1]
    heights, edges, _ = axes.patches[0].get_data()
    assert axes.get_xlim()[1] > edges[-1] == 500 and heights[-1] > 0
    assert np.count_nonzero(heights) > 15


def test_many_channels_make_a_raster():
    values = np.zeros((50, 29))
    values[7, 20] = 3
    shades = jh.plot.regimes(values, np.full((50, 2), 0.5)).axes[1].collections[0].get_array()
    assert shades.shape == (29, 50) and np.argwhere(shades > 0).tolist() == [[20, 7]]


def test_a_bayesian_posterior_s_band_is_shaded():
    probs = np.full((9, 2), 0.5)
    band = {"low": probs - 0.2, "high": probs + 0.1}
    posterior = jh.Posterior(probs, 0.0, np.zeros(9), 0, extras=band)
    shaded = jh.plot.regimes(np.arange(9.0), posterior).axes[1].collections[0]
    np.testing.assert_allclose(np.unique(shaded.get_paths()[0].vertices[:, 1]), [0.3, 0.6])


def test_25_regimes_differ_in_colour_as_much_as_the_first_eight():
    gaps = [distance.pdist(perceived(colours(count)[:, :3])).min() for count in (8, 25)]
    assert gaps[1] > 0.75 * gaps[0]


@pytest.mark.slow
def test_the_bands_of_effects_are_those_of_simulated_estimates():
    rng = np.random.default_rng(0)
    x = rng.normal(size=1000)
    chain = jh.CovariateChain([[0, -1], [-1.5, 0]], [[[0], [0.8]], [[-0.5], [0]]])
    y = jh.HMM(chain, jh.Gaussian([0, 4], 1)).sample(jax.random.key(0), 1000, covariates=x)[1]
    fit = jh.fit_hmm(y, start=jh.HMM(chain, jh.Gaussian([0, 4], [1, 1])), covariates=x)
    axes = jh.plot.effects(fit, level=0.9).axes[0]
    drawn = rng.multivariate_normal(list(fit.params.values()), fit.covariance(), 20_000)
    drawn = dict(zip(fit.params, drawn.T, strict=True))
    leave, enter = (
        special.expit(drawn[f"chain.intercept[{at}]"] + drawn[f"chain.effects[{at}, 0]"] * x.min())
        for at in ("0, 1", "1, 0")
    )
    low, middle, high = np.quantile(enter / (enter + leave), [0.05, 0.5, 0.95])
    corners = axes.collections[0].get_paths()[0].vertices
    found = np.unique(corners[corners[:, 0] == corners[:, 0].min(), 1])
    np.testing.assert_allclose(found, [low, high], atol=0.1 * (high - low))
    np.testing.assert_allclose(axes.lines[0].get_ydata()[0], middle, atol=0.1 * (high - low))
    with pytest.raises(ValueError, match="keeps no data"):
        jh.plot.effects(fit.model)


def test_each_panel_of_impulse_responses_is_the_pair_that_it_names():
    model = make("markov", "student_vector").replace(columns=("a", "b"))
    axes = jh.plot.impulse_responses(model, 4).axes[1]
    assert axes.get_title("left") == "b → a"
    np.testing.assert_array_equal(axes.lines[1].get_ydata(), model.impulse_responses(4)[1, :, 0, 1])
