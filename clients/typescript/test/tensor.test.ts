import assert from "node:assert/strict";
import { test } from "node:test";

import { create, type MessageInitShape } from "@bufbuild/protobuf";

import { ReadResponseSchema } from "../src/gen/rolltap/v1/telemetry_pb.js";
import { TensorSchema } from "../src/gen/rolltap/v1/tensor_pb.js";
import { bfloat16, float16 } from "../src/half.js";
import {
  collect,
  concat,
  concatMaps,
  DataType,
  fromValues,
  toFloat32,
  toFloat64,
  toInt32,
  toInt64,
} from "../src/index.js";

const { FLOAT16, BFLOAT16, FLOAT32, FLOAT64, INT32, INT64 } = DataType;
const raw = (dtype: DataType, shape: bigint[], bytes: number[] = []) =>
  create(TensorSchema, { dtype, shape, data: Uint8Array.of(9, ...bytes, 9).subarray(1, -1) });

async function* replies(...fields: MessageInitShape<typeof ReadResponseSchema>[]) {
  yield* fields.map((reply) => create(ReadResponseSchema, reply));
}

test("floats at an odd address", () => {
  const values = [1.5, -Infinity];
  const layouts: [DataType, number[]][] = [
    [FLOAT16, [0, 0x3e, 0, 0xfc]],
    [BFLOAT16, [0xc0, 0x3f, 0x80, 0xff]],
    [FLOAT32, [0, 0, 0xc0, 0x3f, 0, 0, 0x80, 0xff]],
    [FLOAT64, [0, 0, 0, 0, 0, 0, 0xf8, 0x3f, 0, 0, 0, 0, 0, 0, 0xf0, 0xff]],
  ];
  for (const [dtype, bytes] of layouts) {
    assert.deepEqual([...fromValues(dtype, [2], values).data], bytes);
    assert.deepEqual(toFloat64(raw(dtype, [2n], bytes)), Float64Array.from(values));
    if (dtype !== FLOAT64) {
      assert.deepEqual(toFloat32(raw(dtype, [2n], bytes)), Float32Array.from(values));
    }
  }
});

test("integers", () => {
  const bytes = [0xfe, 0xff, 0xff, 0xff, 2, 1, 0, 0];
  assert.deepEqual([...fromValues(INT32, [2], [-2, 258]).data], bytes);
  assert.deepEqual([...toInt32(raw(INT32, [2n], bytes))], [-2, 258]);
  assert.deepEqual([...toInt64(raw(INT32, [2n], bytes))], [-2n, 258n]);
  const extremes = [-(2n ** 63n), 2n ** 63n - 1n];
  assert.deepEqual([...toInt64(fromValues(INT64, [2], extremes))], extremes);
  assert.deepEqual([...toInt32(fromValues(INT32, [], [7]))], [7]);
  assert.deepEqual([...toInt32(fromValues(INT32, [0, 3], []))], []);
});

test("every half rounds to the nearest, and ties to even", () => {
  for (const half of [float16, bfloat16]) {
    for (let bits = 0; bits + 1 < half.infinity; bits++) {
      const value = half.widen(bits);
      const tie = (value + half.widen(bits + 1)) / 2;
      const inputs = [value, -value, tie * (1 - Number.EPSILON), tie, tie * (1 + Number.EPSILON)];
      const rounded = inputs.map((input) => half.narrow(input));
      assert.deepEqual(rounded, [bits, bits | 0x8000, bits, bits + (bits & 1), bits + 1]);
    }
    assert.equal(half.narrow(Number.MAX_VALUE), half.infinity);
    assert.equal(half.widen(half.narrow(NaN)), NaN);
  }
  assert.deepEqual([float16.narrow(65519), float16.narrow(65520)], [0x7bff, 0x7c00]);
});

test("concat", () => {
  const rows = (...values: number[]) => fromValues(INT32, [values.length / 2, 2], values);
  assert.deepEqual(concat([undefined, rows(1, 2), rows(), undefined, rows(3, 4, 5, 6)]), rows(1, 2, 3, 4, 5, 6));
  assert.equal(concat([undefined]), undefined);
});

test("concatMaps", () => {
  const row = (...values: number[]) => fromValues(FLOAT32, [values.length], values);
  const whole = concatMaps([undefined, { a: row(1), b: row(2) }, {}, { a: row(3, 4) }]);
  assert.deepEqual(Object.fromEntries(whole), { a: row(1, 3, 4), b: row(2) });
});

test("collect", async () => {
  const first = { dtype: INT32, shape: [2n], data: Uint8Array.of(1, 0, 0) };
  assert.deepEqual([...toInt32(await collect(replies(first, { data: Uint8Array.of(0, 2, 0, 0, 0) })))], [1, 2]);
  await assert.rejects(collect(replies(first)), /has 3 bytes, but INT32 \[2\] takes 8/);
  await assert.rejects(collect(replies()), /no reply/);
});

test("refusals", () => {
  const pair = fromValues(INT32, [1, 2], [1, 2]);
  const wide = fromValues(FLOAT64, [1, 2], [1, 2]);
  assert.throws(() => toInt32(undefined), /unset/);
  assert.throws(() => toInt32(raw(INT32, [1n], [1, 2, 3])), /has 3 bytes/);
  assert.throws(() => toInt32(raw(99 as DataType, [])), /unknown dtype 99/);
  assert.throws(() => toInt32(raw(INT32, [-1n, 0n])), /negative or impossible/);
  assert.throws(() => toInt32(raw(INT32, [0n, 1n << 60n])), /negative or impossible/);
  assert.throws(() => toFloat32(wide), /FLOAT64 cannot be read as Float32Array/);
  assert.throws(() => toFloat64(pair), /INT32 cannot be read/);
  assert.throws(() => fromValues(FLOAT16, [3], [1]), /takes 3 values, not 1/);
  assert.throws(() => fromValues(FLOAT16, [1], new Array(1)), /value 0 is not a number/);
  assert.throws(() => fromValues(INT32, [1], [2 ** 31]), /not an exact 32-bit integer/);
  assert.throws(() => fromValues(INT32, [1], [0.5]), /not an exact 32-bit integer/);
  assert.throws(() => fromValues(INT64, [1], [2 ** 60]), /not an exact 64-bit integer/);
  assert.throws(() => concat([pair, raw(INT32, [1n, 2n])]), /has 0 bytes/);
  assert.throws(() => concat([fromValues(INT32, [], [1])]), /no axis/);
  assert.throws(() => concat([pair, wide]), /FLOAT64 \[1,2\] cannot follow/);
  assert.throws(() => concat([pair, fromValues(INT32, [2, 1], [1, 2])]), /INT32 \[2,1\] cannot follow/);
});
