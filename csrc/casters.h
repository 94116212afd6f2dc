// Turns NumPy arrays, and tuples of them, into the views that the kernels take.
//
// Arrays are borrowed as they are: a conversion would leave us holding a temporary.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cpu/buffer.h"
#include "cpu/router.h"
#include "cpu/sampler.h"

namespace pybind11::detail {

using rollout::Grid, rollout::LogitBias, rollout::SeenTokens, rollout::SigmoidRouting,
    rollout::Span;

template <class T>
std::optional<array_t<T, array::c_style>> borrow(handle source, int dimensions) {
  if (!array_t<T, array::c_style>::check_(source)) return {};
  auto view = reinterpret_borrow<array_t<T, array::c_style>>(source);
  if (view.ndim() != dimensions || !view.writeable()) return {};
  return view;
}

template <class T>
struct type_caster<Span<T>> {
  PYBIND11_TYPE_CASTER(Span<T>, const_name("contiguous 1-D array"));
  bool load(handle source, bool) {
    auto view = borrow<T>(source, 1);
    if (view) value = {view->mutable_data(), view->shape(0)};
    return view.has_value();
  }
};

template <class T>
struct type_caster<Grid<T>> {
  PYBIND11_TYPE_CASTER(Grid<T>, const_name("contiguous 2-D array"));
  bool load(handle source, bool) {
    auto view = borrow<T>(source, 2);
    if (view) value = {view->mutable_data(), view->shape(0), view->shape(1)};
    return view.has_value();
  }
};

template <>
struct type_caster<SeenTokens> {
  PYBIND11_TYPE_CASTER(SeenTokens, const_name("SeenTokens"));
  bool load(handle source, bool) {
    using Fields = std::tuple<int32_t, Span<int32_t>, Span<int32_t>, Span<int32_t>>;
    make_caster<Fields> fields;
    if (!fields.load(source, false)) return false;
    std::tie(value.counted, value.tokens, value.counts, value.rest) =
        cast_op<Fields>(std::move(fields));
    return true;
  }
};

template <>
struct type_caster<LogitBias> {
  PYBIND11_TYPE_CASTER(LogitBias, const_name("LogitBias"));
  bool load(handle source, bool) {
    using Fields = std::tuple<Span<int32_t>, Span<float>>;
    make_caster<Fields> fields;
    if (!fields.load(source, false)) return false;
    std::tie(value.tokens, value.values) = cast_op<Fields>(std::move(fields));
    return true;
  }
};

template <>
struct type_caster<SigmoidRouting> {
  PYBIND11_TYPE_CASTER(SigmoidRouting, const_name("SigmoidRouting"));
  bool load(handle source, bool convert) {
    using Fields = std::tuple<Span<float>, int, int, float>;
    make_caster<Fields> fields;
    if (!fields.load(source, convert)) return false;
    std::tie(value.bias, value.groups, value.best_groups, value.scale) =
        cast_op<Fields>(std::move(fields));
    return true;
  }
};

}  // namespace pybind11::detail
