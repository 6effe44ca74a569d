import numpy as np
import pytest
from support.particle import experiment

import jaxhmm as jh

Y, _, TEST, TRUTH = experiment()


def test_classes_are_found_without_labels_and_ordinal_ones_come_in_order():
    fit = jh.fit_gp(Y, n_regimes=3, ordinal=True, n_features=16)
    found = np.asarray(fit.model.filter(TEST).regimes)
    assert max(np.mean(found == TRUTH), np.mean(2 - found == TRUTH)) > 0.85
    assert fit.converged


@pytest.mark.parametrize("labels", [None, np.full(len(Y), -1)])
def test_without_labels_the_number_of_classes_is_asked_for(labels):
    with pytest.raises(ValueError, match="give `n_regimes`"):
        jh.fit_gp(Y, labels)


def test_too_few_rows_for_the_classes_are_refused():
    with pytest.raises(ValueError, match="needs at least 18 rows"):
        jh.fit_gp(Y[:9], n_regimes=3, latent_dim=2)
