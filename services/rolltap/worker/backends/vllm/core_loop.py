"""Steps vLLM's core. It takes the place of vLLM's front end, which would tokenize and send back every token."""

import queue
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from vllm.logger import configure_logging_if_needed
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreRequest, FinishReason
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor import Executor

from rolltap.worker.backends.engine.interface import Run
from rolltap.worker.backends.engine.process.messages import (
    CacheUsage,
    ClearCache,
    LoadAdapter,
    LoadWeights,
    Outcome,
    Ready,
    RunFailed,
    SetResident,
    Stop,
    UnloadAdapter,
)
from rolltap.worker.backends.shared.residency import Resident
from rolltap.worker.backends.vllm.names import PLAN

_USAGE_SECONDS = 0.25
_NO_SLEEP_MODE = "start the worker with --backend-option enable_sleep_mode=true"


class CoreLoop:
    def __init__(self, vllm_config: Any, worker: Connection) -> None:
        configure_logging_if_needed(vllm_config.logging_config)
        self._worker = worker
        self._commands: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._outputs: dict[str, tuple[Run, list[int]]] = {}
        self._adapters: dict[int, Any] = {}
        self._usage_due = 0.0
        self._core = EngineCore(
            vllm_config,
            Executor.get_class(vllm_config),
            collect_stats=False,
            executor_fail_callback=lambda: self._commands.put(RuntimeError("one of its ranks has ended")),
        )

    def serve(self) -> NoReturn:
        model = self._core.vllm_config.model_config
        refusal = None if model.enable_sleep_mode or current_platform.is_cpu() else _NO_SLEEP_MODE
        self._worker.send(Ready(model.max_model_len, str(model.dtype).removeprefix("torch."), sleep_refusal=refusal))
        threading.Thread(target=self._read_all, name="rolltap-commands", daemon=True).start()
        while True:
            while not (self._has_work() and self._commands.empty()):
                self._obey(self._commands.get())
            self._step()

    def _read_all(self) -> None:
        """Reads on its own thread, so that the worker never waits for a pass that in turn waits for the worker."""
        with suppress(EOFError, ConnectionError):
            while True:
                self._commands.put(self._worker.recv())

    def _has_work(self) -> bool:
        return bool(self._core.scheduler.has_requests() or self._core.batch_queue)

    def _obey(self, command: object) -> None:
        match command:
            case list(runs):
                for run in runs:
                    self._add(run)
            case Stop(run_ids):
                self._core.abort_requests([each for each in run_ids if self._outputs.pop(each, None)])
            case ClearCache():
                while self._has_work():
                    self._step()
                self._worker.send(Outcome(self._core.reset_prefix_cache()))
            case LoadWeights(folder):
                self._worker.send(self._load_weights(folder))
            case SetResident(resident):
                self._worker.send(self._move_memory(resident))
            case LoadAdapter(number, folder):
                self._worker.send(self._load_adapter(number, folder))
            case UnloadAdapter(number):
                self._core.remove_lora(self._adapters.pop(number).lora_int_id)
                self._worker.send(Outcome(True))
            case Exception():
                raise command

    def _add(self, run: Run) -> None:
        # vLLM stops at the end of text only if its front end has put that token here.
        sampling = SamplingParams(
            max_tokens=run.max_tokens, stop_token_ids=[*run.stop_token_ids], extra_args={PLAN: run.plan}
        )
        unused = dict.fromkeys(("mm_features", "pooling_params", "data_parallel_rank"))
        request, _ = self._core.preprocess_add_request(
            EngineCoreRequest(
                run.id,
                run.token_ids,
                sampling_params=sampling,
                arrival_time=time.time(),
                cache_salt=run.cache_salt,
                lora_request=self._adapters[run.adapter] if run.adapter else None,
                **unused,
            )
        )
        request.prefix_cache_hit_limit = run.reusable
        self._outputs[run.id] = (run, [])
        self._core.add_request(request)

    def _step(self) -> None:
        replies, executed = self._core.step_fn()
        self._core.post_step(executed)
        for reply in replies[0].outputs if replies else ():
            if known := self._outputs.get(reply.request_id):
                known[1].extend(reply.new_token_ids)
                if reply.finish_reason is not None:
                    self._end(*self._outputs.pop(reply.request_id), reply.finish_reason)
        if (now := time.monotonic()) > self._usage_due or not self._has_work():
            self._usage_due = now + _USAGE_SECONDS
            self._worker.send(CacheUsage(self._core.scheduler.get_kv_cache_usage()))

    def _end(self, run: Run, output: list[int], reason: FinishReason) -> None:
        if not run.is_complete(output):
            self._worker.send(RunFailed(run.id, f"vLLM ended it after {len(output)} tokens ({reason})"))

    def _load_weights(self, folder: Path) -> Outcome:
        # While vLLM is paused with an empty cache, the load may borrow the cache's memory.
        self._core.pause_scheduler(mode="abort", clear_cache=True)
        try:
            self._core.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})
        except Exception as failure:
            return Outcome(False, f"vLLM raised {type(failure).__name__}: {failure}")
        finally:
            if not self._core.model_executor.is_sleeping:
                self._core.resume_scheduler()
        return Outcome(True)

    def _move_memory(self, resident: Resident) -> Outcome:
        try:
            if resident == Resident.NOTHING:
                # After a wake that failed halfway, vLLM counts itself as asleep, and would keep what it had taken.
                self._core.model_executor.sleeping_tags.discard("weights")
                self._core.sleep(level=1)
            else:
                self._core.wake_up(["weights"] if resident == Resident.WEIGHTS else None)
        except Exception as failure:
            return Outcome(False, f"vLLM raised {type(failure).__name__}: {failure}")
        return Outcome(True)

    def _load_adapter(self, number: int, folder: Path) -> Outcome:
        adapter = LoRARequest(folder.name, number, str(folder))  # its name is part of each cached block's key
        try:
            self._core.add_lora(adapter)
            unused = self._core.collective_rpc("unused_adapter_layers", args=(number,))[0]
            problem = unused and f"vLLM has no LoRA layer for {unused[0]}"
        except Exception as failure:
            problem = f"vLLM raised {type(failure).__name__}: {failure}"
        if problem:
            self._core.remove_lora(number)
            return Outcome(False, problem)
        self._adapters[number] = adapter
        return Outcome(True)
