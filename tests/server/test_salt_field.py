from unittest.mock import Mock

import pytest

from server.api.common.errors import ApiError
from server.api.routes import GENERATING
from server.requests.output_processor import OutputProcessor
from tests.support.bodies import parse_body, prepare
from tests.support.chat import FAMILIES, make_processor


@pytest.fixture(scope="module")
def processor(tmp_path_factory):
    return make_processor(tmp_path_factory.mktemp("processor"), FAMILIES["hermes"].template)


@pytest.mark.parametrize("route", GENERATING)
def test_the_salt_reaches_the_engine(processor, route):
    model = Mock(processor=processor)
    OutputProcessor(prepare(processor, route, cache_salt="team-a"), model, Mock(), Mock()).start()
    (request,) = model.engine_client.submit.call_args.args[0]
    assert request.cache_salt == "team-a"


@pytest.mark.parametrize("route", GENERATING)
def test_a_long_salt_is_refused(route):
    with pytest.raises(ApiError, match=r"cache_salt: .* at most 256"):
        parse_body(route, cache_salt="s" * 257)
