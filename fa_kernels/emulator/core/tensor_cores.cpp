// The Tensor Cores' arithmetic, as an H100 does it.
//
// One step adds k exact products to the accumulator. Every term is aligned to the largest exponent
// among them (a product's is the sum of its factors'), and cut off 25 bits below it. The exact sum
// of what is left is rounded toward zero to fp32, or to nearest if the accumulator is fp16.
#include "machine.hpp"

namespace {

using Floats = float __attribute__((vector_size(32), aligned(4)));
using Ints = i32 __attribute__((vector_size(32), aligned(4)));

constexpr i32 kKeptBits = 25, kCoarseBits = 13;
constexpr i32 kZeroExponent = -1000, kSpecialExponent = 5000;  // The latter: infinity or NaN.
constexpr u32 kMaxA = 64 * 32, kMaxB = 32 * 256;

inline i32 exponent_of(float value, i32 lowest) {
  i32 magnitude = bits_as<u32>(value) & 0x7FFFFFFF, exponent = max((magnitude >> 23) - 127, lowest);
  return magnitude == 0 ? kZeroExponent : magnitude >= 0x7F800000 ? kSpecialExponent : exponent;
}

i32 lowest_exponent(Type type) {
  return type == Type::E4M3 ? -6 : type == Type::F16 || type == Type::E5M2 ? -14 : -126;
}

void unpack_factors(Type type, const u32* __restrict bits, u32 size, float* __restrict values,
                    i32* __restrict exponents) {
  size &= ~7u;  // It is a multiple already; this spares the loops their tails.
  if (type == Type::F16) {
    for (u32 i = 0; i < size; ++i) values[i] = from_f16(bits[i]);
  } else if (bits_of(type) == 8) {
    for (u32 i = 0; i < size; ++i) values[i] = decode(bits[i], type);
  } else {
    u32 shift = type == Type::BF16 ? 16 : 0;
    for (u32 i = 0; i < size; ++i) values[i] = bits_as<float>(bits[i] << shift & 0xFFFFE000);
  }
  i32 lowest = lowest_exponent(type);
  for (u32 i = 0; i < size; ++i) exponents[i] = exponent_of(values[i], lowest);
}

// One output, for any exponents.
__attribute__((noinline)) float dot(const Product& p, const float* a, const float* b, float c,
                                    i32 top) {
  bool special = top > kSpecialExponent / 2;
  double scale = special ? 1 : power_of_two((p.coarse ? kCoarseBits : kKeptBits) - max(top, -300));
  auto kept = [&](double term) { return special ? term : __builtin_trunc(term * scale); };
  double sum = kept(c) + 0.0;
  for (u32 k = 0; k < p.k; ++k) sum += kept(double(a[k]) * b[k * p.n]);
  sum /= scale;
  if (p.c == Type::F16) return decode(encode(sum, Type::F16), Type::F16);
  Round round = __builtin_fabs(sum) >= 0x1p128 ? Round::Nearest : Round::Zero;
  u32 dropped = p.coarse && !special ? 23 - kCoarseBits : 0;
  return bits_as<float>(u32(encode(sum, Type::F32, round) >> dropped << dropped));
}

// Eight neighbouring outputs.
template <u32 K>
inline void dot8(const Product& p, const float* a, const i32* a_exponents, const float* b,
                 const i32* b_exponents, float* c) {
  const u32 n = p.n;
  Floats old = *reinterpret_cast<Floats*>(c);
  Ints magnitude = Ints(old) & 0x7FFFFFFF, top = (magnitude >> 23) - 127;
  i32 lowest = lowest_exponent(p.c);
  top = top < lowest ? lowest : top;
  top = magnitude == 0 ? kZeroExponent : magnitude >= 0x7F800000 ? kSpecialExponent : top;
#pragma GCC unroll 16
  for (u32 k = 0; k < K; ++k) {
    Ints exponent = *reinterpret_cast<const Ints*>(b_exponents + k * n) + a_exponents[k];
    top = exponent > top ? exponent : top;
  }
  // Within these exponents floats hold every product that matters, and the result is normal.
  Ints bounded = top < kZeroExponent / 2 ? 0 : top;
  Ints extreme = (bounded < -100) | (bounded > 120);
  u64 any[4];
  memcpy(any, &extreme, sizeof any);
  if (any[0] | any[1] | any[2] | any[3] || p.c != Type::F32 || K > 16) {
    for (u32 j = 0; j < 8; ++j) c[j] = dot(p, a, b + j, c[j], top[j]);
    return;
  }
  Floats scale = Floats((kKeptBits + 127 - bounded) << 23);
  Ints sum = {};
#pragma GCC unroll 16
  for (u32 k = 0; k < K; ++k) {
    sum +=
        __builtin_convertvector(*reinterpret_cast<const Floats*>(b + k * n) * a[k] * scale, Ints);
  }
  // The accumulator's term may carry the sum past 31 bits, so go on with a sign and a magnitude.
  using Words = u32 __attribute__((vector_size(32)));
  Ints term = __builtin_convertvector(old * scale, Ints);
  Ints negative = ((sum & term) + ((sum ^ term) >> 1)) >> 31;
  Words total = ((Words(sum) + Words(term)) ^ Words(negative)) - Words(negative);
  Ints high = Ints(total >> 8), low = Ints(total & 0xFF);
  // Keep the leading 24 bits: as many low bits go as `high` has beyond 16.
  Ints excess = (Ints(__builtin_convertvector(high, Floats)) >> 23) - (127 + 15);
  excess = excess < 0 ? 0 : excess;
  Floats result = __builtin_convertvector(high, Floats) * 256.f +
                  __builtin_convertvector(low >> excess << excess, Floats);
  result *= Floats((bounded + 127 - kKeptBits) << 23);
  *reinterpret_cast<Ints*>(c) = Ints(result) | (negative & INT32_MIN);
}

void multiply_integers(const Product& p, const u32* a, const u32* b, u32* c) {
  for (u32 i = 0; i < p.m * p.n; ++i) {
    i64 sum = i32(c[i]);
    for (u32 k = 0; k < p.k; ++k) {
      sum += i64(extend(a[i / p.n * p.k + k], p.a)) * i64(extend(b[k * p.n + i % p.n], p.b));
    }
    c[i] = p.saturate ? saturate_s32(sum) : sum;
  }
}

}  // namespace

void multiply(const Product& p, const u32* a_bits, const u32* b_bits, u32* c_bits) {
  if (!is_float(p.a)) return multiply_integers(p, a_bits, b_bits, c_bits);
  alignas(32) float a[kMaxA], b[kMaxB];
  alignas(32) i32 a_exponents[kMaxA], b_exponents[kMaxB];
  unpack_factors(p.a, a_bits, p.m * p.k, a, a_exponents);
  unpack_factors(p.b, b_bits, p.k * p.n, b, b_exponents);
  auto step = p.k == 4 ? dot8<4> : p.k == 8 ? dot8<8> : p.k == 16 ? dot8<16> : dot8<32>;
  float* c = reinterpret_cast<float*>(c_bits);
  for (u32 j = 0; j < p.n; j += 8) {
    for (u32 i = 0; i < p.m; ++i) {
      step(p, a + i * p.k, a_exponents + i * p.k, b + j, b_exponents + j, c + i * p.n + j);
    }
  }
}
