// Matrix products: what cuBLASLt does not take as it lies is copied into the scratch first.
#include "pipeshard/base/numeric.h"
#include "pipeshard/plan/backends/cuda_paths.h"
#include "pipeshard/plan/backends/cuda_product_scratch.h"
#include "pipeshard/plan/kernels/kernel_check.h"
#include "pipeshard/plan/query/queries.h"
#include "pipeshard/runtime/cuda/kernels/families.h"
#include "pipeshard/runtime/cuda/kernels/gemm.h"
#include "pipeshard/runtime/cuda/kernels/gemm_layout.h"
#include "pipeshard/runtime/cuda/kernels/strided_copy.h"

namespace pipeshard::cuda {
namespace {

constexpr int kFirstFloat8Architecture = 89;

bool IsByteFloat(const proto::View& view) { return SizeOf(ToDType(view.type())) == 1; }

// Whether every row or column along `dim` starts at a multiple of kGemmAlignment.
bool HasAlignedRuns(const proto::View& view, int dim) {
  std::vector<int64_t> steps;
  for (int other = 0; other < view.shape_size(); ++other) {
    if (other == dim || view.shape(other) == 1) continue;
    steps.push_back(view.strides(other) * SizeOf(ToDType(view.type())));
  }
  return RunsAlong(view, dim) && AlignmentOfView(view, steps) >= kGemmAlignment;
}

LaunchStep FillRowsStep(proto::View row, const proto::View& result) {
  const int64_t columns = row.shape(0);
  *row.mutable_shape() = result.shape();
  row.mutable_strides()->Clear();
  row.mutable_strides()->Resize(result.shape_size() - 1, 0);
  row.add_strides(columns > 1 ? 1 : 0);
  return CopyStep(row, result);
}

struct Method {
  bool multiplies_bytes = false;  // Or widens 8-bit operands, which is exact.
  bool has_epilogue = false;      // Or fills the result with the bias, and adds to that.
};

class ProductPlanner {
 public:
  ProductPlanner(const proto::Kernel& kernel, Method method)
      : kernel_(kernel),
        method_(method),
        scratch_(LayOutCudaProduct(kernel)),
        last_(kernel.outputs(0).shape_size() - 1) {}

  // `gelu` also gets that function of the result.
  Prepared Plan(KernelContext& context, const proto::View* gelu = nullptr) {
    const proto::View& result = kernel_.outputs(0);
    const bool narrows =
        CudaOperandType(kernel_) == proto::FLOAT32 && result.type() != proto::FLOAT32;
    Gemm gemm = {
        .a = Operand(0),
        .b = Operand(1),
        .c = narrows ? ViewOfScratch(scratch_.result, proto::FLOAT32, ShapeOf(result)) : result,
        .workspace_bytes = scratch_.workspace_bytes,
        .accumulate = kernel_.accumulate()};
    if (const proto::View* bias = ProductBias(kernel_)) AddBias(*bias, gemm);
    if (const proto::View* addend = ProductAddend(kernel_)) AddAddend(*addend, gemm);
    if (const proto::View* factor = ProductFactor(kernel_)) AddFactor(*factor, gemm);
    if (gelu != nullptr) {
      if (gemm.accumulate) return absl::UnimplementedError("its bias is not aligned");
      gemm.before_gelu = gemm.c;
      gemm.c.set_slot(gelu->slot());
      gemm.c.set_offset(gelu->offset());
    }
    ASSIGN_OR_RETURN(LaunchStep multiply, GemmStep(gemm, context));
    steps_.push_back(std::move(multiply));
    if (narrows) steps_.push_back(CopyStep(gemm.c, result));
    return KernelOfSteps(std::move(steps_));
  }

 private:
  proto::View Operand(int index) {
    const proto::View& view = kernel_.inputs(index);
    if (method_.multiplies_bytes) {
      const int depth = last_ - index;
      return HasAlignedRuns(view, depth) ? view : Copied(index, view.type(), depth);
    }
    const proto::ElementType type = CudaOperandType(kernel_);
    if (view.type() == type) return view;
    return Copied(index, type, RunsAlong(view, last_) ? last_ : last_ - 1);
  }

  // With padded runs along `inner`. A matrix that is repeated is copied once.
  proto::View Copied(int index, proto::ElementType type, int inner) {
    proto::View source = kernel_.inputs(index);
    proto::View copy = ViewOfScratch(scratch_.operands[index], type, ShapeOf(source));
    const int outer = inner == last_ ? last_ - 1 : last_;
    copy.set_strides(inner, 1);
    copy.set_strides(outer, RoundUp(copy.shape(inner), kCudaRowMultiple));
    int64_t elements = copy.shape(outer) * copy.strides(outer);
    for (int dim = last_ - 2; dim >= 0; --dim) {
      if (source.strides(dim) == 0) source.set_shape(dim, 1);
      copy.set_strides(dim, source.strides(dim) == 0 ? 0 : elements);
      elements *= source.shape(dim);
    }
    proto::View distinct = copy;
    *distinct.mutable_shape() = source.shape();
    steps_.push_back(CopyStep(source, distinct));
    return copy;
  }

