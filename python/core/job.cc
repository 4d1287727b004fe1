// Launching, and the calls of a job. Only `cancel` may be called while another call runs.
#include "pipeshard/launcher/job.h"

#include <unistd.h>

#include "pipeshard/cli/job_flags.h"
#include "pipeshard/launcher/checkpoint/folder.h"
#include "python/core/bindings.h"

namespace pipeshard::python {
namespace {

using Read = std::function<GivenArray(const std::string&, int64_t, int64_t)>;
using Write = std::function<void(const std::string&, int64_t, TorchArray)>;
using Log = std::function<void(bool, const std::string&)>;
using GivenBatch = std::pair<GivenArrays, const VariantHandle*>;

// No exception may pass through the launcher.
template <typename Result, typename Function>
Result CallPython(const Function& function) {
  const nb::gil_scoped_acquire gil;
  try {
    return function();
  } catch (const nb::python_error& error) {
    return absl::InternalError(nb::str(error.value()).c_str());
  } catch (const std::exception& error) {
    return absl::InternalError(error.what());
  }
}

SuppliedState SuppliedBy(std::vector<std::string> names, const Read& read) {
  return {std::move(names), [read](const std::string& name, int64_t first, int64_t count) {
            return CallPython<absl::StatusOr<Tensor>>(
                [&] { return ToTensor(read(name, first, count)); });
          }};
}

StateSink SinkOf(const Write& write) {
  return [&write](const std::string& name, int64_t first, const Tensor& piece) {
    return CallPython<absl::Status>([&] {
      write(name, first, ToTorch(piece));
      return absl::OkStatus();
    });
  };
}

VariantBatch BatchFrom(const GivenBatch& given) {
  return {ToTensors(given.first), given.second == nullptr ? Variant() : given.second->variant};
}

nb::bytes BytesOf(const std::string& text) { return nb::bytes(text.data(), text.size()); }

class JobHolder {
 public:
  explicit JobHolder(const std::vector<std::string>& words) {
    const cli::JobFlags flags = Check(cli::ParseJobFlags(words));
    options_ = flags.run.launch;
    options_.workers =
        Check(cli::ChooseWorkers(flags.workers, flags.compile.model.hardware, /*has_plan=*/false));
    options_.cancel = &is_cancelled_;
    options_.fails_when_not_finite = false;
  }
  JobHolder(const JobHolder&) = delete;
  JobHolder& operator=(const JobHolder&) = delete;
  // A forked copy of this process must leave the workers alone.
  ~JobHolder() {
    if (getpid() != process_) static_cast<void>(job_.release());
  }

  bool is_local() const { return std::holds_alternative<LocalWorkers>(options_.workers); }

  void Start(const Plan& plan, const std::string& program, std::vector<std::string> names,
             const Read& read, const Log& log, int64_t earlier_steps) {
    LaunchOptions options = options_;
    options.earlier_steps = earlier_steps;
    options.worker_program = program;
    options.supplied = SuppliedBy(std::move(names), read);
    options.log = [log](Notice kind, const std::string& text) {
      log(kind == Notice::kWarning, text);
    };
    job_ = std::make_unique<Job>(Check(Launch(plan, options)));
  }

  Job& job() {
    if (job_ == nullptr) throw std::runtime_error("the job has ended");
    return *job_;
  }

  // Its step and its path.
  std::optional<std::pair<int64_t, std::string>> NewestCheckpoint() {
    const std::optional<SavedCheckpoint> newest = job().checkpoint();
    if (!newest) return std::nullopt;
    return std::pair(newest->step,
                     Check(ListCheckpoints(options_.checkpoints.folder))[newest->step]);
  }

  void Cancel() { is_cancelled_ = true; }
  void Close() { job_.reset(); }

