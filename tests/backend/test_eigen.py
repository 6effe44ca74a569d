import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxhmm.backend.eigen import eigh


@pytest.mark.parametrize(
    ("size", "double"), [(1, False), (2, False), (3, False), (15, False), (16, True), (17, False)]
)
def test_eigenvectors_rebuild_graded_singular_and_repeated_spectra(size, double):
    rng, tolerance = np.random.default_rng(size), 1e-13 if double else 3e-5
    axes = np.linalg.qr(rng.normal(size=(200, size, size)))[0]
    spectrum = np.exp(4 * rng.normal(size=(200, size))) * (rng.random((200, size)) > 0.2)
    spectrum[:20], spectrum[20:60] = spectrum[:20] > 0, rng.normal(size=(40, size))
    spectrum /= np.abs(spectrum).max(axis=1, keepdims=True).clip(1e-30)
    matrices = axes * spectrum[:, None] @ axes.mT
    with jax.enable_x64(double):
        values, vectors = map(np.asarray, jax.jit(jax.vmap(eigh))(matrices))
    assert_allclose(values, np.sort(spectrum), atol=tolerance)
    assert_allclose(vectors * values[:, None] @ vectors.mT, matrices, atol=tolerance)
    assert_allclose(vectors @ vectors.mT - np.eye(size), 0, atol=tolerance)
