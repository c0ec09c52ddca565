// Generates, runs a session, and writes and reads activations. Start `rolltap up` on a chat model first.
//
//	go run ./example -router 127.0.0.1:7400 -telemetry 127.0.0.1:7401
//
// The token and TLS settings come from ROLLTAP_TOKEN and ROLLTAP_TLS_*.
package main

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"math"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"rolltap"
	pb "rolltap/rolltapv1"
	"rolltap/tensor"
)

var (
	sampling = &pb.Sampling{MaxTokens: proto.Int32(8), Seed: proto.Int64(1), IgnoreEos: proto.Bool(true)}
	outputs  = &pb.Outputs{TopLogprobs: proto.Int32(4)}
)

func main() {
	routerAddress := flag.String("router", "127.0.0.1:7400", "the router's HOST:PORT")
	telemetryAddress := flag.String("telemetry", "127.0.0.1:7401", "the telemetry service's HOST:PORT")
	flag.Parse()

	router := must(rolltap.Dial(*routerAddress, rolltap.AccessFromEnv()))
	defer router.Close()
	telemetry := must(rolltap.Dial(*telemetryAddress, rolltap.AccessFromEnv()))
	defer telemetry.Close()
	store := pb.NewTelemetryServiceClient(telemetry)
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Minute)
	defer cancel()

	requestID := generate(ctx, pb.NewGenerationServiceClient(router))
	show("captured", read(ctx, store, requestID, "resid_post"))
	runSession(ctx, pb.NewSessionServiceClient(router))
	show("written", read(ctx, store, write(ctx, store), "scores"))
}

// generate samples one rollout, and returns its request id. With several, group the chunks by Index.
func generate(ctx context.Context, client pb.GenerationServiceClient) string {
	stream := must(client.Generate(ctx, &pb.GenerateRequest{
		Prompts:  []*pb.Prompt{{Content: &pb.Prompt_Text{Text: "The quick brown fox"}}},
		Sampling: sampling,
		Outputs:  outputs,
		Capture:  &pb.Capture{Hooks: []string{"resid_post"}, Layers: []int32{0}, Dtype: tensor.BFloat16},
		Stream:   true,
	}))
	var chunks []*pb.RolloutChunk
	for _, reply := range receive(stream.Recv) {
		chunks = append(chunks, reply.Chunks...)
	}
	tokenIDs := join(chunks, (*pb.RolloutChunk).GetTokenIds)
	fmt.Println("tokens:", must(tensor.Int32s(tokenIDs)))
	show("rollout.token_ids", tokenIDs)
	show("rollout.logprobs", join(chunks, (*pb.RolloutChunk).GetLogprobs))
	show("rollout.top_logprobs", join(chunks, (*pb.RolloutChunk).GetTopLogprobs))
	return chunks[0].RequestId
}

// runSession takes two turns, and fetches them as one training sample.
func runSession(ctx context.Context, client pb.SessionServiceClient) {
	settings := &pb.SessionSettings{Sampling: sampling, Outputs: outputs, ExtendAfterLength: true}
	id := must(client.CreateSession(ctx, &pb.CreateSessionRequest{Settings: settings})).Session.Id

	var history []*pb.Message
	for _, question := range []string{"Name a colour.", "And another?"} {
		history = append(history, &pb.Message{Role: "user", Content: question})
		stream := must(client.TakeTurn(ctx, &pb.TakeTurnRequest{SessionId: id, Chat: &pb.ChatRequest{Messages: history}}))
		answer := &pb.Message{Role: "assistant"}
		for _, reply := range receive(stream.Recv) {
			for _, chunk := range reply.Chunks {
				answer.Content += chunk.Content
				answer.ReasoningContent += chunk.ReasoningContent
				answer.ToolCalls = append(answer.ToolCalls, chunk.ToolCalls...)
			}
		}
		fmt.Printf("reply: %q\n", answer.Content)
		history = append(history, answer)
	}

	// A history with no branch makes one sample. With several, each starts at a piece that has Info.
	pieces := receive(must(client.GetSamples(ctx, &pb.GetSamplesRequest{SessionId: id})).Recv)
	show("sample.token_ids", join(pieces, (*pb.GetSamplesResponse).GetTokenIds))
	show("sample.loss_mask", join(pieces, (*pb.GetSamplesResponse).GetLossMask))
	show("sample.top_logprobs", join(pieces, (*pb.GetSamplesResponse).GetTopLogprobs))
	must(client.DeleteSession(ctx, &pb.DeleteSessionRequest{SessionId: id}))
}

// write stores two positions of a request that ran elsewhere, and returns its id.
func write(ctx context.Context, store pb.TelemetryServiceClient) string {
	random := make([]byte, 16)
	must(rand.Read(random))
	id, began := hex.EncodeToString(random), timestamppb.Now()
	rows := must(tensor.FromFloats(tensor.Float16, []int64{2, 2}, []float64{0.1, math.Inf(-1), -2, 3}))
	must(store.Write(ctx, &pb.WriteRequest{
		Batches: []*pb.ActivationBatch{{
			Model:    "example",
			Segments: []*pb.Segment{{RequestId: id, RequestTime: began, End: 2}},
			Tensors:  []*pb.HookTensor{{Hook: "scores", Layer: proto.Int32(0), Tensor: rows}},
		}},
		Records: []*pb.RequestRecord{{
			RequestId:    id,
			Model:        "example",
			RequestTime:  began,
			TokenIds:     must(tensor.FromInts(tensor.Int32, []int64{3}, []int{5, 6, 7})),
			PromptLength: 2,
			Series:       []*pb.Series{{Hook: "scores", Layers: []int32{0}, End: 2}},
		}},
	}))
	return id
}

func read(ctx context.Context, store pb.TelemetryServiceClient, requestID, hook string) *pb.Tensor {
	request := &pb.ReadRequest{RequestId: requestID, Hook: hook, Layer: proto.Int32(0), WaitSeconds: 60}
	return must(tensor.Collect(must(store.Read(ctx, request))))
}

func receive[M any](recv func() (M, error)) (replies []M) {
	for {
		reply, err := recv()
		if errors.Is(err, io.EOF) {
			return replies
		}
		replies = append(replies, must(reply, err))
	}
}

func join[M any](messages []M, field func(M) *pb.Tensor) *pb.Tensor {
	pieces := make([]*pb.Tensor, len(messages))
	for i, message := range messages {
		pieces[i] = field(message)
	}
	return must(tensor.Concat(pieces...))
}

func show(name string, t *pb.Tensor) {
	fmt.Printf("%s: %v %v sha256 %x\n", name, t.Dtype, t.Shape, sha256.Sum256(t.Data))
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
