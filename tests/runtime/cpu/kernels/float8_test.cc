// Kernels with operands and results that are stored as 8-bit floats.
#include <cmath>

#include "pipeshard/compiler/ops/evaluate.h"
#include "pipeshard/compiler/ops/quantize.h"
#include "pipeshard/plan/backends/cpu_scratch.h"
#include "tests/runtime/cpu/kernels/harness.h"

namespace pipeshard {
namespace {

// A format as its specification gives it, with none of the kernels' arithmetic on bits.
struct Format {
  double ValueOf(int code) const {
    if (code >= 128) return -ValueOf(code - 128);
    if (code > last_code) return dtype == DType::kFloat8E5M2 && code == 124 ? INFINITY : NAN;
    const int exponent = code / steps;
    const double fraction = static_cast<double>(code % steps) / steps;
    return exponent == 0 ? std::ldexp(fraction, 1 - bias)
                         : std::ldexp(1 + fraction, exponent - bias);
  }

  // The nearest finite value, or the even code of two.
  double Rounded(double x) const {
    if (std::isnan(x)) return x;
    int code = 0;
    for (; code < last_code; ++code) {
      const double middle = (ValueOf(code) + ValueOf(code + 1)) / 2;
      if (std::abs(x) < middle || (std::abs(x) == middle && code % 2 == 0)) break;
    }
    return std::copysign(ValueOf(code), x);
  }

