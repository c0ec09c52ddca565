package tensor

import "math"

// half is a 16-bit floating-point format: a sign bit, then the exponent, then the fraction.
type half struct {
	fractionBits int
	minExponent  int // of a normal number
	infinity     uint16
}

var (
	float16  = half{fractionBits: 10, minExponent: -14, infinity: 0x7c00}
	bfloat16 = half{fractionBits: 7, minExponent: -126, infinity: 0x7f80}
)

const signBit = 0x8000

func (h half) widen(bits uint16) float64 {
	magnitude, value := bits&^signBit, math.Inf(1)
	if magnitude > h.infinity {
		return math.NaN()
	}
	if magnitude < h.infinity {
		// Subnormal numbers have the spacing of the smallest normal ones.
		doublings := atLeast(0, int(magnitude>>h.fractionBits)-1)
		steps := int(magnitude) - doublings<<h.fractionBits
		value = math.Ldexp(float64(steps), h.minExponent+doublings-h.fractionBits)
	}
	if bits&signBit != 0 {
		return -value
	}
	return value
}

// narrow rounds once. Going by way of float32 would round twice, and miss near a tie.
func (h half) narrow(value float64) uint16 {
	if math.IsNaN(value) {
		return h.infinity | 1<<(h.fractionBits-1)
	}
	bits := math.Float64bits(value)
	exponent := atLeast(h.minExponent, int(bits>>52&0x7ff)-1023)
	steps := math.RoundToEven(math.Ldexp(math.Abs(value), h.fractionBits-exponent))
	// A fraction that rounds up carries into the exponent, and from the largest one into infinity.
	magnitude := float64((exponent-h.minExponent)<<h.fractionBits) + steps
	return uint16(bits>>48)&signBit | uint16(math.Min(magnitude, float64(h.infinity)))
}

func atLeast(floor, n int) int {
	if n < floor {
		return floor
	}
	return n
}
