"""Hand-written protobuf encoding and decoding, for the messages that carry arrays.

The generated classes copy a bytes field at each level of nesting. This code writes the same wire format around arrays
that it copies only once, and reads arrays as views of the received message. Protobuf still handles the small fields.

A field that holds a message, a string or bytes has an *opening* before its content (`fields.py`). Both numbers in the
opening are varints: 7 bits in each byte, lowest first, with the top bit set on every byte but the last.

    | 8 * field number + 2 | size | `size` bytes of content |
    |<--------- opening --------->|

Below, `name[ ... ]` is a field's opening followed by its content, and `<...>` is the bytes of one array, little-endian
and row-major.

Worker to router: a ServeResponse (`worker_steps.py`). The arrays come first, so that protobuf parses only the rest.
`packed.py` finds each array in the payload from the shapes.

    payload[ <token_ids><logprobs>  <token_ids><logprobs> ... ]  chunks[ keys, array names, shapes ] ...  failures ...
             |<--- rollout 1 --->|  |<--- rollout 2 --->|

Router to caller: a GenerateResponse, which `replies.py` writes and `reply_reader.py` reads. A chat reply wraps each
RolloutChunk in a ChatChunk.

    chunks[ index, finish_reason, ...  text  token_ids[ dtype shape data[ <token_ids> ] ]  logprobs[ ... ] ]  chunks ...

Producer to telemetry service: a WriteRequest (`writes.py`).

    batches[ model segments  tensors[ hook layer checksum  tensor[ dtype shape data[ <rows> <rows> ... ] ] ] ]

Trainer to router to worker: a piece of a tensor in a weight update (`weight_data.py`).

    part[ data[ <bytes of the tensor> ] ]
"""
