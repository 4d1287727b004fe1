#include "pipeshard/runtime/cuda/kernels/elementwise/source.h"

#include <algorithm>
#include <bit>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "pipeshard/base/check.h"
#include "pipeshard/base/numeric.h"
#include "pipeshard/plan/kernels/kernel_check.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard::cuda {
namespace {

using absl::StrAppend;
using absl::StrCat;
using Step = proto::Elementwise::Step;

// The names in these two are the prelude's, or those of CUDA's own functions.
const char* TypeName(proto::ElementType type) {
  // clang-format off
  switch (type) {
    case proto::FLOAT32: return "float";
    case proto::INT64: return "i64";
    case proto::BOOL: return "u8";
    case proto::BFLOAT16: return "bf16";
    case proto::FLOAT8_E4M3: return "e4m3";
    case proto::FLOAT8_E5M2: return "e5m2";
    default: CheckFailed("a type that devices have", __FILE__, __LINE__);
  }
  // clang-format on
}

const char* FunctionName(proto::Function function) {
  // clang-format off
  switch (function) {
    case proto::FN_NEG: return "Neg";
    case proto::FN_ABS: return "Abs";
    case proto::FN_SQRT: return "sqrtf";
    case proto::FN_EXP: return "expf";
    case proto::FN_EXPM1: return "expm1f";
    case proto::FN_LOG: return "logf";
    case proto::FN_LOG1P: return "log1pf";
    case proto::FN_FLOOR: return "floorf";
    case proto::FN_TANH: return "tanhf";
    case proto::FN_SIGMOID: return "Sigmoid";
    case proto::FN_ERF: return "erff";
    case proto::FN_SIN: return "sinf";
    case proto::FN_COS: return "cosf";
    case proto::FN_PEAK: return "Peak";
    case proto::FN_ADD: return "Add";
    case proto::FN_SUB: return "Sub";
    case proto::FN_MUL: return "Mul";
    case proto::FN_DIV: return "Div";
    case proto::FN_POW: return "Pow";
    case proto::FN_REMAINDER: return "fmodf";
    case proto::FN_BIT_AND: return "BitAnd";
    case proto::FN_ROUND_TO_FLOAT16: return "RoundToFloat16";
    case proto::FN_ROUND_TO_BFLOAT16: return "RoundToBFloat16";
    case proto::FN_MAX: return "Max";
    case proto::FN_MIN: return "Min";
    case proto::FN_EQUAL: return "Equal";
    case proto::FN_LESS: return "Less";
    case proto::FN_LESS_EQUAL: return "LessEqual";
    case proto::FN_SELECT: return "Select";
    case proto::FN_RANDOM_NORMAL: return "RandomNormal";
    case proto::FN_RANDOM_UNIFORM: return "RandomUniform";
    default: CheckFailed("a function of operands", __FILE__, __LINE__);
  }
  // clang-format on
}

// A narrow float is only a way to store a float32, so no step rounds to one.
const char* ComputedTypeName(proto::ElementType type) {
  return TypeName(ToProto(ComputeType(ToDType(type))));
}

bool HasOnlyNarrowFloatResults(const proto::Kernel& kernel) {
  for (int i = 0; i < kernel.outputs_size(); ++i) {
    const DType type = ToDType(kernel.outputs(i).type());
    if (ComputeType(type) == type && !IsPeak(kernel, i)) return false;
  }
  return true;
}

uint64_t BitsOfConstant(const Step& step) {
  if (step.type() == proto::INT64) return SaturateToInt64(step.constant());
  if (step.type() == proto::BOOL) return step.constant() != 0 ? 1 : 0;
  return std::bit_cast<uint32_t>(static_cast<float>(step.constant()));
}

// A thread reads all inputs of an item before it writes any output, so an output may be an input.
class Writer {
 public:
  Writer(const proto::Kernel& kernel, int64_t narrow_positions)
      : kernel_(kernel),
        walk_(Walk::Of(kernel, narrow_positions)),
        index_type_(walk_.is_narrow ? "u32" : "u64") {}

