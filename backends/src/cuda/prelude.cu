// StableHLO's functions of single elements. This needs no CUDA header.

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;

#define INLINE __device__ __forceinline__
#define GENERIC template <class T> INLINE

template <class To, class From> INLINE To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// A float with E exponent bits and M mantissa bits. Without infinities, only all ones is NaN.
template <class Bits, int E, int M, bool HAS_INFINITY> struct Narrow {
  Bits bits;
  static const u32 SIGN = 1u << (E + M), BIAS = (1u << (E - 1)) - 1, DROPPED = 23 - M;
  static const u32 LARGEST = SIGN - 1 - (HAS_INFINITY ? 1u << M : 1u);

  INLINE f32 wide() const {
    if (E == 8) return bit_cast<f32>(u32(bits) << 16);
    const u32 size = bits & (SIGN - 1), sign = u32(bits & SIGN) << (31 - E - M);
    if (size > LARGEST) return bit_cast<f32>(sign | (HAS_INFINITY && size == LARGEST + 1 ? 0x7f800000u : 0x7fc00000u));
    return bit_cast<f32>(sign | size << DROPPED) * bit_cast<f32>((254 - BIAS) << 23);
  }

  static INLINE Narrow nearest(f32 x) {
    const u32 all = bit_cast<u32>(x), size = all & 0x7fffffffu;
    u32 rounded = ((size + (1u << (DROPPED - 1)) - 1 + (size >> DROPPED & 1)) >> DROPPED) - ((127 - BIAS) << M);
    if (E < 8 && size < (128 - BIAS) << 23) rounded = u32(rintf(fabsf(x) * bit_cast<f32>((126 + BIAS + M) << 23)));
    if (rounded > LARGEST) rounded = LARGEST + 1;
    if (x != x) rounded = SIGN - 1;
    return Narrow{Bits(all >> 31 << (E + M) | rounded)};
  }
};

typedef Narrow<u16, 8, 7, true> bf16;
typedef Narrow<u16, 5, 10, true> f16;
typedef Narrow<u8, 5, 2, true> f8e5m2;
typedef Narrow<u8, 4, 3, false> f8e4m3fn;

// Rounds so that a second rounding, to a narrower float, gives the nearest.
INLINE f32 round_to_odd(f64 x) {
  const f32 near = f32(x);
  if (f64(near) == x || x != x) return near;
  return bit_cast<f32>((bit_cast<u32>(near) - (fabs(f64(near)) > fabs(x))) | 1u);
}

// Integers wrap. Division by zero and long shifts are as in XLA.
GENERIC bool is_signed() { return T(-1) < T(0); }
GENERIC u64 raw(T x) { return u64(x) & (~0ull >> (64 - 8 * sizeof(T))); }
GENERIC bool is_minus_one(T x) { return is_signed<T>() && x == T(-1); }
GENERIC T op_negate(T x) { return T(0 - u64(x)); }
GENERIC T op_abs(T x) { return x < T(0) ? op_negate(x) : x; }
GENERIC T op_sign(T x) { return T((x > T(0)) - (x < T(0))); }
GENERIC T op_not(T x) { return T(~x); }
INLINE bool op_not(bool x) { return !x; }
GENERIC T op_popcnt(T x) { return T(__popcll(raw(x))); }
GENERIC T op_count_leading_zeros(T x) { return T(__clzll(raw(x)) - (64 - 8 * sizeof(T))); }
GENERIC T op_add(T x, T y) { return T(u64(x) + u64(y)); }
GENERIC T op_subtract(T x, T y) { return T(u64(x) - u64(y)); }
GENERIC T op_multiply(T x, T y) { return T(u64(x) * u64(y)); }
GENERIC T op_divide(T x, T y) { return y == T(0) ? T(-1) : is_minus_one(y) ? op_negate(x) : T(x / y); }
GENERIC T op_remainder(T x, T y) { return y == T(0) ? x : is_minus_one(y) ? T(0) : T(x % y); }
GENERIC T op_maximum(T x, T y) { return x > y ? x : y; }
GENERIC T op_minimum(T x, T y) { return x < y ? x : y; }
GENERIC T op_and(T x, T y) { return T(x & y); }
GENERIC T op_or(T x, T y) { return T(x | y); }
GENERIC T op_xor(T x, T y) { return T(x ^ y); }
GENERIC T op_fma(T x, T y, T z) { return op_add(op_multiply(x, y), z); }
GENERIC T op_shift_left(T x, T y) { return raw(y) < 8 * sizeof(T) ? T(u64(x) << y) : T(0); }
GENERIC T op_shift_right_logical(T x, T y) { return raw(y) < 8 * sizeof(T) ? T(raw(x) >> y) : T(0); }
GENERIC T op_shift_right_arithmetic(T x, T y) {
  const u64 bits = 8 * sizeof(T);
  return T(i64(u64(x) << (64 - bits)) >> (64 - bits) >> (raw(y) < bits ? raw(y) : bits - 1));
}
GENERIC T op_power(T x, T y) {
  if (y < T(0) && x != T(1) && !is_minus_one(x)) return T(0);
  u64 result = 1, base = u64(x);
  for (u64 rest = raw(op_abs(y)); rest; rest >>= 1, base *= base) result *= rest & 1 ? base : 1;
  return T(result);
}

