// Kinds of number. A product of two of them is a few real products of their parts:
// mac(d, a, b, sign) means "part d of D += sign · part a of A · part b of B".
#pragma once

#include "fa_kernels/gemm/cuda/layouts.cuh"
#include "fa_kernels/gemm/cuda/params.cuh"

namespace fa::gemm {

struct Real {
  static constexpr int kParts = 1;
  template <class Mac>
  static FA_INLINE void multiply(Mac mac) {
    mac(0, 0, 0, +1);
  }
};

// region: numbers
struct Complex {  // x + y·i, where i² = -1
  static constexpr int kParts = 2;
  template <class Mac>
  static FA_INLINE void multiply(Mac mac) {
    mac(0, 0, 0, +1), mac(1, 0, 1, +1), mac(0, 1, 1, -1), mac(1, 1, 0, +1);
  }
};

struct Dual {  // x + y·ε, where ε² = 0
  static constexpr int kParts = 2;
  template <class Mac>
  static FA_INLINE void multiply(Mac mac) {
    mac(0, 0, 0, +1), mac(1, 0, 1, +1), mac(1, 1, 0, +1);
  }
};
// endregion

}  // namespace fa::gemm
