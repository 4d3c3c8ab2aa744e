// As much of CUDA C++ as the host's compiler needs to build a kernel. One thread runs at a time, and gives way only
// where it waits, so shared memory is a static variable and an atomic operation is a plain one.
#define _GLIBCXX_BITS_SPECFUN_H // leaves out the special functions, which are most of <math.h>
#include <limits.h>
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include <limits>
#include <type_traits>
#include <utility>

#include "launch.h"

#define __CUDA_ARCH__ 900
#define __CUDACC_VER_MAJOR__ 13
#define __global__
#define __device__
#define __host__
#define __constant__
#define __noinline__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static __align__(16)
#define __trap __builtin_trap
#define __builtin_assume(condition)
#define assert(condition) ((condition) ? (void)0 : __trap())

// clang-format off

// ---- Vectors

#define VECTORS(name, T) \
    struct __align__(2 * sizeof(T)) name##2 { T x, y; }; \
    struct name##3 { T x, y, z; }; \
    struct __align__(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
    inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
    inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; } \
    inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(char, signed char) VECTORS(uchar, unsigned char) VECTORS(short, short) VECTORS(ushort, unsigned short)
VECTORS(int, int) VECTORS(uint, unsigned) VECTORS(longlong, long long) VECTORS(float, float) VECTORS(double, double)
#undef VECTORS
using dim3 = uint3;

// ---- Threads

static uint3 threadIdx, blockIdx, blockDim, gridDim;
constexpr int warpSize = CUSIM_WARP;

namespace cusim {
static cusim_block *block;
static unsigned thread;
alignas(128) static char dynamic_shared[CUSIM_SHARED_BYTES];

inline unsigned wait(unsigned lanes) {
    uint3 index = threadIdx;
    unsigned number = thread;
    lanes = block->wait(number, lanes);
    threadIdx = index;
    thread = number;
    return lanes;
}

// Every lane offers a value, and `choose` sees those of its warp, and which lanes took part.
template <class T, class Choose> auto exchange(unsigned lanes, T value, Choose choose) {
    static T offers[CUSIM_MAX_THREADS], settled[warpSize];
    offers[thread] = value;
    unsigned present = wait(lanes);
    // Lanes wake in order, and the first may make its next offer before the others have looked.
    if (thread % warpSize == __builtin_ctz(present)) memcpy(settled, offers + thread / warpSize * warpSize, sizeof settled);
    return choose(settled, present);
}

// `source` counts from the start of the caller's group of `width` lanes.
template <class T> T shuffle(unsigned lanes, T value, int source, int width) {
    int first = thread % warpSize / width * width;
    return exchange(lanes, value, [&](T *warp, unsigned) { return source >= 0 && source < width ? warp[first + source] : value; });
}

template <class To, class From> To bit_cast(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}
} // namespace cusim

inline void __syncthreads() { cusim::wait(0); }
inline void __syncwarp(unsigned lanes = ~0u) { cusim::wait(lanes); }
inline void __threadfence() {}
inline void __threadfence_block() {}

template <class T> T __shfl_sync(unsigned m, T v, int lane, int w = 32) { return cusim::shuffle(m, v, lane & (w - 1), w); }
template <class T> T __shfl_up_sync(unsigned m, T v, int by, int w = 32) { return cusim::shuffle(m, v, cusim::thread % w - by, w); }
template <class T> T __shfl_down_sync(unsigned m, T v, int by, int w = 32) { return cusim::shuffle(m, v, cusim::thread % w + by, w); }
template <class T> T __shfl_xor_sync(unsigned m, T v, int bits, int w = 32) {
    int lane = cusim::thread % warpSize, source = lane ^ bits;
    return cusim::shuffle(m, v, source / w > lane / w ? lane : source, warpSize);
}

