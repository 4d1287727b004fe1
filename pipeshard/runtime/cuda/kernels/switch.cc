#include "pipeshard/runtime/cuda/kernels/switch.h"

#include "pipeshard/runtime/cuda/kernels/switch_choice.h"

namespace pipeshard::cuda {

absl::StatusOr<std::unique_ptr<Switch>> Switch::Create(KernelContext& /*context*/) {
  int gpu = 0;
  CUDA_TRY(cudaGetDevice, &gpu);
  std::unique_ptr<Switch> made(new Switch(gpu));
  ASSIGN_OR_RETURN(made->branch_stream_, made->resources_.CreateStream(/*urgent=*/false));
  return made;
}

absl::Status Switch::Capture(const int* choice, absl::Span<const LaunchStep> branches,
                             const KernelArguments& arguments) const {
  cudaStreamCaptureStatus status;
  cudaGraph_t graph = nullptr;
  const cudaGraphNode_t* last = nullptr;
  const cudaGraphEdgeData* edges = nullptr;
  size_t count = 0;
  const auto find_end = [&] {
    return Check(cudaStreamGetCaptureInfo(arguments.stream, &status, /*id_out=*/nullptr, &graph,
                                          &last, &edges, &count),
                 "cudaStreamGetCaptureInfo");
  };
  RETURN_IF_ERROR(find_end());
  cudaGraphNodeParams parameters = {cudaGraphNodeTypeConditional};
  cudaConditionalNodeParams& conditional = parameters.conditional;
  conditional.type = cudaGraphCondTypeSwitch;
  conditional.size = branches.size();
  CUDA_TRY(cudaGraphConditionalHandleCreate, &conditional.handle, graph);
  CUDA_TRY(LaunchSwitchChoice, SwitchChoice{choice, conditional.handle}, arguments.stream);

  RETURN_IF_ERROR(find_end());
  cudaGraphNode_t node = nullptr;
  CUDA_TRY(cudaGraphAddNode, &node, graph, last, edges, count, &parameters);
  for (size_t i = 0; i < branches.size(); ++i) {
    RETURN_IF_ERROR(CaptureBranch(branches[i], conditional.phGraph_out[i], arguments));
  }
  CUDA_TRY(cudaStreamUpdateCaptureDependencies, arguments.stream, &node, /*dependencyData=*/nullptr,
           1, cudaStreamSetCaptureDependencies);
  return absl::OkStatus();
}

absl::Status Switch::CaptureBranch(const LaunchStep& branch, cudaGraph_t body,
                                   KernelArguments arguments) const {
  arguments.stream = branch_stream_;
  CUDA_TRY(cudaStreamBeginCaptureToGraph, branch_stream_, body, /*dependencies=*/nullptr,
           /*dependencyData=*/nullptr, 0, cudaStreamCaptureModeRelaxed);
  absl::Status captured = branch(arguments);
  captured.Update(Check(cudaStreamEndCapture(branch_stream_, &body), "cudaStreamEndCapture"));
  return captured;
}

}  // namespace pipeshard::cuda
