#include "cpu/program.h"

#include <algorithm>

#include "cpu/check.h"
#include "cpu/column_gather.h"
#include "cpu/head_products.h"

namespace rollout {
namespace {

// `rows` ascend, so none is overwritten before it has moved.
void move_to_front(const std::vector<int32_t>& rows, Grid<float> buffer) {
  for (int64_t place = 0; place < int64_t(rows.size()); ++place) {
    if (rows[place] != place)
      std::copy_n(buffer.row(rows[place]), buffer.columns, buffer.row(place));
  }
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

void Program::use(const LoraProducts& products) {
  require(&products.pool().device() == &device_, "the adapters were packed for another device");
  checks_.push_back([products](int64_t) {
    products.check_rank();
    return size_t(0);
  });
}

void Program::embed(Span<int32_t> tokens, const Matrix& table, float scale, Grid<float> y) {
  const Panels& panels = table.panels();
  use(table);
  use(y, panels.inputs);
  require(!table.gated() && !table.quantised(),
          "a gated or quantised matrix is no embedding table");
  max_rows_ = std::min(max_rows_, tokens.size);
  checks_.push_back([tokens, &panels](int64_t rows) {
    for (int64_t row = 0; row < rows; ++row) {
      require(tokens[row] >= 0 && tokens[row] < panels.outputs,
              "a token lies outside the vocabulary");
    }
    return size_t(0);
  });
  operations_.push_back([=, &panels, embed = table.kernels().embed](Team& team, int64_t rows) {
    team.for_each(rows, [&](int64_t row) {
      embed(panels, tokens[row], y.row(row));
      if (scale == 1) return;  // a product would flush subnormal values to 0
      for (float& value : Span<float>{y.row(row), y.columns}) value *= scale;
    });
  });
}

void Program::convert_operand(Grid<float> x, const Matrix& matrix, Grid<float> y) {
  require(matrix.converts_inputs(), "the matrix takes its inputs as they are");
  use(x, matrix.panels().inputs);
  use(y, matrix.operand_size());
  operations_.push_back([=, &matrix](Team& team, int64_t rows) {
    for_each_row(team, rows, [&](int64_t row) { matrix.convert_operand(x.row(row), y.row(row)); });
  });
}

void Program::add_product(Grid<float> x, const Matrix& matrix, bool halves, Grid<float> y) {
  use(matrix);
  use(x, matrix.operand_size());
  use(y, matrix.result_size() * (halves ? 2 : 1));
  operations_.push_back([=, &matrix](Team& team, int64_t rows) {
    const Product product(matrix, x.data, rows, y.data, halves);
    team.for_each(product.tasks(), [&](int64_t task) { product.run(task); });
  });
}

void Program::linear(Grid<float> x, const Matrix& matrix, Grid<float> y) {
  add_product(x, matrix, false, y);
}

void Program::linear_halves(Grid<float> x, const Matrix& matrix, Grid<float> y) {
  require(matrix.gated(), "the matrix has no gate");
  add_product(x, matrix, true, y);
}

void Program::gate_halves(Grid<float> halves, const Matrix& matrix, Grid<float> y) {
  require(matrix.gated(), "the matrix has no gate");
  use(halves, 2 * matrix.result_size());
  use(y, matrix.result_size());
  const Epilogue epilogue = matrix.panels().epilogue;
  operations_.push_back([=, gate = device_.kernels().swiglu](Team& team, int64_t rows) {
    for_each_row(team, rows,
                 [&](int64_t row) { gate(epilogue, halves.row(row), y.columns, y.row(row)); });
  });
}

void Program::lora_shrink(Grid<float> x, const LoraPool& pool, int site, int matrix,
                          Grid<float> y) {
  const LoraProducts products(pool, site, matrix);
  use(products);
  use(x, products.site().tree.terms());
  use(y, products.site().tree.nodes() * products.node_size());
  operations_.push_back([=, &pool](Team& team, int64_t rows) {
    products.shrink(team, pool.rows(rows), x.data, y.data);
  });
}

void Program::lora_expand(Grid<float> shrunk, const LoraPool& pool, int site, int matrix,
                          Grid<float> y) {
  const LoraProducts products(pool, site, matrix);
  use(products);
  use(shrunk, products.node_size());
  use(y, products.outputs());
  operations_.push_back([=, &pool](Team& team, int64_t rows) {
    products.expand(team, pool.rows(rows), shrunk.data, y.data);
  });
}

void Program::linear_per_head(Grid<float> x, const std::vector<const Matrix*>& matrices,
                              Grid<float> y) {
  const HeadProducts products(matrices);
  for (const Matrix* matrix : matrices) use(*matrix);
  use(x, products.inputs());
  use(y, products.outputs());
  checks_.push_back([bytes = products.scratch_bytes()](int64_t) { return bytes; });
  operations_.push_back([=](Team& team, int64_t rows) { products.run(team, x, rows, y); });
}

void Program::gather_columns(const std::vector<Grid<float>>& sources, Span<int32_t> columns,
                             Grid<float> y) {
  for (Grid<float> source : sources) use(source, source.columns);
  use(y, columns.size);
  operations_.push_back([y, gather = ColumnGather(sources, columns)](Team& team, int64_t rows) {
    for_each_row(team, rows, [&](int64_t row) { gather.copy_row(row, y.row(row)); });
  });
}

void Program::sigmoid_gate(Grid<float> x, Grid<float> gate, Grid<float> y) {
  for (Grid<float> buffer : {x, gate, y}) use(buffer, y.columns);
  operations_.push_back([=, apply = device_.kernels().sigmoid_gate](Team& team, int64_t rows) {
    for_each_row(team, rows,
                 [&](int64_t row) { apply(x.row(row), gate.row(row), y.columns, y.row(row)); });
  });
}

void Program::route(Grid<float> scores, bool normalise, std::optional<SigmoidRouting> sigmoid,
                    Grid<int32_t> chosen, Grid<float> weights) {
  const Router router(scores.columns, chosen.columns, normalise, sigmoid);
  use(scores, scores.columns);
  use(weights, chosen.columns);
  max_rows_ = std::min(max_rows_, chosen.rows);
  checks_.push_back([=](int64_t) { return router.scratch_bytes(); });
  operations_.push_back([=](Team& team, int64_t rows) {
    for_each_row_with_scratch(team, rows, [&](int64_t row, char* scratch) {
      router.route(scores.row(row), chosen.row(row), weights.row(row), scratch);
    });
  });
}

void Program::mix(Grid<float> x, Grid<int32_t> chosen, Grid<float> weights,
                  const Mixture::Experts& gate_up, const Mixture::Experts& down,
                  int32_t first_expert, const SumTree& tree, Grid<float> workspace,
                  ExpertAdapters* adapters, Grid<float> y) {
  require(!down.empty() && gate_up.size() == down.size(), "each expert needs two matrices");
  require(size_t(tree.terms()) == down.size(), "the tree is not over these experts");
  for (size_t expert = 0; expert < down.size(); ++expert) {
    require(gate_up[expert] && down[expert], "each expert needs two matrices");
    const Panels &first = gate_up[expert]->panels(), &second = down[expert]->panels();
    require(first.outputs == gate_up[0]->panels().outputs && first.outputs == second.inputs &&
                first.inputs == second.outputs && first.type == second.type &&
                first.type == gate_up[0]->panels().type &&
                first.padded_inputs == gate_up[0]->panels().padded_inputs &&
                second.padded_inputs == down[0]->panels().padded_inputs &&
                &gate_up[expert]->kernels() == &down[0]->kernels() &&
                &down[expert]->kernels() == &down[0]->kernels() && gate_up[expert]->nodes() == 1 &&
                down[expert]->nodes() == 1,
            "the experts' matrices do not fit each other");
    use(*gate_up[expert]);
    use(*down[expert]);
    use(x, gate_up[expert]->operand_size());
    use(y, int64_t(second.outputs) * tree.nodes());
  }
  use(weights, chosen.columns);
  use(workspace, chosen.columns * Mixture::pair_size(*gate_up[0], *down[0]));
  max_rows_ = std::min(max_rows_, chosen.rows);
  if (adapters) {
    require(&adapters->device() == &device_, "the adapters were packed for another device");
    max_rows_ = std::min(max_rows_, adapters->check_fit(*gate_up[0], down.size(), chosen.columns));
    checks_.push_back([adapters](int64_t) {
      adapters->check_ranks();
      return size_t(0);
    });
  }
  const auto mixture = std::make_shared<Mixture>(gate_up, down, first_expert, tree, chosen, weights,
                                                 workspace.data, adapters);
  checks_.push_back([=](int64_t) { return mixture->scratch_bytes(); });
  operations_.push_back([=](Team& team, int64_t rows) { mixture->run(team, x, rows, y); });
}

void Program::add_shared_expert(Grid<float> mixed, Grid<float> shared,
                                std::optional<Grid<float>> gate, Grid<float> y) {
  for (Grid<float> buffer : {mixed, shared, y}) use(buffer, y.columns);
  if (gate) use(*gate, 1);
  operations_.push_back([=](Team& team, int64_t rows) {
    for_each_row(team, rows, [&](int64_t row) {
      const float weight = gate ? sigmoid(*gate->row(row)) : 1;
      std::transform(mixed.row(row), mixed.row(row + 1), shared.row(row), y.row(row),
                     [weight](float routed, float own) { return routed + own * weight; });
    });
  });
}

void Program::rms_norm(Grid<float> x, Span<float> weight, float eps, Grid<float> y) {
  for (Grid<float> buffer : {x, y}) use(buffer, weight.size);
  operations_.push_back([=, norm = device_.kernels().rms_norm](Team& team, int64_t rows) {
    for_each_row(team, rows,
                 [&](int64_t row) { norm(x.row(row), weight.data, weight.size, eps, y.row(row)); });
  });
}

void Program::add_rms_norm(std::optional<Grid<float>> x, Grid<float> residual, Span<float> weight,
                           float eps, Grid<float> y) {
  if (x) use(*x, weight.size);
  use(residual, weight.size);
  use(y, weight.size);
  operations_.push_back([=, norm = device_.kernels().add_rms_norm](Team& team, int64_t rows) {
    for_each_row(team, rows, [&](int64_t row) {
      norm(x ? x->row(row) : nullptr, residual.row(row), weight.data, weight.size, eps, y.row(row));
    });
  });
}

void Program::attention(Grid<float> qkv, KvCache& cache, int index, int window,
                        std::optional<Span<float>> query_norm, std::optional<Span<float>> key_norm,
                        float eps, std::optional<Grid<float>> residual, Grid<float> y) {
  AttentionLayer layer = cache.layer(index);
  require(&cache.device() == &device_, "the cache belongs to another device");
  require(window >= 0, "a window cannot be negative");
  for (const auto& norm : {query_norm, key_norm}) {
    require(!norm || norm->size == layer.head_dim, "a head's norm has the wrong size");
  }
  use(qkv, layer.qkv_features);
  use(y, int64_t(layer.heads) * layer.value_dim);
  if (residual) use(*residual, residual->columns);
  layer.window = window;
  layer.query_norm = query_norm ? query_norm->data : nullptr;
  layer.key_norm = key_norm ? key_norm->data : nullptr;
  layer.norm_eps = eps;
  checks_.push_back([&cache](int64_t rows) {
    require(cache.planned_rows() == rows, "the cache was planned for another number of rows");
    return cache.scratch_bytes();
  });
  operations_.push_back([=, &cache](Team& team, int64_t& rows) {
    cache.attend(team, layer, qkv, residual.has_value(), y.data);
    if (!residual) return;
    move_to_front(cache.selected_rows(), y);
    move_to_front(cache.selected_rows(), *residual);
    rows = cache.selected_rows().size();
  });
}

void Program::gated_delta_rule(Grid<float> qkvz, Grid<float> ba, StateCache& states, int index,
                               Grid<float> conv, Span<float> a_log, Span<float> dt_bias,
                               Span<float> norm, float eps, Grid<float> y) {
  const DeltaLayer layer = states.layer(index, conv, a_log, dt_bias, norm, eps);
  require(&states.device() == &device_, "the states belong to another device");
  use(y, layer.shape.value_heads * layer.shape.value_dim);
  use(qkvz, conv.columns + y.columns);
  use(ba, 2 * layer.shape.value_heads);
  checks_.push_back([&states](int64_t rows) {
    require(states.planned_rows() == rows, "the states were planned for another number of rows");
    return states.scratch_bytes();
  });
  operations_.push_back(
      [=, &states](Team& team, int64_t) { states.run(team, layer, qkvz.data, ba.data, y.data); });
}

int64_t Program::run(int64_t rows) {
  require(rows >= 0 && rows <= max_rows_, "the buffers hold fewer rows");
  if (rows == 0) return 0;
  size_t scratch_bytes = 0;
  for (const auto& check : checks_) scratch_bytes = std::max(scratch_bytes, check(rows));
  device_.team().run(scratch_bytes, [&](Team& team) {
    for (const auto& operation : operations_) operation(team, rows);
  });
  return rows;
}

}  // namespace rollout
