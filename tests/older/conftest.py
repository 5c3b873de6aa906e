import pytest

import pmap_compat


@pytest.fixture
def written_for():
    """Call it with a version, which then holds until the test ends."""
    yield lambda version: pmap_compat.install(written_for=version)
    pmap_compat.uninstall()
