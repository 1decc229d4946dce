// Kernels for test_fragments.py, which fill fragments with foreach_ij and mark (p, q) with map.
#include "fa_kernels/gemm/cuda/fragments.cuh"
#include "fa_kernels/gemm/cuda/fragments_cute.cuh"

namespace wmma = nvcuda::wmma;
using fa::gemm::foreach_ij, fa::gemm::Fragment16, fa::gemm::map;

// Counts the slots in which a fragment built in registers differs from the one that WMMA loads.
template <class Use, class T, class Major>
__device__ int differences(const float* values, int p, int q) {
  constexpr bool kRows = !std::is_same_v<Major, wmma::col_major>;
  __shared__ __align__(32) char memory[256 * sizeof(T)];
  T* staged = reinterpret_cast<T*>(memory);
  for (int n = threadIdx.x; n < 256; n += 32) {
    staged[kRows ? n : n % 16 * 16 + n / 16] = T(n / 16 == p && n % 16 == q ? -1.0f : values[n]);
  }
  __syncwarp();
  Fragment16<Use, T, Major> loaded, built;
  if constexpr (std::is_void_v<Major>) {
    wmma::load_matrix_sync(loaded, staged, 16, wmma::mem_row_major);
  } else {
    wmma::load_matrix_sync(loaded, staged, 16);
  }
  foreach_ij(built, [&](int slot, int i, int j) { built.x[slot] = T(values[16 * i + j]); });
  map(built, p, q, [&](int slot) { built.x[slot] = T(-1.0f); });
  int count = 0;
  for (int slot = 0; slot < built.num_elements; ++slot) {
    count += float(built.x[slot]) != float(loaded.x[slot]);
  }
  return count;
}

__global__ void against_wmma(const float* values, int p, int q, int* counts) {
  using wmma::accumulator, wmma::col_major, wmma::matrix_a, wmma::matrix_b, wmma::row_major;
  atomicAdd(counts + 0, differences<matrix_a, half, row_major>(values, p, q));
  atomicAdd(counts + 1, differences<matrix_a, half, col_major>(values, p, q));
  atomicAdd(counts + 2, differences<matrix_b, half, row_major>(values, p, q));
  atomicAdd(counts + 3, differences<matrix_b, half, col_major>(values, p, q));
  atomicAdd(counts + 4, differences<matrix_a, __nv_bfloat16, row_major>(values, p, q));
  atomicAdd(counts + 5, differences<matrix_b, __nv_bfloat16, col_major>(values, p, q));
  atomicAdd(counts + 6, differences<accumulator, float, void>(values, p, q));
  atomicAdd(counts + 7, differences<accumulator, half, void>(values, p, q));
}

// c = a · bᵀ for 32 × 16 matrices, by four warps, with -1 at (p, q) of both.
__global__ void with_cute(const float* a, const float* b, int p, int q, float* c) {
  using namespace cute;
  const auto mma = make_tiled_mma(SM80_16x8x16_F32F16F16F32_TN{}, Layout<Shape<_2, _2>>{});
  const auto thread = mma.get_slice(threadIdx.x);
  const auto in_a = thread.partition_A(make_identity_tensor(Shape<_32, _16>{}));
  const auto in_b = thread.partition_B(make_identity_tensor(Shape<_32, _16>{}));
  const auto in_c = thread.partition_C(make_identity_tensor(Shape<_32, _32>{}));
  auto rA = make_tensor<half_t>(shape(in_a));
  auto rB = make_tensor<half_t>(shape(in_b));
  auto rC = make_tensor<float>(shape(in_c));
  foreach_ij(in_a, [&](int slot, int i, int j) { rA(slot) = half_t(a[16 * i + j]); });
  foreach_ij(in_b, [&](int slot, int i, int j) { rB(slot) = half_t(b[16 * i + j]); });
  map(in_a, p, q, [&](int slot) { rA(slot) = half_t(-1); });
  map(in_b, p, q, [&](int slot) { rB(slot) = half_t(-1); });
  clear(rC);
  cute::gemm(mma, rA, rB, rC);
  foreach_ij(in_c, [&](int slot, int i, int j) { c[32 * i + j] = rC(slot); });
}
