"""What a submission asks to capture, in the form that the recorder needs."""

from dataclasses import dataclass

from google.protobuf.timestamp_pb2 import Timestamp

from rolltap._wire import hooks
from rolltap._wire.channels import MIB
from rolltap._wire.hooks import Site
from rolltap.v1.telemetry_pb2 import Origin
from rolltap.v1.worker_pb2 import Capabilities, Submission
from rolltap.worker.config import WorkerConfig


@dataclass(frozen=True, slots=True)
class CaptureOptions:
    sites: tuple[Site, ...]
    prompt_request_id: str  # the prompt's rows are stored once, under this id
    request_time: Timestamp
    attempt: int
    dtype: int  # as in Capture
    window: range  # the positions to capture
    start: int  # earlier positions are stored already
    recomputed_end: int  # rows before this position are marked as recomputed
    origin: Origin | None
    adapter: str


def capture_options(submission: Submission, prompt_length: int, capabilities: Capabilities) -> CaptureOptions | None:
    """Reads a submission that has been checked. Returns None if it captures nothing."""
    if not submission.HasField("capture"):
        return None
    capture, began = submission.capture, submission.request_time
    # The time and the origin are copied, because a field of a message keeps the whole message in memory.
    return CaptureOptions(
        sites=hooks.sites(capture, hooks.available(capabilities.hooks)),
        prompt_request_id=submission.rollouts[0].request_id,
        request_time=Timestamp(seconds=began.seconds, nanos=began.nanos),
        attempt=submission.attempt,
        dtype=capture.dtype,
        window=hooks.window(capture, prompt_length - submission.resumed_tokens),
        start=submission.capture_start,
        recomputed_end=submission.recomputed_end,
        origin=Origin.FromString(submission.origin.SerializeToString()) if submission.HasField("origin") else None,
        adapter=submission.adapter,
    )


def capture_bytes(config: WorkerConfig) -> int:
    """Half of --capture-buffer-mb. The recorder gathers rows in one half, and the sender queues them in the other."""
    return int(config.capture_buffer_mb * MIB / 2)
