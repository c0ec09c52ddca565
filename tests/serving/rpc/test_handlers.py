from types import SimpleNamespace

import grpc
import pytest
from grpc_health.v1 import health_pb2

from rolltap._wire import errors
from rolltap.serving.rpc.handlers import method_handlers
from tests.support.services import run


class Unencodable:
    def SerializeToString(self):
        raise OverflowError


async def answer(request, context):
    return Unencodable()


async def stream(request, context):
    yield Unencodable()


@pytest.mark.parametrize(("method", "shape"), [("Check", "unary_unary"), ("Watch", "unary_stream")])
def test_a_reply_that_cannot_be_encoded_is_a_logged_internal_error(method, shape, caplog):
    service = health_pb2.DESCRIPTOR.services_by_name["Health"]

    async def start():
        handlers = method_handlers(service, SimpleNamespace(check=answer, list=answer, watch=stream))
        server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler(service.full_name, handlers)])
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        return server, f"127.0.0.1:{port}"

    server, address = run(start())
    try:
        with grpc.insecure_channel(address) as channel, pytest.raises(grpc.RpcError) as raised:
            list(getattr(channel, shape)(f"/{service.full_name}/{method}")(b""))
    finally:
        run(server.stop(None))
    failure = errors.from_rpc(raised.value, address)
    assert (failure.code, failure.reason) == (grpc.StatusCode.INTERNAL, "INTERNAL")
    assert [record.exc_info[0] for record in caplog.records if record.name.startswith("rolltap")] == [OverflowError]
