// NVRTC. It compiles the source with the host's compiler into a shared object, which traps on a
// misaligned access and on undefined arithmetic.
#include <fcntl.h>
#include <nvrtc.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "tests/runtime/cuda/standin/image.h"

struct _nvrtcProgram {
  std::string source;
  std::string log;
  std::string cubin;
  std::string ptx;
};

namespace pipeshard::standin {
namespace {

constexpr int kArchitectures[] = {75, 80, 86, 87, 89, 90, 100, 120};

// Without -fno-gnu-unique, objects whose kernels have one name would share their constants.
constexpr const char* kFlags =
    "-std=c++17 -O0 -pipe -fPIC -shared -nostdinc -nostdlib -fno-exceptions -ffp-contract=off "
    "-fsanitize=alignment,shift,signed-integer-overflow,integer-divide-by-zero,float-cast-overflow "
    "-fsanitize-undefined-trap-on-error -fno-gnu-unique";

// What NVRTC gives every source, and the makings of a HostKernel.
constexpr const char* kBuiltIn = R"(
#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __uint_as_float(x) __builtin_bit_cast(float, (unsigned)(x))
#define __float_as_uint(x) __builtin_bit_cast(unsigned, (float)(x))
#define __umulhi(x, y) (unsigned)((unsigned long)(unsigned)(x) * (unsigned)(y) >> 32)
#define __expf expf
#define __fdividef(x, y) ((x) / (y))
extern "C" {
float fabsf(float), sqrtf(float), expf(float), expm1f(float), logf(float), log1pf(float),
    floorf(float), tanhf(float), erff(float), sinf(float), cosf(float), powf(float, float),
    fmodf(float, float);
}
static __thread struct { unsigned x; } threadIdx, blockIdx, gridDim;
namespace host {
struct Parameter { int bytes; int use; };
template <class T> constexpr int kUse = 0;
template <class T> constexpr int kUse<const T*> = 1;
template <class T> constexpr int kUse<T*> = 2;
struct Kernel {
  int most_threads;
  int count;
  const Parameter* parameters;
  void (*run)(const unsigned long* arguments, unsigned blocks, unsigned threads);
};
template <auto kernel> struct Of;
template <class... T, void (*kernel)(T...)> struct Of<kernel> {
  static constexpr int kCount = sizeof...(T);
  static constexpr Parameter kParameters[] = {{sizeof(T), kUse<T>}...};
  template <int... i> static void Call(const unsigned long* at) { kernel(*(T*)(at + i)...); }
  static void Run(const unsigned long* arguments, unsigned blocks, unsigned threads) {
    gridDim.x = blocks;
    for (blockIdx.x = blocks; blockIdx.x-- > 0;) {
      for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) {
        Call<__integer_pack(kCount)...>(arguments);
      }
    }
  }
};
}
#line 1
)";

// A HostKernel for each kernel that the source defines as `__launch_bounds__(N) name(`.
std::string Exports(absl::string_view source) {
  std::string exports;
  const std::vector<absl::string_view> parts = absl::StrSplit(source, "__launch_bounds__(");
  for (size_t i = 1; i < parts.size(); ++i) {
    const std::pair<std::string, std::string> threads_and_name =
        absl::StrSplit(parts[i].substr(0, parts[i].find('(')), ") ");
    const auto& [threads, name] = threads_and_name;
    const std::string of = absl::StrCat("host::Of<", name, ">::");
    absl::StrAppend(&exports, "\nextern \"C\" const host::Kernel ", kHostKernelPrefix, name, " = {",
                    threads, ", ", of, "kCount, ", of, "kParameters, ", of, "Run};");
  }
  return exports;
}

std::string ReadFile(const std::string& path) {
  std::ostringstream contents;
  contents << std::ifstream(path).rdbuf();
  return contents.str();
}

bool RunCompiler(const std::string& folder) {
  std::vector<std::string> words = absl::StrSplit(kFlags, ' ');
  words.insert(words.begin(), HOST_COMPILER);
  words.insert(words.end(), {folder + "/program.cc", "-o", folder + "/program.so"});
  std::vector<char*> arguments(words.size() + 1, nullptr);
  std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, (folder + "/log").c_str(),
                                   O_WRONLY | O_CREAT, 0600);
  pid_t child = 0;
  const int error =
      posix_spawn(&child, HOST_COMPILER, &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  int status = 0;
  return error == 0 && TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) == child && status == 0;
}