inline unsigned __ballot_sync(unsigned lanes, int vote) {
    return cusim::exchange(lanes, vote, [](int *warp, unsigned present) {
        unsigned ayes = 0;
        for (int lane = 0; lane < warpSize; lane++) ayes |= unsigned(warp[lane] != 0) << lane;
        return ayes & present;
    });
}
inline int __any_sync(unsigned lanes, int vote) { return __ballot_sync(lanes, vote) != 0; }
inline int __all_sync(unsigned lanes, int vote) { return !__any_sync(lanes, !vote); }
inline unsigned __activemask() { return cusim::wait(~0u); }

// ---- Atomics

#define ATOMIC(name, T, next) inline T atomic##name(T *at, T v) { T old = *at; *at = next; return old; }
#define SWAP(T) inline T atomicCAS(T *at, T expected, T v) { T old = *at; if (old == expected) *at = v; return old; }
#define EXTREMES(T) ATOMIC(Min, T, v < old ? v : old) ATOMIC(Max, T, v > old ? v : old)
#define BITWISE(T) ATOMIC(And, T, old & v) ATOMIC(Or, T, old | v) ATOMIC(Xor, T, old ^ v)
#define INTEGER(T) ATOMIC(Add, T, old + v) ATOMIC(Sub, T, old - v) ATOMIC(Exch, T, v) EXTREMES(T) BITWISE(T) SWAP(T)
INTEGER(int) INTEGER(unsigned) INTEGER(unsigned long long) EXTREMES(long long) BITWISE(long long) SWAP(unsigned short)
ATOMIC(Inc, unsigned, old >= v ? 0 : old + 1) ATOMIC(Dec, unsigned, !old || old > v ? v : old - 1)
ATOMIC(Add, float, old + v) ATOMIC(Add, double, old + v) ATOMIC(Exch, float, v)
#undef ATOMIC
#undef SWAP
#undef EXTREMES
#undef BITWISE
#undef INTEGER

// ---- Mathematics that the C library lacks

// A NaN loses to any number.
#define ORDER(R, A, B) \
    inline R min(A a, B b) { return (R)a < (R)b || b != b ? (R)a : (R)b; } \
    inline R max(A a, B b) { return (R)a > (R)b || b != b ? (R)a : (R)b; }
#define ORDERS(A, B) ORDER(A, A, A) ORDER(B, B, B) ORDER(B, A, B) ORDER(B, B, A)
ORDERS(int, unsigned) ORDERS(long, unsigned long) ORDERS(long long, unsigned long long) ORDERS(float, double)
#undef ORDER
#undef ORDERS

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline double __dmul_rn(double x, double y) { return x * y; }
inline float __fmul_rn(float x, float y) { return x * y; }
inline float __fadd_rn(float x, float y) { return x + y; }
inline int __float2int_rn(float x) { return lrintf(x); }
inline long long __float2ll_rn(float x) { return llrintf(x); }
inline int __mul24(int x, int y) { return (x << 8 >> 8) * (y << 8 >> 8); }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
inline unsigned __umulhi(unsigned x, unsigned y) { return uint64_t(x) * y >> 32; }
inline float __fdividef(float x, float y) { return x / y; }
template <class T> T __ldg(const T *at) { return *at; }

