#include "pipeshard/runtime/cpu/kernels/reduction.h"

#include <cfenv>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>
#include <vector>

#include "gtest/gtest.h"
#include "pipeshard/runtime/cpu/kernels/common/targets.h"

namespace pipeshard {
namespace {

constexpr ReduceOp kOps[] = {ReduceOp::kSum, ReduceOp::kProduct, ReduceOp::kMin, ReduceOp::kMax,
                             ReduceOp::kAverage};

template <typename T>
T Expected(ReduceOp op, T a, T b) {
  if (op == ReduceOp::kMin || op == ReduceOp::kMax) {
    if (std::isnan(a) || std::isnan(b)) return std::numeric_limits<T>::quiet_NaN();
    return op == ReduceOp::kMin ? std::min(a, b) : std::max(a, b);
  }
  using Wide = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;
  return static_cast<T>(op == ReduceOp::kProduct ? Wide(a) * Wide(b) : Wide(a) + Wide(b));
}

template <typename T>
bool Same(T a, T b) {
  return a == b || (std::isnan(a) && std::isnan(b));
}

// Random bits at an odd address.
class Elements {
 public:
  Elements(size_t bytes, int seed) : bytes_(bytes + 1) {
    std::mt19937 random(seed);
    for (std::byte& byte : bytes_) byte = static_cast<std::byte>(random());
  }

  std::byte* data() { return bytes_.data() + 1; }

  template <typename T>
  T At(size_t index) const {
    T value;
    std::memcpy(&value, &bytes_[1 + index * sizeof(T)], sizeof(T));
    return value;
  }

 private:
  std::vector<std::byte> bytes_;
};

// A 16-bit float format, from its definition.
struct NarrowFloat {
  double Decode(uint16_t bits) const {
    const int magnitude = bits & 0x7FFF;
    const double value = magnitude < infinity()    ? Magnitude(magnitude)
                         : magnitude == infinity() ? INFINITY
                                                   : NAN;
    return bits >> 15 ? -value : value;
  }

  double Round(double value) const {
    if (!std::isfinite(value) || value == 0) return value;
    const int last_place = std::max(std::ilogb(value), 1 - bias) - fraction_bits;
    const double rounded = std::ldexp(std::nearbyint(std::ldexp(value, -last_place)), last_place);
    return std::abs(rounded) < Magnitude(infinity()) ? rounded : value * INFINITY;
  }

  double Magnitude(int bits) const {
    const int exponent = std::max(bits >> fraction_bits, 1);
    return std::ldexp(bits - ((exponent - 1) << fraction_bits), exponent - bias - fraction_bits);
  }

  int infinity() const { return (2 * bias + 1) << fraction_bits; }

  DType dtype;
  int fraction_bits;
  int bias;
};

class ReductionTest : public testing::TestWithParam<int64_t> {
 protected:
  static constexpr int kCount = 20'003;
  static constexpr int kDivisor = 3;

  ReductionTest() {
    hwy::SetSupportedTargetsForTest(GetParam());
    std::fesetenv(FE_DFL_ENV);  // After a kernel's test, this thread would flush denormals.
  }
  ~ReductionTest() override { hwy::SetSupportedTargetsForTest(0); }

  // `decode` and `round` lead from stored elements to the values that are compared.
  template <typename Stored>
  static void Check(DType dtype, const auto& decode, const auto& round) {
    const Elements first(kCount * sizeof(Stored) + 8, 1);
    const Elements second(kCount * sizeof(Stored) + 8, 2);
    const auto value = [&](const Elements& from, int i) { return decode(from.At<Stored>(i)); };
    for (const ReduceOp op : kOps) {
      Elements a = first;
      Elements b = second;
      Elements& result = op == ReduceOp::kSum ? a : b;
      const auto beyond = result.At<uint8_t>(kCount * sizeof(Stored));
      ReduceElements(dtype, op, a.data(), b.data(), result.data(), kCount);
      for (int i = 0; i < kCount; ++i) {
        ASSERT_TRUE(Same(value(result, i), round(Expected(op, value(first, i), value(second, i)))))
            << NameOf(dtype) << ", op " << static_cast<int>(op) << ", element " << i;
      }
      EXPECT_EQ(result.At<uint8_t>(kCount * sizeof(Stored)), beyond);
    }
    Elements divided = first;
    DivideElements(dtype, divided.data(), kCount, kDivisor);
    for (int i = 0; i < kCount; ++i) {
      ASSERT_TRUE(Same(value(divided, i), round(value(first, i) / kDivisor))) << NameOf(dtype);
    }
  }

  template <typename T>
  static void CheckNative(DType dtype) {
    const auto same = [](T value) { return value; };
    Check<T>(dtype, same, same);
  }
};

TEST_P(ReductionTest, NativeTypesMatchScalarArithmetic) {
  CheckNative<float>(DType::kFloat32);
  CheckNative<double>(DType::kFloat64);
  CheckNative<int32_t>(DType::kInt32);
  CheckNative<int64_t>(DType::kInt64);
  CheckNative<uint8_t>(DType::kUInt8);
  CheckNative<int8_t>(DType::kInt8);
  CheckNative<int16_t>(DType::kInt16);
  EXPECT_TRUE(IsReducible(DType::kUInt8));
  EXPECT_FALSE(IsReducible(DType::kUInt16));
}

TEST_P(ReductionTest, CombinesBitsAndBools) {
  const auto reduced = [](DType dtype, ReduceOp op) {
    const std::array<uint8_t, 4> first = {0, 0, 1, 1};
    std::array<uint8_t, 4> second = {0, 1, 0, 1};
    auto* const result = reinterpret_cast<std::byte*>(second.data());
    ReduceElements(dtype, op, reinterpret_cast<const std::byte*>(first.data()), result, result,
                   4 / SizeOf(dtype));
    return std::vector<int>(second.begin(), second.end());
  };
  EXPECT_EQ(reduced(DType::kInt32, ReduceOp::kAnd), (std::vector{0, 0, 0, 1}));
  EXPECT_EQ(reduced(DType::kInt16, ReduceOp::kOr), (std::vector{0, 1, 1, 1}));
  EXPECT_EQ(reduced(DType::kInt32, ReduceOp::kXor), (std::vector{0, 1, 1, 0}));
  EXPECT_EQ(reduced(DType::kBool, ReduceOp::kSum), (std::vector{0, 1, 1, 1}));
  EXPECT_EQ(reduced(DType::kBool, ReduceOp::kProduct), (std::vector{0, 0, 0, 1}));
}

TEST_P(ReductionTest, NarrowFloatsRoundToNearestEven) {
  for (const NarrowFloat& format :
       {NarrowFloat{DType::kFloat16, 10, 15}, NarrowFloat{DType::kBFloat16, 7, 127}}) {
    Check<uint16_t>(
        format.dtype, [&](uint16_t bits) { return format.Decode(bits); },
        [&](double value) { return format.Round(value); });
  }
}

INSTANTIATE_TEST_SUITE_P(InstructionSets, ReductionTest,
                         testing::ValuesIn(hwy::SupportedAndGeneratedTargets()));

}  // namespace
}  // namespace pipeshard
