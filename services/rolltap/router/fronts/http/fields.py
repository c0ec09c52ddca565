"""The body fields that all generating routes share, and their conversion to the router's options."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
import pydantic

from rolltap._wire.errors import RolltapError, converting, invalid, unsupported
from rolltap._wire.logit_bias import bias_by_token
from rolltap._wire.output_arrays import wants_mask
from rolltap._wire.readouts import ENTROPY
from rolltap._wire.tensors import Array
from rolltap.router.engines.options.fixed_fields import FIXED_FIELDS, Fixed, check_fixed
from rolltap.router.fronts.http.bodies import Json, Strict
from rolltap.router.fronts.http.token_lists import Int32, TokenList
from rolltap.router.model.vocabulary import Vocabulary
from rolltap.v1.generation_pb2 import (
    SAMPLING_MASK_MODE_SELECTED,
    SAMPLING_MASK_MODE_SUPPORT,
    SAMPLING_MASK_MODE_UNSPECIFIED,
    Outputs,
    Readout,
    Sampling,
    SamplingMaskMode,
)

Int64 = Annotated[int, pydantic.Field(ge=-(1 << 63), lt=1 << 63)]

_MASK_MODES = {
    None: SAMPLING_MASK_MODE_UNSPECIFIED,
    "selected": SAMPLING_MASK_MODE_SELECTED,
    "support": SAMPLING_MASK_MODE_SUPPORT,
}


class SamplingFields(Strict):
    """The fields that have the same name in the `Sampling` message. Undeclared fields are passed to the engine."""

    model_config = pydantic.ConfigDict(extra="allow")

    min_tokens: Int32 | None = None
    temperature: float | None = None
    top_k: Int32 | None = None
    top_p: float | None = None
    min_p: float | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[Int32] | None = None
    ignore_eos: bool | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[str, float] | None = None

    def sampling(self, *, max_tokens: int | None, seed: int | None) -> Sampling:
        values = {name: getattr(self, name) for name in SamplingFields.model_fields}
        values["stop"] = [self.stop] if isinstance(self.stop, str) else self.stop
        values["min_tokens"] = self.min_tokens or None
        with converting("logit_bias"):
            values["logit_bias"] = bias_by_token((self.logit_bias or {}).items())
            return Sampling(max_tokens=max_tokens, seed=seed, **values)


class DecodingFields(Strict):
    """The fields that decide whether special tokens and stop strings stay in a reply's text."""

    model_config = pydantic.ConfigDict(extra="allow")

    skip_special_tokens: bool = True
    no_stop_trim: bool = False  # SGLang's name for include_stop_str_in_output
    include_stop_str_in_output: bool = False
    # Accepted, but it has no effect on the tokenizer.json tokenizers that the router loads.
    spaces_between_special_tokens: bool = True

    @property
    def keeps_stop(self) -> bool:
        return self.no_stop_trim or self.include_stop_str_in_output

    def shown_tokens(self, vocabulary: Vocabulary) -> frozenset[str]:
        return frozenset(() if self.skip_special_tokens else vocabulary.special_ids)


class ReadoutFields(Strict):
    readouts: list[Any] = pydantic.Field(default_factory=list)

    def readout_messages(self) -> list[Readout]:
        if any(each != ENTROPY for each in self.readouts):
            problem = "send probes over gRPC, in a request or in the settings of a session"
            raise unsupported("readouts", f'only "{ENTROPY}" is taken over HTTP; {problem}')
        return [Readout(name=ENTROPY)] if self.readouts else []


class ReplayFields(ReadoutFields):
    """SGLang's fields for replay outputs, and rolltap's `readouts`.

    The two `_b64` flags default to true on OpenAI's routes and to false on /generate.
    """

    model_config = pydantic.ConfigDict(extra="allow")

    return_sampling_mask: bool | None = None
    sampling_logprobs_mode: Literal["selected", "support"] | None = None
    return_routed_experts: bool | None = None
    routed_experts_start_len: Int32 | None = None
    return_indexer_topk: bool | None = None
    return_flat_raw_output_top_logprobs: bool = False
    return_flat_raw_top_logprobs_b64: bool | None = None
    return_flat_raw_sampling_mask: bool = False
    return_flat_raw_sampling_mask_b64: bool | None = None

    @property
    def experts_cut(self) -> int:
        """How many expert rows to drop from the start of the reply.

        SGLang's indexer rows always start at position 0, but the router has one start for expert and indexer rows. So
        with indexer rows, the router fetches from 0 and the reply cuts the expert rows itself.
        """
        return (self.routed_experts_start_len or 0) if self.return_indexer_topk else 0

    @property
    def named_mask_mode(self) -> SamplingMaskMode:
        return _MASK_MODES[self.sampling_logprobs_mode]

    def outputs(self, top_logprobs: int | None) -> Outputs:
        mode = (self.sampling_logprobs_mode or "selected") if self.return_sampling_mask else "none"
        values: dict[str, Any] = {
            "sampling_mask": None if self.return_sampling_mask is None else f"SAMPLING_MASK_MODE_{mode.upper()}",
            "routed_experts": self.return_routed_experts,
            "indexer_topk": self.return_indexer_topk,
            "routed_experts_start": None if self.experts_cut else self.routed_experts_start_len,
        }
        return Outputs(top_logprobs=top_logprobs, readouts=self.readout_messages() or None, **values)

    def lacking(self, outputs: Outputs) -> RolltapError | None:
        """Returns an error if a field configures an output that `outputs` does not ask for, or else None."""
        mask = wants_mask(outputs)
        for name, asked, present, needed in (
            ("return_flat_raw_output_top_logprobs", True, outputs.top_logprobs, "a number of candidates above 0"),
            ("return_flat_raw_sampling_mask", True, mask, "return_sampling_mask"),
            ("sampling_logprobs_mode", self.sampling_logprobs_mode == "support", mask, "return_sampling_mask"),
            ("routed_experts_start_len", True, outputs.routed_experts, "return_routed_experts"),
        ):
            if getattr(self, name) and asked and not present:
                return invalid(name, f"it needs {needed}")
        return None


def engine_fields(fields: pydantic.BaseModel, table: Mapping[str, Fixed] = FIXED_FIELDS, path: str = "{}") -> Json:
    """Returns the undeclared fields, to pass on to the engine.

    A field in `table` is refused unless its value asks for nothing, and is never passed on.
    """
    extra = fields.model_extra or {}
    check_fixed(extra, table, path)
    return {name: value for name, value in extra.items() if name not in table}


def salt_of(cache_salt: str, extra_key: str) -> str:
    """SGLang has two fields that keep cached prefixes apart, and Miles sends `extra_key` to separate its steps."""
    return f"{cache_salt}\n{extra_key}" if cache_salt and extra_key else cache_salt or extra_key


def token_array(token_ids: TokenList) -> Array:
    return np.asarray(token_ids, np.int32)
