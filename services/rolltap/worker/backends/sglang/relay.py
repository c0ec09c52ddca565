"""Starts SGLang's ranks, and takes the place of its tokenizer manager and detokenizer, since runs need no text."""

from array import array
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import zmq
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.managers import io_struct
from sglang.srt.managers.load_snapshot import ShmLoadSnapshotReader
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.utils.network import get_zmq_socket

from rolltap.worker.backends.engine.interface import Run
from rolltap.worker.backends.engine.process.messages import (
    CacheUsage,
    ClearCache,
    Launch,
    LoadAdapter,
    LoadWeights,
    Outcome,
    Ready,
    RunFailed,
    SetResident,
    Stop,
    UnloadAdapter,
)
from rolltap.worker.backends.sglang.inside.plugin import run_rank
from rolltap.worker.backends.sglang.names import LOAD_FILE, PLAN, REUSABLE
from rolltap.worker.backends.shared.residency import Resident

_USAGE_MILLISECONDS = 250


def start_ranks(arguments: Any, launch: Launch) -> "Relay":
    """Returns once every rank serves."""

    class BareEngine(Engine):  # type: ignore[misc]
        run_scheduler_process_func = staticmethod(partial(run_rank, launch))
        init_tokenizer_manager_func = staticmethod(lambda _, ports: (Relay(ports, launch), None))

        @staticmethod
        def _launch_detokenizer_subprocesses(**_: object) -> tuple[list[Any], list[str]]:
            return [], []

    engine = BareEngine(server_args=arguments)
    relay: Relay = engine.tokenizer_manager
    relay.ready = engine._scheduler_init_result.scheduler_infos[0]["rolltap"]
    return relay


class Relay:
    """Passes the worker's commands to the first rank, and tells the worker what it needs of that rank's replies."""

    ready: Ready

    def __init__(self, ports: Any, launch: Launch) -> None:
        context = zmq.Context()
        self._requests = get_zmq_socket(context, zmq.PUSH, ports.scheduler_input_ipc_name, bind=True)
        self._replies = get_zmq_socket(context, zmq.PULL, ports.tokenizer_ipc_name, bind=True)
        self._load_file = launch.folder / LOAD_FILE
        self._runs: dict[str, Run] = {}

    def set_startup_time(self, _: object) -> None:
        """SGLang calls this on its tokenizer manager."""

    def serve(self, worker: Connection) -> None:
        poller = zmq.Poller()
        poller.register(worker.fileno(), zmq.POLLIN)
        poller.register(self._replies, zmq.POLLIN)
        loads, usage = ShmLoadSnapshotReader(str(self._load_file), 1), 0.0
        with suppress(EOFError, ConnectionError):
            worker.send(self.ready)
            while True:
                readable = dict(poller.poll(_USAGE_MILLISECONDS))
                if worker.fileno() in readable:
                    for request in self._requests_for(worker.recv()):
                        io_struct.sock_send(self._requests, request)
                if self._replies in readable:
                    for message in self._messages_for(io_struct.sock_recv(self._replies)):
                        worker.send(message)
                if (load := loads.read(0)) and load.token_usage != usage:
                    worker.send(CacheUsage(usage := load.token_usage))

    def _requests_for(
        self, command: list[Run] | Stop | ClearCache | LoadWeights | SetResident | LoadAdapter | UnloadAdapter
    ) -> list[Any]:
        match command:
            case Stop(run_ids):
                return [io_struct.AbortReq(rid=each) for each in run_ids if self._runs.pop(each, None)]
            case ClearCache():
                return [io_struct.FlushCacheReqInput()]
            case SetResident(Resident.NOTHING):
                return [io_struct.ReleaseMemoryOccupationReqInput()]
            case SetResident(resident):
                tags = ["weights"] if resident == Resident.WEIGHTS else None
                return [io_struct.ResumeMemoryOccupationReqInput(tags=tags)]
            case LoadWeights(folder):
                return [io_struct.UpdateWeightFromDiskReqInput(model_path=str(folder), load_format="safetensors")]
            case LoadAdapter(number, folder):
                name = _lora_id(number)
                return [io_struct.LoadLoRAAdapterReqInput(lora_name=name, lora_id=name, lora_path=str(folder))]
            case UnloadAdapter(number):
                return [io_struct.UnloadLoRAAdapterReqInput(lora_name=_lora_id(number), lora_id=_lora_id(number))]
        self._runs.update((run.id, run) for run in command)
        return [io_struct.BatchTokenizedGenerateReqInput(batch=[*map(_generate_request, command)])]

    def _messages_for(self, reply: Any) -> list[Outcome | RunFailed]:
        if isinstance(reply, io_struct.FlushCacheReqOutput | io_struct.UpdateWeightFromDiskReqOutput):
            return [Outcome(reply.success, reply.message)]
        if isinstance(reply, io_struct.ReleaseMemoryOccupationReqOutput):
            return [Outcome(reply.success, reply.message)]
        if isinstance(reply, io_struct.ResumeMemoryOccupationReqOutput):
            return [Outcome(True)]
        if isinstance(reply, io_struct.LoRAUpdateOutput):
            return [Outcome(reply.success, reply.error_message or "")]
        if isinstance(reply, io_struct.AbortReq):
            return self._end_run(reply.rid, [], reply.finished_reason or {})
        messages: list[Outcome | RunFailed] = []
        if isinstance(reply, io_struct.BatchTokenIDOutput):
            ids, offsets = reply.output_ids_flat, reply.output_ids_offsets
            for index, (run_id, reason) in enumerate(zip(reply.rids, reply.finished_reasons, strict=True)):
                if reason:
                    messages += self._end_run(run_id, ids[offsets[index] : offsets[index + 1]], reason)
        return messages

    def _end_run(self, run_id: str, output: list[int], reason: dict[str, Any]) -> list[Outcome | RunFailed]:
        run = self._runs.pop(run_id, None)
        if not run or (reason.get("type") != "abort" and run.is_complete(output)):
            return []
        return [RunFailed(run_id, reason.get("message") or f"SGLang ended it after {len(output)} tokens")]


def _lora_id(number: int) -> str:
    """SGLang appends it to a request's key in the prefix cache."""
    return f"adapter-{number:016x}"


def _generate_request(run: Run) -> Any:
    sampling = SamplingParams(
        max_new_tokens=run.max_tokens,
        stop_token_ids=set(run.stop_token_ids),
        custom_params={PLAN: run.plan, REUSABLE: run.reusable},
    )
    sampling.normalize(None)
    return io_struct.TokenizedGenerateReqInput(
        rid=run.id,
        input_ids=array("q", run.token_ids),
        sampling_params=sampling,
        cache_salt=run.cache_salt,
        lora_id=_lora_id(run.adapter) if run.adapter else None,
        stream=False,
        return_logprob=False,
        logprob_start_len=-1,
        top_logprobs_num=0,
        **dict.fromkeys(("input_text", "input_embeds", "mm_inputs", "token_type_ids", "token_ids_logprob")),
    )
