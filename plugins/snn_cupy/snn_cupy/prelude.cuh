// Needs no header, since CuPy ships none for the 16-bit types.
struct float16 { unsigned short bits; };
struct bfloat16 { unsigned short bits; };
typedef float float32;
typedef double float64;

#define DEVICE static __device__ __forceinline__
#define UNROLLED _Pragma("unroll")
#define EACH UNROLLED for (int j = 0; j < LANES; ++j)

#ifndef INSTRUCTIONS_PROVIDED
DEVICE float from_bits(unsigned bits) { return __uint_as_float(bits); }
DEVICE unsigned to_bits(float value) { return __float_as_uint(value); }
DEVICE float widen(float16 value) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
    return wide;
}
DEVICE void narrow(float16& out, float value) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(out.bits) : "f"(value));
}
// ptxas 12.8 to 13.1 reuses a conversion whose operand has the same lower half, as 0 and 1 do.
// A product with 1 writes both halves anew.
DEVICE float to_single(double value) {
    asm("mul.rn.f64 %0, %0, 0d3FF0000000000000;" : "+d"(value));
    return value;
}
// CUDA's own forms spend more instructions on subnormal numbers than on the function.
DEVICE float fast_reciprocal(float value) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
}
DEVICE float fast_exp(float value) {
    value *= 1.44269504f;
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
}
#endif

DEVICE float widen(bfloat16 value) { return from_bits((unsigned)value.bits << 16); }
DEVICE float widen(bool value) { return value; }
DEVICE float widen(float value) { return value; }
DEVICE double widen(double value) { return value; }
DEVICE void narrow(real& out, real value) { out = value; }
DEVICE void narrow(bfloat16& out, float value) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(out.bits) : "f"(value));
#else
    unsigned bits = to_bits(value);
    out.bits = value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

// A thread's neurons, aligned so that they move in one load or store of up to 16 bytes.
template <typename T>
struct alignas(sizeof(T) * LANES < 16 ? sizeof(T) * LANES : 16) Pack { T lane[LANES]; };

template <typename T> DEVICE Pack<T> neighbours(const T* at) { return *(const Pack<T>*)at; }
template <typename T> DEVICE Pack<T> repeated(const T* at) {
    Pack<T> pack;
    EACH pack.lane[j] = *at;
    return pack;
}
template <typename T> DEVICE void unpack(real (&values)[LANES], Pack<T> pack) {
    EACH values[j] = (real)widen(pack.lane[j]);
}
template <typename T> DEVICE void store(T* at, const real (&values)[LANES]) {
    Pack<T> pack;
    EACH narrow(pack.lane[j], values[j]);
    *(Pack<T>*)at = pack;
}
DEVICE real total(const real (&values)[LANES]) {
    real sum = 0;
    EACH sum += values[j];
    return sum;
}
