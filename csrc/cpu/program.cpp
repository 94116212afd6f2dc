#include "cpu/program.h"

#include <algorithm>

#include "cpu/check.h"

namespace rollout {
namespace {

// Row-wise work is too brief to hand out a row at a time.
template <class Function>
void for_each_row(Worker& worker, int64_t rows, Function function) {
  constexpr int64_t kRowsPerTask = 4;
  worker.for_each(ceil_div(rows, kRowsPerTask), [&](int64_t task) {
    const int64_t end = std::min(rows, (task + 1) * kRowsPerTask);
    for (int64_t row = task * kRowsPerTask; row < end; ++row) function(row);
  });
}

// Rows go in blocks whose inputs stay in L2 while the panels stream past.
int64_t row_blocks(int64_t rows, int inputs) {
  constexpr int64_t kBlockBytes = 256 << 10, kMinRows = 64;
  return ceil_div(rows, std::max(kMinRows, kBlockBytes / int64_t(inputs * sizeof(float))));
}

}  // namespace

void Program::use(Grid<float> buffer, int64_t columns) {
  require(buffer.columns == columns, "a buffer has the wrong number of columns");
  max_rows_ = std::min(max_rows_, buffer.rows);
}

void Program::use(const Matrix& matrix) const {
  require(&matrix.device() == &device_, "the matrix was packed for another device");
  require(matrix.panels().data, "the matrix has no storage");
  require(matrix.panels().type != ElementType::kFp8 || matrix.panels().scales,
          "the matrix has no scales");
}

void Program::embed(Span<int32_t> tokens, const Matrix& table, Grid<float> y) {
  const Panels& panels = table.panels();
  use(table);
  use(y, panels.inputs);
  require(!panels.gated && !panels.scales, "a gated or FP8 matrix is no embedding table");
  max_rows_ = std::min(max_rows_, tokens.size);
  checks_.push_back([tokens, &panels](int64_t rows) {
    for (int64_t row = 0; row < rows; ++row) {
      require(tokens[row] >= 0 && tokens[row] < panels.outputs,
              "a token lies outside the vocabulary");
    }
    return size_t(0);
  });
  operations_.push_back(
      [=, &panels, embed = device_.kernels().embed](Worker& worker, int64_t rows) {
        worker.for_each(rows, [&](int64_t row) { embed(panels, tokens[row], y.row(row)); });
      });
}

void Program::quantise_operand(Grid<float> x, Grid<float> y) {
  use(x, x.columns);
  use(y, fp8_operand_size(x.columns));
  operations_.push_back([=, quantise = device_.kernels().quantise_operand](Worker& worker,
                                                                           int64_t rows) {
    for_each_row(worker, rows, [&](int64_t row) { quantise(x.row(row), x.columns, y.row(row)); });
  });
}

void Program::linear(Grid<float> x, const Matrix& matrix, Grid<float> y) {
  use(matrix);
  use(x, matrix.operand_size());
  use(y, matrix.panels().outputs);
  operations_.push_back([=, &matrix](Worker& worker, int64_t rows) {
    const KernelTable& kernels = matrix.device().kernels();
    const int64_t panels = matrix.panel_count(), blocks = row_blocks(rows, x.columns);
    const int64_t fewest = ceil_div(panels, kernels.panels_per_task(rows));
    const int64_t runs = std::min(panels, round_up(fewest, matrix.device().threads()));
    worker.for_each(blocks * runs, [&](int64_t task) {
      const auto [row, height] = even_part(rows, blocks, task / runs);
      const auto [panel, count] = even_part(panels, runs, task % runs);
      kernels.matmul(matrix.panels(), panel, count, x.row(row), height, y.row(row));
    });
  });
}

void Program::add_rms_norm(std::optional<Grid<float>> x, Grid<float> residual, Span<float> weight,
                           float eps, Grid<float> y) {
  if (x) use(*x, weight.size);
  use(residual, weight.size);
  use(y, weight.size);
  operations_.push_back([=, norm = device_.kernels().add_rms_norm](Worker& worker, int64_t rows) {
    for_each_row(worker, rows, [&](int64_t row) {
      norm(x ? x->row(row) : nullptr, residual.row(row), weight.data, weight.size, eps, y.row(row));
    });
  });
}

void Program::attention(Grid<float> qkv, const KvCache& cache, int index, int window,
                        std::optional<Span<float>> query_norm, std::optional<Span<float>> key_norm,
                        float eps, Grid<float> y) {
  AttentionLayer layer = cache.layer(index);
  require(&cache.device() == &device_, "the cache belongs to another device");
  require(window >= 0, "a window cannot be negative");
  for (const auto& norm : {query_norm, key_norm}) {
    require(!norm || norm->size == layer.head_dim, "a head's norm has the wrong size");
  }
  use(qkv, int64_t(layer.heads + 2 * layer.kv_heads) * layer.head_dim);
  use(y, int64_t(layer.heads) * layer.head_dim);
  layer.window = window;
  layer.query_norm = query_norm ? query_norm->data : nullptr;
  layer.key_norm = key_norm ? key_norm->data : nullptr;
  layer.norm_eps = eps;
  checks_.push_back([&cache](int64_t rows) {
    require(cache.planned_rows() == rows, "the cache was planned for another number of rows");
    return cache.scratch_bytes();
  });
  operations_.push_back(
      [=, &cache](Worker& worker, int64_t) { cache.attend(worker, layer, qkv, y.data); });
}

void Program::run(int64_t rows) {
  require(rows >= 0 && rows <= max_rows_, "the buffers hold fewer rows");
  if (rows == 0) return;
  size_t scratch_bytes = 0;
  for (const auto& check : checks_) scratch_bytes = std::max(scratch_bytes, check(rows));
  device_.run(scratch_bytes, [&](Worker& worker) {
    for (const auto& operation : operations_) operation(worker, rows);
  });
}

}  // namespace rollout
