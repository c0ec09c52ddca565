"""Builds a turn's prompt from its parent's recorded tokens and the new messages."""

from dataclasses import dataclass, replace

from rolltap._wire.output_arrays import wants_pass_arrays
from rolltap._wire.stamps import span_stamp
from rolltap._wire.tensors import Array
from rolltap.router.chat.conversation import Conversation
from rolltap.router.request import Lineage, Prompt, Request
from rolltap.router.served import ServedModel
from rolltap.router.sessions import settings
from rolltap.router.sessions.attachment import Attachment, attach
from rolltap.router.sessions.edits import keeps_rows_of, rows_digest, with_fixed_windows
from rolltap.router.sessions.shared_rows import share_rows
from rolltap.router.sessions.tree import Tree, TurnNode, sequence
from rolltap.serving.options.validation import temperature_of
from rolltap.v1.generation_pb2 import Outputs
from rolltap.v1.session_store_pb2 import StoredExchange


@dataclass(frozen=True)
class TurnPrompt:
    request: Request  # asks only for the replay rows that the session lacks
    prompt: Prompt
    added_text: str  # what the prompt adds to the parent's tokens
    added_ids: Array

    def describe(self, exchange: StoredExchange) -> None:
        """Fills in the fields of `exchange` that say what was asked."""
        exchange.prompt_token_ids = self.added_ids.tobytes()
        exchange.temperature = temperature_of(self.request.sampling)
        exchange.outputs.CopyFrom(self.request.outputs)
        for readout in exchange.outputs.readouts:
            if readout.probe.bias:
                del readout.probe.bias[:]
        exchange.recorded = self.request.origin is not None
        if self.request.capture:
            exchange.capture.CopyFrom(self.request.capture)
            exchange.capture_start = self.prompt.lineage.capture_start

    def describe_edits(self, exchange: StoredExchange) -> None:
        """Notes, in each of the exchange's turns, the edits that its rows were made with."""
        length = len(self.prompt.token_ids)
        for turn in exchange.turns:
            turn.edits_digest = rows_digest(self.request, length, length + len(turn.token_ids) // 4)


async def build_prompt(
    model: ServedModel, session_id: str, request: Request, attachment: Attachment, *, own_edits: bool
) -> TurnPrompt:
    """`own_edits` says whether the request's edits are the turn's, and not the session's."""
    text, added = await _tokenize(model, attachment)
    lineage, parent = Lineage(session_id), attachment.parent
    length = (parent.end if parent else 0) + len(added)
    if request.edits and not own_edits:
        request = with_fixed_windows(request, parent, length)
    if parent:
        same_rows = keeps_rows_of(parent, request, length)
        lineage = Lineage(session_id, parent.exchange.depth + 1, parent.stored.request_id)
        if wants_pass_arrays(request.outputs):
            # The parent's last token has no row yet, because no forward pass has consumed it.
            request = settings.with_outputs(request, Outputs(routed_experts_start=parent.end - 1))
        if request.capture and (recorder := model.generator.recorder) and same_rows and _same_adapter(model, parent):
            lineage = await share_rows(lineage, parent, request.capture, length, recorder)
    prompt = model.generator.prompt(request, sequence(parent, added), "messages")
    return TurnPrompt(request, replace(prompt, lineage=lineage), text, added)


async def prompt_length(model: ServedModel, conversation: Conversation, tree: Tree | None) -> int:
    """Returns how many tokens the conversation's prompt has, as a turn of `tree` if there is one. Records nothing."""
    if tree is None:
        return len((await model.chat.tokenize(conversation))[1])
    attachment = await attach(model, tree, conversation)
    _, added = await _tokenize(model, attachment)
    return (attachment.parent.end if attachment.parent else 0) + len(added)


def _same_adapter(model: ServedModel, parent: TurnNode) -> bool:
    """Whether the session's adapter, if it has one, is still the version that made all of the parent's tokens."""
    stamps = {span_stamp(span) for span in parent.stored.weight_versions}
    return not model.adapter or stamps == {model.placement.adapters.stamp(model.adapter)}


async def _tokenize(model: ServedModel, attachment: Attachment) -> tuple[str, Array]:
    """Returns the text and token ids that the prompt adds to the parent's tokens."""
    conversation, parent = attachment.conversation, attachment.parent
    if parent is None:
        return await model.chat.tokenize(conversation)
    reply_index, last = parent.exchange.stored.message_count, int(parent.token_ids[-1])
    return await model.chat.join(conversation, reply_index, last, parent.stored.open_marker)
