// One common CuTe mistake a line. Each comment holds words that its explanation must contain.
// clang-format off
#include <cute/tensor.hpp>
using namespace cute;
using Wide = Copy_Atom<UniversalCopy<uint128_t>, half_t>;
using Zfill = Copy_Atom<SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint128_t>, half_t>;
using Mma = MMA_Atom<SM80_16x8x16_F32F16F16F32_TN>;
using Rows = Layout<Shape<_4, _6>, Stride<_6, _1>>;
template <class T, int... N> __device__ auto registers() { return make_tensor<T>(Shape<Int<N>...>{}); }
template <int... N> __device__ auto view(half_t* p) { return make_tensor(p, Layout<Shape<Int<N>...>>{}); }

__global__ void strided(half_t* p) { copy(Wide{}, make_tensor(p, Layout<_8, _2>{}), make_tensor(p, Layout<_8>{})); }  // In the src tensor | source: _8:_2
__global__ void run_time_stride(half_t* p, int s) { copy(Wide{}, make_tensor(p, Layout<_8>{}), make_tensor(p, make_layout(_8{}, s))); }  // In the dst tensor | destination: _8:? | only at run time
__global__ void few_values() { make_tiled_copy(Wide{}, Layout<Shape<_4, _8>>{}, Layout<Shape<_1, _4>>{}); }  // number of values | third argument
__global__ void few_threads() { make_tiled_copy(Copy_Atom<SM75_U32x4_LDSM_N, half_t>{}, Layout<Shape<_4, _4>>{}, Layout<Shape<_1, _8>>{}); }  // 32 for ldmatrix
__global__ void short_mode(half_t* p) { copy(Wide{}, make_tensor(p, Layout<_4>{}), make_tensor(p, Layout<_4>{})); }  // retile_D | source: _4:_1
__global__ void copy_ranks(half_t* p) { copy(Wide{}, view<8, 2>(p), view<8, 2, 3>(p)); }  // same number of modes | destination: (_8,_2,_3):(_1,_8,_16)
__global__ void copy_sizes(half_t* p) { copy(Wide{}, view<8, 2>(p), view<8, 4>(p)); }  // different sizes | source: (_8,_2):(_1,_8)
__global__ void untagged(half_t* p) { copy(Zfill{}, make_tensor(p, Layout<_8>{}), make_tensor(p, Layout<_8>{})); }  // make_gmem_ptr
__global__ void uneven_stride() { composition(Rows{}, Layout<_2, _6>{}); }  // A's shape: (_4,_6) | B's stride: _6
__global__ void uneven_extent() { composition(Rows{}, Layout<_6, _1>{}); }  // point by point | B's extent: _6
__global__ void narrow_tile() { tile_to_shape(Layout<Shape<_8, _64>>{}, Shape<_8, _32>{}); }  // shape: (_8,_64) | to fill: (_8,_32)
__global__ void long_tiler(half_t* p) { local_tile(view<4, 6>(p), Shape<_2, _2, _2>{}, make_coord(0, 0, 0)); }  // Step<_1, X, _1> | tiler: (_2,_2,_2)
__global__ void overlapping() { complement(Layout<Shape<_2, _4>, Stride<_2, _3>>{}, _24{}); }  // must not overlap
__global__ void long_stride(int* p) { *p = make_layout(make_shape(4, 6), make_stride(1, 2, 3))(5); }  // one stride for each extent | stride: (?,?,?)
__global__ void long_coordinate(int* p) { *p = Rows{}(1, 2, 3); }  // one entry for each mode | coordinate: (?,?,?) | shape: (_4,_6)
__global__ void long_slice(half_t* p) { view<4, 6>(p)(_, 2, 3); }  // one entry for each mode | coordinate: (_,?,?)
__global__ void gemm_shapes() { auto c = registers<float, 4, 1, 1>(); gemm(Mma{}, registers<half_t, 8, 1, 1>(), registers<half_t, 4, 2, 1>(), c); }  // (N, K) | B: (_4,_2,_1)
__global__ void gemm_operand() { auto c = registers<float, 4>(); gemm(Mma{}, registers<half_t, 4>(), registers<half_t, 4>(), c); }  // Operand A
__global__ void gemm_memory(half_t* p) { auto c = registers<float, 4, 1, 1>(); gemm(Mma{}, make_tensor(make_gmem_ptr(p), Shape<_8, _1, _1>{}), registers<half_t, 4, 1, 1>(), c); }  // reads registers
__global__ void run_time_shape(int n) { make_tensor<float>(make_shape(n, _4{})); }  // known at compile time | (?,_4)
__global__ void swizzle() { Swizzle<3, 3, 2>{}(1); }  // S must be at least B
__global__ void no_such_mode(int* p) { *p = size<5>(Layout<Shape<_3, _7>>{}); }  // Modes count from 0
__global__ void one_declaration(half_t* p) { Tensor a = view<4, 6>(p), b = view<8, 2>(p); }  // statement of its own
__global__ void no_short_name() { Shape<_4, _100> shape; }  // Int<100>
__global__ void numbers_for_types() { Shape<4, 8> shape; }  // types, not numbers
__global__ void no_such_atom() { Copy_Atom<SM80_CP_ASYNC<uint128_t>, half_t> atom; }  // SM80_CP_ASYNC_CACHEGLOBAL
