"""The served model: everything that the router holds for one model, and the look-up of a model by name."""

from dataclasses import dataclass

from rolltap._wire.errors import error
from rolltap.router.chat.families.base import ChatFamily
from rolltap.router.chat.replies import Chat
from rolltap.router.chat.template import ChatTemplate
from rolltap.router.control.control import Control
from rolltap.router.fleet.placement import Placement
from rolltap.router.generation.generator import Generator
from rolltap.router.model.vocabulary import Vocabulary
from rolltap.v1.worker_pb2 import ModelInfo


@dataclass(frozen=True, kw_only=True)
class ServedModel:
    info: ModelInfo  # the fleet updates this message in place as workers join
    vocabulary: Vocabulary
    template: ChatTemplate
    family: ChatFamily
    chat: Chat
    generator: Generator
    placement: Placement
    control: Control


class ServedModels:
    """The router's models. A front resolves a name once for each call, and passes the `ServedModel` down."""

    def __init__(self, model: ServedModel) -> None:
        self._model = model

    def resolve(self, name: str = "", *, exact: bool = False) -> ServedModel:
        """Returns the model that serves `name`. An empty name means the default model.

        A router with one model takes any name, because agents often send a fixed name that they cannot change. With
        `exact`, which is for callers that choose the name, an unknown name is always refused.
        """
        if exact and name not in ("", self._model.info.name):
            problem = f"the router has no model {name[:128]!r}; it has {self._model.info.name!r}"
            raise error("NOT_FOUND", problem, field="model")
        return self._model
