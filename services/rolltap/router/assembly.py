"""Builds the parts of one model that need its tokenizer, on top of its fleet."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any

from rolltap.router.chat.families.registry import load_family
from rolltap.router.chat.replies import Chat
from rolltap.router.chat.template import read_template
from rolltap.router.config import RouterConfig
from rolltap.router.control.adapters import Adapters
from rolltap.router.control.broadcasts import Broadcasts
from rolltap.router.control.catch_up import CatchUps
from rolltap.router.control.control import Control
from rolltap.router.control.pause_watch import watching_pauses
from rolltap.router.control.pauses import Pauses
from rolltap.router.control.sleeps import Sleeps
from rolltap.router.control.weight_updates import WeightUpdates
from rolltap.router.fleet.ownership import Ownership
from rolltap.router.generation.generator import Generator
from rolltap.router.generation.metrics import RolloutMetrics
from rolltap.router.generation.record_spool import RecordSpool
from rolltap.router.generation.recorder import Recorder
from rolltap.router.model.vocabulary import Vocabulary
from rolltap.router.served import ModelFleet, ServedModel
from rolltap.serving.model.same_model import TokenizerCheck
from rolltap.serving.model.tokenizer import load_tokenizer
from rolltap.serving.monitoring.metrics import Metrics
from rolltap.serving.process.memory_budget import MemoryBudget


@dataclass(frozen=True)
class Commons:
    """What all of a router's models share."""

    metrics: Metrics
    budget: MemoryBudget
    spool: RecordSpool | None


@dataclass(frozen=True)
class ModelFiles:
    """What a model's flags name. It is read first, so that a wrong flag is reported even while the workers are down."""

    template: str | None
    tokenizer: Any


async def read_files(config: RouterConfig) -> ModelFiles:
    return ModelFiles(
        read_template(config.chat_template) if config.chat_template else None,
        await asyncio.to_thread(load_tokenizer, config.model, config.trust_remote_code) if config.model else None,
    )


@asynccontextmanager
async def serving_model(fleet: ModelFleet, files: ModelFiles, commons: Commons) -> AsyncIterator[ServedModel]:
    """Call it once the fleet's members have identified the model. Raises StartupError if it cannot be served."""
    config, shared, members, placement = fleet.config, fleet.shared, fleet.members, fleet.placement
    tokenizer = files.tokenizer or await asyncio.to_thread(load_tokenizer, members.model.path or members.model.name)
    vocabulary = await asyncio.to_thread(Vocabulary, tokenizer, members.model.vocab_size)
    family = await asyncio.to_thread(
        load_family, tokenizer, files.template, reasoning_parser=config.reasoning_parser, tool_parser=config.tool_parser
    )
    async with AsyncExitStack() as stack:
        ownership = Ownership(shared, members, config, vocabulary.digest)
        stack.push_async_callback(ownership.close)
        await ownership.take()
        await shared.finish_reset()
        catch_ups = CatchUps(members, shared)
        stack.push_async_callback(catch_ups.close)
        catch_ups.start()

        recorder = None
        if commons.spool:
            recorder = Recorder(commons.spool, placement, vocabulary, config)
            stack.push_async_callback(recorder.close)

        metrics = RolloutMetrics(stack.enter_context(commons.metrics.part(model=config.model_name or "")))
        generator = Generator(config, placement, fleet.aborts, vocabulary, recorder, metrics, commons.budget)
        pauses = Pauses(members, shared, fleet.aborts, recorder)
        weights = WeightUpdates(members, shared, recorder, TokenizerCheck(tokenizer, members.model.eos_token_ids))
        broadcasts = Broadcasts(members, weights, config.update_idle_seconds)
        stack.push_async_callback(broadcasts.close)
        model = ServedModel(
            fleet=fleet,
            info=members.model,
            vocabulary=vocabulary,
            template=family.template,
            family=family,
            chat=Chat(generator, family, config.chat_template_kwargs),
            generator=generator,
            placement=placement,
            control=Control(
                pauses, Sleeps(members, shared, pauses), weights, broadcasts, Adapters(members, shared, recorder)
            ),
        )
        await stack.enter_async_context(watching_pauses(model.control, placement))
        yield model
