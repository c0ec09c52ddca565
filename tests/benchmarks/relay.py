"""A gRPC relay that only forwards bytes: `stand_in("relay", worker_url)`. No Python router can do less."""

import asyncio
import sys
from contextlib import asynccontextmanager

import grpc

from rolltap._wire.channels import SERVER_OPTIONS
from rolltap._wire.credentials import open_channel
from tests.benchmarks.canned import serve_forever

SERVICE = "rolltap.v1.WorkerService"


def open_stream(url):
    """A channel, and a Serve call on it that reads and writes bytes."""
    channel = open_channel(url.removeprefix("grpc://"), None, aio=True, balanced=False)
    return channel, channel.stream_stream(f"/{SERVICE}/Serve")()


async def _forward(messages, destination):
    async for data in messages:
        await destination.write(data)


@asynccontextmanager
async def listening(worker_url):
    async def serve(requests, context):
        channel, call = open_stream(worker_url)
        async with channel:
            await asyncio.gather(_forward(requests, call), _forward(call, context))

    handler = grpc.method_handlers_generic_handler(SERVICE, {"Serve": grpc.stream_stream_rpc_method_handler(serve)})
    server = grpc.aio.server(handlers=[handler], options=SERVER_OPTIONS)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    yield f"grpc://127.0.0.1:{port}"


if __name__ == "__main__":
    serve_forever(listening(sys.argv[1]))
