#include "pipeshard/runtime/cuda/kernels/elementwise/compiler.h"

#include <nvrtc.h>

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_join.h"
#include "pipeshard/runtime/cuda/check.h"

namespace pipeshard::cuda {

static absl::Status Check(nvrtcResult result, absl::string_view call) {
  if (result == NVRTC_SUCCESS) return absl::OkStatus();
  return absl::InternalError(absl::StrCat(call, " failed: ", nvrtcGetErrorString(result)));
}

namespace {

// One of the things that NVRTC keeps of a compiled program.
absl::StatusOr<std::string> Fetch(nvrtcProgram program, decltype(nvrtcGetPTXSize) get_size,
                                  decltype(nvrtcGetPTX) get) {
  size_t size = 0;
  RETURN_IF_ERROR(Check(get_size(program, &size), "measuring NVRTC's output"));
  std::string bytes(size, '\0');
  RETURN_IF_ERROR(Check(get(program, bytes.data()), "reading NVRTC's output"));
  return bytes;
}

}  // namespace

absl::StatusOr<SourceCompiler> SourceCompiler::For(int architecture) {
  int major = 0;
  int minor = 0;
  int count = 0;
  CUDA_TRY(nvrtcVersion, &major, &minor);
  CUDA_TRY(nvrtcGetNumSupportedArchs, &count);
  std::vector<int> known(count);
  CUDA_TRY(nvrtcGetSupportedArchs, known.data());
  std::erase_if(known, [&](int other) { return other > architecture; });
  if (known.empty()) {
    return absl::FailedPreconditionError(absl::StrCat(
        "NVRTC ", major, ".", minor, " cannot compile for a GPU as old as sm_", architecture));
  }
  const int target = std::ranges::max(known);
  SourceCompiler compiler;
  compiler.makes_ptx_ = target != architecture;
  // As on a CPU, each step is rounded, and denormal numbers count as zero.
  compiler.options_ = {
      absl::StrCat("--gpu-architecture=", compiler.makes_ptx_ ? "compute_" : "sm_", target),
      "--std=c++17", "--fmad=false", "--ftz=true"};
  compiler.identity_ =
      absl::StrCat("NVRTC ", major, ".", minor, " ", absl::StrJoin(compiler.options_, " "));
  return compiler;
}

absl::StatusOr<std::string> SourceCompiler::Compile(const std::string& source) const {
  nvrtcProgram program = nullptr;
  CUDA_TRY(nvrtcCreateProgram, &program, source.c_str(), "program.cu", /*numHeaders=*/0, nullptr,
           nullptr);
  const absl::Cleanup destroy = [&] { nvrtcDestroyProgram(&program); };
  std::vector<const char*> options;
  for (const std::string& option : options_) options.push_back(option.c_str());
  const absl::Status compiled =
      Check(nvrtcCompileProgram(program, static_cast<int>(options.size()), options.data()),
            "nvrtcCompileProgram");
  if (!compiled.ok()) {
    ASSIGN_OR_RETURN(std::string log, Fetch(program, nvrtcGetProgramLogSize, nvrtcGetProgramLog));
    return absl::InternalError(absl::StrCat(compiled.message(), "\n", log.c_str()));
  }
  return makes_ptx_ ? Fetch(program, nvrtcGetPTXSize, nvrtcGetPTX)
                    : Fetch(program, nvrtcGetCUBINSize, nvrtcGetCUBIN);
}

}  // namespace pipeshard::cuda
