import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from rolltap.client import InvalidRequestError
from rolltap.serving.strict import check_known
from rolltap.v1.telemetry_pb2 import WriteRequest
from tests.support.canned import CannedWorker
from tests.support.services import in_process


def test_health_and_reflection_are_standard():
    with in_process(CannedWorker("m").listening()) as worker, grpc.insecure_channel(worker.server.address) as channel:
        assert HealthStub(channel).Check(HealthCheckRequest()).status == HealthCheckResponse.SERVING
        reflection = ProtoReflectionDescriptorDatabase(channel)
        assert {"rolltap.v1.WorkerService", "grpc.health.v1.Health"} <= set(reflection.get_services())
        assert reflection.FindFileContainingSymbol("rolltap.v1.WorkerService").name == "rolltap/v1/worker.proto"


def test_an_unknown_enum_value_is_refused():
    with pytest.raises(InvalidRequestError, match="DataType has no value 77") as caught:
        check_known(WriteRequest(batches=[{}, {"tensors": [{"tensor": {"dtype": 77}}]}]))
    assert caught.value.field == "batches[1].tensors[0].tensor.dtype"