  void AddBias(const proto::View& bias, Gemm& gemm) {
    // The 8-bit kernels take only a bfloat16 bias, even with a float32 result.
    const proto::ElementType taken = method_.multiplies_bytes ? proto::BFLOAT16 : gemm.c.type();
    if (method_.has_epilogue && bias.type() == taken && AlignmentOfView(bias) >= kGemmAlignment) {
      gemm.bias = bias;
    } else {
      steps_.push_back(FillRowsStep(bias, gemm.c));
      gemm.accumulate = true;
    }
  }

  // A product that accumulates by now has its bias in c.
  void AddAddend(const proto::View& addend, Gemm& gemm) {
    if (gemm.accumulate) {
      steps_.push_back(AddStep(addend, gemm.c));
    } else if (addend.type() == gemm.c.type() &&
               AlignmentOfView(addend) >= AlignmentOfView(gemm.c)) {
      gemm.addend = addend;
    } else {
      steps_.push_back(CopyStep(addend, gemm.c));
    }
    gemm.accumulate = true;
  }

  void AddFactor(const proto::View& factor, Gemm& gemm) {
    if (method_.multiplies_bytes && AlignmentOfView(factor) >= kGemmAlignment) {
      gemm.scale = factor;
      return;
    }
    const proto::View scalars = ViewOfScratch(scratch_.scalars, proto::FLOAT32, {});
    (method_.multiplies_bytes ? gemm.scale : gemm.scalars) = scalars;
    const float beta = gemm.accumulate ? 1 : 0;
    steps_.emplace_back([factor, scalars, beta](const KernelArguments& arguments) {
      const ScalarsCopy copy = {reinterpret_cast<float*>(arguments.Start(factor)), beta,
                                reinterpret_cast<GemmScalars*>(AddressOfView(scalars, arguments))};
      return Check(LaunchScalarsCopy(copy, arguments.stream), "the copy of a factor");
    });
  }

  const proto::Kernel& kernel_;
  Method method_;
  CudaProductScratch scratch_;
  int last_;
  std::vector<LaunchStep> steps_;
};

Prepared PrepareEmptySum(const proto::Kernel& kernel) {
  if (kernel.accumulate()) return KernelOfSteps({});
  const proto::View* const bias = ProductBias(kernel);
  const proto::View& result = kernel.outputs(0);
  std::vector<LaunchStep> steps = {bias != nullptr ? FillRowsStep(*bias, result)
                                                   : ZeroStep(result)};
  if (const proto::View* addend = ProductAddend(kernel)) steps.push_back(AddStep(*addend, result));
  return KernelOfSteps(std::move(steps));
}

void NoteWidening(const proto::Kernel& kernel, KernelContext& context) {
  if (!IsByteFloat(kernel.inputs(0)) && !IsByteFloat(kernel.inputs(1))) return;
  context.NoteSlowPath(
      kernel, absl::StrCat("an FP8 product is widened, and so is slower than in bf16, since ",
                           context.architecture() < kFirstFloat8Architecture
                               ? "GPUs before sm_89 have none"
                               : "cuBLASLt needs a depth and rows of a multiple of 16 bytes"));
}

// The fastest first. Only cuBLASLt knows for which of them it has an algorithm.
std::vector<Method> MethodsFor(const proto::Kernel& kernel, int architecture) {
  std::vector<Method> methods;
  for (const bool multiplies_bytes : {true, false}) {
    if (multiplies_bytes && (architecture < kFirstFloat8Architecture || !CanMultiplyBytes(kernel)))
      continue;
    if (ProductBias(kernel) != nullptr) methods.push_back({multiplies_bytes, true});
    methods.push_back({multiplies_bytes, false});
  }
  return methods;
}

}  // namespace

Prepared PrepareWholeProduct(const proto::Kernel& kernel, KernelContext& context) {
  if (NumElements(kernel.outputs(0).shape()) == 0) return KernelOfSteps({});
  if (NumElements(kernel.inputs(0).shape()) == 0) return PrepareEmptySum(kernel);
  Prepared prepared;
  for (const Method method : MethodsFor(kernel, context.architecture())) {
    prepared = ProductPlanner(kernel, method).Plan(context);
    if (!prepared.ok()) continue;
    if (!method.multiplies_bytes) NoteWidening(kernel, context);
    break;
  }
  return prepared;
}

Prepared PrepareGeluProduct(const proto::Kernel& product, const proto::Kernel& program,
                            KernelContext& context) {
  Prepared fused =
      ProductPlanner(product, {.has_epilogue = true}).Plan(context, &program.outputs(0));
  if (fused.ok()) return fused;
  context.NoteSlowPath(product,
                       "GELU takes a pass of its own, since cuBLASLt declines its epilogue");
  std::vector<LaunchStep> steps;
  for (const proto::Kernel* each : {&product, &program}) {
    ASSIGN_OR_RETURN(std::shared_ptr<const CudaKernel> kernel,
                     PrepareCudaKernel(*each, {}, context));
    steps.push_back(StepOfKernel(std::move(kernel)));
  }
  return KernelOfSteps(std::move(steps));
}

}  // namespace pipeshard::cuda
