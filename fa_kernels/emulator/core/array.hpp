// A growable array of plain data. It builds in a fraction of std::vector's time, and the core is
// compiled on the user's machine.
#pragma once

#include <stdlib.h>
#include <string.h>

#include <new>

// Aligned for vector loads.
__attribute__((noinline)) inline void* reallocate(void* old, size_t used, size_t bytes) {
  void* fresh = aligned_alloc(64, (bytes + 63) & ~size_t(63));
  if (!fresh) throw std::bad_alloc();
  if (used) memcpy(fresh, old, used);
  free(old);
  return fresh;
}

template <class T>
struct Array {
  T* data = nullptr;
  size_t size = 0, capacity = 0;

  Array() = default;
  Array(Array&& other) noexcept : data(other.data), size(other.size), capacity(other.capacity) {
    other.data = nullptr;
  }
  ~Array() { free(data); }

  T& operator[](size_t i) const { return data[i]; }
  T* begin() const { return data; }
  T* end() const { return data + size; }
  T& back() const { return data[size - 1]; }
  void clear() { size = 0; }
  T pop() { return data[--size]; }
  void push(T value) { *extend(1) = value; }
  void drop_front(size_t count) { memmove(data, data + count, (size -= count) * sizeof(T)); }
  void assign_zeros(size_t count) {
    clear();
    if (count) memset(static_cast<void*>(extend(count)), 0, count * sizeof(T));
  }
  // Adds `count` uninitialised elements and returns the first.
  T* extend(size_t count) {
    if (size + count > capacity) {
      data = static_cast<T*>(reallocate(data, size * sizeof(T), (2 * size + count) * sizeof(T)));
      capacity = 2 * size + count;
    }
    return data + (size += count) - count;
  }
};
