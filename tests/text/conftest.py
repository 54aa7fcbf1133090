from functools import cache

import pytest

from tests.support.chat import FAMILIES, make_processor
from tests.support.newer_families import NEWER_FAMILIES


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """Return a function that gives the Processor for a family's name."""

    @cache
    def processor(name):
        definition = (FAMILIES | NEWER_FAMILIES)[name]
        return make_processor(tmp_path_factory.mktemp(name), definition.template, definition.tokens)

    return processor
