#include "pipeshard/runtime/executor/executor.h"

#include <algorithm>
#include <cmath>

#include "pipeshard/base/file.h"
#include "pipeshard/base/status.h"
#include "pipeshard/base/system/cores.h"
#include "pipeshard/base/units.h"
#include "pipeshard/plan/query/memory_regions.h"
#include "pipeshard/plan/query/plan_access.h"
#include "pipeshard/plan/query/planned_cluster.h"
#include "pipeshard/plan/query/programs.h"
#include "pipeshard/plan/state/state_tile.h"
#include "pipeshard/runtime/executor/prepared_programs.h"

namespace pipeshard {
namespace {

constexpr int64_t kStepsPerTimedStep = 4;
constexpr int kNoPlan = -1;

// As far as it takes for the plan's accesses to stay inside the devices' memory.
absl::Status CheckSharesState(const proto::Plan& plan, const proto::Plan& first) {
  const auto shares = [](const proto::Mesh& own, const proto::Mesh& other) {
    const std::vector<int64_t> shared = StateBufferSizes(other);
    return std::ranges::equal(own.devices(), other.devices()) && SizesOf(own) == SizesOf(other) &&
           std::ranges::mismatch(shared, StateBufferSizes(own)).in1 == shared.end();
  };
  if (std::ranges::equal(plan.meshes(), first.meshes(), shares)) return absl::OkStatus();
  return InvalidArgument("the programs are for other meshes or other state than the job's");
}

}  // namespace

absl::Status CheckExecutorOptions(const Plan& plan, const ExecutorOptions& options) {
  const int hosts = PlanAccess::Message(plan).devices_per_host_size();
  if (options.host < 0 || options.host >= hosts) {
    return InvalidArgument("there is no host ", options.host, " in a plan for ",
                           Plural(hosts, "host"));
  }
  if (!std::isfinite(options.timeout_seconds) || options.timeout_seconds <= 0) {
    return InvalidArgument("the timeout must be a positive number of seconds, not ",
                           options.timeout_seconds);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Executor>> Executor::Load(Plan plan, Backend& backend,
                                                         FirstError& error,
                                                         ExecutorOptions options) {
  RETURN_IF_ERROR(CheckExecutorOptions(plan, options));
  std::unique_ptr<Executor> executor(new Executor(std::move(plan), error, std::move(options)));
  RETURN_IF_ERROR(executor->LoadDevices(backend));
  return executor;
}

Executor::Executor(Plan plan, FirstError& error, ExecutorOptions options)
    : plan_owner_(std::move(plan)),
      plan_(PlanAccess::Message(plan_owner_)),
      error_(error),
      options_(std::move(options)),
      places_(DevicePlaces(plan_)),
      group_ids_(plan_) {
  for (int id = 0; id < std::ssize(places_); ++id) {
    const DevicePlace& place = places_[id];
    if (place.host == options_.host && place.mesh.valid()) locals_.push_back({DeviceId(id), place});
  }
  for (const proto::Program& program : plan_.programs()) fetched_.reserve(program.fetches_size());
}

Executor::~Executor() {
  if (threads_ == nullptr) return;
  threads_->Wait();
  watchdog_.reset();
  threads_->Start([this](int index) {
    LocalDevice& local = locals_[index];
    if (local.own != nullptr) local.own->CloseCommunicators();
    local.programs.clear();
    local.own.reset();
  });
  threads_.reset();
}

absl::Status Executor::LoadDevices(Backend& backend) {
  ASSIGN_OR_RETURN(threads_, At(absl::StrCat("host ", options_.host),
                                ThreadTeam::Create(static_cast<int>(locals_.size()))));
  const std::vector<bool> gpu_hosts = GpuHosts(plan_);
  const bool pins = !gpu_hosts[options_.host] && options_.cores.size() == locals_.size();
  RETURN_IF_ERROR(ChangePrograms([&](LocalDevice& local) -> absl::Status {
    if (pins) KeepThreadOnCore(options_.cores[&local - locals_.data()]);
    ASSIGN_OR_RETURN(local.own, JobDevice::Create(plan_, places_, gpu_hosts, local.id, backend));
    return absl::OkStatus();
  }));
  StartWatchdog();
  loaded_.emplace(0, plan_owner_);
  return Prepare(0, plan_);
}

void Executor::StartWatchdog() {
  std::vector<Watchdog::Watched> watched;
  watched.reserve(locals_.size());
  for (const LocalDevice& local : locals_)
    watched.push_back({&local.own->device(), PlaceOf(local)});
  watchdog_.emplace(
      *threads_, std::move(watched), error_,
      Watchdog::Options{options_.host, options_.timeout_seconds, options_.progress_elsewhere});
}

absl::Status Executor::ChangePrograms(absl::FunctionRef<absl::Status(LocalDevice&)> work) {
  const auto set_changing = [this](bool is_changing) {
    const std::lock_guard lock(mutex_);
    is_changing_programs_ = is_changing;
  };
  std::vector<absl::Status> outcomes(locals_.size());
  set_changing(true);
  threads_->Start([&](int index) { outcomes[index] = work(locals_[index]); });
  threads_->Wait();
  set_changing(false);
  for (size_t i = 0; i < locals_.size(); ++i) RETURN_IF_ERROR(At(PlaceOf(locals_[i]), outcomes[i]));
  return absl::OkStatus();
}

absl::Status Executor::Prepare(int number, const proto::Plan& plan) {
  const int64_t working_devices =
      std::ranges::count_if(places_, [](const DevicePlace& place) { return place.mesh.valid(); });
  const PreparedPrograms::Tracing tracing = {
      std::max<int64_t>(options_.traced_spans, 0) / working_devices,
      number == 0 && options_.traces_kernels};
  const std::vector<int> ids = group_ids_.Of(plan);
  return ChangePrograms([&](LocalDevice& local) -> absl::Status {
    ASSIGN_OR_RETURN(auto programs, PreparedPrograms::Create(plan, ids, *local.own, tracing));
    local.programs[number] = std::move(programs);
    return absl::OkStatus();
  });
}

// The back end forgets a plan's tasks before the plan ends, since it knows them by their addresses.
absl::Status Executor::Drop(const std::vector<int>& numbers) {
  RETURN_IF_ERROR(ChangePrograms([&](LocalDevice& local) {
    for (const int number : numbers) local.programs.erase(number);
    local.own->device().ForgetUnusedTasks();
    return absl::OkStatus();
  }));
  for (const int number : numbers) loaded_.erase(number);
  active_ = kNoPlan;
  return absl::OkStatus();
}

absl::Status Executor::ResizeWorkspace(absl::Span<const int64_t> bytes) {
  RETURN_IF_ERROR(error());
  if (std::ssize(bytes) != plan_.meshes_size()) return InvalidArgument("each mesh needs a size");
  std::vector<int> all;
  all.reserve(loaded_.size());
  for (const auto& [number, plan] : loaded_) all.push_back(number);
  RETURN_IF_ERROR(Drop(all));
  return ChangePrograms([&](LocalDevice& local) {
    return local.own->ResizeWorkspace(bytes[local.place.mesh.value()]);
  });
}

absl::Status Executor::LoadPrograms(int number, const std::optional<Plan>& plan,
                                    absl::Span<const int> dropped) {
  const auto load = [&]() -> absl::Status {
    RETURN_IF_ERROR(error());
    if (number < 0 || loaded_.contains(number) || plan.has_value() != (number > 0)) {
      return InvalidArgument("programs cannot be loaded as number ", number);
    }
    if (plan) RETURN_IF_ERROR(CheckSharesState(PlanAccess::Message(*plan), plan_));
    RETURN_IF_ERROR(Drop({dropped.begin(), dropped.end()}));
    const Plan& kept = loaded_.emplace(number, plan.value_or(plan_owner_)).first->second;
    return Prepare(number, PlanAccess::Message(kept));
  };
  return error_.Conclude(load());
}

absl::Status Executor::Activate(int number) {
  if (!loaded_.contains(number)) return InvalidArgument("no programs have number ", number);
  if (std::exchange(active_, number) == number) return absl::OkStatus();
  for (const LocalDevice& local : locals_)
    RETURN_IF_ERROR(local.programs.at(number)->WriteConstants());
  return absl::OkStatus();
}

const proto::Plan& Executor::active_plan() const {
  return PlanAccess::Message(loaded_.at(active_));
}

absl::Status Executor::Connect(CommunicatorKeys keys, Detector detect) {
  RETURN_IF_ERROR(error());
  keys_ = std::move(keys);
  return watchdog_->Run([this](int index) { return locals_[index].own->device().Connect(keys_); },
                        detect);
}

absl::StatusOr<absl::Span<const Fetched>> Executor::Run(absl::string_view name,
                                                        absl::Span<const DeviceFeeds> feeds,
                                                        Detector detect, int number) {
  RETURN_IF_ERROR(error());
  RETURN_IF_ERROR(error_.Conclude(Activate(number)));
  const auto& programs = active_plan().programs();
  const auto program = std::find_if(programs.begin(), programs.end(),
                                    [&](const auto& each) { return each.name() == name; });
  if (program == programs.end()) {
    return error_.Conclude(InvalidArgument("the plan has no program '", name, "'"));
  }
  RETURN_IF_ERROR(error_.Conclude(CopyFeeds(*program, feeds)));
  is_timed_ = false;
  if (name == ProgramOfSteps(plan_).name()) BeginStep(number);
  // The closure is small enough for std::function to hold without allocating.
  const auto work = [this, place = static_cast<int>(program - programs.begin())](int index) {
    return locals_[index].programs.at(active_)->Run(place, is_timed_);
  };
  RETURN_IF_ERROR(watchdog_->Run(work, detect));
  RETURN_IF_ERROR(error_.Conclude(ReadFetches(*program)));
  return absl::MakeConstSpan(fetched_);
}

absl::Status Executor::CopyFeeds(const proto::Program& program,
                                 absl::Span<const DeviceFeeds> feeds) {
  for (const DeviceFeeds& given : feeds) {
    const int device = given.device.value();
    if (device < 0 || device >= std::ssize(places_) || places_[device].host != options_.host) {
      return InvalidArgument("host ", options_.host, " got feeds for device ", device,
                             ", which it does not have");
    }
  }
  for (const LocalDevice& local : locals_) {
    const auto given = std::find_if(feeds.begin(), feeds.end(),
                                    [&](const auto& each) { return each.device == local.id; });
    const DeviceFeeds none = {local.id};
    const absl::Status status = CopyFeeds(program, local, given == feeds.end() ? none : *given);
    if (!status.ok()) return At(PlaceOf(local), status);
  }
  return absl::OkStatus();
}

absl::Status Executor::CopyFeeds(const proto::Program& program, const LocalDevice& local,
                                 const DeviceFeeds& given) {
  absl::Span<const std::byte> bytes = given.bytes;
  const auto& feeds = MeshOf(program, local.place.mesh).feeds();
  int64_t needed = 0;
  for (const proto::Feed& feed : feeds)
    needed += FeedBytes(active_plan(), feed, local.place.position);
  if (needed != std::ssize(bytes)) {
    return InvalidArgument("program ", program.name(), " needs ", needed,
                           " bytes of feeds and got ", bytes.size());
  }
  for (const proto::Feed& feed : feeds) {
    const int64_t size = FeedBytes(active_plan(), feed, local.place.position);
    std::byte* const target = local.programs.at(active_)->Address(feed.buffer());
    RETURN_IF_ERROR(given.upload != nullptr
                        ? given.upload->CopyNext(size, target)
                        : local.own->device().CopyIn(bytes.first(size), target));
    bytes.remove_prefix(size);
  }
  return absl::OkStatus();
}

absl::Status Executor::SendAhead(absl::Span<DeviceFeeds> feeds) const {
  for (DeviceFeeds& given : feeds) {
    const LocalDevice* local = Find(given.device);
    if (local == nullptr) continue;
    ASSIGN_OR_RETURN(given.upload,
                     At(PlaceOf(*local), local->own->device().BeginUpload(given.bytes)));
  }
  return absl::OkStatus();
}

void Executor::BeginStep(int number) {
  const std::lock_guard lock(mutex_);
  ++steps_;
  is_timed_ = number == 0 && steps_ % kStepsPerTimedStep == 0;
  for (const LocalDevice& local : locals_) {
    if (local.programs.contains(0)) local.programs.at(0)->trace().Clear();
  }
}

std::map<DeviceId, double> Executor::ComputeSeconds() const {
  std::map<DeviceId, double> seconds;
  if (!is_timed_) return seconds;
  for (const LocalDevice& local : locals_)
    seconds[local.id] = local.programs.at(0)->ComputeSeconds();
  return seconds;
}

TracedStep Executor::ReadTrace() const {
  const std::lock_guard lock(mutex_);
  TracedStep trace = {.step = steps_};
  if (is_changing_programs_) return trace;
  for (const LocalDevice& local : locals_) {
    if (local.programs.contains(0)) local.programs.at(0)->trace().Read(local.id, trace.spans);
  }
  return trace;
}

absl::Status Executor::ReadFetches(const proto::Program& program) {
  fetched_.clear();
  for (const proto::Fetch& fetch : program.fetches()) {
    const proto::Location& at = fetch.location();
    for (const LocalDevice& local : locals_) {
      if (local.place.mesh != MeshId(at.mesh()) || local.place.position != 0) continue;
      float& value = fetched_.emplace_back(Fetched{fetch.name()}).value;
      RETURN_IF_ERROR(
          local.own->device().CopyOut(local.programs.at(active_)->Address(at.buffer(), at.offset()),
                                      {reinterpret_cast<std::byte*>(&value), sizeof(value)}));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> Executor::ReadYield(DeviceId device, int yield) const {
  const LocalDevice* local = Find(device);
  if (local == nullptr) {
    return InvalidArgument("host ", options_.host, " has no working device ", device.value());
  }
  const auto& yields = MeshOf(ProgramOfSteps(active_plan()), local->place.mesh).yields();
  if (yield < 0 || yield >= yields.size()) {
    return InvalidArgument(PlaceOf(*local), ": there is no yield ", yield);
  }
  std::string bytes(YieldBytes(active_plan(), yields[yield], local->place.position), '\0');
  RETURN_IF_ERROR(local->own->device().CopyOut(
      local->programs.at(active_)->Address(yields[yield].buffer()), AsWritableBytes(bytes)));
  return bytes;
}

const Executor::LocalDevice* Executor::Find(DeviceId id) const {
  const auto found = std::ranges::lower_bound(locals_, id, {}, &LocalDevice::id);
  return found != locals_.end() && found->id == id ? &*found : nullptr;
}

const Executor::LocalDevice* Executor::FindHolder(const TileId& tile) const {
  const auto& locations = PlanOf(tile).state(tile.state).locations();
  if (tile.location < 0 || tile.location >= locations.size()) return nullptr;
  const auto& devices = PlanOf(tile).meshes(locations[tile.location].mesh()).devices();
  if (tile.position < 0 || tile.position >= devices.size()) return nullptr;
  const LocalDevice* local = Find(DeviceId(devices[tile.position]));
  const bool is_dropped =
      local != nullptr && tile.is_of_latest_plan && !local->programs.contains(active_);
  return is_dropped ? nullptr : local;
}

std::byte* Executor::AddressOf(const TileId& tile, int64_t offset) const {
  const proto::Location& at = PlanOf(tile).state(tile.state).locations(tile.location);
  const LocalDevice& holder = *FindHolder(tile);
  return tile.is_of_latest_plan
             ? holder.programs.at(active_)->Address(at.buffer(), at.offset() + offset)
             : holder.own->StateAddress(at) + offset;
}

absl::Status Executor::CheckStateRange(const TileId& tile, int64_t offset, int64_t bytes) const {
  if (tile.state < 0 || tile.state >= PlanOf(tile).state_size()) {
    return InvalidArgument("there is no state ", tile.state);
  }
  const proto::State& state = PlanOf(tile).state(tile.state);
  if (FindHolder(tile) == nullptr) {
    return InvalidArgument("host ", options_.host, " has no such tile of state '", state.name(),
                           "'");
  }
  const proto::Location& at = state.locations(tile.location);
  const int64_t size =
      StateTile(state, at, PlaceIn(PlanOf(tile).meshes(at.mesh()), tile.position)).bytes();
  if (offset < 0 || bytes < 0 || bytes > size - offset) {
    return InvalidArgument(bytes, " bytes at ", offset, " lie outside state '", state.name(),
                           "', whose tile has ", size);
  }
  return absl::OkStatus();
}

absl::Status Executor::WriteState(const TileId& tile, int64_t offset,
                                  absl::Span<const std::byte> bytes) {
  RETURN_IF_ERROR(error());
  RETURN_IF_ERROR(CheckStateRange(tile, offset, std::ssize(bytes)));
  return FindHolder(tile)->own->device().CopyIn(bytes, AddressOf(tile, offset));
}

absl::Status Executor::ReadState(const TileId& tile, int64_t offset, absl::Span<std::byte> bytes) {
  RETURN_IF_ERROR(error());
  RETURN_IF_ERROR(CheckStateRange(tile, offset, std::ssize(bytes)));
  return FindHolder(tile)->own->device().CopyOut(AddressOf(tile, offset), bytes);
}

std::set<std::string> Executor::notes() const {
  std::set<std::string> notes;
  for (const LocalDevice& local : locals_) {
    for (std::string& note : local.own->device().notes()) notes.insert(std::move(note));
  }
  return notes;
}

std::string Executor::PlaceOf(const LocalDevice& local) const {
  return absl::StrCat("host ", options_.host, ", device ", local.id.value(), ", mesh ",
                      local.place.mesh.value());
}

}  // namespace pipeshard
