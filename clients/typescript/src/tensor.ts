// Tensor messages to and from flat, row-major arrays. Bytes go through a DataView, as protobuf does not align them.

import { create } from "@bufbuild/protobuf";

import { DataType, type Tensor, TensorSchema } from "./gen/rolltap/v1/tensor_pb.js";
import { bfloat16, float16 } from "./half.js";

const { FLOAT16, BFLOAT16, FLOAT32, FLOAT64, INT32, INT64 } = DataType;
const MAX_ELEMENTS = 1n << 48n;

type Value = number | bigint;

interface Codec {
  size: number;
  get(view: DataView, at: number): Value;
  set(view: DataView, at: number, value: Value): void;
}

const CODECS: Partial<Record<DataType, Codec>> = {
  [FLOAT16]: {
    size: 2,
    get: (view, at) => float16.widen(view.getUint16(at, true)),
    set: (view, at, value) => view.setUint16(at, float16.narrow(Number(value)), true),
  },
  [BFLOAT16]: {
    size: 2,
    get: (view, at) => bfloat16.widen(view.getUint16(at, true)),
    set: (view, at, value) => view.setUint16(at, bfloat16.narrow(Number(value)), true),
  },
  [FLOAT32]: {
    size: 4,
    get: (view, at) => view.getFloat32(at, true),
    set: (view, at, value) => view.setFloat32(at, Number(value), true),
  },
  [FLOAT64]: {
    size: 8,
    get: (view, at) => view.getFloat64(at, true),
    set: (view, at, value) => view.setFloat64(at, Number(value), true),
  },
  [INT32]: {
    size: 4,
    get: (view, at) => view.getInt32(at, true),
    set: (view, at, value) => view.setInt32(at, Number(integer(value, 32)), true),
  },
  [INT64]: {
    size: 8,
    get: (view, at) => view.getBigInt64(at, true),
    set: (view, at, value) => view.setBigInt64(at, integer(value, 64), true),
  },
};

/** Throws unless the tensor has a known dtype, and exactly the bytes that its shape takes. */
export function checkTensor(tensor: Tensor | undefined): asserts tensor is Tensor {
  if (!tensor) {
    throw new TypeError("the tensor is unset");
  }
  const size = codec(tensor.dtype).size * elementCount(tensor.shape);
  if (tensor.data.length !== size) {
    throw new RangeError(`the tensor has ${tensor.data.length} bytes, but ${describe(tensor)} takes ${size}`);
  }
}

/** The values of a float16, bfloat16 or float32 tensor. */
export function toFloat32(tensor: Tensor | undefined): Float32Array {
  return decode(tensor, [FLOAT16, BFLOAT16, FLOAT32], Float32Array, Number);
}

/** The values of any floating-point tensor. */
export function toFloat64(tensor: Tensor | undefined): Float64Array {
  return decode(tensor, [FLOAT16, BFLOAT16, FLOAT32, FLOAT64], Float64Array, Number);
}

/** The values of an int32 tensor. */
export function toInt32(tensor: Tensor | undefined): Int32Array {
  return decode(tensor, [INT32], Int32Array, Number);
}

/** The values of an int32 or int64 tensor. */
export function toInt64(tensor: Tensor | undefined): BigInt64Array {
  return decode(tensor, [INT32, INT64], BigInt64Array, BigInt);
}

/** Makes a tensor. Floats round to the nearest value of `dtype`, and ties to even. Integers must fit. */
export function fromValues(dtype: DataType, shape: readonly Value[], values: ArrayLike<Value>): Tensor {
  const { size, set } = codec(dtype);
  const axes = shape.map((axis) => integer(axis, 64));
  const count = elementCount(axes);
  if (values.length !== count) {
    throw new RangeError(`shape [${axes}] takes ${count} values, not ${values.length}`);
  }
  const view = new DataView(new ArrayBuffer(count * size));
  for (let i = 0; i < count; i++) {
    const value = values[i];
    if (typeof value !== "number" && typeof value !== "bigint") {
      throw new TypeError(`value ${i} is not a number`);
    }
    set(view, i * size, value);
  }
  return create(TensorSchema, { dtype, shape: axes, data: new Uint8Array(view.buffer) });
}

export function describe({ dtype, shape }: Pick<Tensor, "dtype" | "shape">): string {
  return `${DataType[dtype]} [${shape}]`;
}

function decode<V, A extends Record<number, V>>(
  tensor: Tensor | undefined,
  dtypes: DataType[],
  Output: new (length: number) => A,
  convert: (value: Value) => V,
): A {
  checkTensor(tensor);
  if (!dtypes.includes(tensor.dtype)) {
    throw new TypeError(`${DataType[tensor.dtype]} cannot be read as ${Output.name}`);
  }
  const { size, get } = codec(tensor.dtype);
  const view = new DataView(tensor.data.buffer, tensor.data.byteOffset, tensor.data.length);
  const count = tensor.data.length / size;
  const values = new Output(count);
  for (let i = 0; i < count; i++) {
    (values as Record<number, V>)[i] = convert(get(view, i * size));
  }
  return values;
}

function codec(dtype: DataType): Codec {
  const found = CODECS[dtype];
  if (!found) {
    throw new TypeError(`unknown dtype ${dtype}`);
  }
  return found;
}

function elementCount(shape: readonly bigint[]): number {
  // An axis of 0 must not excuse an absurd one.
  const count = shape.reduce((product, axis) => product * (axis || 1n), 1n);
  if (count >= MAX_ELEMENTS || shape.some((axis) => axis < 0n)) {
    throw new RangeError(`shape [${shape}] has a negative or impossible size`);
  }
  return shape.includes(0n) ? 0 : Number(count);
}

function integer(value: Value, bits: number): bigint {
  const exact = typeof value === "bigint" || Number.isSafeInteger(value);
  if (!exact || BigInt.asIntN(bits, BigInt(value)) !== BigInt(value)) {
    throw new RangeError(`${value} is not an exact ${bits}-bit integer`);
  }
  return BigInt(value);
}
