// What one instruction set provides: single-threaded tasks over plain structs.
//
// Each instruction set is its own translation unit with its own compiler flags. Only plain data
// crosses this boundary, so the linker can never hand AVX-512 code to a caller on an older chip.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/delta_task.h"

namespace rollout {

constexpr int kPageSize = 16;    // tokens in a page of the KV cache
constexpr int kSplitKeys = 256;  // positions whose softmax attention takes in one piece
constexpr int kMaxHeadDim = 1024;
constexpr int kMaxRank = 1024;  // of a LoRA adapter
constexpr int kCacheLine = 64;
constexpr int kScaleBlock = 128;  // values in a row that share a scale
constexpr int kRotatedRun = 32;   // values that int8 mixes before it rounds them
constexpr int kBfloat16Run = 32;  // inputs that one of AMX's instructions multiplies

static constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

enum class ElementType { kFloat32, kBFloat16, kFloat16, kFp8, kInt8 };

static constexpr bool is_quantised(ElementType type) {
  return type == ElementType::kFp8 || type == ElementType::kInt8;
}

static constexpr int bytes_of(ElementType type) {
  return type == ElementType::kFloat32 ? 4 : is_quantised(type) ? 1 : 2;
}

// What a product computes from its sums. rollout_engine/kernels/formats.py defines them.
// kHalves leaves a gated matrix's sums as [gate | up], so that adapters can add to them first.
enum class Epilogue { kNone, kSwiglu, kGeglu, kHalves };

static constexpr bool is_gated(Epilogue epilogue) { return epilogue != Epilogue::kNone; }

// A run of terms that is summed from zero. Its sum goes on a stack, whose top is then added to the
// sum below it `additions` times.
struct Leaf {
  int begin, end, additions;
  int padded_begin;  // where it starts if every leaf is padded to whole runs of kBfloat16Run
};

constexpr int kMostPendingSums = 12;  // on that stack

// The leaves of a sum, after which the stack holds only the result.
struct Node {
  const Leaf* leaves;
  int count;
};

// Weights as [panel][input][2 * lanes]: a panel holds two vectors of outputs for every input.
// In a gated matrix the first vector is the gate's and the second the up projection's.
// bfloat16 interleaves the two, so that one shift and one mask widen them. Fp8Row, Int8Row and
// Bfloat16Row describe their own layouts.
struct Panels {
  const char* data;
  const float* bias;  // [panel][2 * lanes], or null
  int64_t panel_bytes;
  int inputs;
  int outputs;
  ElementType type;
  Epilogue epilogue;
  const float* scales;          // FP8's, as [block of rows][block of inputs]
  const int32_t* first_scales;  // [panel][2 * lanes]: where each output's start; they never fall
  Node node;                    // the inputs that a product sums. The first leaf gets the bias
  Node all_leaves;              // of every node
  int padded_inputs;            // the inputs, with each leaf padded to whole runs
  int64_t operand_stride;       // the floats from one row of activations to the next
  int64_t result_stride;        // the floats from one row's results to the next row's
};

// The panels of one task, which lie `step` apart. The next task has the panel after each of them,
// so a thread that takes its tasks in order reads `count` unbroken streams of memory.
struct PanelSet {
  int first, count, step;
};

// Whole rows of a matrix and of its FP8 codes, whose scales are one row.
struct Band {
  float* values;
  uint8_t* codes;
  float* scales;  // one for each column, or for each kScaleBlock of them
  int rows;
  int columns;
  bool by_column;
};

// Consecutive rows of weights that go to lanes of the same vector of a panel.
struct LaneRun {
  const uint8_t* source;  // [rows][inputs]
  ElementType type;       // of the source
  int rows;
  uint8_t* panel;
  int half;  // which of the panel's two vectors
  int first_lane;
};

// A LoRA factor as [strip][depth][lanes]: a strip holds one vector of outputs for every input.
struct Strips {
  float* data;
  int outputs;
  int depth;
};

// Some rows of a buffer.
struct ScatteredRows {
  float* data;
  int64_t stride;
  const int32_t* indices;
};

// One layer of the cache, as [page][kv head][keys | values]. Keys are [dim][slot] and values
// [dim / 16][slot][16], so both of attention's products read rows of 16 in sequence.
// In FP8 a float scale for each key follows, and then one for each value.
// A latent cache has only the keys and their scales: a key's unrotated dimensions are its value.
struct AttentionLayer {
  char* pages;
  const float* rotary;      // [position][cos | sin], rotary_dim floats of each row
  const float* row_angles;  // the same for each row, if M-RoPE rotates them, or else null
  const float* query_norm;  // [head_dim], or null
  const float* key_norm;
  int64_t head_bytes;     // keys and values of one head in one page
  int64_t rotary_stride;  // the floats from one position's row to the next
  ElementType type;
  int heads;
  int kv_heads;
  int head_dim;
  int rotary_dim;  // the first dimensions of a query or a key, which rope rotates
  int value_dim;
  int qkv_features;  // of a row: its queries, its keys, and its values unless they are latent
  bool latent;
  float scale;  // of the scores
  int window;   // 0 when a row sees all earlier keys
  float norm_eps;
};

// A segment, narrowed to the rows of one tile.
struct TileSegment {
  const int32_t* pages;
  const int32_t* shifts;  // one per row, or null
  int first_position;
  int length;
  int first_row;
  int rows;
};

// Consecutive rows that attend together, so that a page they share is read once.
struct RowTile {
  const TileSegment* segments;
  int segment_count;
  int first_row;
  int rows;
  int first_head;  // among the query heads that share a KV head
  int heads;
};

// The splits [begin, end). A page belongs to the split that holds its first position.
struct SplitRange {
  int begin, end;
};

// Consecutive rows of trees of tokens, in depth-first order, for attention's backward pass.
struct BackwardTask {
  const float* qkv;  // like the next two, it has every row
  const float* dy;
  float* dqkv;
  float* of_ancestors;  // [position][key | value, unless it is latent]: what these rows add to the
                        // gradients of earlier ones
  const int32_t* positions;
  const int32_t* ancestors;  // of the first row, by position
  int first_row, end_row;
  int kv_head;
  int longest;  // no position reaches it
};

// A layout of panels, and the kernels that write and read it.
struct ProductKernels {
  // float32 and bfloat16 convert to each other and to int8. The other types go only to themselves.
  void (*pack)(const Panels& weights, const LaneRun& run);
  void (*embed)(const Panels& weights, int token, float* y);  // not for quantised weights

