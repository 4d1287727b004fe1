#include "pipeshard/runtime/cuda/kernels/gemm.h"

#include <cublasLt.h>

#include <type_traits>

#include "pipeshard/plan/query/queries.h"
#include "pipeshard/runtime/cuda/kernels/gemm_layout.h"
#include "pipeshard/runtime/cuda/kernels/strided_copy.h"

namespace pipeshard::cuda {

static absl::Status Check(cublasStatus_t result, absl::string_view call) {
  if (result == CUBLAS_STATUS_SUCCESS) return absl::OkStatus();
  return absl::InternalError(absl::StrCat(call, " failed: ", cublasLtGetStatusString(result)));
}

namespace {

template <typename Handle, cublasStatus_t (*Destroy)(Handle)>
class LtObject {
 public:
  LtObject() = default;
  LtObject(const LtObject&) = delete;
  LtObject& operator=(const LtObject&) = delete;
  ~LtObject() {
    if (handle_ != nullptr) Destroy(handle_);
  }

  Handle get() const { return handle_; }
  Handle* to_create() { return &handle_; }

 private:
  Handle handle_ = nullptr;
};

using LtOperation = LtObject<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy>;
using LtLayout = LtObject<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;
using LtPreference = LtObject<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy>;

struct LtLibrary : LtObject<cublasLtHandle_t, cublasLtDestroy> {
  static absl::StatusOr<std::unique_ptr<LtLibrary>> Create(KernelContext& /*context*/) {
    auto library = std::make_unique<LtLibrary>();
    CUDA_TRY(cublasLtCreate, library->to_create());
    return library;
  }
};

// Callers name the type, since the library checks an attribute's size.
template <typename T>
absl::Status Set(const LtOperation& operation, cublasLtMatmulDescAttributes_t attribute,
                 std::type_identity_t<T> value) {
  CUDA_TRY(cublasLtMatmulDescSetAttribute, operation.get(), attribute, &value, sizeof(T));
  return absl::OkStatus();
}

template <typename T>
absl::Status Set(const LtLayout& layout, cublasLtMatrixLayoutAttribute_t attribute, int64_t value) {
  const auto typed = static_cast<T>(value);
  CUDA_TRY(cublasLtMatrixLayoutSetAttribute, layout.get(), attribute, &typed, sizeof(T));
  return absl::OkStatus();
}

template <typename T>
absl::Status Set(const LtPreference& preference, cublasLtMatmulPreferenceAttributes_t attribute,
                 int64_t value) {
  const auto typed = static_cast<T>(value);
  CUDA_TRY(cublasLtMatmulPreferenceSetAttribute, preference.get(), attribute, &typed, sizeof(T));
  return absl::OkStatus();
}

cudaDataType DataTypeOf(const proto::View& view) {
  if (view.type() == proto::FLOAT32) return CUDA_R_32F;
  if (view.type() == proto::BFLOAT16) return CUDA_R_16BF;
  return view.type() == proto::FLOAT8_E4M3 ? CUDA_R_8F_E4M3 : CUDA_R_8F_E5M2;
}

class PreparedGemm {
 public:
  PreparedGemm(const Gemm& gemm, cublasLtHandle_t library)
      : gemm_(gemm), layout_(LayOutGemm(gemm.a, gemm.b, gemm.c)), library_(library) {}

  absl::Status Prepare() {
    RETURN_IF_ERROR(DescribeOperation());
    RETURN_IF_ERROR(DescribeMatrix(0, gemm_.b));
    RETURN_IF_ERROR(DescribeMatrix(1, gemm_.a));
    RETURN_IF_ERROR(DescribeMatrix(2, gemm_.c));
    return ChooseAlgorithm();
  }

  absl::Status Launch(const KernelArguments& arguments) const {
    RETURN_IF_ERROR(
        SetPointers([&](const proto::View& view) { return AddressOfView(view, arguments); }));
    return LaunchLoops(layout_.loops,
                       {AddressOfView(gemm_.b, arguments), AddressOfView(gemm_.a, arguments),
                        AddressOfView(gemm_.c, arguments)},
                       arguments);
  }

 private:
  absl::Status DescribeOperation() {
    // Unlike CUBLAS_COMPUTE_32F_FAST_TF32, this keeps every bit of float32 operands.
    CUDA_TRY(cublasLtMatmulDescCreate, operation_.to_create(), CUBLAS_COMPUTE_32F, CUDA_R_32F);
    const auto order = [&](int i) {
      return layout_.matrices[i].transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
    };
    RETURN_IF_ERROR(Set<int32_t>(operation_, CUBLASLT_MATMUL_DESC_TRANSA, order(0)));
    RETURN_IF_ERROR(Set<int32_t>(operation_, CUBLASLT_MATMUL_DESC_TRANSB, order(1)));
    if (gemm_.scalars) {
      RETURN_IF_ERROR(Set<int32_t>(operation_, CUBLASLT_MATMUL_DESC_POINTER_MODE,
                                   CUBLASLT_POINTER_MODE_DEVICE));
    }
    RETURN_IF_ERROR(Set<uint32_t>(operation_, CUBLASLT_MATMUL_DESC_EPILOGUE, Epilogue()));
    if (gemm_.before_gelu) {
      RETURN_IF_ERROR(Set<int64_t>(operation_, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD,
                                   layout_.matrices[2].leading));
    }
    // The choice of an algorithm looks only at whether these are set, and at their alignment.
    return SetPointers(
        [](const proto::View&) { return reinterpret_cast<const void*>(kGemmAlignment); });
  }

