// Elementwise programs. The interpreter takes one tile through all steps before the next, so that
// intermediate values stay in the first cache and each step's cost is shared by many elements.
#include <algorithm>
#include <bit>
#include <cstring>

#include "pipeshard/base/numeric.h"
#include "pipeshard/plan/backends/cpu_scratch.h"
#include "pipeshard/plan/query/queries.h"
#include "pipeshard/runtime/cpu/kernels/common/families.h"
#include "pipeshard/runtime/cpu/kernels/common/matrix.h"
#include "pipeshard/runtime/cpu/kernels/elementwise_program.h"

namespace pipeshard::cpu {
namespace {

using Program = ElementwiseProgram;

struct Tile {
  int64_t matrix = 0;
  int64_t row = 0;
  int64_t column = 0;
  int64_t rows = 0;
  int64_t columns = 0;
};

enum class Direction { kFromView, kToView };

// Copies between a value and a view of the given type.
void CopyTile(Direction direction, proto::ElementType type, int64_t rows, int64_t columns,
              Matrix<std::byte> source, Matrix<std::byte> target) {
  const auto copy = [&]<typename From, typename To>(From /*element*/, To /*element*/) {
    CopyMatrix<From, To>(
        rows, columns,
        {reinterpret_cast<From*>(source.data), source.row_stride, source.column_stride},
        {reinterpret_cast<To*>(target.data), target.row_stride, target.column_stride});
  };
  const auto convert = [&](auto stored) {
    direction == Direction::kFromView ? copy(stored, float{}) : copy(float{}, stored);
  };
  if (source.data == target.data) return;  // An input that is written back to where it lies.
  if (type == proto::FLOAT32) copy(float{}, float{});
  if (type == proto::INT64) copy(int64_t{}, int64_t{});
  if (type == proto::BOOL) copy(uint8_t{}, uint8_t{});
  if (type == proto::BFLOAT16) convert(BFloat16{});
  if (type == proto::FLOAT8_E4M3) convert(Float8E4M3{});
  if (type == proto::FLOAT8_E5M2) convert(Float8E5M2{});
}

// One run of a program.
class Interpreter {
 public:
  Interpreter(const Program& program, const KernelArguments& arguments)
      : program_(program),
        tiling_(program.tiling),
        arguments_(arguments),
        values_(reinterpret_cast<std::byte**>(arguments.scratch + program.register_bytes)),
        fetch_share_(
            RoundUp(CeilDiv(kElementwiseBlock, std::max<int64_t>(1, std::ssize(program.steps))),
                    kCacheLineBytes / sizeof(float))) {
    for (size_t i = 0; i < program.registers.size(); ++i) {
      values_[i] = arguments.scratch + program.registers[i];
    }
  }

  void Run() {
    ComputeUniformValues();
    const int64_t matrices = NumElements(tiling_.outer);
    for (Tile tile; tile.matrix < matrices; ++tile.matrix) {
      for (tile.row = 0; tile.row < tiling_.rows; tile.row += tiling_.tile_rows) {
        tile.rows = std::min(tiling_.tile_rows, tiling_.rows - tile.row);
        for (tile.column = 0; tile.column < tiling_.columns; tile.column += tiling_.tile_columns) {
          tile.columns = std::min(tiling_.tile_columns, tiling_.columns - tile.column);
          RunTile(tile);
        }
      }
    }
  }

 private:
  void ComputeUniformValues() {
    for (const Program::Constant& constant : program_.constants) {
      std::ranges::copy(constant.bytes, values_[constant.value]);
    }
    for (const Program::Access& input : program_.uniform_inputs) {
      CopyTile(Direction::kFromView, input.type, 1, 1, InView(input, {}), {values_[input.value]});
    }
    for (const Program::Step& step : program_.uniform_steps) RunStep(step, 1);
    for (const Program::Spread& spread : program_.spreads) {
      alignas(int64_t) std::array<std::byte, sizeof(int64_t)> element;
      std::memcpy(element.data(), values_[spread.value], element.size());
      CopyTile(Direction::kFromView, spread.type, 1, tiling_.tile_rows * tiling_.tile_columns,
               {element.data(), 0, 0}, {values_[spread.value]});
    }
  }

  void RunTile(const Tile& tile) {
    for (const auto* accesses : {&program_.in_place, &program_.scalars}) {
      for (const Program::Access& access : *accesses) {
        values_[access.value] = InView(access, tile).data;
      }
    }
    for (const Program::Access& load : program_.loads) {
      const Matrix<std::byte> source = InView(load, tile);
      CopyTile(Direction::kFromView, load.type, tile.rows, tile.columns, source,
               {values_[load.value], tile.columns});
      FetchNextTile(load, source, tile);
    }
    for (const Program::Index& index : program_.indices) FillIndex(index, tile);
    const int64_t count = tile.rows * tile.columns;
    int64_t fetched = 0;
    for (const Program::Step& step : program_.steps) {
      const int64_t end = std::min(count, fetched + fetch_share_);
      FetchAhead(count + fetched, count + end);
      fetched = end;
      RunStep(step, count);
    }
    for (const Program::Access& store : program_.stores) {
      const Matrix<std::byte> target = InView(store, tile);
      CopyTile(Direction::kToView, store.type, tile.rows, tile.columns,
               {values_[store.value], tile.columns}, target);
      FetchNextTile(store, target, tile);
    }
    for (const Program::Access& peak : program_.peaks) RaisePeak(peak, count);
  }

