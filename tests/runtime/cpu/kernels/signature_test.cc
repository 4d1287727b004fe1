// What CheckKernel refuses, so that no back end meets it.
#include "pipeshard/plan/kernels/kernel_check.h"
#include "tests/runtime/cpu/kernels/harness.h"
#include "tests/support/two_axes.h"

namespace pipeshard {
namespace {

using proto::Collective;
using Types = std::vector<TensorType>;

TensorType Wide(const Shape& shape) { return {DType::kFloat32, shape}; }
TensorType Narrow(const Shape& shape) { return {DType::kBFloat16, shape}; }
TensorType Integers(const Shape& shape) { return {DType::kInt64, shape}; }

absl::Status Check(proto::Kernel kernel, const Types& inputs, const Types& outputs) {
  for (const TensorType& type : inputs) Describe(Strided::Dense(type, 0), *kernel.add_inputs());
  for (const TensorType& type : outputs) Describe(Strided::Dense(type, 1), *kernel.add_outputs());
  return CheckKernel(kernel);
}

void SplitFive(proto::Tiles& tiles) {
  tiles.set_axes(kRowAxis);
  tiles.set_size(5);
}

bool Fits(Collective::Kind kind, const TensorType& from, const TensorType& to,
          bool takes_max = false) {
  proto::Kernel kernel;
  kernel.mutable_collective()->set_kind(kind);
  kernel.mutable_collective()->set_takes_max(takes_max);
  SplitFive(*kernel.mutable_collective()->mutable_tiles());
  return Check(kernel, {from}, {to}).ok();
}

TEST(SignatureTest, Collectives) {
  EXPECT_TRUE(Fits(Collective::ALL_REDUCE, Narrow({5, 2}), Narrow({5, 2}), /*takes_max=*/true));
  EXPECT_TRUE(Fits(Collective::ALL_GATHER, Integers({0, 2}), Integers({5, 2})));
  EXPECT_TRUE(Fits(Collective::REDUCE_SCATTER, Wide({5, 2}), Wide({3, 2})));

  EXPECT_FALSE(Fits(Collective::ALL_REDUCE, Wide({4, 2}), Wide({4, 2})));
  EXPECT_FALSE(Fits(Collective::ALL_REDUCE, Wide({5, 2}), Narrow({5, 2})));
  EXPECT_FALSE(Fits(Collective::ALL_REDUCE, Integers({5, 2}), Integers({5, 2})));
  EXPECT_FALSE(Fits(Collective::ALL_GATHER, Wide({6, 2}), Wide({5, 2})));
  EXPECT_FALSE(Fits(Collective::ALL_GATHER, Wide({3, 2}), Wide({5, 2}), /*takes_max=*/true));
  EXPECT_FALSE(Fits(Collective::REDUCE_SCATTER, Wide({5, 2}), Wide({3, 1})));
}

TEST(SignatureTest, ATileIsNoLargerThanTheWhole) {
  proto::Kernel take;
  SplitFive(*take.mutable_take_tile()->mutable_tiles());
  EXPECT_OK(Check(take, {Wide({2, 5, 3})}, {Wide({2, 2, 3})}));
  EXPECT_TRUE(IsRefused(Check(take, {Wide({2, 4, 3})}, {Wide({2, 2, 3})}), "signature"));
  EXPECT_TRUE(IsRefused(Check(take, {Wide({2, 5, 3})}, {Wide({2, 6, 3})}), "signature"));

  proto::Kernel loss;
  SplitFive(*loss.mutable_cross_entropy()->mutable_classes());
  const Types inputs = {Wide({2, 6}), Integers({2}), Wide({2})};
  EXPECT_TRUE(IsRefused(Check(loss, inputs, {Wide({2})}), "signature"));
  loss.mutable_cross_entropy()->mutable_classes()->set_size(-1);
  EXPECT_TRUE(IsRefused(Check(loss, inputs, {Wide({2})}), "malformed tiles"));
}

TEST(SignatureTest, AnAddendIsLaidOutAsItsProduct) {
  proto::Kernel product;
  product.mutable_matmul();
  const TensorType square = Wide({2, 2});
  EXPECT_OK(Check(product, {square, square, Wide({}), Wide({2}), square}, {square}));
  EXPECT_TRUE(
      IsRefused(Check(product, {square, square, square, Wide({2})}, {square}), "signature"));
  EXPECT_TRUE(IsRefused(Check(product, {square, square, Narrow({2, 2})}, {square}), "signature"));

  const auto with_rows_apart = [&](const Shape& addend, const Shape& result) {
    proto::Kernel kernel = product;
    for (const Shape& strides : {Shape{2, 1}, Shape{2, 1}, addend}) {
      Describe({.shape = {2, 2}, .strides = strides}, *kernel.add_inputs());
    }
    Describe({.storage = 1, .shape = {2, 2}, .strides = result}, *kernel.add_outputs());
    return CheckKernel(kernel);
  };
  EXPECT_OK(with_rows_apart({8, 1}, {8, 1}));
  EXPECT_TRUE(IsRefused(with_rows_apart({2, 1}, {8, 1}), "signature"));
  EXPECT_TRUE(IsRefused(with_rows_apart({1, 2}, {1, 2}), "signature"));

  product.set_accumulate(true);
  EXPECT_TRUE(IsRefused(Check(product, {square, square, square}, {square}), "signature"));
}

TEST(SignatureTest, StatisticsAndSumsAreFloat32) {
  proto::Kernel kernel;
  kernel.mutable_attention();
  const TensorType heads = Narrow({1, 1, 2, 2});
  EXPECT_OK(Check(kernel, Types(3, heads), {heads, Wide({1, 1, 2})}));
  EXPECT_TRUE(IsRefused(Check(kernel, Types(3, heads), {heads, Narrow({1, 1, 2})}), "signature"));

  kernel.mutable_norm_input_gradient();
  const TensorType rows = Narrow({3, 4});
  const Types inputs = {rows, rows, Wide({4}), Wide({3, 2})};
  EXPECT_OK(Check(kernel, inputs, {rows, Wide({4}), Wide({4})}));
  EXPECT_TRUE(IsRefused(Check(kernel, inputs, {rows, Wide({4}), Narrow({4})}), "signature"));
}

TEST(SignatureTest, SumsInPlaceAreFloat32) {
  proto::Kernel product;
  product.mutable_matmul();
  product.set_accumulate(true);
  EXPECT_TRUE(
      IsRefused(Check(product, {Wide({2, 2}), Wide({2, 2})}, {Narrow({2, 2})}), "not float32"));

  proto::Kernel scatter;
  scatter.mutable_scatter_add();
  EXPECT_TRUE(IsRefused(Check(scatter, {Wide({1, 2, 3}), Integers({1, 2})}, {Narrow({1, 5, 3})}),
                        "not float32"));

  proto::Kernel attention;
  attention.mutable_attention_gradient();
  const TensorType heads = Narrow({1, 1, 2, 2});
  EXPECT_TRUE(IsRefused(Check(attention, Types(5, heads), Types(4, heads)), "not float32"));
}

}  // namespace
}  // namespace pipeshard
