import time

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from tests.support.canned import CannedWorker
from tests.support.services import in_process, run


def test_health_and_reflection_are_standard():
    with in_process(CannedWorker("m").listening()) as worker, grpc.insecure_channel(worker.server.address) as channel:
        assert HealthStub(channel).Check(HealthCheckRequest()).status == HealthCheckResponse.SERVING
        reflection = ProtoReflectionDescriptorDatabase(channel)
        assert {"rolltap.v1.WorkerService", "grpc.health.v1.Health"} <= set(reflection.get_services())
        assert reflection.FindFileContainingSymbol("rolltap.v1.WorkerService").name == "rolltap/v1/worker.proto"


def test_a_burst_that_the_event_loop_cannot_accept_at_once_is_served_whole():
    def check(stub):
        return stub.Check.future(HealthCheckRequest())

    async def burst(stub):  # it blocks the server's loop until gRPC has queued every call
        calls = [check(stub) for _ in range(2000)]
        time.sleep(0.2)
        return calls

    with in_process(CannedWorker("m").listening()) as worker, grpc.insecure_channel(worker.server.address) as channel:
        check(stub := HealthStub(channel)).result()
        assert {call.code() for call in run(burst(stub))} == {grpc.StatusCode.OK}