  // The floats that a row of activations takes, in the form that the weights multiply.
  int64_t (*operand_size)(const Panels& weights);
  // Puts a row into that form, unless the product takes plain floats.
  void (*convert_operand)(const Panels& weights, const float* x, float* y);

  int (*panels_per_task)(int rows);
  // y[:, outputs of the panels] = x @ panels, for 1 to panels_per_task(rows) panels.
  void (*matmul)(const Panels& weights, PanelSet panels, const float* x, int rows, float* y);

  // If it is not null, this must be called first. It says whether the system allows these kernels.
  bool (*ask_permission)() = nullptr;
};

struct KernelTable {
  const char* name;
  int lanes;

  // Products in fp32 or FP8, products in int8, and products that round their inputs to bfloat16.
  ProductKernels floats, integers, bfloat16s;
  void (*rms_norm)(const float* x, const float* weight, int size, float eps, float* y);
  // residual += x unless x is null; y = norm(residual) * weight.
  void (*add_rms_norm)(const float* x, float* residual, const float* weight, int size, float eps,
                       float* y);

  // y = x * sigmoid(gate)
  void (*sigmoid_gate)(const float* x, const float* gate, int size, float* y);

  // `source` is [outputs][depth]. Zeros fill the last strip.
  void (*pack_strips)(const float* source, int outputs, int depth, float* strips);
  // y = x @ a, summed over the leaves of `node`.
  void (*lora_shrink)(const Strips& a, Node node, ScatteredRows x, int rows, ScatteredRows y);
  // y += scale * (shrunk @ b)
  void (*lora_expand)(const Strips& b, float scale, ScatteredRows shrunk, int rows,
                      ScatteredRows y);

  void (*quantise)(const Band& band);
  void (*dequantise)(const Band& band);

  void (*store_kv)(const AttentionLayer& layer, const float* qkv, int kv_head, int row,
                   int position, int slot);
  void (*move_kv)(const AttentionLayer& layer, int kv_head, int source, int target, int distance);
  size_t (*attend_scratch_bytes)(const AttentionLayer& layer, const RowTile& tile);
  // The floats of a partial result, which is a tile's attention over some of the splits.
  int64_t (*partial_size)(const AttentionLayer& layer, const RowTile& tile);
  void (*attend)(const AttentionLayer& layer, const RowTile& tile, int kv_head, SplitRange splits,
                 const int32_t* positions, const float* qkv, float* partial, char* scratch);
  // Folds consecutive partial results in order, and normalises them into the tile's rows of `y`.
  void (*fold_partials)(const AttentionLayer& layer, const RowTile& tile, int kv_head,
                        float* partials, int count, float* y);

  size_t (*delta_scratch_bytes)(const DeltaShape& shape);
  void (*gated_delta_rule)(const DeltaLayer& layer, const DeltaTask& task, char* scratch);

  // Below, z = (logits - peak) * scale.
  float (*peak)(const float* logits, int size);
  double (*sum_exp)(const float* logits, int size, float peak, float scale);
  double (*sum_z_exp)(const float* logits, int size, float peak, float scale);
  int (*noisy_argmax)(const float* logits, int size, float peak, float scale, uint64_t key,
                      uint32_t position);

  // `halves` has `size` sums of the gate, and as many of the up projection.
  void (*swiglu)(Epilogue epilogue, const float* halves, int size, float* y);

  // For a trainer's pass.
  void (*swiglu_backward)(Epilogue epilogue, const float* halves, const float* dy, int size,
                          float* dhalves);
  // It adds to `dweight`.
  void (*rms_norm_backward)(const float* x, const float* weight, const float* dy, int size,
                            float eps, float* dx, float* dweight);
  size_t (*attention_backward_scratch_bytes)(const AttentionLayer& layer, int longest);
  void (*attention_backward)(const AttentionLayer& layer, const BackwardTask& task, char* scratch);
};

extern const KernelTable kPortableKernels;
extern const KernelTable kAvx2Kernels;
extern const KernelTable kAvx512Kernels;
extern const KernelTable kZen4Kernels;

// These replace a table's `integers` on a processor that has a dot product of bytes.
extern const ProductKernels kAvxVnniProducts;
extern const ProductKernels kAvx512VnniProducts;
extern const ProductKernels kNeonDotProducts;

// These replace a table's `bfloat16s` on a processor that multiplies that type.
extern const ProductKernels kAvx512Bf16Products;
extern const ProductKernels kAmxProducts;

}  // namespace rollout