  cublasLtEpilogue_t Epilogue() const {
    if (gemm_.before_gelu)
      return gemm_.bias ? CUBLASLT_EPILOGUE_GELU_AUX_BIAS : CUBLASLT_EPILOGUE_GELU_AUX;
    return gemm_.bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT;
  }

  template <typename AddressOf>
  absl::Status SetPointers(const AddressOf& address_of) const {
    for (const auto& [attribute, view] :
         {std::pair(CUBLASLT_MATMUL_DESC_BIAS_POINTER, &gemm_.bias),
          std::pair(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, &gemm_.scale),
          std::pair(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, &gemm_.before_gelu)}) {
      if (*view) RETURN_IF_ERROR(Set<const void*>(operation_, attribute, address_of(**view)));
    }
    return absl::OkStatus();
  }

  absl::Status DescribeMatrix(int index, const proto::View& view) {
    const GemmMatrix& matrix = layout_.matrices[index];
    LtLayout& described = matrices_[index];
    CUDA_TRY(cublasLtMatrixLayoutCreate, described.to_create(), DataTypeOf(view), matrix.rows,
             matrix.columns, matrix.leading);
    if (layout_.batches == 1) return absl::OkStatus();
    RETURN_IF_ERROR(Set<int32_t>(described, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, layout_.batches));
    return Set<int64_t>(described, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                        matrix.batch_stride);
  }

  absl::Status DescribePreference(LtPreference& preference) const {
    CUDA_TRY(cublasLtMatmulPreferenceCreate, preference.to_create());
    RETURN_IF_ERROR(
        Set<uint64_t>(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, gemm_.workspace_bytes));
    for (const auto& [attribute, index] :
         {std::pair(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, 0),
          std::pair(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, 1),
          std::pair(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, 2),
          std::pair(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, 2)}) {
      RETURN_IF_ERROR(Set<uint32_t>(preference, attribute, layout_.matrices[index].alignment));
    }
    if (gemm_.c.type() == proto::FLOAT32) return absl::OkStatus();
    // Every way to split a sum has a fixed order, but the others round its parts to c's type.
    return Set<uint32_t>(preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                         CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
  }

  absl::Status ChooseAlgorithm() {
    LtPreference preference;
    RETURN_IF_ERROR(DescribePreference(preference));
    int found = 0;
    CUDA_TRY(cublasLtMatmulAlgoGetHeuristic, library_, operation_.get(), matrices_[0].get(),
             matrices_[1].get(), matrices_[2].get(), matrices_[2].get(), preference.get(), 1,
             &choice_, &found);
    return Check(found == 1 ? choice_.state : CUBLAS_STATUS_NOT_SUPPORTED,
                 "cublasLtMatmulAlgoGetHeuristic");
  }

  absl::Status LaunchLoops(absl::Span<const GemmLoop> loops, std::array<std::byte*, 3> starts,
                           const KernelArguments& arguments) const {
    if (loops.empty()) return Call(starts, arguments);
    for (int64_t turn = 0; turn < loops[0].count; ++turn) {
      RETURN_IF_ERROR(LaunchLoops(loops.subspan(1), starts, arguments));
      for (int i = 0; i < 3; ++i) starts[i] += loops[0].byte_steps[i];
    }
    return absl::OkStatus();
  }

  absl::Status Call(const std::array<std::byte*, 3>& starts,
                    const KernelArguments& arguments) const {
    const GemmScalars on_host = {gemm_.alpha, gemm_.accumulate ? 1.0F : 0.0F};
    const GemmScalars* const scalars =
        gemm_.scalars ? reinterpret_cast<GemmScalars*>(AddressOfView(*gemm_.scalars, arguments))
                      : &on_host;
    const std::byte* const addend = gemm_.addend
                                        ? AddressOfView(*gemm_.addend, arguments) +
                                              (starts[2] - AddressOfView(gemm_.c, arguments))
                                        : starts[2];
    CUDA_TRY(cublasLtMatmul, library_, operation_.get(), &scalars->alpha, starts[0],
             matrices_[0].get(), starts[1], matrices_[1].get(), &scalars->beta, addend,
             matrices_[2].get(), starts[2], matrices_[2].get(), &choice_.algo, arguments.scratch,
             gemm_.workspace_bytes, arguments.stream);
    return absl::OkStatus();
  }

  Gemm gemm_;
  GemmLayout layout_;
  cublasLtHandle_t library_;
  LtOperation operation_;
  std::array<LtLayout, 3> matrices_;
  cublasLtMatmulHeuristicResult_t choice_ = {};
};

}  // namespace

absl::StatusOr<LaunchStep> GemmStep(const Gemm& gemm, KernelContext& context) {
  ASSIGN_OR_RETURN(const LtLibrary* library, context.Shared<LtLibrary>());
  const auto prepared = std::make_shared<PreparedGemm>(gemm, library->get());
  RETURN_IF_ERROR(At(absl::StrCat(TypeOf(gemm.a).ToString(), " times ", TypeOf(gemm.b).ToString()),
                     prepared->Prepare()));
  return LaunchStep(
      [prepared](const KernelArguments& arguments) { return prepared->Launch(arguments); });
}

}  // namespace pipeshard::cuda
