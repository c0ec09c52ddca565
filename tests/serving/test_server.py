import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from tests.support.canned import CannedWorker
from tests.support.services import in_process


def test_health_and_reflection_are_standard():
    with in_process(CannedWorker("m").listening()) as worker, grpc.insecure_channel(worker.server.address) as channel:
        assert HealthStub(channel).Check(HealthCheckRequest()).status == HealthCheckResponse.SERVING
        reflection = ProtoReflectionDescriptorDatabase(channel)
        assert {"rolltap.v1.WorkerService", "grpc.health.v1.Health"} <= set(reflection.get_services())
        assert reflection.FindFileContainingSymbol("rolltap.v1.WorkerService").name == "rolltap/v1/worker.proto"
