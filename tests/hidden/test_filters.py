"""The portable convolutional nodes against their definition."""

import numpy as np
import pytest

from gpuelm.backend.portable import Backend
from tests import series


@pytest.mark.parametrize("shape", series.SHAPES)
def test_the_portable_version(backend, shape):
    Z, lengths, filters = series.integer_problem(*shape)
    out = backend.empty((len(Z), filters.size), "float32")
    Backend.convolve(backend, backend.upload(Z), backend.upload(lengths), filters, out)
    expected = series.nodes_by_definition(Z, lengths, filters)
    np.testing.assert_allclose(backend.to_host(out), expected, atol=1e-5)