  ProgramSource Write() && {
    AddViews();
    source_.items = NumElements(kernel_.outputs(0).shape()) / walk_.lanes;
    const std::string items = Size(source_.items);
    AddCoordinates();
    for (int i = 0; i < kernel_.inputs_size(); ++i) AddInput(i);
    for (const Step& step : kernel_.elementwise().steps()) AddStep(step);
    for (int i = 0; i < kernel_.outputs_size(); ++i) AddOutput(i);
    const std::string block = StrCat("(", index_type_, ")", kProgramBlockThreads);
    source_.parameters_and_body =
        StrCat("(", absl::StrJoin(parameters_, ", "), ") {\n", once_, "for (", index_type_,
               " rest0 = blockIdx.x * ", block, " + threadIdx.x; rest0 < ", items,
               "; rest0 += gridDim.x * ", block, ") {\n", loads_,
               "#pragma unroll\nfor (int lane = 0; lane < ", walk_.lanes, "; ++lane) {\n",
               each_lane_, "}\n", stores_, "}\n", at_end_, "}\n");
    return std::move(source_);
  }

 private:
  void AddViews() {
    for (const proto::View& view : kernel_.inputs()) {
      parameters_.push_back(StrCat("const ", TypeName(view.type()), "* view", parameters_.size()));
    }
    for (const proto::View& view : kernel_.outputs()) {
      parameters_.push_back(StrCat(TypeName(view.type()), "* view", parameters_.size()));
    }
    parameters_.emplace_back("i64 first_row");
  }

  // Each of these two adds a parameter, and gives its name.
  std::string Number(const char* type, uint64_t bits) {
    std::string name = StrCat("n", source_.numbers.size());
    source_.numbers.push_back(bits);
    parameters_.push_back(StrCat(type, " ", name));
    return name;
  }
  std::string Size(int64_t size) { return Number(index_type_, size); }

  // In 32 bits, a product and a shift (Granlund and Montgomery, 1994). Both numbers are below 2^31.
  std::string Quotient(const std::string& dividend, const std::string& name, uint64_t divisor) {
    if (!walk_.is_narrow) return StrCat(dividend, " / ", name);
    const uint64_t shift = std::bit_width(divisor - 1);
    const std::string factor =
        Number("u32", (((uint64_t{1} << shift) - divisor) << 32) / divisor + 1);
    return StrCat("Quotient(", dividend, ", ", factor, ", ", Number("u32", shift), ")");
  }

  void AddCoordinates() {
    const int outermost = static_cast<int>(walk_.dimensions.size()) - 1;
    for (int dim = 0; dim <= outermost; ++dim) {
      const int lanes = dim == 0 ? walk_.lanes : 1;
      std::string coordinate = StrCat("rest", dim);
      if (dim < outermost) {
        const int64_t size = walk_.dimensions[dim].size / lanes;
        const std::string name = Size(size);
        StrAppend(&loads_, "const ", index_type_, " rest", dim + 1, " = ",
                  Quotient(coordinate, name, size), ";\n");
        StrAppend(&coordinate, " - rest", dim + 1, " * ", name);
      }
      StrAppend(&loads_, "const ", index_type_, " at", dim, " = (", coordinate, ") * ", lanes,
                ";\n");
    }
  }

  // Of the item's first element in a view, given the innermost stride.
  std::string Position(int view, const std::string& stride) {
    std::string sum = StrCat("(at0 * ", stride);
    for (size_t dim = 1; dim < walk_.dimensions.size(); ++dim) {
      StrAppend(&sum, " + at", dim, " * ", Size(walk_.dimensions[dim].strides[view]));
    }
    return sum + ")";
  }

  // The arguments by which Load or Store finds the item in a view.
  std::string Access(int view) {
    if (walk_.is_wide[view]) return StrCat("view", view, " + ", Position(view, "1"));
    const int64_t inner = walk_.dimensions[0].strides[view];
    const std::string stride = inner == 0 && walk_.lanes > 1 ? "0" : Size(inner);
    return StrCat("view", view, " + ", Position(view, stride), ", ", stride);
  }

  // A uniform value is the same for all elements, so a thread computes it once.
  void AddValue(proto::ElementType type, bool is_uniform, const std::string& expression) {
    StrAppend(is_uniform ? &once_ : &each_lane_, "const ", ComputedTypeName(type), " v",
              is_uniform_.size(), " = ", expression, ";\n");
    is_uniform_.push_back(is_uniform);
  }

