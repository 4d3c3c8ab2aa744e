// Stands in for cuda_fp16.h. Conversion is in software, since older compilers have no 16-bit float.
#pragma once

struct __half_raw {
    unsigned short x;
};

struct __half {
    unsigned short bits;

    __half() = default;
    __half(__half_raw raw) : bits(raw.x) {}
    template <class T, class = std::enable_if_t<std::is_arithmetic_v<T>>> __half(T value) : bits(encode(value)) {}
    operator __half_raw() const { return {bits}; }

    operator float() const {
        int exponent = bits >> 10 & 31, fraction = bits & 1023;
        float size = exponent ? ldexpf(1024 + fraction, exponent - 25) : ldexpf(fraction, -24);
        if (exponent == 31) size = fraction ? NAN : INFINITY;
        return bits >> 15 ? -size : size;
    }

    // To the nearest, and ties to even. A fraction that rounds up carries into the exponent, as far as infinity.
    static unsigned short encode(double value) {
        int sign = signbit(value) ? 0x8000 : 0;
        double size = fabs(value);
        if (!(size < 65536)) return size == size ? sign | 0x7C00 : 0x7FFF;
        int exponent = size < 0x1p-14 ? -14 : ilogb(size);
        return sign | (((exponent + 14) << 10) + int(rint(ldexp(size, 10 - exponent))));
    }
};
using half = __half;

// clang-format off
inline unsigned short __half_as_ushort(half h) { return h.bits; }
inline half __ushort_as_half(unsigned short bits) { return __half_raw{bits}; }
inline float __half2float(half h) { return h; }
inline half __float2half(float f) { return f; }
inline half __float2half_rn(float f) { return f; }
inline half __habs(half h) { return fabsf(h); }
inline int __hisinf(half h) { return isinf(float(h)) ? (h < 0 ? -1 : 1) : 0; }
inline bool __hisnan(half h) { return isnan(float(h)); }
inline half __hmin(half a, half b) { return fminf(a, b); }
inline half __hmax(half a, half b) { return fmaxf(a, b); }
// clang-format on
