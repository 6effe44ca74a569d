"""Draw docs/recessions.png: US GDP growth and the smoothed probability of a recession.

python benchmarks/readme_figure.py
"""

from pathlib import Path

import numpy as np

import jaxhmm as jh

gdp = jh.datasets.us_gdp()
fit = jh.fit_hmm(gdp.growth, n_regimes=2, switching=["level"], sort_by="level")
figure = jh.plot.regimes(
    gdp.growth,
    np.asarray(fit.model.smooth(gdp.growth).probs),
    labels=1 - gdp.recession,
    time=gdp.date,
    names=["real GDP growth, % a quarter"],
    regime_names=["recession", "expansion"],
    title="US recessions, found from GDP growth alone",
)
figure.axes[-1].set_ylabel("NBER", rotation=0, ha="right", va="center")
figure.savefig(Path(__file__).parents[1] / "docs" / "recessions.png", dpi=90)
