"""LoRA adapters on a stock server.

Each version is loaded under a name of its own, which holds the adapter's name and stamp. So the server's list of models
says what it has, a failed load leaves the old version serving, and no two versions share a cached prefix.
"""

import asyncio
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

from safetensors import safe_open

from rolltap._wire.errors import RolltapError, invalid, unsupported
from rolltap._wire.stamps import read_stamp
from rolltap.router.engines.http.folders import check_readable, check_values, served_tensors
from rolltap.router.engines.http.fresh_read import FreshRead
from rolltap.router.engines.http.refusals import needs_backend
from rolltap.router.engines.http.transport import Transport
from rolltap.serving.model import lora
from rolltap.serving.model.checkpoints import FOLDER_FIELD, reading
from rolltap.v1.fleet_pb2 import WeightsSource

_MARK = "rolltap"


@dataclass(frozen=True)
class LoraRules:
    """What one server can do with adapters."""

    route_prefix: str
    max_rank: int  # 0 if it is unknown
    scales_by_root: bool = False  # whether it knows rsLoRA
    rereads_folders: bool = False  # whether it reads an adapter's folder again after dropping it from memory
    fused: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by layer, the siblings that it cannot go without


class Loaded(NamedTuple):
    """One version of an adapter on the server."""

    adapter: str
    stamp: str
    folder: str

    @property
    def name(self) -> str:
        return f"{_MARK}/{quote(self.adapter, safe='')}/{quote(self.stamp, safe='')}"


class StockAdapters:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self.versions: FreshRead[list[Loaded]] = FreshRead(self._list, [])  # oldest first

    async def latest(self) -> dict[str, Loaded]:
        """Each adapter's latest version, which may have come from another replica a moment ago."""
        return {each.adapter: each for each in await self.versions.read()}

    async def check(
        self, source: WeightsSource, kind: str, rules: LoraRules, room: int, checkpoints: Sequence[str]
    ) -> None:
        """Refuses an adapter that the server would refuse, or would serve with wrong values."""
        url = self._transport.url
        if not room:
            raise unsupported(lora.NAME_FIELD, f"{url} has no room for adapters: start it with --enable-lora")
        loaded = await self.latest()
        if source.adapter not in loaded and len(loaded) >= room:
            limit = "--max-cpu-loras" if rules.rereads_folders else "--max-host-loras"
            raise invalid(lora.NAME_FIELD, f"{url} holds {room} adapters already ({limit}): remove one")
        old = loaded.get(source.adapter)
        if rules.rereads_folders and old and old.folder == source.folder and len(loaded) >= room:
            problem = f"{url} would read the folder again for the old version's rollouts"
            raise invalid(FOLDER_FIELD, f"{problem}: save each version to a new folder, or raise --max-cpu-loras")
        await asyncio.to_thread(_check_folder, source.folder, kind, rules, checkpoints)

    async def load(self, source: WeightsSource, rules: LoraRules) -> None:
        name = Loaded(source.adapter, source.version, source.folder).name
        try:
            await self._post(rules, "load", lora_name=name, lora_path=source.folder)
        except RolltapError as failure:
            if failure.metadata.get("status") == "404" and rules.rereads_folders:
                advice = "it must see the folder, and be started with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
                raise self._transport.unfit(f"cannot load the adapter: {advice} ({failure})") from None
            raise

    async def unload(self, version: Loaded, rules: LoraRules) -> None:
        """SGLang answers only once the version's requests have ended."""
        try:
            await self._post(rules, "unload", lora_name=version.name)
        except RolltapError:
            if version in await self.versions.read():  # or else another replica was first
                raise

    async def _post(self, rules: LoraRules, action: str, **body: str) -> None:
        await self._transport.post(f"{rules.route_prefix}/{action}_lora_adapter", body)

    async def _list(self) -> list[Loaded]:
        with self._transport.reading("models"):
            cards = [
                (card["id"].split("/"), card["root"]) for card in (await self._transport.get("/v1/models"))["data"]
            ]
        own = [Loaded(unquote(name[1]), unquote(name[2]), root) for name, root in cards if _is_own(name)]
        return sorted(own, key=lambda each: read_stamp(each.stamp).update_order)


def _is_own(name: Sequence[str]) -> bool:
    return len(name) == 3 and name[0] == _MARK and bool(read_stamp(unquote(name[2])).update_id)


def _check_folder(folder: str, kind: str, rules: LoraRules, checkpoints: Sequence[str]) -> None:
    check_readable(folder, kind)
    with reading(folder):
        settings = lora.read_folder_settings(folder)
        with safe_open(Path(folder, lora.WEIGHTS_FILE), "numpy") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    served = served_tensors(kind, checkpoints).values()
    layers = {
        each.name.removesuffix(".weight"): each.shape
        for each in served
        if len(each.shape) == 2 and each.name.endswith("_proj.weight") and ".experts." not in each.name
    }
    for name, shape in shapes.items():
        if not name.startswith(lora.PREFIX):
            raise invalid(FOLDER_FIELD, f"{name!r} must start with {lora.PREFIX!r}, as in the files that PEFT saves")
        lora.check_shape(name, shape, settings, layers, FOLDER_FIELD)
    halves = {lora.split_name(name, FOLDER_FIELD): None for name in shapes}
    lora.check_pairs(halves, FOLDER_FIELD)
    _check_settings(settings, {module for module, _ in halves}, kind, rules)
    check_values(folder, quantized=False)


def _check_settings(settings: lora.LoraSettings, modules: Collection[str], kind: str, rules: LoraRules) -> None:
    ignored = {
        "rank_pattern": settings.rank_pattern,
        "alpha_pattern": settings.alpha_pattern,
        "use_rslora": settings.rslora and not rules.scales_by_root,
    }
    for name in filter(ignored.get, ignored):
        raise needs_backend(kind, FOLDER_FIELD, f"the adapter sets {name}, which the stock server would ignore")
    if 0 < rules.max_rank < settings.r:
        raise unsupported(FOLDER_FIELD, f"the adapter has rank {settings.r}, over {rules.max_rank} (--max-lora-rank)")
    for module in sorted(modules):
        block, _, layer = module.rpartition(".")
        for sibling in rules.fused.get(layer, ()):
            if f"{block}.{sibling}" not in modules:
                raise needs_backend(kind, FOLDER_FIELD, f"the stock server cannot adapt {module} without {sibling}")
