#include "pipeshard/plan/kernels/kernel_check.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>
#include <optional>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "pipeshard/base/status.h"
#include "pipeshard/plan/kernels/attention_views.h"
#include "pipeshard/plan/kernels/functions.h"
#include "pipeshard/plan/kernels/window.h"
#include "pipeshard/plan/query/mesh_place.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {
namespace {

using proto::Kernel;
using proto::View;
using Views = google::protobuf::RepeatedPtrField<View>;

bool IsWellFormedView(const View& view) {
  if (!proto::ElementType_IsValid(view.type()) || !CheckShape(view.shape()).ok() ||
      view.strides_size() != view.shape_size() || view.slot() < 0 || view.offset() < 0 ||
      view.offset() > kMaxElements || view.offset() % SizeOf(ToDType(view.type())) != 0) {
    return false;
  }
  for (int i = 0; i < view.shape_size(); ++i) {
    const int64_t stride = view.strides(i);
    if (stride < 0 || stride > kMaxElements / std::max<int64_t>(view.shape(i), 1)) return false;
  }
  return true;
}

// A narrower float is only a way to store a float32.
DType Computed(proto::ElementType type) { return ComputeType(ToDType(type)); }

bool AreWellFormedTiles(const proto::Tiles& tiles) {
  return AreMeshAxes(tiles.axes()) && tiles.size() >= 0 && tiles.size() <= kMaxElements;
}

// Whether it would be dense, if its rows were long enough to fill their gaps.
bool HasEvenRows(const View& view) {
  if (view.shape_size() < 2) return false;
  if (IsDense(view.shape(), view.strides())) return true;
  Shape filled = ShapeOf(view);
  filled.back() = RowStride(view);
  return filled.back() > *view.shape().rbegin() && CheckShape(filled).ok() &&
         IsDense(filled, view.strides());
}

// The optional input whose rank lies in that range.
const View* ProductExtra(const Kernel& product, int least_rank, int most_rank) {
  for (int i = ProductLive(product) != nullptr ? 3 : 2; i < product.inputs_size(); ++i) {
    const int rank = product.inputs(i).shape_size();
    if (rank >= least_rank && rank <= most_rank) return &product.inputs(i);
  }
  return nullptr;
}

// Matches views against patterns such as "rc c ?c". A letter is a size that all its uses share, a
// capital is that size or 1, and '2' is 2. Before the letters, '?' marks an optional view, '~' one
// with any strides, '=' one with gaps between its rows, '#' an int64 one, '*' one that computes
// in the first input's type, and '!' one of any type.
class Signature {
 public:
  explicit Signature(const Kernel& kernel) : kernel_(kernel) { sizes_['2'] = 2; }

  bool Matches(absl::string_view inputs, absl::string_view outputs) {
    return MatchAll(kernel_.inputs(), inputs) && MatchAll(kernel_.outputs(), outputs) &&
           std::all_of(broadcasts_.begin(), broadcasts_.end(), [&](const auto& use) {
             return use.second == 1 || use.second == sizes_[use.first];
           });
  }

  int64_t size(char letter) const { return sizes_.at(letter); }

  // Whether the kernel's tiles, if it has any, could give a device that many indices. The verifier
  // knows the devices, and checks the exact number.
  bool IsTile(char letter) const {
    const proto::Tiles* tiles = TilesOf(kernel_);
    return tiles == nullptr || size(letter) <= tiles->size();
  }

 private:
  bool MatchAll(const Views& views, absl::string_view patterns) {
    int index = 0;
    for (absl::string_view pattern : absl::StrSplit(patterns, ' ')) {
      const bool optional = absl::ConsumePrefix(&pattern, "?");
      if (index == views.size()) return optional;
      if (!Match(views[index++], pattern)) return false;
    }
    return index == views.size();
  }

  bool Match(const View& view, absl::string_view pattern) {
    const bool fits =
        absl::ConsumePrefix(&pattern, "=")
            ? HasEvenRows(view)
            : absl::ConsumePrefix(&pattern, "~") || IsDense(view.shape(), view.strides());
    if (!fits) return false;
    DType type = DType::kFloat32;
    if (absl::ConsumePrefix(&pattern, "#")) type = DType::kInt64;
    if (absl::ConsumePrefix(&pattern, "*")) type = Computed(kernel_.inputs(0).type());
    if (absl::ConsumePrefix(&pattern, "!")) type = Computed(view.type());
    if (Computed(view.type()) != type || view.shape_size() != std::ssize(pattern)) return false;
    for (int i = 0; i < view.shape_size(); ++i) {
      if (absl::ascii_isupper(pattern[i])) {
        broadcasts_.emplace_back(absl::ascii_tolower(pattern[i]), view.shape(i));
      } else if (sizes_.emplace(pattern[i], view.shape(i)).first->second != view.shape(i)) {
        return false;
      }
    }
    return true;
  }

