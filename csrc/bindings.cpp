// rollout_engine._native. It takes NumPy views, not tensors, so one build serves every torch.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "attention_plan.h"
#include "casters.h"
#include "cpu/attention_backward.h"
#include "cpu/fp8.h"
#include "cpu/program.h"
#include "cpu/sampler.h"
#include "cpu/training.h"
#include "sampling_mask.h"
#include "suffix_index.h"

namespace py = pybind11;
using namespace rollout;

namespace {

// At exit, Python ends a daemon thread by unwinding it from where it retakes the GIL. Through the
// noexcept destructor of py::gil_scoped_release, that would abort the process.
struct ReleasedGil {
  PyThreadState* state = PyEval_SaveThread();
  ~ReleasedGil() noexcept(false) { PyEval_RestoreThread(state); }
};
using WithoutGil = py::call_guard<ReleasedGil>;

// Python's own API is used here because pybind11's guards could not be unwound in that way.
py::object keep_threads(Device& device, const py::function& calls) {
  PyObject* result = nullptr;
  {
    const ReleasedGil gil;  // whoever has the team now may need the GIL to finish
    device.team().keep_threads([&] {
      PyEval_RestoreThread(gil.state);
      result = PyObject_CallNoArgs(calls.ptr());
      PyEval_SaveThread();
    });
  }
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// Keeps the arguments at these places, counted from 2, alive as long as the object.
template <size_t... Places, class Class, class Function>
void def_keeping(Class& type, const char* name, Function function) {
  type.def(name, function, py::keep_alive<1, Places>()...);
}

void def_conversion(py::module_& module, const char* name, decltype(quantise)* convert) {
  module.def(
      name,
      [convert](Device& device, Grid<float> values, Grid<uint8_t> codes, Grid<float> scales,
                int height, int width) { convert(device, values, {codes, scales, height, width}); },
      WithoutGil());
}

void bind_program(py::module_& module) {
  py::class_<Program> program(module, "Program");
  program.def(py::init<Device&>(), py::keep_alive<1, 2>());
  program.def("run", &Program::run, WithoutGil());
  def_keeping<2, 3, 5>(program, "embed", &Program::embed);
  def_keeping<2, 3, 4>(program, "convert_operand", &Program::convert_operand);
  def_keeping<2, 3, 4>(program, "linear", &Program::linear);
  def_keeping<2, 3, 4>(program, "linear_halves", &Program::linear_halves);
  def_keeping<2, 3, 4>(program, "gate_halves", &Program::gate_halves);
  def_keeping<2, 3, 6>(program, "lora_shrink", &Program::lora_shrink);
  def_keeping<2, 3, 6>(program, "lora_expand", &Program::lora_expand);
  def_keeping<2, 3, 4>(program, "linear_per_head", &Program::linear_per_head);
  def_keeping<2, 4>(program, "gather_columns", &Program::gather_columns);
  def_keeping<2, 3, 4>(program, "sigmoid_gate", &Program::sigmoid_gate);
  def_keeping<2, 4, 5, 6>(program, "route", &Program::route);
  def_keeping<2, 3, 4, 5, 6, 9, 10, 11>(program, "mix", &Program::mix);
  def_keeping<2, 3, 4, 5>(program, "add_shared_expert", &Program::add_shared_expert);
  def_keeping<2, 3, 5>(program, "rms_norm", &Program::rms_norm);
  def_keeping<2, 3, 4, 6>(program, "add_rms_norm", &Program::add_rms_norm);
  def_keeping<2, 3, 6, 7, 9, 10>(program, "attention", &Program::attention);
  def_keeping<2, 3, 4, 6, 7, 8, 9, 11>(program, "gated_delta_rule", &Program::gated_delta_rule);
}

void bind_lora(py::module_& module) {
  py::class_<LoraPool>(module, "LoraPool")
      .def(py::init<Device&, const std::vector<LoraPool::SiteShape>&>(), py::keep_alive<1, 2>())
      .def("write", &LoraPool::write, WithoutGil())
      .def("plan", &LoraPool::plan)
      .def("select_rows", &LoraPool::select_rows)
      .def("rank", [](const LoraPool& pool, int site) { return pool.site(site).rank; });
  py::class_<ExpertAdapters>(module, "ExpertAdapters")
      .def(py::init<const LoraPool&, int, int, Grid<float>, Grid<float>>(), py::keep_alive<1, 2>(),
           py::keep_alive<1, 5>(), py::keep_alive<1, 6>());
}

void bind_training(py::module_& module) {
  module.def("multiply_borrowed", multiply_borrowed, WithoutGil());
  module.def("swiglu", swiglu, WithoutGil());
  module.def("swiglu_backward", swiglu_backward, WithoutGil());
  module.def("rms_norm_backward", rms_norm_backward, WithoutGil());
  py::class_<AttentionBackward>(module, "AttentionBackward")
      .def(py::init<Device&, ElementType, const HeadShape&, Grid<float>, Span<int32_t>>(),
           py::keep_alive<1, 2>(), py::keep_alive<1, 5>())
      .def("plan_mrope", &AttentionBackward::plan_mrope)
      .def("run", &AttentionBackward::run, WithoutGil());
}

template <class T>
py::array_t<T> to_array(const std::vector<T>& values) {
  return py::array_t<T>(values.size(), values.data());
}

void bind_attention_plan(py::module_& module) {
  PYBIND11_NUMPY_DTYPE(AttentionTile, first_row, rows, origin, first_key, end_key, own_start,
                       earliest, latest, prefix_pages, own_pages, shifts, partials, whole);
  module.def("join_prefixes", [](Span<Segment> segments, int rows) {
    const Spans spans = join_prefixes(segments, rows);
    return py::make_tuple(to_array(spans.own), to_array(spans.prefixes), to_array(spans.prefix_of));
  });
  module.def(
      "plan_attention",
      [](Span<int32_t> positions, Span<int32_t> slots, Span<Segment> segments, Span<int32_t> shifts,
         size_t rows, int narrow_rows, int wide_rows, int wide_from, int at_once, int capacity) {
        py::array_t<int32_t> table(rows * sizeof(AttentionRow) / sizeof(int32_t));
        const std::vector<int32_t> work = plan_attention(
            {positions, slots, segments, shifts}, {narrow_rows, wide_rows, wide_from, at_once},
            capacity, {reinterpret_cast<AttentionRow*>(table.mutable_data()), int64_t(rows)});
        return py::make_tuple(table, to_array(work));
      });
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  PYBIND11_NUMPY_DTYPE(Segment, first_page, first_position, length, first_row, rows, first_shift);
  PYBIND11_NUMPY_DTYPE(Draw, key, top_p, min_p, inverse_temperature, repetition_penalty,
                       presence_penalty, frequency_penalty, top_k, top_logprobs, position,
                       prompt_length, seen_row, bitmask, bias, try_reuse, reuse_token,
                       accept_threshold, sampling_mask, entropy, counted, distinct);

  module.attr("PAGE_SIZE") = kPageSize;
#if defined(_OPENMP)
  module.attr("THREADING") = "OpenMP";
#else
  module.attr("THREADING") = "std::thread";
#endif
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const KernelTable& table : supported_kernels()) names.push_back(table.name);
    return names;
  });

  py::enum_<ElementType>(module, "ElementType")
      .value("float32", ElementType::kFloat32)
      .value("bfloat16", ElementType::kBFloat16)
      .value("float16", ElementType::kFloat16)
      .value("fp8", ElementType::kFp8)
      .value("int8", ElementType::kInt8);

  py::enum_<Epilogue>(module, "Epilogue")
      .value("NONE", Epilogue::kNone)
      .value("SWIGLU", Epilogue::kSwiglu)
      .value("GEGLU", Epilogue::kGeglu);

  py::class_<Device>(module, "Device")
      .def(py::init<const std::string&, int>())
      .def("keep_threads", keep_threads)
      .def("start_trace", [](Device& device) { device.team().start_trace(); })
      .def("end_trace", [](Device& device) { return device.team().end_trace(); });

  py::class_<SumTree>(module, "SumTree").def(py::init<std::vector<int>, std::vector<int>>());

  py::class_<Matrix>(module, "Matrix")
      .def(py::init<Device&, int, SumTree, ElementType, Epilogue, bool>(), py::keep_alive<1, 2>())
      .def_property_readonly("storage_bytes", &Matrix::storage_bytes)
      .def_property_readonly("converts_inputs", &Matrix::converts_inputs)
      .def_property_readonly("operand_size", &Matrix::operand_size)
      .def_property_readonly("result_size", &Matrix::result_size)
      .def("bind", &Matrix::bind, py::keep_alive<1, 2>())
      .def("bind_scales", &Matrix::bind_scales, py::keep_alive<1, 2>())
      .def("write_rows", &Matrix::write_rows, WithoutGil())
      .def("write_bias", &Matrix::write_bias);

  py::class_<HeadShape>(module, "HeadShape")
      .def(py::init<int, int, int, int, std::optional<float>, bool>())
      .def("page_bytes", &HeadShape::page_bytes);

  py::class_<KvCache>(module, "KvCache")
      .def(py::init<Device&, Grid<uint8_t>, ElementType, const HeadShape&, Grid<float>,
                    std::vector<int>>(),
           py::keep_alive<1, 2>(), py::keep_alive<1, 3>(), py::keep_alive<1, 6>())
      .def("plan", &KvCache::plan)
      .def("plan_mrope", &KvCache::plan_mrope)
      .def("select_rows", &KvCache::select_rows)
      .def("move_keys", &KvCache::move_keys, WithoutGil())
      .def("copy_pages", &KvCache::copy_pages, WithoutGil());

  py::class_<StateCache>(module, "StateCache")
      .def(py::init<Device&, Grid<float>, int, int, int, int, int, int>(), py::keep_alive<1, 2>(),
           py::keep_alive<1, 3>())
      .def("plan", &StateCache::plan)
      .def("copy_states", &StateCache::copy_states, WithoutGil());

  bind_lora(module);
  bind_program(module);
  bind_training(module);
  bind_attention_plan(module);
  module.def("pair_size", &Mixture::pair_size);
  def_conversion(module, "quantise", quantise);
  def_conversion(module, "dequantise", dequantise);

  py::class_<SuffixIndex>(module, "SuffixIndex")
      .def(py::init<>())
      .def_readonly_static("LONGEST", &SuffixIndex::kLongest)
      .def("add", &SuffixIndex::add)
      .def("draft", &SuffixIndex::draft);

  module.def(
      "sample",
      [](Device& device, Grid<float> logits, Span<Draw> draws,
         const std::vector<SeenTokens>& seen_tokens, Grid<uint32_t> bitmasks,
         const std::vector<LogitBias>& biases, Span<int32_t> always_banned, Span<int32_t> tokens,
         Grid<float> logprobs, Grid<int32_t> top_tokens, Grid<float> top_logprobs,
         Grid<uint32_t> mask_bits, Span<float> entropies) {
        sample(device, {logits, draws, seen_tokens, bitmasks, biases, always_banned, tokens,
                        logprobs, top_tokens, top_logprobs, mask_bits, entropies});
      },
      WithoutGil());
  module.def("mask_runs", [](Span<uint32_t> bits) { return to_array(mask_runs(bits)); });
}
