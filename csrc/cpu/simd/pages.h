// Writes keys and values to their pages, and moves them between pages, in the cache's type (see
// AttentionLayer).
#pragma once

#include "cpu/simd/fp8.h"
#include "cpu/simd/norm.h"
#include "cpu/simd/tile.h"
#include "cpu/simd/transpose.h"

namespace rollout {
namespace {

// The cosines, and then the sines.
ROLLOUT_INLINE const float* angles_at(const AttentionLayer& layer, int position) {
  return layer.rotary + position * layer.rotary_stride;
}

ROLLOUT_INLINE const float* angles_of_row(const AttentionLayer& layer, int64_t row, int position) {
  if (!layer.row_angles) return angles_at(layer, position);
  return layer.row_angles + row * layer.rotary_stride;
}

// Writes only the first `rotary_dim` dimensions.
ROLLOUT_INLINE void rotate(const AttentionLayer& layer, const float* head, const float* angles,
                           float scale, float* __restrict out) {
  const int half = layer.rotary_dim / 2;
  const float *cos = angles, *sin = angles + half;
  for (int i = 0; i < half; ++i) {
    out[i] = (head[i] * cos[i] - head[half + i] * sin[i]) * scale;
    out[half + i] = (head[half + i] * cos[i] + head[i] * sin[i]) * scale;
  }
}

// Normalises a query or key head if the model asks, and rotates it.
void prepare_head(const AttentionLayer& layer, const float* head, const float* norm,
                  const float* angles, float scale, float* __restrict out) {
  float normed[kMaxHeadDim];
  if (norm) {
    rms_norm(head, norm, layer.head_dim, layer.norm_eps, normed);
    head = normed;
  }
  rotate(layer, head, angles, scale, out);
  for (int i = layer.rotary_dim; i < layer.head_dim; ++i) out[i] = head[i] * scale;
}

ROLLOUT_INLINE char* keys_of(const AttentionLayer& layer, int64_t page, int kv_head) {
  return layer.pages + (page * layer.kv_heads + kv_head) * layer.head_bytes;
}

// In bytes from a head's keys to its values, from `dim` on.
ROLLOUT_INLINE int values_offset(const AttentionLayer& layer, int dim = 0) {
  return ((layer.latent ? layer.rotary_dim : layer.head_dim) + dim) * kPageSize *
         bytes_of(layer.type);
}

// The same, to the scales of its keys or of its values.
ROLLOUT_INLINE int scales_offset(const AttentionLayer& layer, bool of_values) {
  return layer.head_bytes - (of_values || layer.latent ? 1 : 2) * kPageSize * sizeof(float);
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
void store_scale(const AttentionLayer& layer, bool of_values, float scale, char* page, int offset) {
  if constexpr (Type == ElementType::kFp8) {
    memcpy(page + scales_offset(layer, of_values) + offset * sizeof scale, &scale, sizeof scale);
  }
}

template <ElementType Type>
float load_scale(const AttentionLayer& layer, bool of_values, const char* page, int offset) {
  if constexpr (Type != ElementType::kFp8) return 1;
  return load<float>(page + scales_offset(layer, of_values) + offset * sizeof(float));
}

// A latent cache does not read `value`.
template <ElementType Type>
void store_slot(const AttentionLayer& layer, const float* key, const float* value, char* page,
                int offset) {
  constexpr int kBytes = bytes_of(Type), kRowBytes = kPageSize * kBytes;
  const int dim = layer.head_dim;
  const StoredHead<Type> stored_key(key, dim);
  for (int d = 0; d < dim; ++d) {
    memcpy(page + d * kRowBytes + offset * kBytes, stored_key.bytes + d * kBytes, kBytes);
  }
  store_scale<Type>(layer, false, stored_key.scale, page, offset);
  if (layer.latent) return;
  const StoredHead<Type> stored_value(value, dim);
  for (int d = 0; d < dim; d += kPageSize) {
    memcpy(page + (dim + d + offset) * kRowBytes, stored_value.bytes + d * kBytes, kRowBytes);
  }
  store_scale<Type>(layer, true, stored_value.scale, page, offset);
}

void store_kv(const AttentionLayer& layer, const float* qkv, int kv_head, int row, int position,
              int slot) {
  const float* key = qkv + (layer.heads + kv_head) * layer.head_dim;
  const float* value = layer.latent ? nullptr : key + layer.kv_heads * layer.head_dim;
  float rotated[kMaxHeadDim];
  prepare_head(layer, key, layer.key_norm, angles_of_row(layer, row, position), 1, rotated);
  with_type(layer.type, [&](auto type) {
    store_slot<decltype(type)::value>(layer, rotated, value,
                                      keys_of(layer, slot / kPageSize, kv_head), slot % kPageSize);
  });
}

// A latent cache does not write `value`.
template <ElementType Type>
void load_slot(const AttentionLayer& layer, const char* page, int offset, float* key,
               float* value) {
  using Row = PlainRow<Type, kPageSize / kLanes>;
  const int dim = layer.head_dim;
  const float key_scale = load_scale<Type>(layer, false, page, offset);
  const float value_scale = load_scale<Type>(layer, true, page, offset);
  Floats row[Row::kVectors];
  for (int d = 0; d < dim; ++d) {
    Row::read(page + d * Row::kBytes, row);
    key[d] = row[offset / kLanes][offset % kLanes] * key_scale;
    if (layer.latent) continue;
    Row::read(page + (dim + d / kPageSize * kPageSize + offset) * Row::kBytes, row);
    value[d] = row[d % kPageSize / kLanes][d % kLanes] * value_scale;
  }
}

void move_kv(const AttentionLayer& layer, int kv_head, int source, int target, int distance) {
  with_type(layer.type, [&](auto type) {
    constexpr ElementType kType = decltype(type)::value;
    float key[kMaxHeadDim], value[kMaxHeadDim], rotated[kMaxHeadDim];
    load_slot<kType>(layer, keys_of(layer, source / kPageSize, kv_head), source % kPageSize, key,
                     value);
    memcpy(rotated, key, layer.head_dim * sizeof(float));
    // The table's first cosine is its scale, which the key has already.
    rotate(layer, key, angles_at(layer, distance), 1 / layer.rotary[0], rotated);
    store_slot<kType>(layer, rotated, value, keys_of(layer, target / kPageSize, kv_head),
                      target % kPageSize);
  });
}

// Widens 16 dimensions of a latent page's values, from `first` on, into [slot][16]. That is how
// other caches store them. Dimensions that do not exist become 0.
template <ElementType Type>
void unpack_latents(const AttentionLayer& layer, const char* page, int first, float* values) {
  using Row = PlainRow<Type, 1>;
  constexpr int kRowBytes = kPageSize * bytes_of(Type);
  for (int d = 0; d < kPageSize; d += kLanes) {
    const int count = layer.value_dim - first - d;
    const char* const rows = page + values_offset(layer, count > 0 ? first + d : 0);
    for (int slot = 0; slot < kPageSize; slot += kLanes) {
      Words square[kLanes];
      ROLLOUT_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        Floats row{};
        if (i < count) Row::read(rows + i * kRowBytes + slot * bytes_of(Type), &row);
        square[i] = Words(row);
      }
      transpose(square);
      ROLLOUT_UNROLL
      for (int i = 0; i < kLanes; ++i)
        store(values + (slot + i) * kPageSize + d, Floats(square[i]));
    }
  }
}

}  // namespace
}  // namespace rollout
