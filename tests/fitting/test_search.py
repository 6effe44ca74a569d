"""The optimiser and the multistart, on functions whose maxima are known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxhmm.fitting.problem import COLLAPSED, SOUND, UNDEFINED, Evaluation, Problem
from jaxhmm.fitting.search import multistart, optimiser
from jaxhmm.fitting.search.multistart import Budget, Multistart
from jaxhmm.fitting.search.optimiser import CONVERGED, FAILED, STALLED, Run

pytestmark = pytest.mark.usefixtures("float64")


class Toy(Problem):
    def __init__(self, function, origin, slope=None, **settings):
        self.function, self.slope = function, slope or jax.grad(function)
        self.origin = jnp.asarray(origin, float)
        vars(self).update(settings)

    def tolerance(self, value):
        return 1e-12

    def evaluate(self, point, start=None):
        def propose():
            return jnp.where(start.baseline, 0, 20 * start.draws - 10)

        return Evaluation(
            self.function(point), self.slope(point), None, (self.restarts and propose) or None
        )


def climbed(problem, max_iter=200):
    first = Run.at(problem, problem.origin, max_iter, jnp.zeros(0))
    return jax.lax.while_loop(lambda run: run.is_going, lambda r: optimiser.step(problem, r), first)


def rosenbrock(x):
    return -jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


@pytest.mark.parametrize("unit", [1e-3, 1, 1e8])
def test_it_climbs_rosenbrocks_valley_in_any_unit_and_never_falls(unit):
    run = climbed(Toy(lambda x: unit * rosenbrock(x), [-1.2, 1, -0.5]))
    assert run.phase == CONVERGED and run.steps < 120
    assert_allclose(run.best.point, 1, atol=1e-3)
    assert (np.diff(run.history[: run.steps]) >= 0).all()


def test_bounds_and_held_coordinates_leave_the_best_of_the_rest():
    def bowl(x):
        return -((x[0] - 3) ** 2) - (x[1] - x[0]) ** 2 - (x[2] - x[1]) ** 2

    run = climbed(Toy(bowl, [0, 0, 5], upper=np.array([1, np.inf, 9]), held=np.arange(3) == 2))
    assert run.phase == CONVERGED
    assert_allclose(run.best.point, [1, 3, 5], atol=1e-5)


def test_a_step_to_where_the_function_is_undefined_is_shortened():
    run = climbed(Toy(lambda x: jnp.sum(jnp.log(x) - 100 * x), [0.5]))
    assert run.phase == CONVERGED
    assert_allclose(run.best.point, 0.01, rtol=1e-4)


def test_a_kink_is_a_maximum():
    values = np.random.default_rng(0).normal(size=101)
    run = climbed(Toy(lambda x: -jnp.abs(values - x[0]).mean(), [3]))
    assert run.phase == CONVERGED
    assert_allclose(run.best.point, np.median(values), atol=1e-3)


def test_a_run_whose_gradient_does_not_vanish_has_not_converged():
    assert climbed(Toy(lambda x: -jnp.sum(x**2), [1.0], slope=lambda x: 2 * x)).phase == STALLED
    cliff = climbed(Toy(lambda x: jnp.sum(jnp.where(x < 1, x, -jnp.inf)), [0.3]))
    assert cliff.phase != CONVERGED and 0.99 < cliff.best.point[0] < 1
    assert climbed(Toy(rosenbrock, [-1.2, 1]), max_iter=5).phase != CONVERGED
    assert climbed(Toy(lambda x: jnp.sqrt(x).sum(), [0.0])).phase == FAILED


class Halving(Toy):
    """Its EM step goes a tenth of the way to the top."""

    uses_em = has_curvature = True

    def evaluate(self, point, start=None):
        return (
            super()
            .evaluate(point)
            ._replace(precondition=lambda g: g / 20, propose=lambda: 0.9 * point)
        )


def test_quasi_newton_steps_take_over_from_a_slow_em():
    run = climbed(Halving(lambda x: -jnp.sum(x**2), [30.0, -40.0]))
    assert_allclose(run.history[:4], -2500 * 0.81 ** np.arange(4))
    assert run.phase == CONVERGED and run.steps < 70  # EM alone would take 170
    assert_allclose(run.best.point, 0, atol=1e-6)


PEAKS, HEIGHTS = np.array([-7.0, -2.0, 3.0, 8.0]), np.array([1.0, 3.0, 2.0, 6.0])


def hills(x):
    return jnp.max(HEIGHTS - (x[0] - PEAKS) ** 2)


def searched(problem, budget, lanes=4, seeded=False):
    draws = jnp.asarray(np.random.default_rng(0).random((64, 1)))
    search = Multistart.of(problem, lanes, 100, draws, jnp.array([seeded, False]))
    return multistart.advance(problem, search, jax.tree.map(jnp.asarray, budget), draws, 1000)


@pytest.mark.parametrize("lanes", [1, 4])
def test_the_search_keeps_the_two_highest_maxima_and_makes_just_so_many_starts(lanes):
    search = searched(Toy(hills, [0], restarts=True), Budget(20, 4, 20, 20, 20), lanes)
    assert search.done and search.started == 20 and search.winner.converged
    assert_allclose(search.best.found.point[:, 0], [8, -2], atol=1e-3)


def test_with_no_further_starts_it_climbs_from_the_origin_alone():
    search = searched(Toy(hills, [2.0]), Budget(), seeded=True)
    assert search.started == 0
    assert_allclose(search.winner.found.point, 3, atol=1e-6)


def test_the_search_ends_early_when_its_starts_agree():
    search = searched(Toy(lambda x: -jnp.sum(x**2), [5], restarts=True), Budget(8, 4, 8, 60, 60))
    assert search.done and search.started <= 12


class Trapped(Toy):
    n_marks = 1

    def judge(self, found):
        verdict, trap = super().judge(found), found.point[0] > 6
        grade = jnp.where(trap & (verdict.grade < UNDEFINED), COLLAPSED, verdict.grade)
        return verdict._replace(grade=grade, marks=trap[None])


def test_a_sound_maximum_beats_a_higher_one_that_has_collapsed():
    search = searched(Trapped(hills, [0], restarts=True), Budget(20, 4, 20, 20, 20, True))
    assert search.winner.grade == SOUND
    assert_allclose(search.winner.found.point, -2, atol=1e-3)
    assert_allclose(search.marked, 6, atol=1e-6)
    assert_allclose(search.baseline.value, 3, atol=1e-3)  # which began at 0
