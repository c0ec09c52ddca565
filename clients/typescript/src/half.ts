const SIGN_BIT = 0x8000;
const scratch = new DataView(new ArrayBuffer(8));

/** A 16-bit floating-point format: a sign bit, then the exponent, then the fraction. */
class Half {
  constructor(
    private readonly fractionBits: number,
    private readonly minExponent: number,
    readonly infinity: number,
  ) {}

  widen(bits: number): number {
    const magnitude = bits & ~SIGN_BIT;
    const sign = bits & SIGN_BIT ? -1 : 1;
    if (magnitude >= this.infinity) {
      return magnitude === this.infinity ? sign * Infinity : NaN;
    }
    // Subnormal numbers have the spacing of the smallest normal ones.
    const doublings = Math.max(0, (magnitude >> this.fractionBits) - 1);
    const steps = magnitude - (doublings << this.fractionBits);
    return sign * steps * powerOfTwo(this.minExponent + doublings - this.fractionBits);
  }

  /** Rounds once. Going by way of float32 would round twice, and miss near a tie. */
  narrow(value: number): number {
    if (Number.isNaN(value)) {
      return this.infinity | (1 << (this.fractionBits - 1));
    }
    scratch.setFloat64(0, value);
    const top = scratch.getUint16(0);
    const exponent = Math.max(this.minExponent, ((top >> 4) & 0x7ff) - 1023);
    const steps = roundToEven(Math.abs(value) * powerOfTwo(this.fractionBits - exponent));
    // A fraction that rounds up carries into the exponent, and from the largest one into infinity.
    const magnitude = ((exponent - this.minExponent) << this.fractionBits) + steps;
    return (top & SIGN_BIT) | Math.min(magnitude, this.infinity);
  }
}

export const float16 = new Half(10, -14, 0x7c00);
export const bfloat16 = new Half(7, -126, 0x7f80);

/** The language lets `2 ** exponent` be inexact. */
function powerOfTwo(exponent: number): number {
  scratch.setUint32(0, (exponent + 1023) << 20);
  scratch.setUint32(4, 0);
  return scratch.getFloat64(0);
}

function roundToEven(value: number): number {
  const rounded = Math.round(value);
  return rounded - value === 0.5 ? rounded - (rounded % 2) : rounded;
}
