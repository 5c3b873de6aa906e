"""Each public function says what it takes and gives, and has an example that runs."""

import doctest
import inspect

import pytest

import pmap_compat
from pmap_compat import sharding, testing
from tests.support import needs_our_engine

pytestmark = needs_our_engine
PUBLIC = {
    f"{module.__name__}.{name}": value
    for module in (pmap_compat, sharding, testing)
    for name in module.__all__
    if not name.isupper() and callable(value := getattr(module, name))
    if not inspect.isclass(value)
} | {"PmapFunction": pmap_compat.PmapFunction}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_names_each_argument_and_its_example_runs(name):
    value = PUBLIC[name]
    text = inspect.getdoc(value)
    if inspect.isfunction(value):
        assert [p for p in inspect.signature(value).parameters if f"{p}:" not in text] == []
    example = doctest.DocTestParser().get_doctest(text, {}, name, None, 0)
    outcome = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert outcome.attempted and not outcome.failed
