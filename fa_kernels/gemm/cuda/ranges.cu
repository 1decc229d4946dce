// Keeps error-corrected FP32 right beyond half's range. `measure` runs before the GEMM, which
// scales by what it finds, and `repair` after it.
#include "fa_kernels/gemm/cuda/operators/split.cuh"

using namespace fa::gemm;

// (batches, count, depth): the rows of A or D, or the columns of B or D.
struct Vectors {
  float* data;
  long long batch_stride, stride, depth_stride;
  int count;

  __device__ float& at(int batch, int index, int k) const {
    return data[batch * batch_stride + index * stride + k * depth_stride];
  }
};

constexpr int kThreads = 256;
constexpr int kPatch = 128;  // A block takes a square of this many vectors and depths.

struct Patch {
  int batch, index, k;
  __device__ Patch(const Vectors& x, int depth) {
    const unsigned across = ceil_div(depth, kPatch), down = ceil_div(x.count, kPatch);
    batch = blockIdx.x / (across * down);
    index = blockIdx.x / across % down * kPatch;
    k = blockIdx.x % across * kPatch;
  }
};

__device__ void include(Range& range, float x) {
  const uint32_t bits = __float_as_uint(fabsf(x));
  range = {max(range.largest, bits), max(range.smallest_negated, 0u - bits)};
}

__device__ void publish(Range* to, Range range) {
  atomicMax(&to->largest, range.largest);
  atomicMax(&to->smallest_negated, range.smallest_negated);
}

// ranges: (batches, a.count + b.count), zeroed. blockIdx.y is 0 for A's rows and 1 for B's
// columns. Lanes run along whichever way is contiguous.
extern "C" __global__ void __launch_bounds__(kThreads)
    measure(Vectors a, Vectors b, int batches, int depth, int* ranges) {
  const Vectors x = blockIdx.y ? b : a;
  const Patch patch(x, depth);
  if (patch.batch >= batches) return;
  Range* found = reinterpret_cast<Range*>(ranges) + size_t(patch.batch) * (a.count + b.count) +
                 (blockIdx.y ? a.count : 0);
  // Reading the last element again changes no range, and needs no branch.
  const auto at = [&](int index, int k) {
    return x.at(patch.batch, min(patch.index + index, x.count - 1), min(patch.k + k, depth - 1));
  };

  const bool along_depth = x.depth_stride < x.stride;
  const int index = along_depth ? threadIdx.x / 8 : threadIdx.x % kPatch;
  if (along_depth) {  // Eight lanes share a vector, and read a sector at a time.
#pragma unroll 1
    for (int mine = index; mine < kPatch; mine += kThreads / 8) {
      Range range{};
#pragma unroll
      for (int k = 0; k < kPatch; k += 8) include(range, at(mine, k + threadIdx.x % 8));
#pragma unroll
      for (int other = 1; other < 8; other *= 2) {
        range = {max(range.largest, __shfl_xor_sync(~0u, range.largest, other)),
                 max(range.smallest_negated, __shfl_xor_sync(~0u, range.smallest_negated, other))};
      }
      if (threadIdx.x % 8 == 0 && patch.index + mine < x.count) {
        publish(found + patch.index + mine, range);
      }
    }
  } else if (patch.index + index < x.count) {
    Range range{};
#pragma unroll 16
    for (int k = 0; k < kPatch; k += 2) include(range, at(index, k + threadIdx.x / kPatch));
    publish(found + patch.index + index, range);
  }
}

// For WGMMA: writes B, scaled and split, to parts (2, batches, depth, pitch), where pitch is even.
extern "C" __global__ void __launch_bounds__(kThreads)
    split(Vectors b, int rows, int batches, int depth, const int* ranges, half* parts, int pitch) {
  const Patch patch(b, depth);
  const int j = patch.index + threadIdx.x % (kPatch / 2) * 2, next = min(j + 1, b.count - 1);
  if (j >= b.count) return;
  const Range* found =
      reinterpret_cast<const Range*>(ranges) + size_t(patch.batch) * (rows + b.count) + rows;
  const float2 scale{power_of_two(found[j].exponent()), power_of_two(found[next].exponent())};
  half* high = parts + size_t(patch.batch) * depth * pitch + j;
  half* low = high + size_t(batches) * depth * pitch;

  constexpr int kStep = kThreads / (kPatch / 2), kTogether = 8;
#pragma unroll 1
  for (int first = patch.k + threadIdx.x / (kPatch / 2); first < min(patch.k + kPatch, depth);
       first += kStep * kTogether) {
    float2 x[kTogether];
#pragma unroll
    for (int n = 0; n < kTogether; ++n) {
      const int k = min(first + n * kStep, depth - 1);
      x[n] = {b.at(patch.batch, j, k) * scale.x, b.at(patch.batch, next, k) * scale.y};
    }
#pragma unroll
    for (int n = 0; n < kTogether; ++n) {
      const int k = first + n * kStep;
      if (k >= depth) break;
      HalfSplit::split(x[n], reinterpret_cast<uint32_t&>(high[size_t(k) * pitch]),
                       reinterpret_cast<uint32_t&>(low[size_t(k) * pitch]));
    }
  }
}

// A scaled value under `floor` loses up to floor · 2^-22 in the split, and meets a value under
// 2^15. Over all depths, that can matter only in a scaled result under depth · floor · 2^17. A
// block looks for such results in one vector of D, if its operand had such values at all, and
// computes them again in FP32. That also gives infinities and NaNs their usual meaning.
//
// One launch takes the rows and the next the columns, with x and y exchanged. `first` and
// `other_first` say where their ranges start.
extern "C" __global__ void __launch_bounds__(kThreads)
    repair(Vectors x, Vectors y, Vectors d, int depth, const int* ranges, int first,
           int other_first, float floor) {
  const int batch = blockIdx.x / x.count, i = blockIdx.x % x.count, lane = lane_index();
  const Range* found = reinterpret_cast<const Range*>(ranges) + size_t(batch) * (x.count + y.count);
  const Range mine = found[first + i];
  if (!mine.exceeds(floor)) return;

  for (int start = threadIdx.x - lane; start < y.count; start += kThreads) {
    bool suspect = false;
    if (const int j = start + lane; j < y.count) {
      const Range other = found[other_first + j];
      const float scaled = ldexpf(fabsf(d.at(batch, i, j)), mine.exponent() + other.exponent());
      const bool trusted =
          isfinite(scaled) && (scaled >= depth * floor * 0x1p17f || !other.largest);
      suspect = !mine.finite() || !trusted;
    }
    for (unsigned todo = __ballot_sync(~0u, suspect); todo; todo &= todo - 1) {
      const int j = start + __ffs(todo) - 1;
      float sum = 0;
#pragma unroll 8
      for (int k = lane; k < depth; k += 32) sum = fmaf(x.at(batch, i, k), y.at(batch, j, k), sum);
#pragma unroll
      for (int other = 1; other < 32; other *= 2) sum += __shfl_xor_sync(~0u, sum, other);
      if (lane == j - start) d.at(batch, i, j) = sum;
    }
  }
}