  void AddInput(int view) {
    const proto::ElementType type = kernel_.inputs(view).type();
    if (walk_.IsUniform(view)) return AddValue(type, true, StrCat("Widen(*view", view, ")"));
    StrAppend(&loads_, "const auto pack", view, " = Load<", walk_.lanes, ">(", Access(view),
              ");\n");
    AddValue(type, false, StrCat("Widen(pack", view, ".lane[lane])"));
  }

  void AddIndex(const Step& step) {
    const int view = kernel_.inputs_size() + kernel_.outputs_size();
    const std::string stride = Size(walk_.dimensions[0].strides[view]);
    const std::string index = StrCat("(i64)(", Position(view, stride), " + lane * ", stride, ")");
    AddValue(step.type(), false, step.add_first_row() ? StrCat(index, " + first_row") : index);
  }

  void AddStep(const Step& step) {
    if (step.function() == proto::FN_INDEX) return AddIndex(step);
    const char* const type = ComputedTypeName(step.type());
    if (step.function() == proto::FN_CONSTANT) {
      return AddValue(step.type(), true, Number(type, BitsOfConstant(step)));
    }
    std::string function =
        step.function() == proto::FN_CAST ? StrCat("To_", type) : FunctionName(step.function());
    if (step.function() == proto::FN_SIGMOID && HasOnlyNarrowFloatResults(kernel_))
      function = "RoughSigmoid";
    const bool is_uniform = std::ranges::all_of(
        step.operands(), [&](int operand) -> bool { return is_uniform_[operand]; });
    AddValue(step.type(), is_uniform,
             StrCat(function, "(v", absl::StrJoin(step.operands(), ", v"), ")"));
  }

  void AddPeak(int view, int value) {
    const std::string peak = StrCat("peak", view);
    StrAppend(&once_, "u32 ", peak, " = 0;\n");
    StrAppend(&each_lane_, peak, " = Max(", peak, ", __float_as_uint(v", value, "));\n");
    StrAppend(&at_end_, "RaisePeak(", peak, ", view", view, ");\n");
  }

  void AddOutput(int output) {
    const int view = kernel_.inputs_size() + output;
    if (IsPeak(kernel_, output)) return AddPeak(view, kernel_.elementwise().results(output));
    StrAppend(&loads_, "Pack<", TypeName(kernel_.outputs(output).type()), ", ", walk_.lanes,
              "> pack", view, ";\n");
    StrAppend(&each_lane_, "Set(pack", view, ".lane[lane], v",
              kernel_.elementwise().results(output), ");\n");
    StrAppend(&stores_, "Store(pack", view, ", ", Access(view), ");\n");
  }

  const proto::Kernel& kernel_;
  const Walk walk_;
  const char* const index_type_;
  ProgramSource source_;
  std::vector<std::string> parameters_;
  std::vector<bool> is_uniform_;  // Of each value.
  // The parts of the body, in order.
  std::string once_;
  std::string loads_;
  std::string each_lane_;
  std::string stores_;
  std::string at_end_;
};

}  // namespace

std::string ProgramSource::Definition(const std::string& name) const {
  return StrCat("extern \"C\" __global__ void __launch_bounds__(", kProgramBlockThreads, ") ", name,
                parameters_and_body);
}

ProgramSource WriteProgram(const proto::Kernel& elementwise, int64_t narrow_positions) {
  return Writer(elementwise, narrow_positions).Write();
}

proto::Kernel CopyOfTile(const proto::Kernel& take_tile, const MeshPlace& place) {
  proto::Kernel copy = take_tile;
  copy.mutable_elementwise()->add_results(0);
  const int64_t skipped = place.Tile(take_tile.take_tile().tiles()).begin;
  proto::View& whole = *copy.mutable_inputs(0);
  whole.set_offset(whole.offset() + skipped * whole.strides(1) * SizeOf(ToDType(whole.type())));
  *whole.mutable_shape() = take_tile.outputs(0).shape();
  return copy;
}

}  // namespace pipeshard::cuda
