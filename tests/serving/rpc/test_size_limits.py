"""The counts of a request's parts, against counts of what it was made from."""

import json
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rolltap._wire.codec.fields import field_opening
from rolltap._wire.errors import InvalidRequestError
from rolltap.serving.rpc import size_limits
from rolltap.v1.generation_pb2 import GenerateRequest
from tests.support.fuzzing import JSON, texts


def parts(value):
    if isinstance(value, dict):
        return 1 + len(value) + sum(map(parts, value.values()))
    return 1 + sum(map(parts, value)) if isinstance(value, list) else int(isinstance(value, str))


@given(st.lists(JSON | texts(*'[{"\\')))
def test_json_is_refused_from_one_part_past_the_limit(value):
    text = json.dumps(value).encode()
    with patch.object(size_limits, "MAX_JSON_PARTS", parts(value)):
        size_limits.check_json_parts(text, "body")
    with (
        patch.object(size_limits, "MAX_JSON_PARTS", parts(value) - 1),
        pytest.raises(InvalidRequestError, match="body"),
    ):
        size_limits.check_json_parts(text, "body")


@given(st.lists(st.text()), st.integers(1, 200))
def test_a_message_is_refused_from_one_field_past_the_limit(stop, length):
    prompts = [{"token_ids": {"ids": [1000] * length}}]
    data = GenerateRequest(prompts=prompts, n=-1, sampling={"stop": stop, "top_p": 0.5}).SerializeToString()
    fields = 3 + 1 + 2 + len(stop)
    with patch.object(size_limits, "MAX_FIELDS", fields):
        size_limits.check_fields(data, GenerateRequest.DESCRIPTOR)
    with patch.object(size_limits, "MAX_FIELDS", fields - 1), pytest.raises(InvalidRequestError, match="fields"):
        size_limits.check_fields(data, GenerateRequest.DESCRIPTOR)


def test_a_field_that_claims_more_bytes_than_there_are_does_not_end_the_count():
    many = GenerateRequest(sampling={"stop": [""] * 50}).SerializeToString()
    with patch.object(size_limits, "MAX_FIELDS", 10), pytest.raises(ValueError, match="cut off"):
        size_limits.check_fields(many + field_opening(100, 1000), GenerateRequest.DESCRIPTOR)
