#include "python/arguments.h"

#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "c10d/dispatch.h"
#include "op/lowering.h"

namespace myext {
namespace {

template <class Enum>
Enum enum_named(const std::string& name, Enum last) {
  for (int index = 0; index <= static_cast<int>(last); ++index) {
    if (name == name_of(static_cast<Enum>(index))) return static_cast<Enum>(index);
  }
  throw py::value_error("myext: unknown " + name);
}

// The fields of the Python class `Call`, whose lists of lists are flat.
struct PlainCall {
  explicit PlainCall(const py::handle& call)
      : form(call.attr("form").attr("name").cast<std::string>()),
        kind(enum_named(call.attr("form").attr("kind").cast<std::string>(), Kind::kRecv)),
        outputs(call.attr("outputs").cast<Tensors>()),
        inputs(call.attr("inputs").cast<Tensors>()) {}

  std::string form;
  Kind kind;
  Tensors outputs;
  Tensors inputs;
};

void add_pieces(Lowering& lowering, const PlainCall& call) {
  const auto& [form, kind, outputs, inputs] = call;
  const bool gathers = kind == Kind::kAllGather || kind == Kind::kGather;
  if (form.find("_single") != std::string::npos) {
    lowering.require_pairs(outputs.size(), inputs.size());
    for (size_t index = 0; index < inputs.size(); ++index) {
      gathers ? lowering.gather(outputs[index], inputs[index])
              : lowering.scatter(outputs[index], inputs[index]);
    }
  } else if (form.ends_with("_coalesced")) {
    for (size_t index = 0; index < inputs.size(); ++index) {
      TensorLists column(1);
      for (size_t at = index; at < outputs.size(); at += inputs.size()) column[0].push_back(outputs[at]);
      lowering.gather(column, inputs[index]);
    }
  } else if (gathers) {
    lowering.gather(TensorLists{outputs}, lowering.only(inputs));
  } else {
    lowering.scatter(lowering.only(outputs), TensorLists{inputs});
  }
}

void check_arguments(const py::handle& python_call, const Topology& topology) {
  const PlainCall call(python_call);
  const auto& [form, kind, outputs, inputs] = call;
  const std::string op = "c10d::" + python_call.attr("form").attr("c10d_op").cast<std::string>();
  for (const Tensors* tensors : {&outputs, &inputs}) {
    for (const at::Tensor& tensor : *tensors) {
      check_layout(op, tensor);
      // A graph is being captured for sizes that are not known yet.
      if (tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides()) return;
    }
  }
  const py::object fields = python_call.attr("form").attr("fields");
  Lowering lowering(topology, kind);
  if (fields.contains("reduce_op")) {
    lowering.set_reduction(
        enum_named(python_call.attr("reduce_op").cast<std::string>(), ReduceKind::kPremulSum));
  }
  if (fields.contains("root")) lowering.set_root(python_call.attr("root").cast<int64_t>());
  if (is_message(kind)) {
    const auto peer =
        fields.contains("peer") ? std::optional(python_call.attr("peer").cast<int64_t>()) : std::nullopt;
    lowering.message(lowering.only(kind == Kind::kSend ? inputs : outputs), peer, 0);
  } else if (form == "all_reduce" && lowering.only(inputs).is_sparse()) {
    lowering.sparse(inputs.front());
  } else if (kind == Kind::kAllReduce || kind == Kind::kReduce || kind == Kind::kBroadcast) {
    for (const at::Tensor& tensor : inputs) lowering.in_place(tensor);
  } else if (form == "all_to_all_single") {
    const auto splits = [&](const char* name) { return python_call.attr(name).cast<std::vector<int64_t>>(); };
    lowering.all_to_all(outputs.front(), inputs.front(), splits("output_splits"), splits("input_splits"));
  } else if (kind == Kind::kAllToAll) {
    lowering.all_to_all(outputs, inputs);
  } else if (kind != Kind::kBarrier) {
    add_pieces(lowering, call);
  }
}

}  // namespace

void define_arguments(py::module_& module) { module.def("check_arguments", &check_arguments); }

}  // namespace myext