template <class T, class F> INLINE T saturate(F x) {
  const T least = T(is_signed<T>() ? 1ull << (8 * sizeof(T) - 1) : 0), greatest = T(~least);
  return x != x ? T(0) : x <= F(least) ? least : x >= F(greatest) ? greatest : T(x);
}

// Where a window starts, if it may start no later than at `last`.
GENERIC bool is_start(T x, i64 last) { return x >= T(0) && u64(x) <= u64(last); }
GENERIC i64 clamp_start(T x, i64 last) { return x < T(0) ? 0 : is_start(x, last) ? i64(x) : last; }

// Floats. `total_order` gives integers in IEEE's total order.
#define REAL(F, S, U, E, M, f) \
  INLINE S total_order(F x) { const S s = bit_cast<S>(x); return s < 0 ? s ^ S(~U(0) >> 1) : s; } \
  INLINE F op_negate(F x) { return bit_cast<F>(bit_cast<U>(x) ^ U(1) << (E + M)); } \
  INLINE F op_sign(F x) { return x != x || x == 0 ? x : copysign##f(F(1), x); } \
  INLINE F op_logistic(F x) { return 1 / (1 + exp##f(-x)); } \
  INLINE F op_real(F x) { return x; } \
  INLINE F op_imag(F) { return 0; } \
  INLINE bool op_is_finite(F x) { return (bit_cast<U>(x) >> M & ((1 << E) - 1)) != (1 << E) - 1; } \
  INLINE F op_add(F x, F y) { return x + y; } \
  INLINE F op_subtract(F x, F y) { return x - y; } \
  INLINE F op_multiply(F x, F y) { return x * y; } \
  INLINE F op_divide(F x, F y) { return x / y; } \
  INLINE F op_maximum(F x, F y) { return x != x || (y == y && total_order(x) >= total_order(y)) ? x : y; } \
  INLINE F op_minimum(F x, F y) { return x != x || (y == y && total_order(x) <= total_order(y)) ? x : y; } \
  INLINE F op_fma(F x, F y, F z) { return fma##f(x, y, z); } \
  INLINE F reduce_precision(F x, int exponent_bits, int mantissa_bits) { \
    if (!op_is_finite(x)) return x != x && mantissa_bits == 0 ? bit_cast<F>(U((1 << E) - 1) << M) : x; \
    U bits = bit_cast<U>(x); \
    const int dropped = M - mantissa_bits; \
    if (dropped > 0) bits = (bits + (U(1) << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped << dropped; \
    if (exponent_bits >= E) return bit_cast<F>(bits); \
    const int exponent = int(bits >> M & ((1 << E) - 1)) - ((1 << (E - 1)) - 1); \
    const int greatest = (1 << (exponent_bits - 1)) - 1; \
    const U sign = bits >> (E + M) << (E + M); \
    return bit_cast<F>(exponent > greatest ? sign | U((1 << E) - 1) << M : exponent <= -greatest ? sign : bits); \
  }
REAL(f32, i32, u32, 8, 23, f)
REAL(f64, i64, u64, 11, 52, )

#define UNARY(op, name) \
  INLINE f32 op_##op(f32 x) { return name##f(x); } \
  INLINE f64 op_##op(f64 x) { return name(x); }
#define BINARY(op, name) \
  INLINE f32 op_##op(f32 x, f32 y) { return name##f(x, y); } \
  INLINE f64 op_##op(f64 x, f64 y) { return name(x, y); }
UNARY(abs, fabs) UNARY(acos, acos) UNARY(acosh, acosh) UNARY(asin, asin) UNARY(asinh, asinh) UNARY(atan, atan)
UNARY(atanh, atanh) UNARY(cbrt, cbrt) UNARY(ceil, ceil) UNARY(cosh, cosh) UNARY(cosine, cos) UNARY(erf, erf)
UNARY(erf_inv, erfinv) UNARY(erfc, erfc) UNARY(exponential, exp) UNARY(exponential_minus_one, expm1)
UNARY(floor, floor) UNARY(lgamma, lgamma) UNARY(log, log) UNARY(log_plus_one, log1p) UNARY(round_nearest_afz, round)
UNARY(round_nearest_even, rint) UNARY(rsqrt, rsqrt) UNARY(sine, sin) UNARY(sinh, sinh) UNARY(sqrt, sqrt)
UNARY(tan, tan) UNARY(tanh, tanh)
BINARY(atan2, atan2) BINARY(next_after, nextafter) BINARY(power, pow) BINARY(remainder, fmod)

GENERIC T op_square(T x) { return op_multiply(x, x); }
GENERIC T op_clamp(T least, T x, T greatest) { return op_minimum(op_maximum(x, least), greatest); }
