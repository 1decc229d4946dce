// Kernels that show an instruction's effect unedited: registers and shared memory as they lie.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <mma.h>

#include "fa_kernels/cuda/hopper.cuh"

using namespace fa::hopper;
using namespace nvcuda::wmma;

// Shared memory is filled from `bits`, and `layout` holds the descriptors' bits above the address.
#define WGMMA(name, instruction, d_list, rest)                                                    \
  __global__ void name(const void* bits, void* sums, unsigned long long layout) {                 \
    __shared__ __align__(1024) int tile[4096];                                                    \
    auto words = static_cast<const int*>(bits);                                                   \
    for (int i = threadIdx.x; i < 4096; i += 128) tile[i] = words[i];                             \
    fence_async_shared();                                                                         \
    __syncthreads();                                                                              \
    int d[8], *own = static_cast<int*>(sums) + 8 * threadIdx.x;                                   \
    int4 a = static_cast<const int4*>(bits)[threadIdx.x];                                         \
    for (int i = 0; i < 8; ++i) d[i] = own[i];                                                    \
    uint64_t start = layout + (shared_address(tile) >> 4);                                        \
    asm volatile("wgmma.fence.sync.aligned; wgmma.mma_async.sync.aligned." instruction " " d_list \
                 ", " rest "; wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"  \
                 : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3]), "+r"(d[4]), "+r"(d[5]),        \
                   "+r"(d[6]), "+r"(d[7])                                                         \
                 : "l"(start), "l"(start + 256), "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w)           \
                 : "memory");                                                                     \
    for (int i = 0; i < 8; ++i) own[i] = d[i];                                                    \
  }
#define EIGHT "{%0,%1,%2,%3,%4,%5,%6,%7}"
#define A_REGISTERS "{%10,%11,%12,%13}"
WGMMA(wgmma_f16, "m64n16k16.f32.f16.f16", EIGHT, "%8, %9, 1, 1, 1, 0, 0")
WGMMA(wgmma_f16_sum, "m64n32k16.f16.f16.f16", EIGHT, "%8, %9, 1, -1, 1, 0, 1")
WGMMA(wgmma_bf16, "m64n16k16.f32.bf16.bf16", EIGHT, A_REGISTERS ", %9, 0, 1, -1, 1")
WGMMA(wgmma_tf32, "m64n16k8.f32.tf32.tf32", EIGHT, A_REGISTERS ", %9, 1, 1, 1")
WGMMA(wgmma_s8, "m64n16k32.s32.s8.u8", EIGHT, "%8, %9, 1")
WGMMA(wgmma_e4m3, "m64n16k32.f32.e4m3.e4m3", EIGHT, A_REGISTERS ", %9, 1, 1, 1")

template <class Fragment>
__device__ void show(const Fragment& fragment, int*& y) {
  auto words = reinterpret_cast<const int*>(fragment.x);
  for (int i = 0; i < sizeof fragment.x / 4; ++i, y += 32) y[threadIdx.x] = words[i];
}

// The registers of each WMMA fragment, loaded both ways round.
template <int M, int N, int K, class Factor, class Stored, class Sum>
__global__ void fragments(const void* x, int* y) {
  auto factor = [&](auto fragment) {
    load_matrix_sync(fragment, static_cast<const Stored*>(x), 32);
    show(fragment, y);
  };
  factor(fragment<matrix_a, M, N, K, Factor, row_major>{});
  factor(fragment<matrix_a, M, N, K, Factor, col_major>{});
  factor(fragment<matrix_b, M, N, K, Factor, row_major>{});
  factor(fragment<matrix_b, M, N, K, Factor, col_major>{});
  for (layout_t order : {mem_row_major, mem_col_major}) {
    fragment<accumulator, M, N, K, Sum> sum;
    load_matrix_sync(sum, static_cast<const Sum*>(x), 32, order);
    show(sum, y);
  }
}
template __global__ void fragments<16, 16, 16, __half, __half, float>(const void*, int*);
template __global__ void fragments<32, 8, 16, __half, __half, __half>(const void*, int*);
template __global__ void fragments<8, 32, 16, __half, __half, float>(const void*, int*);
template __global__ void fragments<32, 8, 16, __nv_bfloat16, __nv_bfloat16, float>(const void*,
                                                                                   int*);
