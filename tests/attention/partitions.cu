// Counts, for each thread, where the attention kernels' index arithmetic differs from what CuTe
// derives from the same TiledMMA, TiledCopy and swizzled layout.
#include "fa_kernels/attention/cuda/sm80_mma.cuh"

using namespace fa;

using Warps = WarpGrid<__half, 2, 2>;
using Result = Accumulator<Warps, 64, 128>;
using Shared = SharedTile<__half, 64, 128>;
using Copies = TileCopy<__half, 128, 128>;

__global__ void compare(int* mismatches) {
  __shared__ Shared tile;
  Tensor identity = make_identity_tensor(Shape<_64, _128>{});
  int wrong[3] = {};

  Result result;
  Tensor owned = Warps::Tiled{}.get_slice(threadIdx.x).partition_C(identity);
  auto where = Result::coordinates();
  for (int r = 0; r < Result::kRows; ++r) {
    for (int c = 0; c < Result::kCols; ++c) {
      auto expected = owned(int(&result.rows()(r, c) - result.values[0][0]));
      wrong[0] += get<0>(expected) != where.row(r) || get<1>(expected) != where.column(c);
      wrong[1] += tile.at(where.row(0), where.column(0), where.row(r) - where.row(0),
                          where.column(c) - where.column(0)) !=
                  tile.values + Shared::Swizzled{}(where.row(r), where.column(c));
    }
  }

  Tensor chunks = Copies::Tiled::get_slice(threadIdx.x).partition_S(identity);
  int pass = 0;
  auto record = [&](int row) {
    wrong[2] += row != get<0>(chunks(0, pass++, 0));
    return reinterpret_cast<const __half*>(mismatches);
  };
  Copies(128).gather(record, tile, 0);
  await_loads();
  wrong[2] += pass != size<1>(chunks);

  for (int i = 0; i < 3; ++i) mismatches[i * 128 + threadIdx.x] = wrong[i];
}
