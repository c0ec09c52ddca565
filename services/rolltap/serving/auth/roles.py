"""The role that each RPC needs, and the gate that checks it."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any

import grpc

from rolltap._wire import errors
from rolltap.serving.auth.access import Access, Role
from rolltap.serving.rpc.handlers import abort

# Every RPC is listed by name, so that nobody can call a new RPC until it has a role.
_DECLARED = {
    Role.ANYONE: {"grpc.health.v1.Health": "Check List Watch"},
    Role.CLIENT: {
        "grpc.reflection.v1alpha.ServerReflection": "ServerReflectionInfo",
        # Abort's handler requires the admin role if `all` is set.
        "rolltap.v1.GenerationService": "Generate Score Abort",
        "rolltap.v1.ChatService": "Chat",
        "rolltap.v1.SharedCallService": "ShareCalls",  # it carries only RPCs of this role
        "rolltap.v1.SessionService": (
            "CreateSession GetSession ListSessions DeleteSession DeleteSessions TakeTurn ListTurns Annotate GetSamples"
        ),
        "rolltap.v1.TelemetryService": "Write WriteScores Read GetRequest ListRequests CheckSharing",
    },
    Role.ADMIN: {
        "rolltap.v1.FleetService": (
            "ListModels RemoveModel ListAdapters RemoveAdapter "
            "ListWorkers AddWorker DrainWorker RemoveWorker Pause Resume FlushCache Sleep Wake UpdateWeights"
        ),
        "rolltap.v1.WorkerService": (
            "Describe Serve PauseWorker ResumeWorker FlushWorker SleepWorker WakeWorker "
            "UpdateWorker StageUpdate ReadWeights JoinGroup LeaveGroup RemoveWorkerAdapter"
        ),
        "rolltap.v1.TelemetryService": "Query Delete",
    },
}
RPC_ROLES: Mapping[str, Role] = {
    f"/{service}/{rpc}": role
    for role, services in _DECLARED.items()
    for service, rpcs in services.items()
    for rpc in rpcs.split()
}


def authorization(metadata: Iterable[Any] | None) -> str | None:
    return next((value for key, value in metadata or () if key == "authorization"), None)


class Gate(grpc.aio.ServerInterceptor):
    """Checks a call's role from its headers alone, so that no message of a refused call is read."""

    def __init__(self, access: Access) -> None:
        self._access = access

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        handler = await continuation(details)
        if handler is None:
            return None
        name = details.method.rpartition("/")[2]
        try:
            self._access.require(RPC_ROLES.get(details.method), authorization(details.invocation_metadata), name)
        except errors.RolltapError as failure:
            return _refusing(failure)
        return handler


def _refusing(failure: errors.RolltapError) -> Any:
    async def refuse(_: object, context: Any) -> None:
        await abort(context, failure)

    # A stream-stream handler can refuse an RPC of any shape, and it starts without waiting for a message.
    return grpc.stream_stream_rpc_method_handler(refuse)
