// What the parts of the extension module share. pipeshard/_core.pyi describes it for Python.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "pipeshard/base/status.h"
#include "pipeshard/base/tensor.h"
#include "pipeshard/plan/plan.h"

namespace pipeshard::python {

namespace nb = nanobind;

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

// Bad input becomes a ValueError, and any other failure a RuntimeError.
void Check(const absl::Status& status);

template <typename T>
T Check(absl::StatusOr<T> result) {
  Check(result.status());
  return *std::move(result);
}

// Tensors cross by DLPack.
using GivenArray = nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu>;
using TorchArray = nb::ndarray<nb::pytorch>;
using GivenArrays = std::map<std::string, GivenArray>;

Tensor ToTensor(const GivenArray& array);
NamedTensors ToTensors(const GivenArrays& arrays);
// It needs the GIL.
TorchArray ToTorch(Tensor tensor);
// From a name such as "float32".
DType DTypeNamed(const std::string& name);

// A Variant is a pointer to a type that only the compiler knows.
struct VariantHandle {
  Variant variant;
};

void BindCollectives(nb::module_& module);
void BindCompiler(nb::module_& module);
void BindJob(nb::module_& module);

}  // namespace pipeshard::python
