// One Tensor Core instruction a kernel. A is (m, k), B is (n, k), and C is (m, n).
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <mma.h>

using namespace nvcuda::wmma;

// The fragments of the m16n8 shapes, from the figures of the PTX manual. K counts 32-bit words.
#define MMA(name, K, instruction, a_list, b_list)                                                 \
  __global__ void name(const void* a_bits, const void* b_bits, void* c_bits) {                    \
    auto a = static_cast<const int*>(a_bits), b = static_cast<const int*>(b_bits);                \
    int g = threadIdx.x / 4, t = threadIdx.x % 4, u = (t + 4) % K;                                \
    int* c = static_cast<int*>(c_bits) + 8 * g + 2 * t;                                           \
    asm("mma.sync.aligned." instruction " {%0,%1,%2,%3}, " a_list ", " b_list ", {%0,%1,%2,%3};"  \
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[64]), "+r"(c[65])                                        \
        : "r"(a[g * K + t]), "r"(a[(g + 8) * K + t]), "r"(a[g * K + u]), "r"(a[(g + 8) * K + u]), \
          "r"(b[g * K + t]), "r"(b[g * K + u]));                                                  \
  }
MMA(f16_k16, 8, "m16n8k16.row.col.f32.f16.f16.f32", "{%4,%5,%6,%7}", "{%8,%9}")
MMA(f16_k8, 4, "m16n8k8.row.col.f32.f16.f16.f32", "{%4,%5}", "{%8}")
MMA(bf16_k16, 8, "m16n8k16.row.col.f32.bf16.bf16.f32", "{%4,%5,%6,%7}", "{%8,%9}")
MMA(tf32_k8, 8, "m16n8k8.row.col.f32.tf32.tf32.f32", "{%4,%5,%6,%7}", "{%8,%9}")
MMA(tf32_k4, 4, "m16n8k4.row.col.f32.tf32.tf32.f32", "{%4,%5}", "{%8}")
MMA(s8_k32, 8, "m16n8k32.row.col.s32.s8.s8.s32", "{%4,%5,%6,%7}", "{%8,%9}")

// With `Transposed`, all three matrices lie the other way round in memory.
template <int M, int N, int K, class Factor, class Sum, class Stored, bool kTransposed>
__device__ void product(const Stored* a, const Stored* b, Sum* c) {
  fragment<matrix_a, M, N, K, Factor, std::conditional_t<kTransposed, col_major, row_major>> fa;
  fragment<matrix_b, M, N, K, Factor, std::conditional_t<kTransposed, row_major, col_major>> fb;
  fragment<accumulator, M, N, K, Sum> fc;
  layout_t order = kTransposed ? mem_col_major : mem_row_major;
  load_matrix_sync(fa, a, kTransposed ? M : K);
  load_matrix_sync(fb, b, kTransposed ? N : K);
  load_matrix_sync(fc, c, kTransposed ? M : N, order);
  mma_sync(fc, fa, fb, fc);
  store_matrix_sync(c, fc, kTransposed ? M : N, order);
}

#define WMMA(name, M, N, K, Factor, Sum, Stored)                                    \
  __global__ void name(const Stored* a, const Stored* b, Sum* c, bool transposed) { \
    transposed ? product<M, N, K, Factor, Sum, Stored, true>(a, b, c)               \
               : product<M, N, K, Factor, Sum, Stored, false>(a, b, c);             \
  }
WMMA(wmma_f16, 16, 16, 16, __half, float, __half)
WMMA(wmma_f16_sum, 16, 16, 16, __half, __half, __half)
WMMA(wmma_tall, 32, 8, 16, __half, float, __half)
WMMA(wmma_wide, 8, 32, 16, __nv_bfloat16, float, __nv_bfloat16)
WMMA(wmma_tf32, 16, 16, 8, precision::tf32, float, float)
WMMA(wmma_f64, 8, 8, 4, double, double, double)
WMMA(wmma_s8, 16, 16, 16, signed char, int, signed char)

// Four 8x8 matrices into registers, plain and transposed; the first is then transposed in place.
__global__ void matrix_loads(const short* x, short* y) {
  __shared__ __align__(16) short tile[256];
  for (int i = threadIdx.x; i < 256; i += 32) tile[i] = x[i];
  __syncwarp();
  unsigned row = __cvta_generic_to_shared(tile + 8 * threadIdx.x), r[9];
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(row));
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(r[4]), "=r"(r[5]), "=r"(r[6]), "=r"(r[7])
               : "r"(row));
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(r[8]) : "r"(r[0]));
  for (int i = 0; i < 9; ++i) reinterpret_cast<unsigned*>(y)[32 * i + threadIdx.x] = r[i];
}
