// Views of memory that Python owns.
#pragma once

#include <cstdint>

namespace rollout {

template <class T>
struct Span {
  T* data = nullptr;
  int64_t size = 0;

  T& operator[](int64_t index) const { return data[index]; }
  T* begin() const { return data; }
  T* end() const { return data + size; }
};

// Row-major and contiguous.
template <class T>
struct Grid {
  T* data = nullptr;
  int64_t rows = 0;
  int64_t columns = 0;

  T* row(int64_t index) const { return data + index * columns; }
  bool has_shape(int64_t height, int64_t width) const { return rows == height && columns == width; }
};

}  // namespace rollout