  const Kernel& kernel_;
  std::map<char, int64_t> sizes_;
  std::vector<std::pair<char, int64_t>> broadcasts_;
};

// The type of each of a program's results, if all its steps are valid for these inputs.
std::optional<std::vector<DType>> ResultTypes(const proto::Elementwise& program,
                                              absl::Span<const View* const> inputs) {
  std::vector<DType> types;
  for (const View* input : inputs) types.push_back(Computed(input->type()));
  const auto types_of = [&](const auto& values) -> std::optional<std::vector<DType>> {
    std::vector<DType> found;
    for (const int value : values) {
      if (value < 0 || value >= std::ssize(types)) return std::nullopt;
      found.push_back(types[value]);
    }
    return found;
  };
  for (const proto::Elementwise::Step& step : program.steps()) {
    const auto operands = types_of(step.operands());
    if (!operands || !proto::ElementType_IsValid(step.type()) ||
        !FunctionAccepts(step.function(), *operands, Computed(step.type()))) {
      return std::nullopt;
    }
    types.push_back(Computed(step.type()));
  }
  return types_of(program.results());
}

bool IsValidElementwise(const Kernel& kernel) {
  const auto types = ResultTypes(kernel.elementwise(),
                                 absl::MakeConstSpan(kernel.inputs().data(), kernel.inputs_size()));
  if (kernel.outputs().empty() || !types || std::ssize(*types) != kernel.outputs_size())
    return false;
  const Shape shape = ShapeOf(kernel.outputs(0));
  for (const View& input : kernel.inputs()) {
    if (ShapeOf(input) != shape) return false;
  }
  for (int i = 0; i < kernel.outputs_size(); ++i) {
    const View& output = kernel.outputs(i);
    if (Computed(output.type()) != (*types)[i] || ShapeOf(output) != shape) return false;
    if (IsPeak(kernel, i) && (i == 0 || output.type() != proto::FLOAT32 ||
                              std::ranges::count(output.strides(), 0) != output.strides_size())) {
      return false;
    }
  }
  return true;
}

bool IsValidMatMul(const Kernel& kernel) {
  if (kernel.outputs_size() != 1 || kernel.outputs(0).shape_size() < 2) return false;
  const std::string batch = std::string("abcdefghij").substr(0, kernel.outputs(0).shape_size() - 2);
  const View* const factor = ProductFactor(kernel);
  const View* const bias = ProductBias(kernel);
  const View* const addend = ProductAddend(kernel);
  const View& result = kernel.outputs(0);
  const std::string rows = absl::StrCat("=", batch, "mn");
  const proto::MatMul::Skipping skips = kernel.matmul().skips();
  const View* const live = ProductLive(kernel);
  if (skips != proto::MatMul::NOTHING &&
      (!proto::MatMul::Skipping_IsValid(skips) || live == nullptr || live->type() != proto::BOOL ||
       !batch.empty())) {
    return false;
  }
  const std::string extras =
      absl::StrCat(std::array{"", " !m", " !k"}[skips], factor != nullptr ? " " : "",
                   bias != nullptr ? " n" : "", addend != nullptr ? " " + rows : "");
  if (!Signature(kernel).Matches(absl::StrCat("~", batch, "mk ~", batch, "kn", extras), rows)) {
    return false;
  }
  if (factor != nullptr && factor->type() != proto::FLOAT32) return false;
  for (const View* term : {bias, addend}) {
    if (term != nullptr && (term->type() != result.type() || kernel.accumulate())) return false;
  }
  if (addend != nullptr && RowStride(*addend) != RowStride(result)) return false;
  if (*kernel.inputs(0).shape().rbegin() == 0 && !IsDense(result.shape(), result.strides())) {
    return false;
  }
  return std::all_of(kernel.inputs().begin(), kernel.inputs().begin() + 2, [](const View& view) {
    return IsRowOrColumnMajor(view.shape(), view.strides());
  });
}

bool IsValidMask(const AttentionViews& views) {
  const proto::Elementwise& mask = views.options.mask();
  if (!views.options.has_mask()) return views.mask.empty();
  const auto depends_on_place = [](const proto::Elementwise::Step& step) {
    return step.function() == proto::FN_INDEX || step.function() == proto::FN_PEAK;
  };
  return views.bias == nullptr && ResultTypes(mask, views.mask) == std::vector{DType::kFloat32} &&
         std::ranges::none_of(mask.steps(), depends_on_place);
}

bool HasAttentionSignature(const Kernel& kernel, const proto::Attention& options) {
  const bool is_gradient = kernel.has_attention_gradient();
  if (options.mask_inputs() < 0 || options.mask_inputs() > kernel.inputs_size()) return false;
  const int optional = OptionalAttentionInputs(kernel);
  std::string inputs = absl::StrCat(is_gradient ? "~bhse " : "", "~bhsd ~bgtd ~bgte");
  for (int i = 0; i < options.mask_inputs(); ++i) inputs += " ~!bhst";
  absl::StrAppend(&inputs, optional % 2 == 1 ? " ~bhst" : "", options.has_sinks() ? " ~bhs" : "",
                  options.has_dropout() ? " ~#bhs ~bhs ~#bhs" : "",
                  is_gradient && optional >= 2 ? " ~bhse bhs" : "");
  const bool has_dbias = kernel.outputs_size() > (options.has_sinks() ? 4 : 3);
  const std::string outputs = !is_gradient
                                  ? "~bhse ?bhs"
                                  : absl::StrCat("~bhsd ~bgtd ~bgte", has_dbias ? " BHST" : "",
                                                 options.has_sinks() ? " bhs" : "");
  Signature signature(kernel);
  return signature.Matches(inputs, outputs) &&
         (signature.size('h') == 0 ||
          (signature.size('g') > 0 && signature.size('h') % signature.size('g') == 0));
}

bool IsValidAttention(const Kernel& kernel) {
  const proto::Attention& options = AttentionOptionsOf(kernel);
  if (!HasAttentionSignature(kernel, options)) return false;
  const AttentionViews views(kernel);
  if (views.statistics != nullptr && (views.statistics->type() != proto::FLOAT32 ||
                                      options.has_sinks() || options.has_dropout())) {
    return false;
  }
  // So that no position overflows.
  const bool has_small_periods =
      options.queries().size() <= kMaxElements / std::max<int64_t>(views.q.shape(2), 1);
  return IsValidMask(views) && (views.dbias == nullptr || !options.has_mask()) &&
         has_small_periods && std::isfinite(options.soft_cap()) && options.soft_cap() >= 0;
}

bool IsValidNormInputGradient(const Kernel& kernel) {
  return Signature(kernel).Matches("rc rc c r2 ?rc", "rc ?c ?c") &&
         std::all_of(kernel.outputs().begin() + 1, kernel.outputs().end(),
                     [](const View& sums) { return sums.type() == proto::FLOAT32; });
}

bool IsValidPooling(const Kernel& kernel) {
  const auto is_float32 = [](const View& view) { return view.type() == proto::FLOAT32; };
  return std::ranges::all_of(kernel.inputs(), is_float32) &&
         std::ranges::all_of(kernel.outputs(), is_float32) && WindowFitsViews(kernel);
}

bool IsValidConvolution(const Kernel& kernel, const char* inputs, const char* outputs) {
  Signature signature(kernel);
  return signature.Matches(inputs, outputs) && WindowFitsViews(kernel) &&
         signature.size('r') == WindowOf(kernel)->sizes(0) &&
         signature.size('s') == WindowOf(kernel)->sizes(1);
}

bool IsValidCollective(const Kernel& kernel) {
  const proto::Collective& collective = kernel.collective();
  const bool gathers = collective.kind() == proto::Collective::ALL_GATHER;
  const bool scatters = collective.kind() == proto::Collective::REDUCE_SCATTER;
  Signature signature(kernel);
  if (IsCounted(collective)) {
    return signature.Matches("ni #2r", "mi") && !collective.takes_max() &&
           kernel.inputs(0).type() == kernel.outputs(0).type() && collective.needed_share() >= 0 &&
           collective.needed_share() <= 1;
  }
  if (collective.kind() == proto::Collective::ALL_TO_ALL) {
    return signature.Matches("*nui", "*mti") && !collective.takes_max() &&
           kernel.inputs(0).type() == kernel.outputs(0).type() &&
           signature.size('n') == collective.tiles().size() && signature.IsTile('t') &&
           signature.size('m') == collective.gathered() &&
           signature.size('u') <= collective.gathered();
  }
  const bool matches = gathers ? signature.Matches("*ti", "*ni") && !collective.takes_max()
                               : signature.Matches("ni", scatters ? "ti" : "ni");
  return proto::Collective::Kind_IsValid(collective.kind()) && matches &&
         kernel.inputs(0).type() == kernel.outputs(0).type() &&
         signature.size('n') == collective.tiles().size() &&
         signature.IsTile(gathers || scatters ? 't' : 'n');
}

bool IsValidTokenList(const Kernel& kernel) {
  const proto::ListTokens& options = kernel.list_tokens();
  Signature signature(kernel);
  return signature.Matches("#onik", "#otic #oni #2r") && signature.IsTile('t') &&
         signature.size('n') == options.tokens().size() && options.experts() >= 0 &&
         signature.size('c') == std::min(signature.size('k'), signature.size('r')) &&
         std::has_single_bit(static_cast<unsigned>(options.tokens().axes()));
}

// A scatter-add, and the gradients of experts and of attention's bias, add terms in place even to a
// fresh output.
bool SumsInFloat32(const Kernel& kernel) {
  const bool sums_last_output =
      kernel.accumulate() || kernel.has_scatter_add() || kernel.has_routed_weight_gradient();
  if (kernel.has_attention_gradient()) {
    return std::all_of(kernel.outputs().begin() + 3, kernel.outputs().end(),
                       [](const View& sums) { return sums.type() == proto::FLOAT32; });
  }
  return !sums_last_output || kernel.outputs().rbegin()->type() == proto::FLOAT32;
}

// Programs convert 8-bit floats, tiles and gathers move them, and products read them.
bool TakesItsByteFloats(const Kernel& kernel) {
  const auto is_byte_float = [](const View& view) {
    return view.type() == proto::FLOAT8_E4M3 || view.type() == proto::FLOAT8_E5M2;
  };
  if (kernel.has_elementwise() || kernel.has_take_tile() ||
      kernel.collective().kind() == proto::Collective::ALL_GATHER ||
      kernel.collective().kind() == proto::Collective::ALL_TO_ALL) {
    return true;
  }
  return std::ranges::none_of(kernel.outputs(), is_byte_float) &&
         (kernel.has_matmul() || std::ranges::none_of(kernel.inputs(), is_byte_float));
}

bool FitsSignature(const Kernel& kernel) {
  Signature signature(kernel);
  switch (kernel.kind_case()) {
    case Kernel::kElementwise:
      return IsValidElementwise(kernel);
    case Kernel::kMatmul:
      return IsValidMatMul(kernel);
    case Kernel::kReduce:
      return proto::Reduce::Kind_IsValid(kernel.reduce().kind()) && signature.Matches("oni", "oi");
    case Kernel::kScan:
      return signature.Matches("*oni", "*oni") && kernel.inputs(0).type() != proto::BOOL;
    case Kernel::kSort:
      return signature.Matches("*rn", "#rk") && kernel.inputs(0).type() != proto::BOOL &&
             signature.size('k') <= signature.size('n');
    case Kernel::kListTokens:
      return IsValidTokenList(kernel);
    case Kernel::kRoutedProduct:
      return signature.Matches("tKm ~emn #tk", "tKn") && signature.IsTile('e') &&
             IsRowOrColumnMajor(kernel.inputs(1).shape(), kernel.inputs(1).strides());
    case Kernel::kRoutedWeightGradient:
      return signature.Matches("tKm tKn #tk", "emn") && signature.IsTile('e');
    case Kernel::kGather:
      return signature.Matches("*Gnc #Gi", "*gic") && signature.IsTile('n');
    case Kernel::kScatterAdd:
      return signature.Matches("gic #Gi", "Gnc") && signature.IsTile('n');
    case Kernel::kNorm:
      return signature.Matches("rc c ?c", "rc r2");
    case Kernel::kNormInputGradient:
      return IsValidNormInputGradient(kernel);
    case Kernel::kNormScaleGradient:
      return signature.Matches("rc rc c r2", "c");
    case Kernel::kSoftmax:
      return signature.Matches("rc", "rc");
    case Kernel::kSoftmaxGradient:
      return signature.Matches("rc rc", "rc");
    case Kernel::kAttention:
    case Kernel::kAttentionGradient:
      return IsValidAttention(kernel);
    case Kernel::kLogSumExp:
      return signature.Matches("=rc", "r");
    case Kernel::kCrossEntropy:
      return signature.Matches("=rc #r r", "r") && signature.IsTile('c');
    case Kernel::kCrossEntropyGradient:
      return signature.Matches("r =rc #r r", "=rc") && signature.IsTile('c') &&
             RowStride(kernel.inputs(1)) == RowStride(kernel.outputs(0));
    case Kernel::kTakeTile:
      return signature.Matches("~*oni", "*oti") && signature.IsTile('t') &&
             signature.size('n') == kernel.take_tile().tiles().size();
    case Kernel::kConvolution:
      return IsValidConvolution(kernel, "ngchw gkcrs", "ngkpq");
    case Kernel::kConvolutionInputGradient:
      return IsValidConvolution(kernel, "ngkpq gkcrs", "ngchw");
    case Kernel::kConvolutionWeightGradient:
      return IsValidConvolution(kernel, "ngkpq ngchw", "gkcrs");
    case Kernel::kPooling:
      return proto::Pooling::Kind_IsValid(kernel.pooling().kind()) &&
             signature.Matches("nhw", "npq") && IsValidPooling(kernel);
    case Kernel::kPoolingGradient:
      return proto::Pooling::Kind_IsValid(kernel.pooling_gradient().kind()) &&
             signature.Matches("npq nhw", "nhw") && IsValidPooling(kernel);
    case Kernel::kCollective:
      return IsValidCollective(kernel);
    case Kernel::KIND_NOT_SET:
      break;
  }
  return false;
}

}  // namespace

