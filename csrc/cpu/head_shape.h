// The sizes of attention's heads. CacheShape in rollout_engine/kernels/protocol.py documents them.
#pragma once

#include <optional>

#include "cpu/buffer.h"
#include "cpu/kernel_table.h"

namespace rollout {

class HeadShape {
 public:
  HeadShape(int heads, int kv_heads, int head_dim, int unrotated, std::optional<float> scale,
            bool latent);

  // Of all the KV heads, in one layer.
  int64_t page_bytes(ElementType type) const { return sizes_.kv_heads * head_bytes(type); }

  // A layer without pages, norms or a window. It uses the first of the tables in `rotary`.
  AttentionLayer layer(ElementType type, Grid<float> rotary) const;

 private:
  int64_t head_bytes(ElementType type) const;

  AttentionLayer sizes_{};
};

}  // namespace rollout