 private:
  const pid_t process_ = getpid();
  std::atomic<bool> is_cancelled_ = false;
  LaunchOptions options_;
  std::unique_ptr<Job> job_;
};

StepResult Step(JobHolder& holder, const std::vector<GivenBatch>& given) {
  std::vector<VariantBatch> batches;
  batches.reserve(given.size());
  for (const GivenBatch& batch : given) batches.push_back(BatchFrom(batch));
  return Check(holder.job().StepOverVariants(batches));
}

std::map<std::string, TorchArray> Infer(JobHolder& holder, const GivenBatch& given) {
  NamedTensors outputs;
  {
    const nb::gil_scoped_release released;
    const VariantBatch batch = BatchFrom(given);
    outputs = Check(holder.job().Infer(batch.tensors, batch.variant));
  }
  std::map<std::string, TorchArray> arrays;
  for (auto& [name, tensor] : outputs) arrays[name] = ToTorch(std::move(tensor));
  return arrays;
}

void SetNumbers(JobHolder& holder, int group, const std::map<std::string, double>& numbers) {
  const auto given = [&](const char* name) {
    return numbers.contains(name) ? std::optional(numbers.at(name)) : std::nullopt;
  };
  Check(holder.job().SetNumbers(group, {given("lr"), given("weight_decay"), given("beta1"),
                                        given("beta2"), given("epsilon"), given("momentum")}));
}

std::string SaveCheckpoint(JobHolder& holder, const nb::bytes& attachment) {
  const std::string bytes(attachment.c_str(), attachment.size());
  const nb::gil_scoped_release released;
  return Check(holder.job().SaveCheckpoint(bytes));
}

}  // namespace

void StartCheckpoint(JobHolder& holder, const nb::bytes& attachment) {
  const std::string bytes(attachment.c_str(), attachment.size());
  const nb::gil_scoped_release released;
  Check(holder.job().StartCheckpoint(bytes));
}

void BindJob(nb::module_& module) {
  nb::class_<StepResult>(module, "StepResult")
      .def_ro("step", &StepResult::step)
      .def_ro("loss", &StepResult::loss)
      .def_ro("grad_norm", &StepResult::grad_norm)
      .def_ro("skipped", &StepResult::skipped)
      .def_ro("metrics", &StepResult::metrics)
      .def_ro("expert_load", &StepResult::expert_load);
  nb::class_<JobHolder>(module, "Job")
      .def(nb::init<const std::vector<std::string>&>())
      .def("is_local", &JobHolder::is_local)
      .def("start", &JobHolder::Start, WithoutGil())
      .def("step", Step, WithoutGil())
      .def("infer", Infer)
      .def("set_numbers", SetNumbers)
      .def(
          "read_gradients",
          [](JobHolder& holder, const GivenBatch& batch, const Write& write) {
            return Check(holder.job().ReadGradients(BatchFrom(batch), SinkOf(write)));
          },
          WithoutGil())
      .def(
          "read_state",
          [](JobHolder& holder, const std::vector<std::string>& names, const Write& write) {
            Check(holder.job().ReadState(names, SinkOf(write)));
          },
          WithoutGil())
      .def(
          "write_state",
          [](JobHolder& holder, std::vector<std::string> names, const Read& read) {
            Check(holder.job().WriteState(SuppliedBy(std::move(names), read)));
          },
          WithoutGil())
      .def("steps", [](JobHolder& holder) { return holder.job().steps(); })
      .def("notes", [](JobHolder& holder) { return holder.job().notes(); })
      .def("take_warnings", [](JobHolder& holder) { return holder.job().TakeWarnings(); })
      .def("save_checkpoint", SaveCheckpoint)
      .def("start_checkpoint", StartCheckpoint)
      .def("saved_step",
           [](JobHolder& holder) {
             return holder.job().checkpoint().value_or(SavedCheckpoint()).step;
           })
      .def("attachment", [](JobHolder& holder) { return BytesOf(holder.job().attachment()); })
      .def("newest_checkpoint", &JobHolder::NewestCheckpoint)
      .def("has_failed", [](JobHolder& holder) { return !holder.job().failure().ok(); })
      .def("can_recover", [](JobHolder& holder) { return holder.job().CanRecover(); })
      .def(
          "recover", [](JobHolder& holder) { Check(holder.job().Recover()); }, WithoutGil())
      .def(
          "save_trace", [](JobHolder& holder) { Check(holder.job().SaveTrace()); }, WithoutGil())
      .def("cancel", &JobHolder::Cancel)
      .def("close", &JobHolder::Close, WithoutGil());
  module.def(
      "read_checkpoint",
      [](const std::string& path, const Write& write) {
        Check(ReadCheckpoint(path, SinkOf(write)));
      },
      WithoutGil());
}

}  // namespace pipeshard::python
