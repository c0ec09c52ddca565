"""Passes the rewards of recorded sessions on to the telemetry service, through the spool."""

from collections.abc import Iterable

from rolltap._wire import hooks
from rolltap._wire.codec.writes import Encoded
from rolltap.router.generation.record_spool import RecordSpool
from rolltap.router.sessions.tree import Tree
from rolltap.v1.telemetry_pb2 import WriteRequest

SCORE_NAME = "reward"


class RewardSender:
    def __init__(self, spool: RecordSpool | None, *, record_all: bool) -> None:
        self._spool = spool
        self._record_all = record_all

    async def send(self, tree: Tree, request_ids: Iterable[str]) -> None:
        """Spools the present rewards of these turns, where "" is the whole session. Sending one twice is harmless."""
        rewarded = [request_id for request_id in request_ids if request_id in tree.reward_times]
        if not (self._spool and rewarded and self._is_recorded(tree)):
            return
        write = WriteRequest()
        for request_id in rewarded:
            reward = tree.merged_annotations[request_id].reward
            score = write.session_scores.add(session_id=tree.id, request_id=request_id, name=SCORE_NAME, value=reward)
            score.time.FromMicroseconds(tree.reward_times[request_id])
        await self._spool.wait_for_room()
        await self._spool.until_safe([self._spool.send(tree.id, Encoded.of(write))])

    def _is_recorded(self, tree: Tree) -> bool:
        """The settings count too, because a turn that is aborted has a record and is not in the tree."""
        settings = tree.stored.settings
        captured = settings.HasField("capture") and hooks.is_chosen(settings.capture, tree.id)
        return bool(tree.first_recorded or self._record_all or settings.labels or captured)
