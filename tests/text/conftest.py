from functools import cache

import pytest

from tests.support.chat import FAMILIES, make_codec
from tests.support.newer_families import NEWER_FAMILIES


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """family(name) is a codec for that family's tool format."""

    @cache
    def codec(name):
        own = (FAMILIES | NEWER_FAMILIES)[name]
        return make_codec(tmp_path_factory.mktemp(name), own.template, own.tokens)

    return codec
