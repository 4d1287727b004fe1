// The collectives library, on addresses. pipeshard/distributed/ keeps their tensors alive.
#include <unistd.h>

#include "pipeshard/runtime/collectives/process_group.h"
#include "python/core/bindings.h"

namespace pipeshard::python {
namespace {

using collectives::internal::Call;
using collectives::internal::Pending;
using collectives::internal::Process;
using collectives::internal::ProcessGroup;
using collectives::internal::Run;

using GivenRun = std::pair<uintptr_t, int64_t>;
using GivenCall = std::tuple<Collective::Kind, DType, ReduceOp, int, Collective::Route,
                             std::vector<GivenRun>, std::vector<GivenRun>>;

// How often a wait looks for Ctrl-C.
constexpr double kSliceSeconds = 0.1;

Run RunOf(const GivenRun& run) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return {reinterpret_cast<std::byte*>(run.first), run.second};
}

Call CallOf(const GivenCall& given) {
  const auto& [kind, dtype, op, root, route, inputs, outputs] = given;
  Call call = {kind, dtype, op, root, route};
  std::ranges::transform(inputs, std::back_inserter(call.inputs), RunOf);
  std::ranges::transform(outputs, std::back_inserter(call.outputs), RunOf);
  return call;
}

bool Await(const Pending& pending, double seconds, bool is_urgent) {
  while (true) {
    {
      const nb::gil_scoped_release released;
      if (pending.Await(std::min(seconds, kSliceSeconds), is_urgent)) return true;
    }
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    seconds -= kSliceSeconds;
    if (seconds <= 0) return false;
  }
}

// The GIL keeps its calls apart from its closing.
class OpenGroup {
 public:
  OpenGroup(int rank, bool is_local) : group_(Check(ProcessGroup::Open(rank, is_local))) {}
  OpenGroup(const OpenGroup&) = delete;
  OpenGroup& operator=(const OpenGroup&) = delete;
  // A forked process has none of the group's threads.
  ~OpenGroup() {
    if (getpid() != owner_) std::ignore = group_.release();
  }

  ProcessGroup& get() const {
    if (group_ == nullptr) throw std::runtime_error("the process group has been destroyed");
    return *group_;
  }

  void Close() {
    if (getpid() != owner_) return;
    std::unique_ptr<ProcessGroup> group = std::move(group_);
    const nb::gil_scoped_release released;
    group.reset();
  }

 private:
  const pid_t owner_ = getpid();
  std::unique_ptr<ProcessGroup> group_;
};

Pending Connect(const OpenGroup& group,
                const std::vector<std::tuple<std::string, int, nb::bytes, int>>& given,
                double seconds) {
  std::vector<Process> processes;
  processes.reserve(given.size());
  for (const auto& [name, machine, address, id] : given)
    processes.push_back({name, machine, {address.c_str(), address.size()}, id});
  const nb::gil_scoped_release released;
  return Check(group.get().Connect(processes, seconds));
}

Pending Issue(const OpenGroup& group, const std::vector<GivenCall>& given, bool is_awaited) {
  std::vector<Call> calls;
  std::ranges::transform(given, std::back_inserter(calls), CallOf);
  return Check(group.get().Issue(calls, is_awaited));
}

Pending Post(const OpenGroup& group, bool is_sent, int peer, int64_t tag, DType dtype,
             const GivenRun& given) {
  const Run run = RunOf(given);
  return Check(group.get().Post(
      {is_sent, peer, tag, dtype, absl::MakeSpan(run.data, run.count * SizeOf(dtype))}));
}

void BindNames(nb::module_& module) {
  using enum Collective::Kind;
  nb::enum_<Collective::Kind>(module, "Collective")
      .value("BROADCAST", kBroadcast)
      .value("REDUCE", kReduce)
      .value("ALL_REDUCE", kAllReduce)
      .value("ALL_GATHER", kAllGather)
      .value("REDUCE_SCATTER", kReduceScatter)
      .value("GATHER", kGather)
      .value("SCATTER", kScatter)
      .value("ALL_TO_ALL", kAllToAll)
      .value("BARRIER", kBarrier);
  nb::enum_<Collective::Route>(module, "Route")
      .value("HERE", Collective::Route::kHere)
      .value("AMONG_GPUS", Collective::Route::kAmongGpus)
      .value("ELSEWHERE", Collective::Route::kElsewhere);
  nb::enum_<ReduceOp>(module, "ReduceOp")
      .value("SUM", ReduceOp::kSum)
      .value("PRODUCT", ReduceOp::kProduct)
      .value("MIN", ReduceOp::kMin)
      .value("MAX", ReduceOp::kMax)
      .value("AVG", ReduceOp::kAverage)
      .value("BAND", ReduceOp::kAnd)
      .value("BOR", ReduceOp::kOr)
      .value("BXOR", ReduceOp::kXor);
  nb::enum_<DType> types(module, "DType");
  for (int number = 0; number <= static_cast<int>(DType::kUInt32); ++number) {
    const auto dtype = static_cast<DType>(number);
    types.value(std::string(NameOf(dtype)).c_str(), dtype);
  }
}

}  // namespace

void BindCollectives(nb::module_& module) {
  BindNames(module);
  nb::class_<Pending>(module, "Pending")
      .def("wait", Await)
      .def("error", [](const Pending& self) { return std::string(self.status().message()); })
      .def("source", &Pending::source);
  nb::class_<OpenGroup>(module, "Communicator")
      .def(nb::init<int, bool>())
      .def("address",
           [](const OpenGroup& self) {
             const std::string address = self.get().address();
             return nb::bytes(address.data(), address.size());
           })
      .def("connect", Connect)
      .def("issue", Issue)
      .def("post", Post)
      .def("abort", [](const OpenGroup& self, const std::string& why) { self.get().Abort(why); })
      .def("close", &OpenGroup::Close);
}

}  // namespace pipeshard::python
