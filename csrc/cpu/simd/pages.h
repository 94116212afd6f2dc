// Writes keys and values to their pages, and moves them between pages, in the cache's type (see
// AttentionLayer).
#pragma once

#include "cpu/simd/fp8.h"
#include "cpu/simd/norm.h"
#include "cpu/simd/tile.h"

namespace rollout {
namespace {

// Normalises a query or key head if the model asks, and rotates it to `position`.
void prepare_head(const AttentionLayer& layer, const float* head, const float* norm, int position,
                  float scale, float* __restrict out) {
  float normed[kMaxHeadDim];
  if (norm) {
    rms_norm(head, norm, layer.head_dim, layer.norm_eps, normed);
    head = normed;
  }
  const int half = layer.head_dim / 2;
  const float* cos = layer.rotary + int64_t(position) * layer.head_dim;
  const float* sin = cos + half;
  for (int i = 0; i < half; ++i) {
    out[i] = (head[i] * cos[i] - head[half + i] * sin[i]) * scale;
    out[half + i] = (head[half + i] * cos[i] + head[i] * sin[i]) * scale;
  }
}

ROLLOUT_INLINE char* keys_of(const AttentionLayer& layer, int64_t page, int kv_head) {
  return layer.pages + (page * layer.kv_heads + kv_head) * layer.head_bytes;
}

// In bytes from a head's keys to its values, from `dim` on.
ROLLOUT_INLINE int values_offset(const AttentionLayer& layer, int dim = 0) {
  return (layer.head_dim + dim) * kPageSize * bytes_of(layer.type);
}

// The same, to the scales of its keys or of its values.
ROLLOUT_INLINE int scales_offset(const AttentionLayer& layer, bool of_values) {
  return layer.head_bytes - (of_values ? 1 : 2) * kPageSize * sizeof(float);
}

// One token's key or value, as the cache holds it.
template <ElementType Type>
struct StoredHead {
  static constexpr int kBytes = bytes_of(Type);
  uint8_t bytes[kMaxHeadDim * kBytes];  // zeros pad it to whole rows of a page
  float scale = 1;

  StoredHead(const float* x, int dim) {
    memset(bytes, 0, round_up(dim, kPageSize) * kBytes);
    if constexpr (Type == ElementType::kFloat32) {
      memcpy(bytes, x, dim * kBytes);
    } else if constexpr (Type == ElementType::kFp8) {
      scale = quantise_block(x, 1, dim, dim, bytes) * kFp8Unit;
    } else {
      for (int d = 0; d < dim; d += kLanes) {
        const Floats v = load_some(x + d, dim - d);
        const Words bits = Type == ElementType::kBFloat16 ? to_bfloat16(v) : to_float16(v);
        const Shorts halves = __builtin_convertvector(bits, Shorts);
        memcpy(bytes + d * kBytes, &halves, sizeof halves);
      }
    }
  }
};

template <ElementType Type>
void store_as(const AttentionLayer& layer, const float* rotated, const float* unrotated, char* page,
              int offset) {
  constexpr int kBytes = bytes_of(Type), kRowBytes = kPageSize * kBytes;
  const int dim = layer.head_dim;
  const StoredHead<Type> key(rotated, dim), value(unrotated, dim);
  for (int d = 0; d < dim; ++d) {
    memcpy(page + d * kRowBytes + offset * kBytes, key.bytes + d * kBytes, kBytes);
  }
  for (int d = 0; d < dim; d += kPageSize) {
    memcpy(page + (dim + d + offset) * kRowBytes, value.bytes + d * kBytes, kRowBytes);
  }
  if constexpr (Type == ElementType::kFp8) {
    memcpy(page + scales_offset(layer, false) + offset * sizeof(float), &key.scale, sizeof(float));
    memcpy(page + scales_offset(layer, true) + offset * sizeof(float), &value.scale, sizeof(float));
  }
}

void store_kv(const AttentionLayer& layer, const float* qkv, int kv_head, int position, int slot) {
  const float* key = qkv + (layer.heads + kv_head) * layer.head_dim;
  const float* value = key + layer.kv_heads * layer.head_dim;
  float rotated[kMaxHeadDim];
  prepare_head(layer, key, layer.key_norm, position, 1, rotated);
  with_type(layer.type, [&](auto type) {
    store_as<decltype(type)::value>(layer, rotated, value,
                                    keys_of(layer, slot / kPageSize, kv_head), slot % kPageSize);
  });
}

template <ElementType Type>
void load_slot(const AttentionLayer& layer, const char* page, int offset, float* key,
               float* value) {
  using Row = PlainRow<Type, kPageSize / kLanes>;
  const int dim = layer.head_dim;
  float scales[2] = {1, 1};
  if constexpr (Type == ElementType::kFp8) {
    for (int side = 0; side < 2; ++side) {
      scales[side] = load<float>(page + scales_offset(layer, side) + offset * sizeof(float));
    }
  }
  Floats row[Row::kVectors];
  for (int d = 0; d < dim; ++d) {
    Row::read(page + d * Row::kBytes, row);
    key[d] = row[offset / kLanes][offset % kLanes] * scales[0];
    Row::read(page + (dim + d / kPageSize * kPageSize + offset) * Row::kBytes, row);
    value[d] = row[d % kPageSize / kLanes][d % kLanes] * scales[1];
  }
}

void move_kv(const AttentionLayer& layer, int kv_head, int source, int target, int distance) {
  with_type(layer.type, [&](auto type) {
    constexpr ElementType kType = decltype(type)::value;
    float key[kMaxHeadDim], value[kMaxHeadDim], rotated[kMaxHeadDim];
    load_slot<kType>(layer, keys_of(layer, source / kPageSize, kv_head), source % kPageSize, key,
                     value);
    // The table's first cosine is its scale, which the key has already.
    prepare_head(layer, key, nullptr, distance, 1 / layer.rotary[0], rotated);
    store_as<kType>(layer, rotated, value, keys_of(layer, target / kPageSize, kv_head),
                    target % kPageSize);
  });
}

}  // namespace
}  // namespace rollout
