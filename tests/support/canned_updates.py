"""The RPCs for weights, for a stand-in worker that has no model."""

import asyncio

from rolltap._wire.errors import error, to_message
from rolltap.v1 import worker_pb2 as pb


class CannedUpdates:
    """A base class. The subclass has a `description`, whose weight_version an update sets."""

    failure = None  # what updates fail with
    stuck_at = None  # the UpdateStep at which updates wait, or 0 to wait before they are staged
    reached = None  # the last step that an update asked for

    async def update_worker(self, requests, context):
        raise NotImplementedError("a router updates in steps")

    async def stage_update(self, requests, context):
        version = None
        async for request in requests:
            version = version or request.part.source.version
            if not (request.part.end or request.step):
                continue
            self.reached = request.step
            while self.stuck_at == request.step:
                await asyncio.sleep(0.01)
            if self.failure:
                yield pb.StageUpdateResponse(error=to_message(self.failure))
                return
            if request.step == pb.UPDATE_STEP_COMMIT:
                self.description.weight_version = version
                yield pb.StageUpdateResponse()
                return
            yield pb.StageUpdateResponse(folder_fingerprint=b"canned")

    async def read_weights(self, request, context):
        if request.weight_version != self.description.weight_version:
            raise error("OTHER_WEIGHTS", "the worker has other weights")
        yield pb.ReadWeightsResponse(part={"end": True})

    async def join_group(self, request, context):
        return pb.JoinGroupResponse()

    async def leave_group(self, request, context):
        return pb.LeaveGroupResponse()

    async def remove_worker_adapter(self, request, context):
        raise NotImplementedError("the stand-in takes no adapters")
