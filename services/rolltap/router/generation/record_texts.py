"""The parts of a record that are for people: its text, each token's bytes, and a chat's messages."""

from collections.abc import Sequence

from rolltap._wire.channels import MIB
from rolltap._wire.chunks import ABORT, Chunk
from rolltap._wire.tensors import Array, to_tensor
from rolltap.router.model.vocabulary import Vocabulary
from rolltap.router.request import Transcript
from rolltap.v1.chat_pb2 import Message
from rolltap.v1.telemetry_pb2 import RequestRecord

# A template may leave out text, such as old reasoning, so the context's length does not bound the messages.
MAX_MESSAGE_BYTES = 16 * MIB


def add_texts(
    record: RequestRecord,
    token_ids: Array,
    chunks: Sequence[Chunk],
    vocabulary: Vocabulary,
    transcript: Transcript | None,
) -> None:
    """`token_ids` are those of the prompt and the output."""
    record.text = text = "".join([chunk.text for chunk in chunks])
    record.token_text, sizes = vocabulary.spelled(token_ids)
    record.token_text_sizes.CopyFrom(to_tensor(sizes))
    if transcript:
        last, output = chunks[-1], token_ids[record.prompt_length :]
        reply = transcript.read_reply(Chunk(last.index, {"token_ids": output}, last.finish_reason or ABORT, text=text))
        record.messages.extend([*_latest(transcript.messages), reply])


def _latest(messages: Sequence[Message]) -> Sequence[Message]:
    """The last messages that fit in MAX_MESSAGE_BYTES."""
    room = MAX_MESSAGE_BYTES
    for index in reversed(range(len(messages))):
        if (room := room - messages[index].ByteSize()) < 0:
            return messages[index + 1 :]
    return messages