absl::Status CheckKernel(const Kernel& kernel) {
  if (!std::ranges::all_of(kernel.inputs(), IsWellFormedView) ||
      !std::ranges::all_of(kernel.outputs(), IsWellFormedView)) {
    return InvalidArgument("kernel '", kernel.name(), "' has a malformed view");
  }
  if (const proto::Tiles* tiles = TilesOf(kernel);
      tiles != nullptr && !AreWellFormedTiles(*tiles)) {
    return InvalidArgument("kernel '", kernel.name(), "' has malformed tiles");
  }
  if (kernel.accumulate() && !CanAccumulate(kernel)) {
    return InvalidArgument("kernel '", kernel.name(), "' cannot accumulate");
  }
  if (!FitsSignature(kernel)) {
    return InvalidArgument("kernel '", kernel.name(), "' does not fit its signature");
  }
  if (!TakesItsByteFloats(kernel)) {
    return InvalidArgument("kernel '", kernel.name(), "' does not take 8-bit floats");
  }
  if (!SumsInFloat32(kernel)) {
    return InvalidArgument("kernel '", kernel.name(), "' sums into an output that is not float32");
  }
  return absl::OkStatus();
}

const View* ProductLive(const Kernel& product) {
  const bool skips = product.matmul().skips() != proto::MatMul::NOTHING;
  return skips && product.inputs_size() > 2 ? &product.inputs(2) : nullptr;
}
const View* ProductFactor(const Kernel& product) { return ProductExtra(product, 0, 0); }
const View* ProductBias(const Kernel& product) { return ProductExtra(product, 1, 1); }
const View* ProductAddend(const Kernel& product) { return ProductExtra(product, 2, kMaxRank); }

