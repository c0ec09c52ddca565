package tensor

import (
	"bytes"
	"errors"
	"io"
	"math"
	"reflect"
	"strings"
	"testing"

	pb "rolltap/rolltapv1"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func failure[T any](_ T, err error) error { return err }

func equal(t *testing.T, got, want any) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func ints(shape []int64, values ...int) *pb.Tensor { return must(FromInts(Int32, shape, values)) }

func TestFloatsAtAnOddAddress(t *testing.T) {
	values := []float64{1.5, math.Inf(-1)}
	for dtype, data := range map[pb.DataType][]byte{
		Float16:  {0, 0x3e, 0, 0xfc},
		BFloat16: {0xc0, 0x3f, 0x80, 0xff},
		Float32:  {0, 0, 0xc0, 0x3f, 0, 0, 0x80, 0xff},
		Float64:  {0, 0, 0, 0, 0, 0, 0xf8, 0x3f, 0, 0, 0, 0, 0, 0, 0xf0, 0xff},
	} {
		equal(t, must(FromFloats(dtype, []int64{2}, values)).Data, data)
		odd := &pb.Tensor{Dtype: dtype, Shape: []int64{2}, Data: append([]byte{0}, data...)[1:]}
		equal(t, must(Float64s(odd)), values)
		if dtype != Float64 {
			equal(t, must(Float32s(odd)), []float32{1.5, float32(math.Inf(-1))})
		}
	}
}

func TestInts(t *testing.T) {
	small := ints([]int64{2}, -2, 258)
	equal(t, small.Data, []byte{0xfe, 0xff, 0xff, 0xff, 2, 1, 0, 0})
	equal(t, must(Int32s(small)), []int32{-2, 258})
	equal(t, must(Int64s(small)), []int64{-2, 258})
	extremes := []int64{math.MinInt64, math.MaxInt64}
	equal(t, must(Int64s(must(FromInts(Int64, []int64{2}, extremes)))), extremes)
	equal(t, must(Int32s(ints(nil, 7))), []int32{7})
	equal(t, must(Int32s(ints([]int64{0, 3}))), []int32{})
}

func TestEveryHalfRoundsToTheNearestAndTiesToEven(t *testing.T) {
	for _, h := range []half{float16, bfloat16} {
		for bits := uint16(0); bits+1 < h.infinity; bits++ {
			value := h.widen(bits)
			tie := (value + h.widen(bits+1)) / 2
			got := []uint16{
				h.narrow(value), h.narrow(-value),
				h.narrow(math.Nextafter(tie, 0)), h.narrow(tie), h.narrow(math.Nextafter(tie, math.Inf(1))),
			}
			equal(t, got, []uint16{bits, bits | signBit, bits, bits + bits&1, bits + 1})
		}
		equal(t, h.narrow(math.MaxFloat64), h.infinity)
		equal(t, math.IsNaN(h.widen(h.narrow(math.NaN()))), true)
	}
	equal(t, []uint16{float16.narrow(65519), float16.narrow(65520)}, []uint16{0x7bff, 0x7c00})
}

func TestConcat(t *testing.T) {
	first := ints([]int64{1, 2}, 1, 2)
	whole := must(Concat(nil, first, ints([]int64{0, 2}), nil, ints([]int64{2, 2}, 3, 4, 5, 6)))
	equal(t, whole.Shape, []int64{3, 2})
	equal(t, must(Int32s(whole)), []int32{1, 2, 3, 4, 5, 6})
	equal(t, first.Shape, []int64{1, 2})
	equal(t, must(Concat(nil, nil)) == nil, true)
}

func TestConcatMaps(t *testing.T) {
	first := map[string]*pb.Tensor{"a": ints([]int64{1}, 1), "b": ints([]int64{1, 2}, 2, 3)}
	whole := must(ConcatMaps(nil, first, map[string]*pb.Tensor{"a": ints([]int64{2}, 4, 5)}))
	equal(t, must(Int32s(whole["a"])), []int32{1, 4, 5})
	equal(t, whole["b"].Shape, []int64{1, 2})
	equal(t, len(must(ConcatMaps(nil))), 0)
	_, err := ConcatMaps(first, map[string]*pb.Tensor{"b": ints([]int64{1}, 4)})
	equal(t, strings.HasPrefix(err.Error(), `"b": piece 1`), true)
}

type replies struct {
	left []*pb.ReadResponse
	end  error
}

func (r *replies) Recv() (*pb.ReadResponse, error) {
	if len(r.left) == 0 {
		return nil, r.end
	}
	next := r.left[0]
	r.left = r.left[1:]
	return next, nil
}

func TestCollect(t *testing.T) {
	cut := []*pb.ReadResponse{{Dtype: Int32, Shape: []int64{2}, Data: []byte{1, 0, 0}}, {Data: []byte{0, 2, 0, 0, 0}}}
	equal(t, must(Int32s(must(Collect(&replies{cut, io.EOF})))), []int32{1, 2})
	lost := errors.New("lost")
	equal(t, failure(Collect(&replies{cut, lost})), lost)
}

func TestRefusals(t *testing.T) {
	pair, wide := ints([]int64{1, 2}, 1, 2), must(FromFloats(Float64, []int64{1, 2}, []float64{1, 2}))
	short := &pb.Tensor{Dtype: Int32, Shape: []int64{2}, Data: bytes.Repeat([]byte{1}, 7)}
	cut := &replies{[]*pb.ReadResponse{{Dtype: Int64, Shape: []int64{1}}}, io.EOF}
	for want, err := range map[string]error{
		"unset":                        failure(Int32s(nil)),
		"has 7 bytes":                  failure(Int32s(short)),
		"unknown dtype 99":             Check(&pb.Tensor{Dtype: 99}),
		"[-1 0] has a negative":        Check(&pb.Tensor{Dtype: Int32, Shape: []int64{-1, 0}}),
		"4294967296] has a negative":   Check(&pb.Tensor{Dtype: Int32, Shape: []int64{1 << 32, 1 << 32}}),
		"cannot be read as []float32":  failure(Float32s(wide)),
		"cannot be read as []float64":  failure(Float64s(pair)),
		"cannot be made from":          failure(FromFloats(Int32, nil, []float32{1})),
		"takes 3 values, not 1":        failure(FromFloats(Float16, []int64{3}, []float32{1})),
		"value 1 is 2147483648":        failure(FromInts(Int32, []int64{2}, []int64{0, 1 << 31})),
		"piece 1: the tensor has 7":    failure(Concat(nil, short)),
		"no axis":                      failure(Concat(ints(nil, 1))),
		"FLOAT64 [1 2], which cannot":  failure(Concat(pair, wide)),
		"INT32 [2 1], which cannot":    failure(Concat(pair, ints([]int64{2, 1}, 1, 2))),
		"no reply":                     failure(Collect(&replies{nil, io.EOF})),
		"has 0 bytes, but DATA_TYPE_I": failure(Collect(cut)),
	} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}
