import { create } from "@bufbuild/protobuf";

import type { ReadResponse } from "./gen/rolltap/v1/telemetry_pb.js";
import { type Tensor, TensorSchema } from "./gen/rolltap/v1/tensor_pb.js";
import { checkTensor, describe } from "./tensor.js";

/**
 * Joins the pieces of a rollout's or a sample's tensor along the first axis.
 * It skips undefined pieces, and returns undefined if there are no others.
 */
export function concat(pieces: Iterable<Tensor | undefined>): Tensor | undefined {
  const present = [...pieces].filter((piece) => piece !== undefined);
  const [first] = present;
  if (!first) {
    return undefined;
  }
  const rowShape = first.shape.slice(1);
  let rows = 0n;
  for (const piece of present) {
    checkTensor(piece);
    const [length, ...rest] = piece.shape;
    if (length === undefined) {
      throw new RangeError("a piece has no axis to join along");
    }
    if (piece.dtype !== first.dtype || rest.join() !== rowShape.join()) {
      throw new RangeError(`${describe(piece)} cannot follow ${describe(first)}`);
    }
    rows += length;
  }
  return create(TensorSchema, { dtype: first.dtype, shape: [rows, ...rowShape], data: joinData(present) });
}

/** Joins the `readouts` of a rollout's chunks, or of a sample's pieces: each name's tensors, as `concat` does. */
export function concatMaps(pieces: Iterable<Record<string, Tensor> | undefined>): Map<string, Tensor> {
  const byName = new Map<string, Tensor[]>();
  for (const piece of pieces) {
    for (const [name, tensor] of Object.entries(piece ?? {})) {
      const tensors = byName.get(name) ?? [];
      tensors.push(tensor);
      byName.set(name, tensors);
    }
  }
  return new Map([...byName].map(([name, tensors]) => [name, concat(tensors) as Tensor]));
}

/** Receives the replies of TelemetryService.Read, and returns their tensor. */
export async function collect(replies: AsyncIterable<ReadResponse>): Promise<Tensor> {
  const received = [];
  for await (const reply of replies) {
    received.push(reply);
  }
  const [first] = received;
  if (!first) {
    throw new RangeError("the read had no reply");
  }
  const tensor = create(TensorSchema, { dtype: first.dtype, shape: first.shape, data: joinData(received) });
  checkTensor(tensor);
  return tensor;
}

function joinData(pieces: { data: Uint8Array }[]): Uint8Array {
  const whole = new Uint8Array(pieces.reduce((size, { data }) => size + data.length, 0));
  let at = 0;
  for (const { data } of pieces) {
    whole.set(data, at);
    at += data.length;
  }
  return whole;
}
