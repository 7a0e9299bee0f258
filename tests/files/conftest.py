import pytest

import gpuelm


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.elm"


@pytest.fixture
def reloaded(path):
    """``reloaded(model)`` saves a model and returns what loads."""

    def through_a_file(model, **options):
        model.save(path, **options)
        return gpuelm.load(path)

    return through_a_file
