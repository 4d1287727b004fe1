#include "pipeshard/plan/kernels/functions.h"

#include <initializer_list>

namespace pipeshard {

bool FunctionAccepts(proto::Function function, absl::Span<const DType> operands, DType result) {
  const auto takes = [&](std::initializer_list<DType> types) { return operands == types; };
  const bool is_number = result != DType::kBool;
  const bool is_float = result == DType::kFloat32;
  switch (function) {
    case proto::FN_CONSTANT:
      return operands.empty();
    case proto::FN_INDEX:
      return operands.empty() && result == DType::kInt64;
    case proto::FN_CAST:
      return operands.size() == 1;
    case proto::FN_NEG:
    case proto::FN_ABS:
      return is_number && takes({result});
    case proto::FN_SQRT:
    case proto::FN_EXP:
    case proto::FN_EXPM1:
    case proto::FN_LOG:
    case proto::FN_LOG1P:
    case proto::FN_FLOOR:
    case proto::FN_TANH:
    case proto::FN_SIGMOID:
    case proto::FN_ERF:
    case proto::FN_SIN:
    case proto::FN_COS:
    case proto::FN_PEAK:
    case proto::FN_ROUND_TO_FLOAT16:
    case proto::FN_ROUND_TO_BFLOAT16:
      return is_float && takes({result});
    case proto::FN_ADD:
    case proto::FN_SUB:
    case proto::FN_MUL:
    case proto::FN_DIV:
      return is_number && takes({result, result});
    case proto::FN_POW:
    case proto::FN_REMAINDER:
      return is_float && takes({result, result});
    case proto::FN_BIT_AND:
      return result == DType::kInt64 && takes({result, result});
    case proto::FN_MAX:
    case proto::FN_MIN:
      return takes({result, result});
    case proto::FN_EQUAL:
    case proto::FN_LESS:
    case proto::FN_LESS_EQUAL:
      return !is_number && operands.size() == 2 && operands[0] == operands[1];
    case proto::FN_SELECT:
      return takes({DType::kBool, result, result});
    case proto::FN_RANDOM_NORMAL:
    case proto::FN_RANDOM_UNIFORM:
      return is_float && takes({DType::kInt64, DType::kInt64});
    default:
      return false;
  }
}

}  // namespace pipeshard