bool CanAccumulate(const Kernel& kernel) {
  return kernel.has_matmul() || kernel.has_scatter_add() || kernel.has_norm_scale_gradient() ||
         (kernel.has_norm_input_gradient() && kernel.outputs_size() > 1) ||
         kernel.has_convolution_weight_gradient() || kernel.has_routed_weight_gradient() ||
         (kernel.has_reduce() && kernel.reduce().kind() != proto::Reduce::MAX);
}

bool IsPeak(const Kernel& kernel, int output) {
  const proto::Elementwise& program = kernel.elementwise();
  if (program.steps().empty()) return false;
  const int step = program.results(output) - kernel.inputs_size();
  return step >= 0 && program.steps(step).function() == proto::FN_PEAK;
}

bool AddsToOutput(const Kernel& kernel, int output) {
  if (IsPeak(kernel, output)) return true;
  return kernel.accumulate() && (output > 0 || !kernel.has_norm_input_gradient());
}

int64_t RowStride(const View& view) {
  const int last = view.shape_size() - 1;
  if (NumElements(view.shape()) == 0) return view.shape(last);
  for (int dim = last - 1; dim >= 0; --dim) {
    if (view.shape(dim) > 1) return view.strides(dim);
  }
  return view.shape(last);
}

bool IsRowOrColumnMajor(absl::Span<const int64_t> shape, absl::Span<const int64_t> strides) {
  const auto is_major = [&](size_t outer, size_t inner) {
    return (shape[inner] <= 1 || strides[inner] == 1) &&
           (shape[outer] <= 1 || strides[outer] >= shape[inner]);
  };
  const size_t last = shape.size() - 1;
  return NumElements(shape) == 0 || is_major(last - 1, last) || is_major(last, last - 1);
}

}  // namespace pipeshard