  DType dtype;
  int steps;  // From one power of two to the next.
  int bias;
  int last_code;
};

constexpr Format kE4M3 = {DType::kFloat8E4M3, 8, 7, 126};
constexpr Format kE5M2 = {DType::kFloat8E5M2, 4, 15, 123};

// Every value and every tie, with their float32 neighbours.
std::vector<double> HardCases(const Format& format) {
  std::vector<float> centres = {1e-30F, 465, 61440, 1e30F, INFINITY, NAN};
  for (int code = 0; code <= format.last_code; ++code) {
    centres.push_back(format.ValueOf(code));
    centres.push_back((format.ValueOf(code) + format.ValueOf(std::max(code - 1, 0))) / 2);
  }
  std::vector<double> cases;
  for (const float x : centres) {
    for (const float near : {std::nextafter(x, 0.0F), x, std::nextafter(x, INFINITY)}) {
      cases.insert(cases.end(), {near, -near});
    }
  }
  return cases;
}

void ExpectSame(const std::vector<double>& actual, const std::vector<double>& expected) {
  ASSERT_EQ(actual.size(), expected.size());
  for (size_t i = 0; i < actual.size(); ++i) {
    const bool is_equal =
        actual[i] == expected[i] && std::signbit(actual[i]) == std::signbit(expected[i]);
    EXPECT_TRUE(std::isnan(expected[i]) ? std::isnan(actual[i]) : is_equal)
        << "element " << i << " is " << actual[i] << ", not " << expected[i];
  }
}

proto::Kernel CopyKernel() {
  proto::Kernel copy;
  copy.mutable_elementwise()->add_results(0);
  return copy;
}

PIPESHARD_KERNEL_SUITE(Float8Test);

// One element at a time takes the scalar path, and all at once the vectors.
TEST_P(Float8Test, LoadsWidenAllCodes) {
  ASSERT_EQ(kE4M3.ValueOf(kE4M3.last_code), 448);
  ASSERT_EQ(kE4M3.ValueOf(1), 0x1p-9);
  ASSERT_EQ(kE5M2.ValueOf(kE5M2.last_code), 57344);
  ASSERT_EQ(kE5M2.ValueOf(1), 0x1p-16);
  for (const Format& format : {kE4M3, kE5M2}) {
    for (const Shape& shape : {Shape{256, 1}, Shape{1, 256}}) {
      Memory memory;
      const Strided codes = memory.Allocate({format.dtype, shape}, Arrangement::kGaps);
      std::vector<double> expected;
      for (const int64_t position : codes.Positions()) {
        const auto code = static_cast<int>(expected.size());
        memory.data(codes)[position] = static_cast<std::byte>(code);
        expected.push_back(format.ValueOf(code));
      }
      const Strided wide = memory.Allocate({DType::kFloat32, shape});
      ASSERT_OK(memory.Run(CopyKernel(), {codes}, {wide}));
      ExpectSame(memory.Read(wide).values, expected);
      ExpectSame(memory.Read(codes).values, expected);
    }
  }
}

TEST_P(Float8Test, StoresRoundToNearestEvenAndSaturate) {
  for (const Format& format : {kE4M3, kE5M2}) {
    const std::vector<double> cases = HardCases(format);
    std::vector<double> expected = cases;
    for (double& x : expected) x = format.Rounded(x);
    for (const Shape& shape : {Shape{std::ssize(cases), 1}, Shape{1, std::ssize(cases)}}) {
      Array exact(TensorType{DType::kFloat32, shape});
      exact.values = cases;
      Memory memory;
      const Strided stored = memory.Allocate({format.dtype, shape}, Arrangement::kGaps);
      ASSERT_OK(memory.Run(CopyKernel(), {memory.Place(exact)}, {stored}));
      ExpectSame(memory.Read(stored).values, expected);

      exact.type.dtype = format.dtype;
      ExpectSame(Array(exact.ToTensor()).values, expected);
      RoundToType(exact);
      ExpectSame(exact.values, expected);
    }
  }
}

TEST_P(Float8Test, TheFactorScalesTheProductAndNotWhatItIsAddedTo) {
  Array factor(TensorType{DType::kFloat32, {}});
  factor[0] = 0.3F;
  for (const Shape& size : std::vector<Shape>{
           {1, 1, 1}, {19, 21, 17}, {3, 4, 0}, {3, 2, kMatMulPanelRows + 1}, {40, 200, 33}}) {
    for (const auto& [left, right] :
         {std::pair(kE4M3.dtype, kE5M2.dtype), std::pair(kE5M2.dtype, kE4M3.dtype),
          std::pair(DType::kFloat32, DType::kFloat32)}) {
      const Node& node =
          KernelNodeOf(Linear(Normal({size[0], size[2]}), Normal({size[1], size[2]})));
      std::vector<Array> operands = ReferenceOperands(node);
      operands[0].type.dtype = left;
      operands[1].type.dtype = right;
      std::ranges::for_each(operands, RoundToType);
      const TensorType type = {DType::kFloat32, {size[0], size[1]}};
      std::vector<Array> expected = {Array(type)};
      ASSERT_OK(node.op->Evaluate({&operands[0], &operands[1]}, expected));
      for (double& element : expected[0].values) element *= 2 * factor[0];
      operands.push_back(factor);
      for (const Arrangement arrangement : {Arrangement::kGaps, Arrangement::kTransposed}) {
        ASSERT_OK_AND_ASSIGN(const auto results, LowerAndRun(*node.op, operands, {type},
                                                             {arrangement, /*accumulate=*/true}));
        EXPECT_TRUE(IsClose(results[0], expected[0], 0, Float32Error(expected[0])));
      }
    }
  }
}

TEST_P(Float8Test, QuantizingScalesRoundsAndMeasures) {
  Array scale(TensorType{DType::kFloat32, {}});
  scale[0] = 200;
  for (const Shape& shape : {Shape{0, 3}, Shape{3, 1}, Shape{2, kStagingBlock + 9}}) {
    const Array x = Reference(Normal(shape, -1));
    std::vector<double> expected;
    double amax = 0;
    for (const double element : x.values) {
      expected.push_back(kE4M3.Rounded(static_cast<float>(element * scale[0])));
      amax = std::max(amax, std::abs(element));
    }
    ASSERT_OK_AND_ASSIGN(const auto results,
                         LowerAndRun(*QuantizeOp(), {x, scale}, {{kE4M3.dtype, shape}, scale.type},
                                     {Arrangement::kTransposed}));
    ExpectSame(results[0].values, expected);
    EXPECT_EQ(results[1][0], amax);
  }
}

TEST_P(Float8Test, TheLargestMagnitudeAccumulatesAndKeepsNan) {
  for (const int64_t columns : {1, 19}) {
    ExpectMatches(Reduce(Normal({2, 37, columns}, -1), proto::Reduce::MAX_ABS, {1}));
    for (const auto& [before, element, after] : std::vector<std::array<double, 3>>{
             {5, -3, 5}, {2, -3, 3}, {2, -INFINITY, INFINITY}, {2, NAN, NAN}, {NAN, 9, NAN}}) {
      Array x(TensorType{DType::kBFloat16, {1, 37, columns}});
      x[x.size() - 1] = element;
      Array largest(TensorType{DType::kFloat32, {1, columns}});
      largest[columns - 1] = before;
      Memory memory;
      const Strided result = memory.Place(largest);
      proto::Kernel kernel;
      kernel.mutable_reduce()->set_kind(proto::Reduce::MAX_ABS);
      kernel.set_accumulate(true);
      ASSERT_OK(memory.Run(kernel, {memory.Place(x)}, {result}));
      largest[columns - 1] = after;
      ExpectSame(memory.Read(result).values, largest.values);
    }
  }
}

TEST_P(Float8Test, OtherKernelsAreRefused) {
  Memory memory;
  const Strided bytes = memory.Allocate({kE4M3.dtype, {2, 2}});
  const Strided floats = memory.Allocate({DType::kFloat32, {2, 2}});
  proto::Kernel kernel;
  kernel.mutable_softmax();
  EXPECT_TRUE(IsRefused(memory.Run(kernel, {bytes}, {floats}), "8-bit"));
  kernel.mutable_matmul();
  EXPECT_TRUE(IsRefused(memory.Run(kernel, {floats, floats}, {bytes}), "8-bit"));
  const Strided narrow_factor = memory.Allocate({DType::kBFloat16, {}});
  EXPECT_TRUE(IsRefused(memory.Run(kernel, {bytes, bytes, narrow_factor}, {floats}), "signature"));
}

}  // namespace
}  // namespace pipeshard
