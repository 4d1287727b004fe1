// A plan's tables refer to each other, so a few bytes can ask for much. These limits lie far above
// what the compiler writes.
#include <algorithm>
#include <set>

#include "pipeshard/plan/kernels/kernel_check.h"
#include "pipeshard/plan/query/queries.h"
#include "pipeshard/plan/verify/support.h"
#include "pipeshard/plan/verify/verify.h"

namespace pipeshard {
namespace {

constexpr int kMaxPrograms = 16;
constexpr int kMaxKernelValues = 1 << 14;
constexpr int64_t kMaxRepeatedViews = int64_t{1} << 24;

// With strides of 0, a kernel could be given days of work in four bytes.
bool HasRoomForEachElement(const proto::View& view) {
  return TypeOf(view).bytes() <= ByteRange(view).size();
}

absl::Status CheckKernelLimits(const proto::Kernel& kernel) {
  const int64_t values =
      int64_t{kernel.inputs_size()} + kernel.outputs_size() + kernel.elementwise().steps_size();
  if (values > kMaxKernelValues) {
    return InvalidArgument("kernel '", kernel.name(), "' has ", values,
                           " operands and steps; the limit is ", kMaxKernelValues);
  }
  for (int i = 0; i < kernel.outputs_size(); ++i) {
    if (IsPeak(kernel, i) || HasRoomForEachElement(kernel.outputs(i))) continue;
    return InvalidArgument("kernel '", kernel.name(), "' writes several elements to one place");
  }
  return absl::OkStatus();
}

absl::Status CheckSharingOfTasks(const proto::Plan& plan) {
  std::vector<int64_t> views;  // By task.
  int64_t repeated = 0;
  for (const proto::Task& task : plan.tasks()) {
    int64_t& count = views.emplace_back(0);
    for (const auto& kernel : task.kernels()) count += kernel.inputs_size() + kernel.outputs_size();
    repeated -= count;
  }
  for (const proto::TaskSet& set : plan.task_sets()) {
    for (const int task : std::set(set.tasks().begin(), set.tasks().end())) repeated += views[task];
  }
  if (repeated <= kMaxRepeatedViews) return absl::OkStatus();
  return InvalidArgument("the task sets repeat ", repeated, " operands; the limit is ",
                         kMaxRepeatedViews);
}

absl::Status CheckFirstRows(const proto::Program& program) {
  for (int mesh = 0; mesh < program.meshes_size(); ++mesh) {
    for (int i = 0; i < program.meshes(mesh).instructions_size(); ++i) {
      const int64_t row = program.meshes(mesh).instructions(i).run().first_row();
      if (row >= 0 && row <= kMaxElements) continue;
      return InvalidArgument(InstructionPlace(program, mesh, i), ": its first row is ", row);
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status VerifyLimits(const proto::Plan& plan) {
  if (plan.programs_size() > kMaxPrograms) {
    return InvalidArgument("the plan has ", plan.programs_size(), " programs; the limit is ",
                           kMaxPrograms);
  }
  for (const proto::Program& program : plan.programs()) RETURN_IF_ERROR(CheckFirstRows(program));
  for (const proto::Task& task : plan.tasks()) {
    for (const proto::Kernel& kernel : task.kernels()) RETURN_IF_ERROR(CheckKernelLimits(kernel));
  }
  return CheckSharingOfTasks(plan);
}

}  // namespace pipeshard
