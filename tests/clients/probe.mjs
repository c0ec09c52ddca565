// Uses the TypeScript client as another package would. probe.go does the same, and test_against_python.py checks both.

import { timestampNow } from "@bufbuild/protobuf/wkt";
import { createClient } from "@connectrpc/connect";
import { collect, concat, connect, DataType, fromValues, toFloat32, toFloat64, toInt32, toInt64 } from "rolltap";
import { GenerationService } from "rolltap/v1/generation_pb";
import { TelemetryService } from "rolltap/v1/telemetry_pb";

const [routerAddress, telemetryAddress, sourceId, targetId, ...conversions] = process.argv.slice(2);
const router = createClient(GenerationService, connect(routerAddress));
const store = createClient(TelemetryService, connect(telemetryAddress));
const request = { requestId: targetId, requestTime: timestampNow() };

await write("banned", convert(await generate(), DataType.FLOAT32));
for (const conversion of conversions) {
  const [hook, dtype] = conversion.split(":");
  const read = await collect(store.read({ requestId: sourceId, hook }));
  await write(`${hook}_as_${dtype}`, convert(read, DataType[dtype.toUpperCase()]));
}

async function generate() {
  const logitBias = {};
  for (let token = 5; token < 320; token++) {
    logitBias[token] = -Infinity;
  }
  const pieces = [];
  for await (const reply of router.generate({
    prompts: [{ content: { case: "tokenIds", value: { ids: [7, 8, 9] } } }],
    sampling: { maxTokens: 6, seed: 2n ** 60n + 1n, ignoreEos: true, logitBias },
    outputs: { topLogprobs: 8 },
    stream: true,
  })) {
    pieces.push(...reply.chunks.map((chunk) => chunk.topLogprobs));
  }
  return concat(pieces);
}

function convert(tensor, dtype) {
  const decoders = { [DataType.INT32]: toInt32, [DataType.INT64]: toInt64, [DataType.FLOAT64]: toFloat64 };
  return fromValues(dtype, tensor.shape, (decoders[tensor.dtype] ?? toFloat32)(tensor));
}

function write(hook, tensor) {
  return store.write({ batches: [{ segments: [{ ...request, end: tensor.shape[0] }], tensors: [{ hook, tensor }] }] });
}
