"""TRL's GRPOTrainer, with a router in the place of its vLLM server. See docs/guides/trl.md."""

import hashlib
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any, NamedTuple, cast

import trl
from accelerate.utils import broadcast_object_list, is_peft_model
from transformers import TrainerCallback
from trl.generation.vllm_generation import VLLMGeneration

from rolltap.client import AdapterWeights, Client, Options, Rollout, TelemetryClient
from rolltap.integrations._scores import send_scores

__all__ = ["GRPOTrainer"]

# Options of `generate` that the trainer decides, and where to set each instead.
_DECIDED = {
    **{name: f"GRPOConfig.{name}" for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed")},
    "n": "GRPOConfig.num_generations",
    "max_tokens": "GRPOConfig.max_completion_length",
    "sampling_mask": "GRPOConfig.vllm_importance_sampling_correction",
    "weight_version": "nothing: each rollout is pinned to the trainer's latest update",
}


class GRPOTrainer(trl.GRPOTrainer):  # type: ignore[misc]
    """Samples through a router, and sends the router the trainer's weights whenever they have changed.

    Args:
        client: Each trainer process has its own. The main process's needs the admin token, if the router has one.
        adapter: Sends only a PEFT model's LoRA adapter, under this name. None sends all the weights, with any adapter
            merged into them.
        options: Further keywords for `Client.generate`, such as `model`, `stop` or `capture`.
        store: Labels each rollout with its run, step and group, and sends its rewards to this telemetry service.

    The other arguments are TRL's.
    """

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        *others: Any,
        client: Client,
        adapter: str | None = None,
        options: Options | None = None,
        store: TelemetryClient | None = None,
        **keywords: Any,
    ) -> None:
        for name in ("use_vllm", "use_transformers_continuous_batching"):
            if getattr(args, name, False):
                raise ValueError(f"GRPOConfig.{name} must be False: the router does the sampling")
        super().__init__(model, reward_funcs, args, *others, **keywords)
        # TRL's path for a vLLM server has the tool loop, the importance sampling correction and their metrics.
        self.use_vllm, self.vllm_mode = True, "server"
        self.vllm_generation = _Sampler(self, client, adapter, _options(self, options or {}), labelled=bool(store))
        self._store = store
        self._last_loaded_step = -1
        self.add_callback(_Resend(self))

    def _generate(self, prompts: list[Any]) -> Any:
        self.vllm_generation.begin_batch()
        return super()._generate(prompts)

    def _calculate_rewards(self, inputs: Any, prompts: list[Any], *others: Any) -> Any:
        everyones = super()._calculate_rewards(inputs, prompts, *others)  # [all processes' episodes, functions]
        if self._store and (request_ids := self.vllm_generation.first_request_ids):
            first = self.accelerator.process_index * len(prompts)
            own = everyones[first : first + len(prompts)].cpu()
            total = (own * self.reward_weights.cpu()).nansum(1).masked_fill(own.isnan().all(1), float("nan"))
            scores = {"reward": total.tolist()}
            if len(self.reward_func_names) > 1:
                scores |= {f"reward/{name}": own[:, at].tolist() for at, name in enumerate(self.reward_func_names)}
            send_scores(self._store, request_ids, scores)
        return everyones


class _Resend(TrainerCallback):
    """TRL sends weights when the step changes. Loading a checkpoint changes them too, and so does the last step."""

    def __init__(self, trainer: GRPOTrainer) -> None:
        self._trainer = trainer

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._trainer._last_loaded_step = -1

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._trainer.vllm_generation.sync_weights()
        self._trainer._last_loaded_step = self._trainer.state.global_step


class _Samples(NamedTuple):
    """What TRL expects of its sampler. Each field has an entry for each rollout."""

    prompt_ids: list[list[int]]
    completion_ids: list[list[int]]
    logprobs: list[list[list[float]]]  # [tokens, 1]
    logprob_token_ids: None
    sampling_mask: list[list[list[int]]] | None  # [tokens, survivors]


