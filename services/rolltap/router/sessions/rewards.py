"""Passes the rewards of recorded sessions on to the telemetry service, through the spool."""

import time
from collections.abc import Iterable, Mapping

from rolltap._wire import hooks
from rolltap._wire.codec.writes import Encoded
from rolltap._wire.scores import REWARD
from rolltap.router.generation.record_spool import RecordSpool
from rolltap.router.sessions.tree import Tree
from rolltap.v1.telemetry_pb2 import WriteRequest


class RewardSender:
    def __init__(self, spool: RecordSpool | None, *, record_all: bool) -> None:
        self._spool = spool
        self._record_all = record_all

    async def send(self, tree: Tree, request_ids: Iterable[str]) -> None:
        """Spools the present rewards of these turns, where "" is the whole session. Sending one twice is harmless."""
        notes, times = tree.merged_annotations, tree.reward_times
        await self._send(tree, {each: (notes[each].reward, times[each]) for each in request_ids if each in times})

    async def send_unstored(self, tree: Tree, reward: float) -> None:
        """Spools a reward for the whole session that is not in its log. It replaces those that are."""
        await self._send(tree, {"": (reward, tree.reward_time("", time.time_ns() // 1000))})

    async def _send(self, tree: Tree, rewards: Mapping[str, tuple[float, int]]) -> None:
        """`rewards` has each turn's reward, and its time in microseconds."""
        if not (self._spool and rewards and self._is_recorded(tree)):
            return
        write = WriteRequest()
        for request_id, (reward, microseconds) in rewards.items():
            score = write.session_scores.add(session_id=tree.id, request_id=request_id, name=REWARD, value=reward)
            score.time.FromMicroseconds(microseconds)
        await self._spool.wait_for_room()
        await self._spool.until_safe([self._spool.send(tree.id, Encoded.of(write))])

    def _is_recorded(self, tree: Tree) -> bool:
        """The settings count too, because a turn that is aborted has a record and is not in the tree."""
        settings = tree.stored.settings
        captured = settings.HasField("capture") and hooks.is_chosen(settings.capture, tree.id)
        return bool(tree.first_recorded or self._record_all or settings.labels or captured)
