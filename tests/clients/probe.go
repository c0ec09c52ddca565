// Uses the Go client as another module would. probe.mjs does the same, and test_against_python.py checks both.
package main

import (
	"context"
	"io"
	"log"
	"math"
	"os"
	"strings"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"rolltap"
	pb "rolltap/rolltapv1"
	"rolltap/tensor"
)

var ctx = context.Background()

// Arguments: ROUTER TELEMETRY SOURCE_ID TARGET_ID HOOK:DTYPE...
func main() {
	router := pb.NewGenerationServiceClient(must(rolltap.Dial(os.Args[1], rolltap.AccessFromEnv())))
	store := pb.NewTelemetryServiceClient(must(rolltap.Dial(os.Args[2], rolltap.AccessFromEnv())))
	segment := &pb.Segment{RequestId: os.Args[4], RequestTime: timestamppb.Now()}
	write := func(hook string, t *pb.Tensor) {
		segment.End = t.Shape[0]
		batch := &pb.ActivationBatch{Segments: []*pb.Segment{segment}, Tensors: []*pb.HookTensor{{Hook: hook, Tensor: t}}}
		must(store.Write(ctx, &pb.WriteRequest{Batches: []*pb.ActivationBatch{batch}}))
	}

	write("banned", convert(generate(router), tensor.Float32))
	for _, conversion := range os.Args[5:] {
		hook, dtype, _ := strings.Cut(conversion, ":")
		read := must(tensor.Collect(must(store.Read(ctx, &pb.ReadRequest{RequestId: os.Args[3], Hook: hook}))))
		write(hook+"_as_"+dtype, convert(read, pb.DataType(pb.DataType_value["DATA_TYPE_"+strings.ToUpper(dtype)])))
	}
}

func generate(router pb.GenerationServiceClient) *pb.Tensor {
	bias := map[int32]float64{}
	for token := int32(5); token < 320; token++ {
		bias[token] = math.Inf(-1)
	}
	stream := must(router.Generate(ctx, &pb.GenerateRequest{
		Prompts: []*pb.Prompt{{Content: &pb.Prompt_TokenIds{TokenIds: &pb.TokenIds{Ids: []int32{7, 8, 9}}}}},
		Sampling: &pb.Sampling{
			MaxTokens: proto.Int32(6), Seed: proto.Int64(1<<60 + 1), IgnoreEos: proto.Bool(true), LogitBias: bias,
		},
		Outputs: &pb.Outputs{TopLogprobs: proto.Int32(8)},
		Stream:  true,
	}))
	var pieces []*pb.Tensor
	for reply, err := stream.Recv(); err != io.EOF; reply, err = stream.Recv() {
		for _, chunk := range must(reply, err).Chunks {
			pieces = append(pieces, chunk.TopLogprobs)
		}
	}
	return must(tensor.Concat(pieces...))
}

func convert(t *pb.Tensor, dtype pb.DataType) *pb.Tensor {
	switch t.Dtype {
	case tensor.Int32:
		return must(tensor.FromInts(dtype, t.Shape, must(tensor.Int32s(t))))
	case tensor.Int64:
		return must(tensor.FromInts(dtype, t.Shape, must(tensor.Int64s(t))))
	case tensor.Float64:
		return must(tensor.FromFloats(dtype, t.Shape, must(tensor.Float64s(t))))
	}
	return must(tensor.FromFloats(dtype, t.Shape, must(tensor.Float32s(t))))
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