template __global__ void fragments<16, 16, 8, precision::tf32, float, float>(const void*, int*);
template __global__ void fragments<16, 16, 16, signed char, signed char, int>(const void*, int*);

// A box of a tensor of rank 3 goes into shared memory at `offset`, and is then added to another.
__global__ void box_3d(const __grid_constant__ CUtensorMap from,
                       const __grid_constant__ CUtensorMap to, int* raw, int bytes, int offset) {
  __shared__ __align__(1024) int tile[1024];
  __shared__ Mbarrier landed;
  for (int i = threadIdx.x; i < 1024; i += 32) tile[i] = -1;
  if (threadIdx.x == 0) landed.init(1);
  fence_async_shared();
  __syncthreads();
  if (elect_one()) {
    prefetch_map(from);
    landed.arrive_and_expect(bytes);
    tma_load(tile + offset / 4, from, landed, {8, -1, 2});
  }
  landed.wait(0);
  for (int i = threadIdx.x; i < 1024; i += 32) raw[i] = tile[i];
  if (elect_one()) {
    asm volatile(
        "cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.tile.bulk_group [%0, {0, 1, 2}], "
        "[%1];" ::"l"(&to),
        "r"(shared_address(tile) + offset)
        : "memory");
    store_commit(), store_wait();
  }
}

// stmatrix, a cp.async that fills with zeros, vector reductions, and a change of register budget.
__global__ void __launch_bounds__(128, 1) sundry(const int4* x, int4* y, float* sums) {
  __shared__ int4 tile[3][128];
  int t = threadIdx.x;
  shrink_registers<32>();
  int4 r = x[t];
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};"
      "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0+2048], {%1,%2,%3,%4};"
      "cp.async.cg.shared.global [%0+4096], [%5], 16, %6; cp.async.wait_all;" ::"r"(
          shared_address(&tile[0][t ^ 5])),
      "r"(r.x), "r"(r.y), "r"(r.z), "r"(r.w), "l"(x + t), "r"(t % 17)
      : "memory");
  __syncthreads();
  for (int i = 0; i < 3; ++i) y[128 * i + t] = tile[i][t];
  atomicAdd(reinterpret_cast<float4*>(sums) + t % 2, make_float4(1, 2, t, 0.5f));
}

// The blocks of a pair write into each other: a word by st.async, a row by a bulk copy.
__global__ void __cluster_dims__(2, 1, 1) exchange(int* y) {
  __shared__ __align__(16) int sent[32], received[64];
  __shared__ Mbarrier landed;
  auto remote = [](const void* p) {
    uint32_t address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;"
        : "=r"(address)
        : "r"(shared_address(p)), "r"(cluster_rank() ^ 1));
    return address;
  };
  int t = threadIdx.x;
  sent[t] = 100 * blockIdx.x + t;
  if (t == 0) landed.init(1), landed.arrive_and_expect(256);
  fence_barrier_init(), fence_async_shared();
  cluster_sync();
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];" ::"r"(
          remote(received + t)),
      "r"(-sent[t]), "r"(remote(&landed))
      : "memory");
  if (t == 0) {
    asm volatile(
        "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], 128, "
        "[%2];" ::"r"(remote(received + 32)),
        "r"(shared_address(sent)), "r"(remote(&landed))
        : "memory");
  }
  landed.wait(0);
  y[64 * blockIdx.x + t] = received[t], y[64 * blockIdx.x + 32 + t] = received[32 + t];
  cluster_sync();
}
