// Generates, runs a session, and writes and reads activations. Start `rolltap up` on a chat model first.
//
//     node dist/example/main.js --router 127.0.0.1:7400 --telemetry 127.0.0.1:7401
//
// The token and TLS settings come from ROLLTAP_TOKEN and ROLLTAP_TLS_*.

import { createHash, randomUUID } from "node:crypto";
import { parseArgs } from "node:util";

import { create } from "@bufbuild/protobuf";
import { timestampNow } from "@bufbuild/protobuf/wkt";
import { createClient } from "@connectrpc/connect";
import { checkTensor, collect, concat, connect, DataType, fromValues, type Tensor, toInt32 } from "rolltap";
import { type Message, MessageSchema } from "rolltap/v1/chat_pb";
import { GenerationService } from "rolltap/v1/generation_pb";
import { SessionService } from "rolltap/v1/session_pb";
import { TelemetryService } from "rolltap/v1/telemetry_pb";

const { values: addresses } = parseArgs({
  options: {
    router: { type: "string", default: "127.0.0.1:7400" },
    telemetry: { type: "string", default: "127.0.0.1:7401" },
  },
});
const router = connect(addresses.router);
const generation = createClient(GenerationService, router);
const sessions = createClient(SessionService, router);
const store = createClient(TelemetryService, connect(addresses.telemetry));

const sampling = { maxTokens: 8, seed: 1n, ignoreEos: true };
const outputs = { topLogprobs: 4 };

show("captured", await read(await generate(), "resid_post"));
await runSession();
show("written", await read(await write(), "scores"));

/** Samples one rollout, and returns its request id. With several, group the chunks by `index`. */
async function generate(): Promise<string> {
  const replies = generation.generate({
    prompts: [{ content: { case: "text", value: "The quick brown fox" } }],
    sampling,
    outputs,
    capture: { hooks: ["resid_post"], layers: [0], dtype: DataType.BFLOAT16 },
    stream: true,
  });
  const chunks = (await receive(replies)).flatMap((reply) => reply.chunks);
  const tokenIds = concat(chunks.map((chunk) => chunk.tokenIds));
  console.log(`tokens: [${toInt32(tokenIds).join(" ")}]`);
  show("rollout.token_ids", tokenIds);
  show("rollout.logprobs", concat(chunks.map((chunk) => chunk.logprobs)));
  show("rollout.top_logprobs", concat(chunks.map((chunk) => chunk.topLogprobs)));
  return chunks[0]!.requestId;
}

/** Takes two turns, and fetches them as one training sample. */
async function runSession(): Promise<void> {
  const { session } = await sessions.createSession({ settings: { sampling, outputs, extendAfterLength: true } });
  const sessionId = session!.id;

  const messages: Message[] = [];
  for (const question of ["Name a colour.", "And another?"]) {
    messages.push(create(MessageSchema, { role: "user", content: question }));
    const answer = create(MessageSchema, { role: "assistant" });
    for await (const reply of sessions.takeTurn({ sessionId, chat: { messages } })) {
      for (const chunk of reply.chunks) {
        answer.content += chunk.content;
        answer.reasoningContent += chunk.reasoningContent;
        answer.toolCalls.push(...chunk.toolCalls);
      }
    }
    console.log(`reply: ${JSON.stringify(answer.content)}`);
    messages.push(answer);
  }

  // A history with no branch makes one sample. With several, each starts at a piece that has `info`.
  const pieces = await receive(sessions.getSamples({ sessionId }));
  show("sample.token_ids", concat(pieces.map((piece) => piece.tokenIds)));
  show("sample.loss_mask", concat(pieces.map((piece) => piece.lossMask)));
  show("sample.top_logprobs", concat(pieces.map((piece) => piece.topLogprobs)));
  await sessions.deleteSession({ sessionId });
}

/** Stores two positions of a request that ran elsewhere, and returns its id. */
async function write(): Promise<string> {
  const request = { requestId: randomUUID(), requestTime: timestampNow() };
  const tensor = fromValues(DataType.FLOAT16, [2, 2], [0.1, -Infinity, -2, 3]);
  await store.write({
    batches: [
      { model: "example", segments: [{ ...request, end: 2n }], tensors: [{ hook: "scores", layer: 0, tensor }] },
    ],
    records: [
      {
        ...request,
        model: "example",
        tokenIds: fromValues(DataType.INT32, [3], [5, 6, 7]),
        promptLength: 2n,
        series: [{ hook: "scores", layers: [0], end: 2n }],
      },
    ],
  });
  return request.requestId;
}

function read(requestId: string, hook: string): Promise<Tensor> {
  return collect(store.read({ requestId, hook, layer: 0, waitSeconds: 60 }));
}

async function receive<M>(stream: AsyncIterable<M>): Promise<M[]> {
  const replies = [];
  for await (const reply of stream) {
    replies.push(reply);
  }
  return replies;
}

function show(name: string, tensor: Tensor | undefined): void {
  checkTensor(tensor);
  const digest = createHash("sha256").update(tensor.data).digest("hex");
  console.log(`${name}: DATA_TYPE_${DataType[tensor.dtype]} [${tensor.shape.join(" ")}] sha256 ${digest}`);
}