  void RaisePeak(const Program::Access& peak, int64_t count) const {
    auto* const held = reinterpret_cast<float*>(InView(peak, {}).data);
    const auto* const sizes = reinterpret_cast<const float*>(values_[peak.value]);
    auto bits = std::bit_cast<uint32_t>(*held);
    for (int64_t i = 0; i < count; ++i) bits = std::max(bits, std::bit_cast<uint32_t>(sizes[i]));
    *held = std::bit_cast<float>(bits);
  }

  void RunStep(const Program::Step& step, int64_t count) {
    const auto& [function, operands, result] = step;
    function(values_[operands[0]], values_[operands[1]], values_[operands[2]], values_[result],
             count);
  }

  // Memory would be idle during most steps, so each asks for a share of what follows the tile.
  // Unless it is inlined, GCC takes it for a function without effects and drops the call.
  [[gnu::always_inline]] void FetchAhead(int64_t begin, int64_t end) const {
    for (const Program::Access& access : program_.in_place) {
      const std::byte* start = values_[access.value];
      for (int64_t at = begin * access.element_bytes; at < end * access.element_bytes;
           at += kCacheLineBytes) {
        __builtin_prefetch(start + at);
      }
    }
  }

  // For a view that is copied, so that its next copy need not wait.
  [[gnu::always_inline]] void FetchNextTile(const Program::Access& access,
                                            const Matrix<std::byte>& own, const Tile& tile) const {
    if (own.column_stride != 1) return;
    const int64_t row_bytes = tile.columns * access.element_bytes;
    const int64_t stride = own.row_stride * access.element_bytes;
    const bool ends_rows = tile.column + tile.columns == tiling_.columns;
    const std::byte* next =
        own.data +
        (ends_rows ? tile.rows * stride - tile.column * access.element_bytes : row_bytes);
    for (int64_t row = 0; row < tile.rows; ++row, next += stride) {
      for (int64_t at = 0; at < row_bytes; at += kCacheLineBytes) __builtin_prefetch(next + at);
    }
  }

  void FillIndex(const Program::Index& index, const Tile& tile) {
    auto* next = reinterpret_cast<int64_t*>(values_[index.value]);
    const int64_t first =
        FirstPosition(index.strides, tile) + (index.add_first_row ? arguments_.first_row : 0);
    for (int64_t row = 0; row < tile.rows; ++row) {
      for (int64_t column = 0; column < tile.columns; ++column) {
        *next++ = first + row * index.strides.row + column * index.strides.column;
      }
    }
  }

  int64_t FirstPosition(const Tiling::Strides& strides, const Tile& tile) const {
    return PositionOf(tile.matrix, tiling_.outer, strides.outer) + tile.row * strides.row +
           tile.column * strides.column;
  }

  // The strides count elements of the view's type.
  Matrix<std::byte> InView(const Program::Access& access, const Tile& tile) const {
    return {arguments_.slots[access.slot] + access.offset +
                FirstPosition(access.strides, tile) * access.element_bytes,
            access.strides.row, access.strides.column};
  }

  const Program& program_;
  const Tiling& tiling_;
  const KernelArguments& arguments_;
  std::byte** values_;         // Where each value lies for the current tile.
  const int64_t fetch_share_;  // In elements.
};

class ElementwiseKernel : public CpuKernel {
 public:
  explicit ElementwiseKernel(const proto::Kernel& kernel) : program_(Program::Of(kernel)) {}

  absl::Status Run(const KernelArguments& arguments) const override {
    Interpreter(program_, arguments).Run();
    return absl::OkStatus();
  }

 private:
  Program program_;
};

}  // namespace

Prepared PrepareElementwise(const proto::Kernel& kernel) {
  return std::make_unique<ElementwiseKernel>(kernel);
}

// The program that copies its input, on a narrower view.
Prepared PrepareTakeTile(const proto::Kernel& kernel, int64_t tile_begin) {
  proto::Kernel copy = kernel;
  copy.mutable_elementwise()->add_results(0);
  proto::View& tile = *copy.mutable_inputs(0);
  tile.set_offset(tile.offset() + tile_begin * tile.strides(1) * SizeOf(ToDType(tile.type())));
  tile.set_shape(1, kernel.outputs(0).shape(1));
  return PrepareElementwise(copy);
}

}  // namespace pipeshard::cpu
