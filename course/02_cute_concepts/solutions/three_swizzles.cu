#include "round_trip.cuh"

template <int D>
using Rows = Layout<Shape<_8, Int<D>>, Stride<Int<D>, _1>>;

// Two rows share a 128-byte line, so 4 of 8 rows collide, and the line number tells them apart.
__global__ void d32(const void* x, void* y) {
  round_trip<32>(composition(Swizzle<2, 3, 3>{}, Rows<32>{}), x, y);
}

__global__ void d64(const void* x, void* y) {
  round_trip<64>(composition(Swizzle<3, 3, 3>{}, Rows<64>{}), x, y);
}

// A row has 16 chunks, so the row number begins 4 bits above the chunk number.
__global__ void d128(const void* x, void* y) {
  round_trip<128>(composition(Swizzle<3, 3, 4>{}, Rows<128>{}), x, y);
}
