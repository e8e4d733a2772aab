// Lets a C++ compiler build a generated kernel for the CPU, to run one thread at a time.
#include <math.h>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __syncwarp()
static struct { unsigned x; } blockIdx, threadIdx;

#define INSTRUCTIONS_PROVIDED
#define fast_reciprocal(a) (1 / (a))
#define fast_exp expf
#define to_single (float)
static float from_bits(unsigned bits) { return __builtin_bit_cast(float, bits); }
static unsigned to_bits(float value) { return __builtin_bit_cast(unsigned, value); }
struct float16;
static float widen(const float16& value) { return *(const _Float16*)&value; }
static void narrow(float16& out, float value) { *(_Float16*)&out = value; }

struct Address {
    void* pointer;
    template <typename T> operator T*() const { return (T*)pointer; }
};
