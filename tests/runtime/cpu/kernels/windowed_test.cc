#include "pipeshard/compiler/image_ops.h"
#include "pipeshard/plan/backends/cpu_scratch.h"
#include "tests/runtime/cpu/kernels/harness.h"

namespace pipeshard {
namespace {

class WindowedTest : public KernelTest {
 protected:
  int64_t Pick(int64_t least, int64_t most) {
    return least + static_cast<int64_t>(random_() % (most - least + 1));
  }

  // Its pads are smaller than the window.
  Sliding RandomSliding(const Shape& window) {
    Sliding sliding;
    for (int64_t size : window) {
      sliding.strides.push_back(Pick(1, 3));
      sliding.dilations.push_back(Pick(1, 2));
      sliding.pads_before.push_back(Pick(0, size - 1));
      sliding.pads_after.push_back(Pick(0, size - 1));
    }
    return sliding;
  }

  void ExpectMatchesWithGradients(Value value, int operands) {
    ASSERT_TRUE(value.valid());
    const Value result = Module::Of(value).Handle(KernelNodeOf(value).results[0]);
    ExpectMatches(result);
    for (int i = 0; i < operands; ++i) ExpectMatches(GradientOf(result, i));
  }

  void ExpectConvolves(const Shape& x, const Shape& weight, const ConvolutionOptions& options) {
    ExpectMatchesWithGradients(Convolution(Normal(x), Normal(weight), options), 2);
  }
};

PIPESHARD_ON_EACH_TARGET(WindowedTest);

TEST_P(WindowedTest, ConvolvesWithRandomWindows) {
  for (int round = 0; round < 60; ++round) {
    const Shape window = {Pick(1, 3), Pick(1, 4)};
    const ConvolutionOptions options = {RandomSliding(window), Pick(1, 2)};
    const int64_t inputs = Pick(1, 2);
    const int64_t outputs = Pick(1, 5);
    const Shape weight = {options.groups * outputs, inputs, window[0], window[1]};
    ExpectConvolves({Pick(1, 2), options.groups * inputs, Pick(5, 7), Pick(7, 40)}, weight,
                    options);
    const Value small = Normal({2, options.groups * outputs, 3, Pick(4, 18)});
    ExpectMatchesWithGradients(
        TransposedConvolution(small, Normal(weight), options, {Pick(0, 2), Pick(0, 2)}), 2);
  }
}

TEST_P(WindowedTest, ConvolvesInSeveralPanels) {
  const int64_t channels = kMatMulPanelRows / 9 + 3;
  ExpectConvolves({5, channels, 7, 7}, {2, channels, 3, 3},
                  {{.pads_before = {1, 1}, .pads_after = {1, 1}}});
  ExpectConvolves({1, 2, kMatMulPanelRows + 9}, {2, 2, kMatMulPanelRows + 1}, {});
  ExpectConvolves({1, 2, 3, 4}, {kMatMulPanelColumns + 5, 2, 2, 2}, {});
  ExpectConvolves({1, kMatMulPanelColumns + 5, 3, 4}, {2, kMatMulPanelColumns + 5, 2, 2}, {});
}

TEST_P(WindowedTest, ConvolvesInSeveralTilesOfImagesRowsOrColumns) {
  for (const int64_t stride : {1, 2}) {
    const ConvolutionOptions options = {
        {.strides = {stride, stride}, .pads_before = {1, 1}, .pads_after = {1, 1}}};
    ExpectConvolves({kConvolutionPositions / 20 + 1, 2, 4 * stride, 5 * stride}, {2, 2, 3, 3},
                    options);
    ExpectConvolves({1, 2, 31 * stride, 29 * stride}, {2, 2, 3, 3}, options);
    ExpectConvolves({1, 2, 2, kConvolutionPositions * stride + 3}, {2, 2, 3, 3}, options);
  }
}

TEST_P(WindowedTest, ConvolvesWithWideGapsBetweenTapsOrPositions) {
  ExpectConvolves({2, 3, 9, 30}, {5, 3, 3, 3},
                  {{.dilations = {12, 12}, .pads_before = {12, 0}, .pads_after = {12, 0}}});
  ExpectConvolves({2, 3, 17, 47}, {5, 3, 2, 1}, {{.strides = {7, 2}}});
  ExpectConvolves({2, 3, 17, 23}, {5, 3, 4, 5}, {{.strides = {6, 4}, .dilations = {4, 2}}});
}

TEST_P(WindowedTest, ConvolvesPointsInPlace) {
  ExpectConvolves({2, 6, 14, 15}, {4, 3, 1, 1}, {.groups = 2});
  ExpectConvolves({1, 40, 14, 15}, {50, 40, 1, 1}, {});
}

TEST_P(WindowedTest, TakesEmptyTiles) {
  ExpectConvolves({0, 2, 4, 4}, {3, 2, 3, 3}, {});
  ExpectConvolves({2, 0, 4, 4}, {3, 0, 3, 3}, {});
  ExpectConvolves({2, 2, 4, 4}, {0, 2, 3, 3}, {});
}

TEST_P(WindowedTest, PoolsWithRandomWindows) {
  for (int round = 0; round < 60; ++round) {
    const Shape window = {Pick(1, 3), Pick(1, 4)};
    const PoolingOptions options = {RandomSliding(window), Pick(0, 1) == 1, Pick(0, 1) == 1};
    const Shape shape = {2, 2, Pick(5, 7), Pick(7, 40)};
    std::vector<double> with_ties(NumElements(shape));
    for (double& value : with_ties) value = static_cast<double>(Pick(-3, 1));
    ExpectMatchesWithGradients(MaxPool(Given({DType::kFloat32, shape}, with_ties), window, options),
                               1);
    ExpectMatchesWithGradients(AveragePool(Normal(shape), window, options), 1);
  }
}

}  // namespace
}  // namespace pipeshard
