// D (64, 64) = A (64, 64) B^T, with both operands laid out and described by CuTe.
#include <cute/atom/mma_atom.hpp>
#include <cute/tensor.hpp>

using namespace cute;

template <GMMA::Major kMajor, class Atom>
__device__ void multiply(const half_t* a, const half_t* b, float* d, bool a_in_registers) {
  extern __shared__ __align__(1024) half_t shared[];
  auto layout = tile_to_shape(Atom{}, Shape<_64, _64>{});
  auto sA = make_tensor(make_smem_ptr(shared), layout);
  auto sB = make_tensor(make_smem_ptr(shared + 4096), layout);
  for (int i = threadIdx.x; i < 4096; i += 128)
    sA(i / 64, i % 64) = a[i], sB(i / 64, i % 64) = b[i];
  asm volatile("fence.proxy.async;" ::: "memory");
  __syncthreads();

  int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
  float c[32] = {};
  for (int k = 0; k < 4; ++k) {
    auto describe = [&](auto& tile) -> uint64_t {
      return GMMA::make_gmma_desc<kMajor>(local_tile(tile, Shape<_64, _16>{}, make_coord(0, k)));
    };
    auto pair = [&](int down, int across) {
      return *reinterpret_cast<const uint32_t*>(a + (row + down) * 64 + 16 * k + column + across);
    };
    uint32_t r[4] = {pair(0, 0), pair(8, 0), pair(0, 8), pair(8, 8)};
#define EIGHT(i) c[i], c[i + 1], c[i + 2], c[i + 3], c[i + 4], c[i + 5], c[i + 6], c[i + 7]
    warpgroup_arrive();
    if (a_in_registers) {
      SM90_64x64x16_F32F16F16_RS<GMMA::Major::K, kMajor>::fma(
          r[0], r[1], r[2], r[3], describe(sB), EIGHT(0), EIGHT(8), EIGHT(16), EIGHT(24));
    } else {
      SM90_64x64x16_F32F16F16_SS<kMajor, kMajor>::fma(describe(sA), describe(sB), EIGHT(0),
                                                      EIGHT(8), EIGHT(16), EIGHT(24));
    }
    warpgroup_commit_batch();
    warpgroup_wait<0>();
  }
  for (int i = 0; i < 32; ++i) {
    warpgroup_fence_operand(c[i]);
    d[(row + i / 2 % 2 * 8) * 64 + i / 4 * 8 + column + i % 2] = c[i];
  }
}

#define KERNEL(major, swizzle)                                                                    \
  __global__ void major##_##swizzle(const half_t* a, const half_t* b, float* d, bool registers) { \
    multiply<GMMA::Major::major, GMMA::Layout_##major##_##swizzle##_Atom<half_t>>(a, b, d,        \
                                                                                  registers);     \
  }
#define KERNELS(major) \
  KERNEL(major, INTER) KERNEL(major, SW32) KERNEL(major, SW64) KERNEL(major, SW128)
KERNELS(K)
KERNELS(MN)
