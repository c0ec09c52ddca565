"""What vLLM's and SGLang's routes for weight updates share."""

from collections.abc import Sequence
from typing import Annotated, NoReturn

import numpy as np
from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import ConfigDict, Field

from rolltap._wire.errors import invalid, unsupported
from rolltap._wire.tensors import DATA_TYPES, to_tensor
from rolltap.router.control.weight_updates import check_version
from rolltap.router.fronts.http.bodies import Strict, read_body
from rolltap.v1.fleet_pb2 import WeightCheck, WeightsSource, WeightsTensor

Rank = Annotated[int, Field(ge=1, lt=1 << 31)]
Port = Annotated[int, Field(ge=1, lt=1 << 16, strict=False)]  # AReaL sends it as text
Shape = list[Annotated[int, Field(ge=0, lt=1 << 48)]]

_DATA_TYPES = {dtype.name: code for dtype, code in DATA_TYPES.items()}


class _AnyBody(Strict):
    model_config = ConfigDict(extra="ignore")


class CheckBody(Strict):
    token_ids: list[Annotated[int, Field(ge=0, lt=1 << 31)]]
    logprobs: list[float]
    tolerance: float | None = None


class VersionFields(Strict):
    weight_version: str | None = None
    check: CheckBody | None = None  # rolltap's own field

    def source(self, folder: str = "") -> WeightsSource:
        if self.weight_version is not None:
            check_version(self.weight_version)
        source = WeightsSource(version=self.weight_version, folder=folder)
        if check := self.check:
            ids, logprobs = np.array(check.token_ids, np.int32), np.array(check.logprobs, np.float32)
            source.check.CopyFrom(
                WeightCheck(token_ids=to_tensor(ids), logprobs=to_tensor(logprobs), tolerance=check.tolerance)
            )
        return source


def tensor_headers(
    names: Sequence[str], dtypes: Sequence[str], shapes: Sequence[Shape], dtypes_field: str
) -> list[WeightsTensor]:
    if not len(names) == len(dtypes) == len(shapes):
        raise invalid(dtypes_field, f"there are {len(names)} names, {len(dtypes)} dtypes and {len(shapes)} shapes")
    headers = []
    for name, dtype, shape in zip(names, dtypes, shapes, strict=True):
        if not (code := _DATA_TYPES.get(dtype.removeprefix("torch."))):
            problem = f"{name[:200]!r} is {dtype[:32]}, and a broadcast carries {', '.join(_DATA_TYPES)}"
            raise unsupported(dtypes_field, f"{problem}. Update a quantized model from a folder")
        headers.append(WeightsTensor(name=name, dtype=code, shape=shape))
    return headers


def refusing(problem: str) -> Handler:
    """The handler of an engine's route that the router does not serve."""

    async def refuse(http: web.Request) -> NoReturn:
        await read_body(http, _AnyBody)
        raise unsupported(f"/{http.path.rpartition('/')[2]}", problem)

    return refuse
