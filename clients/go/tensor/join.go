package tensor

import (
	"errors"
	"fmt"
	"io"
	"reflect"

	pb "rolltap/rolltapv1"
)

// Concat joins the pieces of a rollout's or a sample's tensor along the first axis.
// It skips nil pieces, and returns nil if there are no others.
func Concat(pieces ...*pb.Tensor) (*pb.Tensor, error) {
	var whole *pb.Tensor
	for i, piece := range pieces {
		if piece == nil {
			continue
		}
		if err := Check(piece); err != nil {
			return nil, fmt.Errorf("piece %d: %w", i, err)
		}
		if len(piece.Shape) == 0 {
			return nil, fmt.Errorf("piece %d has no axis to join along", i)
		}
		if whole == nil {
			whole = &pb.Tensor{Dtype: piece.Dtype, Shape: append([]int64{0}, piece.Shape[1:]...)}
		}
		if piece.Dtype != whole.Dtype || !reflect.DeepEqual(piece.Shape[1:], whole.Shape[1:]) {
			return nil, fmt.Errorf(
				"piece %d is %v %v, which cannot follow %v %v", i, piece.Dtype, piece.Shape, whole.Dtype, whole.Shape)
		}
		whole.Shape[0] += piece.Shape[0]
		whole.Data = append(whole.Data, piece.Data...)
	}
	return whole, nil
}

// ConcatMaps joins the Readouts of a rollout's chunks, or of a sample's pieces: each name's tensors, as Concat does.
func ConcatMaps(pieces ...map[string]*pb.Tensor) (map[string]*pb.Tensor, error) {
	byName := map[string][]*pb.Tensor{}
	for _, piece := range pieces {
		for name, t := range piece {
			byName[name] = append(byName[name], t)
		}
	}
	whole := make(map[string]*pb.Tensor, len(byName))
	for name, tensors := range byName {
		joined, err := Concat(tensors...)
		if err != nil {
			return nil, fmt.Errorf("%q: %w", name, err)
		}
		whole[name] = joined
	}
	return whole, nil
}

// Collect receives the replies of TelemetryService.Read, and returns their tensor. The call's error comes unwrapped.
func Collect(replies interface {
	Recv() (*pb.ReadResponse, error)
}) (*pb.Tensor, error) {
	var whole *pb.Tensor
	for {
		reply, err := replies.Recv()
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil {
			return nil, err
		}
		if whole == nil {
			whole = &pb.Tensor{Dtype: reply.Dtype, Shape: reply.Shape}
		}
		whole.Data = append(whole.Data, reply.Data...)
	}
	if whole == nil {
		return nil, errors.New("the read had no reply")
	}
	if err := Check(whole); err != nil {
		return nil, err
	}
	return whole, nil
}