inline double rsqrt(double x) { return 1 / sqrt(x); }
inline double rcbrt(double x) { return 1 / cbrt(x); }
inline double sinpi(double x) { return sin(M_PI * (x - rint(x))) * (fmod(rint(x), 2) ? -1 : 1); }
inline double cospi(double x) { return sinpi(0.5 - fabs(fmod(x, 2))); }
inline double normcdf(double x) { return erfc(-x * M_SQRT1_2) / 2; }
inline double erfcx(double x) {
    if (x < 100) return expl((long double)x * x) * erfcl(x);
    double t = 0.5 / (x * x); // the asymptotic series
    return M_2_SQRTPI / 2 / x * (1 - t * (1 - 3 * t * (1 - 5 * t)));
}
inline double erfcinv(double y) {
    if (!(y > 0 && y < 2)) return y == 0 ? INFINITY : y == 2 ? -INFINITY : NAN;
    if (y > 1) return -erfcinv(2 - y);
    double x = sqrt(-log(y)); // then Newton's method on log(erfc(x)), which is concave
    for (int step = 0; step < 8; step++) x += logl(erfcl(x) / y) * erfcx(x) / M_2_SQRTPI;
    return x;
}
inline double erfinv(double y) {
    if (!(fabs(y) < 0.5)) return copysign(erfcinv(1 - fabs(y)), y);
    double x = y / M_2_SQRTPI;
    for (int step = 0; step < 4; step++) x -= (erf(x) - y) * exp(x * x) / M_2_SQRTPI;
    return x;
}
inline double normcdfinv(double p) { return -M_SQRT2 * erfcinv(2 * p); }

namespace cusim {
inline double bessel_i(int order, long double x) {
    long double term = order ? x / 2 : 1, sum = term;
    for (int k = 1; fabsl(term) > fabsl(sum) * 1e-20L; k++) {
        term *= x * x / 4 / k / (k + order);
        sum += term;
    }
    return x == x ? sum : x;
}
} // namespace cusim
inline double cyl_bessel_i0(double x) { return cusim::bessel_i(0, x); }
inline double cyl_bessel_i1(double x) { return cusim::bessel_i(1, x); }

#define SINGLE(name) inline float name##f(float x) { return name(double(x)); }
SINGLE(rsqrt) SINGLE(rcbrt) SINGLE(sinpi) SINGLE(cospi) SINGLE(normcdf) SINGLE(normcdfinv) SINGLE(erfcx) SINGLE(erfcinv)
SINGLE(erfinv) SINGLE(cyl_bessel_i0) SINGLE(cyl_bessel_i1)
#undef SINGLE
inline void sincos(float x, float *sine, float *cosine) { sincosf(x, sine, cosine); }

#define __expf expf
#define __logf logf
#define __powf powf
#define __sinf sinf
#define __cosf cosf
#define __sincosf sincosf
#define __int_as_float cusim::bit_cast<float, int>
#define __uint_as_float cusim::bit_cast<float, unsigned>
#define __float_as_int cusim::bit_cast<int, float>
#define __float_as_uint cusim::bit_cast<unsigned, float>
#define __longlong_as_double cusim::bit_cast<double, long long>
#define __double_as_longlong cusim::bit_cast<long long, double>

// clang-format on

// ---- What the driver calls

namespace cusim {
template <auto kernel, class... Parameters, size_t... position>
void run(cusim_block *running, std::index_sequence<position...>) {
    block = running;
    gridDim = bit_cast<uint3>(running->grid);
    blockDim = bit_cast<uint3>(running->shape);
    blockIdx = bit_cast<uint3>(running->index);
    while (running->started < running->threads) {
        unsigned number = running->started++, x = blockDim.x, y = blockDim.y;
        thread = number;
        threadIdx = number < x ? uint3{number, 0, 0} : uint3{number % x, number / x % y, number / x / y};
        kernel(*static_cast<Parameters *>(running->arguments[position])...);
    }
}

template <class... Parameters> constexpr unsigned sizes[] = {sizeof(Parameters)..., 0};

template <auto kernel, class... Parameters> constexpr cusim_kernel describe(const char *name, void (*)(Parameters...)) {
    auto start = [](cusim_block *running) {
        run<kernel, Parameters...>(running, std::index_sequence_for<Parameters...>{});
    };
    return {name, start, sizeof...(Parameters), sizes<Parameters...>};
}
} // namespace cusim

#define CUSIM_EXPORT(...)                                                                                              \
    __attribute__((externally_visible, visibility("default"))) cusim_kernel cusim_exported =                           \
        cusim::describe<&__VA_ARGS__>(#__VA_ARGS__, &__VA_ARGS__);
