#include "pipeshard/runtime/cuda/kernels/elementwise/compiler.h"

#include <dlfcn.h>
#include <nvrtc.h>

#include <algorithm>
#include <filesystem>
#include <mutex>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_join.h"
#include "pipeshard/runtime/cuda/driver/check.h"

namespace pipeshard::cuda {

static absl::Status Check(nvrtcResult result, absl::string_view call) {
  if (result == NVRTC_SUCCESS) return absl::OkStatus();
  return absl::InternalError(absl::StrCat(call, " failed: ", nvrtcGetErrorString(result)));
}

namespace {

// NVRTC opens this library by name, which finds it outside the loader's folders only if it is
// loaded already. Linking it would tie the module to one minor version of CUDA.
void LoadBuiltins(int major, int minor) {
  Dl_info nvrtc = {};
  if (dladdr(reinterpret_cast<void*>(&nvrtcVersion), &nvrtc) == 0) return;
  const std::string name = absl::StrCat("libnvrtc-builtins.so.", major, ".", minor);
  dlopen(std::filesystem::path(nvrtc.dli_fname).replace_filename(name).c_str(), RTLD_NOW);
}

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
  static std::once_flag loaded;
  std::call_once(loaded, LoadBuiltins, major, minor);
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
