"""Plain EM, which no public function offers: a fit changes to quasi-Newton steps near the top."""

import jax
import numpy as np

from jaxhmm.backend.numerics import widest_floats
from jaxhmm.fitting.hmm import fit
from jaxhmm.fitting.hmm.options import FitOptions
from jaxhmm.fitting.hmm.search import waves
from jaxhmm.fitting.hmm.search.objective import Objective, Start
from jaxhmm.inputs import series


def em_values(model, y, steps, **inputs):
    """The objective at `model`, and after each of `steps` EM steps, up to a constant.

    Every step is taken, whether or not it gains. `inputs` are `exog`, `covariates` and `labels`.
    """
    options, data = FitOptions(start=model), series.read(y, **inputs)
    with widest_floats():
        job, _ = fit.job_of(data, options, options.template(data))
        setting, observations = waves.prepared(job)

        @jax.jit
        def values(setting, observations):
            objective = Objective(job.spec, setting, observations)

            def step(point, _):
                found = objective.evaluate(point, Start(False, False, False, np.zeros(1)))
                return found.maximised.clip(setting.lower, setting.upper), found.value

            return jax.lax.scan(step, setting.origin, length=steps + 1)[1]

        return np.asarray(values(setting, observations))
