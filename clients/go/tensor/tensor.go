// Package tensor converts between Tensor messages and flat, row-major slices.
//
// Every function checks its tensors, and returns memory of its own.
package tensor

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"

	pb "rolltap/rolltapv1"
)

// The types of a tensor's elements.
const (
	Float16  = pb.DataType_DATA_TYPE_FLOAT16
	BFloat16 = pb.DataType_DATA_TYPE_BFLOAT16
	Float32  = pb.DataType_DATA_TYPE_FLOAT32
	Float64  = pb.DataType_DATA_TYPE_FLOAT64
	Int32    = pb.DataType_DATA_TYPE_INT32
	Int64    = pb.DataType_DATA_TYPE_INT64
)

const maxElements = 1 << 48

var (
	itemSizes = map[pb.DataType]int{Float16: 2, BFloat16: 2, Float32: 4, Float64: 8, Int32: 4, Int64: 8}
	le        = binary.LittleEndian
)

// Check returns an error unless t has a known dtype, and exactly the bytes that its shape takes.
func Check(t *pb.Tensor) error {
	if t == nil {
		return errors.New("the tensor is unset")
	}
	size, err := byteSize(t.Dtype, t.Shape)
	if err == nil && size != int64(len(t.Data)) {
		err = fmt.Errorf("the tensor has %d bytes, but %v %v takes %d", len(t.Data), t.Dtype, t.Shape, size)
	}
	return err
}

// Float32s returns the values of a float16, bfloat16 or float32 tensor.
func Float32s(t *pb.Tensor) ([]float32, error) {
	return decode(t, map[pb.DataType]func([]byte) float32{
		Float16:  func(b []byte) float32 { return float32(float16.widen(le.Uint16(b))) },
		BFloat16: func(b []byte) float32 { return float32(bfloat16.widen(le.Uint16(b))) },
		Float32:  func(b []byte) float32 { return math.Float32frombits(le.Uint32(b)) },
	})
}

// Float64s returns the values of any floating-point tensor.
func Float64s(t *pb.Tensor) ([]float64, error) {
	return decode(t, map[pb.DataType]func([]byte) float64{
		Float16:  func(b []byte) float64 { return float16.widen(le.Uint16(b)) },
		BFloat16: func(b []byte) float64 { return bfloat16.widen(le.Uint16(b)) },
		Float32:  func(b []byte) float64 { return float64(math.Float32frombits(le.Uint32(b))) },
		Float64:  func(b []byte) float64 { return math.Float64frombits(le.Uint64(b)) },
	})
}

// Int32s returns the values of an int32 tensor.
func Int32s(t *pb.Tensor) ([]int32, error) {
	return decode(t, map[pb.DataType]func([]byte) int32{
		Int32: func(b []byte) int32 { return int32(le.Uint32(b)) },
	})
}

// Int64s returns the values of an int32 or int64 tensor.
func Int64s(t *pb.Tensor) ([]int64, error) {
	return decode(t, map[pb.DataType]func([]byte) int64{
		Int32: func(b []byte) int64 { return int64(int32(le.Uint32(b))) },
		Int64: func(b []byte) int64 { return int64(le.Uint64(b)) },
	})
}

// FromFloats makes a floating-point tensor. It rounds to the nearest value of dtype, and ties to even.
func FromFloats[F float32 | float64](dtype pb.DataType, shape []int64, values []F) (*pb.Tensor, error) {
	return encode(dtype, shape, values, map[pb.DataType]func([]byte, F){
		Float16:  func(b []byte, v F) { le.PutUint16(b, float16.narrow(float64(v))) },
		BFloat16: func(b []byte, v F) { le.PutUint16(b, bfloat16.narrow(float64(v))) },
		Float32:  func(b []byte, v F) { le.PutUint32(b, math.Float32bits(float32(v))) },
		Float64:  func(b []byte, v F) { le.PutUint64(b, math.Float64bits(float64(v))) },
	})
}

// FromInts makes an int32 or int64 tensor. A value that does not fit is an error.
func FromInts[I int | int32 | int64](dtype pb.DataType, shape []int64, values []I) (*pb.Tensor, error) {
	for i, v := range values {
		if dtype == Int32 && I(int32(v)) != v {
			return nil, fmt.Errorf("value %d is %d, which %v cannot hold", i, v, dtype)
		}
	}
	return encode(dtype, shape, values, map[pb.DataType]func([]byte, I){
		Int32: func(b []byte, v I) { le.PutUint32(b, uint32(v)) },
		Int64: func(b []byte, v I) { le.PutUint64(b, uint64(v)) },
	})
}

func decode[T any](t *pb.Tensor, getters map[pb.DataType]func([]byte) T) ([]T, error) {
	if err := Check(t); err != nil {
		return nil, err
	}
	get, size := getters[t.Dtype], itemSizes[t.Dtype]
	if get == nil {
		return nil, fmt.Errorf("%v cannot be read as %T", t.Dtype, []T(nil))
	}
	values := make([]T, len(t.Data)/size)
	for i := range values {
		values[i] = get(t.Data[i*size:])
	}
	return values, nil
}

func encode[T any](
	dtype pb.DataType, shape []int64, values []T, setters map[pb.DataType]func([]byte, T),
) (*pb.Tensor, error) {
	total, err := byteSize(dtype, shape)
	if err != nil {
		return nil, err
	}
	set, size := setters[dtype], itemSizes[dtype]
	if set == nil {
		return nil, fmt.Errorf("%v cannot be made from %T", dtype, values)
	}
	if count := total / int64(size); count != int64(len(values)) {
		return nil, fmt.Errorf("shape %v takes %d values, not %d", shape, count, len(values))
	}
	data := make([]byte, total)
	for i, v := range values {
		set(data[i*size:], v)
	}
	return &pb.Tensor{Dtype: dtype, Shape: append([]int64(nil), shape...), Data: data}, nil
}

func byteSize(dtype pb.DataType, shape []int64) (int64, error) {
	size := int64(itemSizes[dtype])
	if size == 0 {
		return 0, fmt.Errorf("unknown dtype %v", dtype)
	}
	room := int64(maxElements - 1) // An axis of 0 must not excuse an absurd one.
	for _, axis := range shape {
		if axis < 0 || axis > room {
			return 0, fmt.Errorf("shape %v has a negative or impossible size", shape)
		}
		if axis > 0 {
			room /= axis
		}
		size *= axis
	}
	return size, nil
}
