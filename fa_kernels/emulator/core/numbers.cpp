#include "numbers.hpp"

namespace {

struct Format {
  int mantissa, min_exponent;
  u32 largest, sign;  // Bit patterns. Infinity is largest + 1, where there is one.
};

Format format_of(Type type) {
  switch (type) {
    case Type::F16:
      return {10, -14, 0x7BFF, 0x8000};
    case Type::BF16:
      return {7, -126, 0x7F7F, 0x8000};
    case Type::TF32:
      return {10, -126, 0x3FBFF, 0x40000};
    case Type::E4M3:
      return {3, -6, 0x7E, 0x80};
    case Type::E5M2:
      return {2, -14, 0x7B, 0x80};
    default:
      return {23, -126, 0x7F7FFFFF, 0x80000000};
  }
}

}  // namespace

inline double power_of_two(int exponent) { return bits_as<double>(u64(exponent + 1023) << 52); }

double decode(u64 bits, Type type) {
  switch (type) {
    case Type::F16:
      return from_f16(bits);
    case Type::BF16:
      return bits_as<float>(u32(bits << 16));
    case Type::TF32:
      return bits_as<float>(u32(bits & 0xFFFFE000));
    case Type::F64:
      return bits_as<double>(bits);
    case Type::E5M2:
      return from_f16(bits << 8);
    case Type::E4M3:
      if ((bits & 0x7F) == 0x7F) return __builtin_nan("");
      return from_f16((bits & 0x80) << 8 | (bits & 0x7F) << 7) * 256.0;
    default:
      return bits_as<float>(u32(bits));
  }
}

u64 encode(double value, Type type, Round round, bool finite) {
  if (type == Type::F64) return bits_as<u64>(value);
  Format format = format_of(type);
  int shift = type == Type::TF32 ? 13 : 0;
  if (value != value) return u64(format.sign - 1) << shift;
  bool negative = __builtin_signbit(value);
  double magnitude = __builtin_fabs(value);
  u64 bits = format.largest + !finite;
  if (magnitude != __builtin_inf()) {
    bool outward = round == (negative ? Round::Down : Round::Up);
    int exponent = max(int(bits_as<u64>(magnitude) >> 52) - 1023, format.min_exponent);
    double scaled = magnitude * power_of_two(format.mantissa - exponent);
    u64 whole = u64(scaled);
    double rest = scaled - double(whole);
    whole += round == Round::Nearest ? rest > 0.5 || (rest == 0.5 && whole & 1)
             : round == Round::Away  ? rest >= 0.5
                                     : outward && rest > 0;
    bool overflows = outward || round == Round::Nearest || round == Round::Away;
    bits = min<u64>((u64(exponent - format.min_exponent) << format.mantissa) + whole,
                    format.largest + (overflows && !finite));
  }
  return (bits | (negative ? format.sign : 0)) << shift;
}

bool is_subnormal(double value, Type type) {
  int exponent = type == Type::F64 ? -1022 : format_of(type).min_exponent;
  return value != 0 && __builtin_fabs(value) < power_of_two(exponent);
}