nvrtcResult Compile(_nvrtcProgram& program, ImageHeader header) {
  std::string folder = std::filesystem::temp_directory_path() / "pipeshard-nvrtc-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr) return NVRTC_ERROR_INTERNAL_ERROR;
  std::ofstream(folder + "/program.cc") << kBuiltIn << program.source << Exports(program.source);
  const bool compiled = RunCompiler(folder);
  program.log = ReadFile(folder + "/log");
  const std::string object = ReadFile(folder + "/program.so");
  std::filesystem::remove_all(folder);
  if (!compiled) return NVRTC_ERROR_COMPILATION;
  header.bytes = std::ssize(object);
  (header.is_ptx != 0 ? program.ptx : program.cubin) =
      std::string(reinterpret_cast<const char*>(&header), sizeof(header)) + object;
  return NVRTC_SUCCESS;
}

bool ParseOption(absl::string_view option, ImageHeader& header) {
  if (!absl::ConsumePrefix(&option, "--gpu-architecture=")) {
    return option == "--std=c++17" || option == "--fmad=false" || option == "--ftz=true";
  }
  header.is_ptx = absl::ConsumePrefix(&option, "compute_") ? 1 : 0;
  return (header.is_ptx != 0 || absl::ConsumePrefix(&option, "sm_")) &&
         absl::SimpleAtoi(option, &header.architecture) &&
         std::ranges::count(kArchitectures, header.architecture) > 0;
}

// Texts end with a zero, which counts.
nvrtcResult GiveSize(const std::string& bytes, bool is_text, size_t* size) {
  *size = bytes.size() + (is_text ? 1 : 0);
  return NVRTC_SUCCESS;
}

nvrtcResult Give(const std::string& bytes, bool is_text, char* target) {
  std::copy_n(bytes.c_str(), bytes.size() + (is_text ? 1 : 0), target);
  return NVRTC_SUCCESS;
}

}  // namespace
}  // namespace pipeshard::standin

namespace standin = pipeshard::standin;

// No real NVRTC has this version, and it changes with the code that results, so caches stay right.
nvrtcResult nvrtcVersion(int* major, int* minor) {
  static const size_t hash =
      std::hash<std::string>()(absl::StrCat(HOST_COMPILER, standin::kFlags, standin::kBuiltIn));
  *major = 0;
  *minor = static_cast<int>(hash % 1'000'000'000);
  return NVRTC_SUCCESS;
}

const char* nvrtcGetErrorString(nvrtcResult result) {
  if (result == NVRTC_ERROR_COMPILATION) return "NVRTC_ERROR_COMPILATION";
  return result == NVRTC_ERROR_INVALID_OPTION ? "NVRTC_ERROR_INVALID_OPTION" : "NVRTC_ERROR";
}

nvrtcResult nvrtcGetNumSupportedArchs(int* count) {
  *count = std::size(standin::kArchitectures);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetSupportedArchs(int* architectures) {
  std::ranges::copy(standin::kArchitectures, architectures);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char* /*name*/,
                               int headers, const char* const* /*texts*/,
                               const char* const* /*names*/) {
  if (source == nullptr || headers != 0) return NVRTC_ERROR_INVALID_INPUT;
  *program = new _nvrtcProgram{source};
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) {
  delete std::exchange(*program, nullptr);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char* const* options) {
  standin::ImageHeader header;
  for (int i = 0; i < count; ++i) {
    if (!standin::ParseOption(options[i], header)) return NVRTC_ERROR_INVALID_OPTION;
  }
  return standin::Compile(*program, header);
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, size_t* size) {
  return standin::GiveSize(program->log, true, size);
}

nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char* log) {
  return standin::Give(program->log, true, log);
}

nvrtcResult nvrtcGetPTXSize(nvrtcProgram program, size_t* size) {
  return standin::GiveSize(program->ptx, true, size);
}

nvrtcResult nvrtcGetPTX(nvrtcProgram program, char* ptx) {
  return standin::Give(program->ptx, true, ptx);
}

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* size) {
  return standin::GiveSize(program->cubin, false, size);
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* cubin) {
  return standin::Give(program->cubin, false, cubin);
}
