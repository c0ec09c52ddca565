import subprocess
import sys

# gRPC binds to one event loop in a process, so this needs a process of its own.
PROGRAM = """
import asyncio, grpc, socket, uvloop
from rolltap.serving.process import event_loop

after_emptying, left = event_loop._after_emptying, []

def watched(wakeups, handle_events):
    after_emptying(wakeups, handle_events)
    left.append(wakeups)

async def main():
    server = grpc.aio.server()
    async with grpc.aio.insecure_channel(f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}") as channel:
        await server.start()
        calls = [channel.unary_unary("/no/method")(b"") for _ in range(400)]
        print({(await call.code()).name for call in calls}, bool(left))
    await server.stop(None)

event_loop._after_emptying = watched
uvloop.run(main(), loop_factory=event_loop.ServiceLoop)

ours, theirs = socket.socketpair()
theirs.send(bytes(300))
after_emptying(ours, lambda: print(len(ours.recv(4096))))
"""


def test_the_loop_finds_grpcs_reader_and_leaves_it_one_byte():
    result = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=True)
    assert result.stdout.splitlines() == ["{'UNIMPLEMENTED'} True", "1"]
    assert "Traceback" not in result.stderr
