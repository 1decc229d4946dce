// Printing and drawing CuTe objects from inside a kernel. Launch it with teach.cute.run.
//
// Each call prints one tab-separated record, which run() takes out of the output and turns into a
// picture. Only thread 0 of block 0 prints, so the calls can stay in a kernel that does real work.
#pragma once

#include <cute/layout.hpp>
#include <cute/swizzle_layout.hpp>

// Declared only: a cell that uses nothing but layouts need not pay for compiling the rest of CuTe.
namespace cute {
template <class, class, class>
struct TiledCopy;
template <class, class, class>
struct TiledMMA;
}  // namespace cute

namespace draw_detail {

template <class... Fields>
__device__ void record(const char* kind, const char* name, Fields const&... fields) {
  using cute::print;
  if (!cute::thread0()) return;
  printf("@draw\t%s\t%s", kind, name);
  ((printf("\t"), print(fields)), ...);
  printf("\n");
}

// Every element's offset from `base`. Taking addresses works for any layout, swizzled or not.
template <class View, class Element>
struct Offsets {
  View const& view;
  Element const* base;
};

template <class View, class Element>
__device__ void print(Offsets<View, Element> const& offsets) {
#pragma unroll 1
  for (int i = 0; i < cute::size(offsets.view.shape()); ++i) {
    printf("%d ", int(&offsets.view(i) - offsets.base));
  }
}

}  // namespace draw_detail

// Prints "name: value" on a line of its own, for anything that cute::print knows.
template <class... Values>
__device__ void show(const char* name, Values const&... values) {
  using cute::print;
  if (!cute::thread0()) return;
  printf("%s:", name);
  ((printf(" "), print(values)), ...);
  printf("\n");
}

// The offset of each coordinate.
template <class Shape, class Stride>
__device__ void draw(const char* name, cute::Layout<Shape, Stride> const& layout) {
  draw_detail::record("layout", name, layout);
}

template <class Swizzle, class Offset, class Layout>
__device__ void draw(const char* name,
                     cute::ComposedLayout<Swizzle, Offset, Layout> const& layout) {
  draw_detail::record("layout", name, layout);
}

// Which bits are XORed with which.
template <int B, int M, int S>
__device__ void draw(const char* name, cute::Swizzle<B, M, S> const& swizzle) {
  draw_detail::record("layout", name, swizzle);
}

// Which thread reads, and which writes, each element of one tile.
template <class Atom, class LayoutTV, class Tiler>
__device__ void draw(const char* name, cute::TiledCopy<Atom, LayoutTV, Tiler> const& copy) {
  draw_detail::record("copy", name, cute::product_each(cute::shape(Tiler{})), copy.get_layoutS_TV(),
                      copy.get_layoutD_TV());
}

// Which thread holds each element of A, B and C.
template <class Atom, class Warps, class Permutation>
__device__ void draw(const char* name, cute::TiledMMA<Atom, Warps, Permutation> const& mma) {
  draw_detail::record("mma", name, tile_shape(mma), mma.get_layoutA_TV(), mma.get_layoutB_TV(),
                      mma.get_layoutC_TV());
}

// The same for any layout from (thread, value) to the column-major index in a tile of `shape`.
template <class LayoutTV, class Shape>
__device__ void draw_owners(const char* name, LayoutTV const& layout, Shape const& shape) {
  draw_detail::record("owners", name, cute::product_each(shape), layout);
}

// Where the view `part` lies in the matrix `whole`. Calls with one name add to one picture: number
// them from 0, to tell threads or tiles apart.
template <class Whole, class Part>
__device__ void draw_part(const char* name, Whole const& whole, Part const& part, int number = 0) {
  using Element = typename Whole::value_type;
  using draw_detail::Offsets;
  Element const* base = &whole(0);
  if (number == 0) {
    draw_detail::record("whole", name, whole.shape(), Offsets<Whole, Element>{whole, base});
  }
  draw_detail::record("part", name, number, part.shape(), Offsets<Part, Element>{part, base});
}