class _Sampler(VLLMGeneration):  # type: ignore[misc]
    """Keeps TRL's code that gathers sharded weights and merges adapters, and replaces what talks to vLLM."""

    def __init__(
        self, trainer: GRPOTrainer, client: Client, adapter: str | None, options: Options, labelled: bool
    ) -> None:
        super().__init__(trainer.model, trainer.accelerator, trainer.processing_class, mode="server")
        if adapter is not None and not is_peft_model(self.model):
            raise ValueError("adapter needs a PEFT model, or peft_config")
        if adapter is not None and (self._dist.is_zero3 or self._dist.fsdp_version == 1):
            raise ValueError("adapter does not work with ZeRO-3 or FSDP1. Leave it out to send merged weights.")
        self._trainer, self._client, self._adapter, self._options = trainer, client, adapter, options
        self._update_id = ""
        self._calls: Counter[bool] = Counter()  # since the last update, by whether the model was training
        self._labelled = labelled
        self.first_request_ids: list[str] | None = None
        """Each episode's first request, in the latest batch. A tool call leads to more requests."""

    def begin_batch(self) -> None:
        self.first_request_ids = None

    def _init_vllm(self) -> None:
        pass

    def sync_weights(self) -> None:
        """Every process calls this. The main one sends, and all return or raise alike."""
        tensors = self._iter_named_params() if self._adapter is None else self._adapter_tensors()
        outcome: list[str | Exception] = [""]
        if self.accelerator.is_main_process:
            try:
                outcome[0] = self._client.update_weights(
                    tensors if self._adapter is None else AdapterWeights(self.model.active_peft_config, tensors),
                    version=f"step-{self._trainer.state.global_step}",
                    model=self._options.get("model"),
                    adapter=self._adapter,
                ).update_id
            except Exception as failure:
                outcome[0] = failure
        deque(tensors, maxlen=0)  # gathering a shard is a collective, so no process may stop early
        [result] = broadcast_object_list(outcome)
        if isinstance(result, Exception):
            raise result
        self._update_id = result
        self._calls.clear()

    def generate(
        self,
        prompts: list[list[int]],
        images: list[Any] | None,
        num_generations: int,
        profiler: AbstractContextManager[Any] | None = None,
    ) -> _Samples:
        """Samples this process's own prompts, in which TRL has repeated each for the rollouts of its group."""
        if any(images or ()):
            raise ValueError("images are not supported: the router serves text")
        n = num_generations
        if prompts != [prompt for prompt in prompts[::n] for _ in range(n)]:  # a group is split between processes
            n = 1
        options: Options = {**self._options, "n": n, "seed": self._next_seed(), "weight_version": self._update_id}
        options["model"] = self._adapter or options.get("model")
        first_turn = self.first_request_ids is None and self._trainer.rollout_func is None
        if self._labelled:
            options["labels"] = self._labels()
        with profiler or nullcontext():
            if self._labelled and first_turn and n < num_generations:
                rollouts = self._generate_parts_of_groups(prompts, num_generations, options)
            else:
                rollouts = self._client.generate(prompts[::n], **options) if prompts else []
        if first_turn:
            self.first_request_ids = [each.request_id for each in rollouts]
        if aborted := [each.request_id for each in rollouts if each.finish_reason == "abort"]:
            raise RuntimeError(f"{len(aborted)} rollouts were aborted, such as {aborted[0]}. TRL cannot continue them.")
        return _Samples(
            prompts,
            [each.token_ids.tolist() for each in rollouts],
            [(each.sampling_mask or each).logprobs[:, None].tolist() for each in rollouts],
            None,
            [_survivors(each) for each in rollouts] if "sampling_mask" in options else None,
        )

    def _labels(self) -> dict[str, Any]:
        """An evaluation is a run of its own, so that its rewards stay out of the training curves."""
        args, given = self._trainer.args, self._options.get("labels") or {}
        run = given.get("run") or args.run_name or Path(args.output_dir).resolve().name
        return {**given, "run": run if self.model.training else f"{run}/eval", "step": self._trainer.state.global_step}

    def _generate_parts_of_groups(self, prompts: list[list[int]], size: int, options: Options) -> list[Rollout]:
        """Makes a call for each group, under a label that the other processes give their parts of that group too."""
        first = self.accelerator.process_index * len(prompts)
        parts = [(group, len([*rows])) for group, rows in groupby(range(len(prompts)), lambda at: (first + at) // size)]
        batch = f"{self._update_id}-{'train' if self.model.training else 'eval'}-{self._calls[self.model.training]}"

        def generate(part: tuple[int, int]) -> list[Rollout]:
            group, count = part
            labels = {**(options["labels"] or {}), "group": f"{batch}-{group}"}
            own: Options = {**options, "n": count, "labels": labels, "seed": cast(int, options["seed"]) + group}
            return self._client.generate([prompts[max(0, group * size - first)]], **own)

        with ThreadPoolExecutor(len(parts)) as pool:
            return [each for rollouts in pool.map(generate, parts) for each in rollouts]

    def _adapter_tensors(self) -> Iterator[tuple[str, Any]]:
        from peft import get_peft_model_state_dict  # TRL does not require PEFT

        state = get_peft_model_state_dict(self.model, None, self.model.active_adapter, save_embedding_layers=False)
        for name, tensor in state.items():
            yield name, tensor.to(self.accelerator.device).full_tensor() if self._dist.is_fsdp else tensor

    def _next_seed(self) -> int:
        """Differs for each call of a run. It depends on no earlier step, so a resumed run samples as the first did."""
        trainer, training = self._trainer, self.model.training
        self._calls[training] += 1
        call = (trainer.args.seed, trainer.state.global_step, self.accelerator.process_index, training)
        return int.from_bytes(hashlib.sha256(repr((*call, self._calls[training])).encode()).digest()[:7])


def _options(trainer: GRPOTrainer, given: Options) -> Options:
    """The keywords of `generate` that hold for the whole run."""
    args = trainer.args
    options: dict[str, Any] = {**(args.generation_kwargs or {}), **given}
    for name, instead in _DECIDED.items():
        if name in options:
            raise ValueError(f"the trainer sets the option {name}. In its place, set {instead}.")
    options |= {name: getattr(args, name) for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")}
    options["max_tokens"] = args.max_completion_length
    options["stop_token_ids"] = [*trainer.eos_token_ids, *(options.get("stop_token_ids") or ())]
    if (regex := args.vllm_structured_outputs_regex) is not None:
        options["regex"] = regex
    if args.vllm_importance_sampling_correction:
        # The trainer must compute its logprobs over the same tokens as the sampler, or the correction is biased.
        otherwise = "or vllm_importance_sampling_correction=False"
        if args.repetition_penalty != 1:
            raise ValueError(f"TRL's logprobs have no penalty, so set repetition_penalty=1.0, {otherwise}")
        if args.top_k > 0:
            options["sampling_mask"] = "selected"
        elif args.top_p < 1 or args.min_p or regex is not None:
            raise ValueError(f"top_p, min_p and vllm_structured_outputs_regex need top_k from 1 to 4096, {otherwise}")
    return cast(Options, options)


def _survivors(rollout: Rollout) -> list[list[int]]:
    assert rollout.sampling_mask
    ids = rollout.sampling_mask.ids.tolist()
    return [ids[start:end] for start, end in pairwise(rollout.sampling_mask.offsets.tolist())]
