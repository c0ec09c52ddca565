import pytest

from rolltap.client import InvalidRequestError
from rolltap.serving.rpc.unknown_fields import check_known
from rolltap.v1.chat_pb2 import ChatRequest
from rolltap.v1.telemetry_pb2 import WriteRequest


@pytest.mark.parametrize("size", [None, 100])
def test_an_unknown_field_in_a_list_of_messages_is_named(size):
    request = ChatRequest(messages=[{}, {"tool_calls": [{"name": "f"}]}], chat_template_kwargs={"a": "1"})
    check_known(request, size)
    request.messages[1].tool_calls[0].MergeFromString(b"\x98\x06\x01")  # field 99 = 1
    with pytest.raises(InvalidRequestError, match="ToolCall has no field") as caught:
        check_known(request, size)
    assert caught.value.field == "messages[1].tool_calls[0].99"


@pytest.mark.parametrize("size", [None, 100])
def test_an_unknown_enum_value_is_refused(size):
    with pytest.raises(InvalidRequestError, match="DataType has no value 77") as caught:
        check_known(WriteRequest(batches=[{}, {"tensors": [{"tensor": {"dtype": 77}}]}]), size)
    assert caught.value.field == "batches[1].tensors[0].tensor.dtype"
