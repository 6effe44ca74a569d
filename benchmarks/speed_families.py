"""Time the families other than the Gaussian.

python benchmarks/speed_families.py [--work poisson|logistic|verbs] [--family NAME]

Fits have default settings and are timed once they are compiled.
"""

import argparse

import jax
import numpy as np
import timing

import jaxhmm as jh


def sticky(regimes, stay=0.95):
    return jh.MarkovChain(stay * np.eye(regimes) + (1 - stay) / regimes)


def poisson(table):
    from hmmlearn.hmm import PoissonHMM

    rates = np.random.default_rng(0).gamma(2, 1, (8, 20))
    y = np.asarray(jh.HMM(sticky(8), jh.Poisson(rates)).sample(jax.random.key(0), 3000)[1], int)

    def five_starts():
        models = (PoissonHMM(8, n_iter=200, random_state=seed).fit(y) for seed in range(5))
        return max(model.score(y) for model in models)

    def as_good(ours, theirs, name):
        assert ours > theirs - 0.01, (name, ours, theirs)

    calls = {
        "jaxhmm": lambda: jh.fit_hmm(y, 8, family="poisson", initial="free").log_likelihood,
        "hmmlearn, five starts": five_starts,
    }
    table.add("Poisson fit", "3,000 x 20, K=8", timing.race(calls, as_good))


def logistic(table):
    """The peer fits one regime, so the ratio is far below 1."""
    import statsmodels.api as sm

    rng = np.random.default_rng(0)
    x = rng.normal(size=(39_000, 9))
    truth = jh.HMM(sticky(3, 0.98), jh.Bernoulli([0.5, 0.2, 0.8], rng.normal(size=(3, 9))))
    y = np.asarray(truth.sample(jax.random.key(0), len(x), exog=x)[1], float)[:, 0]

    def beats_the_truth(ours, theirs, name):
        assert ours > max(theirs, truth.log_likelihood(y, exog=x)), (name, ours)

    calls = {
        "jaxhmm": lambda: jh.fit_hmm(y, 3, family="bernoulli", exog=x).log_likelihood,
        "statsmodels Logit": lambda: sm.Logit(y, sm.add_constant(x)).fit(disp=0).llf,
    }
    table.add("Logistic fit", "39,000 x 9, K=3", timing.race(calls, beats_the_truth))


FAMILIES = {
    "gamma": lambda: jh.Gamma([0.3, 1.5, 6], [0.3, 1, 4]),
    "vonmises": lambda: jh.VonMises([3, 0, 1.5], [1, 3, 8]),
    "negative_binomial": lambda: jh.NegativeBinomial([1, 8, 40], [2, 5, 10]),
    "bernoulli": lambda: jh.Bernoulli(np.random.default_rng(0).uniform(0.1, 0.9, (3, 10))),
    "multinomial": lambda: jh.Multinomial(0.4 * np.eye(3) + 0.2, total=10),
    "inflated": lambda: jh.ZeroInflated(jh.Poisson([2, 8, 20]), [0.5, 0.2, 0.1]),
    "product": lambda: jh.Product([FAMILIES["gamma"](), FAMILIES["vonmises"]()]),
}


def verbs(name):
    model = jh.HMM(sticky(3), FAMILIES[name]())
    y = np.asarray(model.sample(jax.random.key(0), 3000)[1])

    def stream():
        state = model.init()
        for row in y[:200]:
            state, probs = model.step(state, row)
        return probs

    calls = (
        lambda: jh.fit_hmm(y, family=model.emission).log_likelihood,
        lambda: model.filter(y).probs,
        stream,
    )
    fit, filtered, stepped = (timing.race({"": call}, None)[""] for call in calls)
    cells = 1e3 * fit.median, fit.first, 1e3 * filtered.median, 1e6 * stepped.median / 200
    print(f"| {name} | " + " | ".join(f"{cell:.3g}" for cell in cells) + " |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", choices=["poisson", "logistic", "verbs"])
    parser.add_argument("--family", choices=FAMILIES)
    asked = parser.parse_args()
    timing.describe_machine()
    if asked.work != "verbs":
        table = timing.Table("Default fits")
        for work in (poisson, logistic):
            if asked.work in (None, work.__name__):
                work(table)
    if asked.work in (None, "verbs"):
        print("\n### 3,000 rows, K=3\n")
        print("| Family | Fit, ms | First fit, s | Filter, ms | Step, µs |\n|---|--:|--:|--:|--:|")
        for name in [asked.family] if asked.family else FAMILIES:
            verbs(name)
