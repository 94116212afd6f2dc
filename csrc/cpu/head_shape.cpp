#include "cpu/head_shape.h"

#include <cmath>

#include "cpu/check.h"

namespace rollout {

HeadShape::HeadShape(int heads, int kv_heads, int head_dim, int unrotated,
                     std::optional<float> scale, bool latent) {
  require(kv_heads > 0 && heads > 0 && heads % kv_heads == 0, "kv_heads must divide heads");
  require(head_dim > 0 && head_dim <= kMaxHeadDim, "head_dim must be positive and at most 1024");
  require(unrotated >= 0 && unrotated < head_dim && (head_dim - unrotated) % 2 == 0,
          "the number of rotated dimensions must be even, and from 2 to head_dim");
  require(!latent || unrotated > 0, "a latent cache needs unrotated dimensions for its values");
  sizes_.heads = heads;
  sizes_.kv_heads = kv_heads;
  sizes_.head_dim = head_dim;
  sizes_.rotary_dim = head_dim - unrotated;
  sizes_.value_dim = latent ? unrotated : head_dim;
  sizes_.qkv_features = (heads + (latent ? 1 : 2) * kv_heads) * head_dim;
  sizes_.latent = latent;
  sizes_.scale = scale.value_or(1 / sqrtf(head_dim));
}

int64_t HeadShape::head_bytes(ElementType type) const {
  const int scale = type == ElementType::kFp8 ? sizeof(float) : 0;
  const int64_t key = sizes_.head_dim * bytes_of(type) + scale;
  const int64_t value = round_up(sizes_.value_dim, kPageSize) * bytes_of(type) + scale;
  return (sizes_.latent ? key : key + value) * kPageSize;
}

AttentionLayer HeadShape::layer(ElementType type, Grid<float> rotary) const {
  require(type != ElementType::kInt8, "the cache cannot hold int8");
  require(rotary.columns > 0 && rotary.columns % sizes_.rotary_dim == 0,
          "a rotary table needs a column for each rotated dimension");
  AttentionLayer layer = sizes_;
  layer.rotary = rotary.data;
  layer.rotary_stride = rotary.columns;
  layer.head_bytes = head_bytes(type);
  layer.type = type;
  return layer;
}

}  // namespace rollout
