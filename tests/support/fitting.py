"""Plain EM, which no public function offers: a fit changes to quasi-Newton steps near the top."""

import jax
import numpy as np

from jaxhmm.backend.numerics import widest_floats
from jaxhmm.fitting.fit import job_of
from jaxhmm.fitting.options import FitOptions
from jaxhmm.fitting.search import schedule
from jaxhmm.inputs import series


def em_values(model, y, steps, **inputs):
    """The objective at `model`, and after each of `steps` EM steps, up to a constant.

    Every step is taken, whether or not it gains. `inputs` are `exog`, `covariates` and `labels`.
    """
    options, data = FitOptions(start=model), series.read(y, **inputs)

    @jax.jit
    def values(instance):
        problem = instance.problem()

        def step(point, _):
            found = problem.evaluate(point)
            return found.propose().clip(problem.lower, problem.upper), found.value

        return jax.lax.scan(step, problem.origin, length=steps + 1)[1]

    with widest_floats():
        return np.asarray(
            values(schedule.instance_of(job_of(data, options, options.template(data))))
        )
