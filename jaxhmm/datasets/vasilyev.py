"""The example of Vasilyev (2014): two autoregressions, and a chain that seldom switches."""

from jaxhmm.chains.markov import MarkovChain
from jaxhmm.emissions.gaussian import Autoregression
from jaxhmm.inference.exact.model import HMM

ROWS = 700


def model() -> HMM:
    """The true model. Its `.emission` is all that the paper's kernel filters are told."""
    emission = Autoregression.from_mean(mean=[0.0, 1.5], ar=[[0.3], [0.2]], sd=[0.9539, 0.9797])
    return HMM(MarkovChain([[0.98, 0.02], [0.02, 0.98]]), emission)
