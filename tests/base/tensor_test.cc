#include "pipeshard/base/tensor.h"

#include <cmath>
#include <numeric>

#include "tests/support/status_matchers.h"

namespace pipeshard {
namespace {

using testing::ElementsAre;

template <typename T>
std::vector<T> Converted(const Tensor& tensor, DType dtype) {
  const Tensor converted = tensor.As(dtype);
  return {converted.elements<T>().begin(), converted.elements<T>().end()};
}

TEST(Tensor, FloatsTruncateAndSaturateToIntegers) {
  EXPECT_THAT(
      Converted<int64_t>(Tensor::Floats({5}, {1.9, -1.9, 1e30, -INFINITY, NAN}), DType::kInt64),
      ElementsAre(1, -1, INT64_MAX, INT64_MIN, 0));
}

TEST(Tensor, LargeIntegersDoNotPassThroughFloats) {
  const Tensor narrow = Tensor::Integers({2}, {INT32_MAX, -16777217}).As(DType::kInt32);
  EXPECT_THAT(Converted<int64_t>(narrow, DType::kInt64), ElementsAre(INT32_MAX, -16777217));
}

TEST(Tensor, AnyByteButZeroIsTrue) {
  Tensor bools(TensorType{DType::kBool, {2}});
  bools.elements<uint8_t>()[1] = 200;
  EXPECT_THAT(Converted<float>(bools, DType::kFloat32), ElementsAre(0, 1));
}

TEST(Tensor, ShortFloatsRoundToNearestEven) {
  const Tensor halves =
      Tensor::Floats({7}, {1 + 0x1p-11, 1 + 0x3p-11, 65519, 65520, 0x1p-24, 0x1p-25, -0.0});
  EXPECT_THAT(Converted<uint16_t>(halves, DType::kFloat16),
              ElementsAre(0x3c00, 0x3c02, 0x7bff, 0x7c00, 1, 0, 0x8000));
  const Tensor brains = Tensor::Floats({3}, {1 + 0x1p-8, 1 + 0x3p-8, -INFINITY});
  EXPECT_THAT(Converted<uint16_t>(brains, DType::kBFloat16), ElementsAre(0x3f80, 0x3f82, 0xff80));
}

TEST(Tensor, EveryShortFloatSurvivesFloat32) {
  for (DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    Tensor all(TensorType{dtype, {1 << 16}});
    std::iota(all.elements<uint16_t>().begin(), all.elements<uint16_t>().end(), 0);
    const Tensor wide = all.As(DType::kFloat32);
    const std::vector<uint16_t> back = Converted<uint16_t>(wide, dtype);
    const int infinity = dtype == DType::kFloat16 ? 0x7c00 : 0x7f80;
    for (int bits = 0; bits < 1 << 16; ++bits) {
      const bool is_nan = (bits & 0x7fff) > infinity;
      ASSERT_EQ(std::isnan(wide.elements<float>()[bits]), is_nan) << bits;
      ASSERT_TRUE(is_nan ? (back[bits] & 0x7fff) > infinity : back[bits] == bits) << bits;
    }
  }
}

TEST(Shape, OneThatOverflowsIsRefused) {
  EXPECT_OK(CheckShape({1 << 24, 1 << 24}));
  EXPECT_OK(CheckShape({3, 0}));
  EXPECT_FALSE(CheckShape({1 << 24, 1 << 24, 2}).ok());
  EXPECT_FALSE(CheckShape({int64_t{1} << 32, int64_t{1} << 32}).ok());
  EXPECT_FALSE(CheckShape({-1}).ok());
  EXPECT_FALSE(CheckShape(Shape(kMaxRank + 1, 1)).ok());
}

}  // namespace
}  // namespace pipeshard
