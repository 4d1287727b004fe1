// Faults that are planted in the real back end's work, each beside its correct twin. The stand-in
// must let the twin pass, and name the fault.
#include <array>
#include <barrier>
#include <functional>
#include <thread>

#include "pipeshard/runtime/cuda/backend.h"
#include "pipeshard/runtime/cuda/driver/check.h"
#include "pipeshard/runtime/cuda/operation.h"
#include "tests/runtime/cuda/standin/violations.h"
#include "tests/support/status_matchers.h"

namespace pipeshard::cuda {
namespace {

using standin::TakeViolation;
using testing::HasSubstr;
using enum Collective::Kind;

constexpr int64_t kBytes = 64;

class Launching final : public CudaOperation {
 public:
  explicit Launching(std::function<cudaError_t(cudaStream_t)> launch)
      : launch_(std::move(launch)) {}

  Kind kind() const override { return Kind::kKernels; }
  absl::StatusOr<Step> Advance(cudaStream_t stream) override {
    CUDA_TRY(launch_, stream);
    return Step::kIssued;
  }
  std::string MissingRanks() const override { return ""; }

 private:
  std::function<cudaError_t(cudaStream_t)> launch_;
};

struct Outcome {
  absl::Status status;
  std::string violation;
  std::byte result = {};  // The last byte of the arena's second part.
};

void ExpectResult(const Outcome& outcome, int expected) {
  EXPECT_EQ(outcome.status, absl::OkStatus());
  EXPECT_EQ(outcome.violation, "");
  EXPECT_EQ(static_cast<int>(outcome.result), expected);
}

void ExpectCaught(const Outcome& outcome, const std::string& fault) {
  EXPECT_THAT(outcome.violation, HasSubstr(fault));
  EXPECT_FALSE(outcome.status.ok());
}

void ReadResult(Device& device, Outcome& outcome) {
  if (!outcome.status.ok()) return;
  outcome.status = device.CopyOut(device.arena() + 2 * kBytes - 1, {&outcome.result, 1});
}

// On GPU 1, one stream fills a part with sevens, and another copies it.
Outcome FillAndCopy(bool waits, int current_device) {
  const std::unique_ptr<Backend> backend = CreateBackend({.gpus = {1}}).value();
  const std::unique_ptr<Device> device = backend->CreateDevice(0, 2 * kBytes).value();
  Stream& filling = device->AddStream(2);
  Stream& copying = device->AddStream(2);
  const std::unique_ptr<Event> filled = device->CreateEvent();
  std::byte* const part = device->arena();
  Launching fill([&](cudaStream_t stream) { return cudaMemsetAsync(part, 7, kBytes, stream); });
  Launching copy([&](cudaStream_t stream) {
    cudaSetDevice(current_device);
    return cudaMemcpyAsync(part + kBytes, part, kBytes, cudaMemcpyDeviceToDevice, stream);
  });
  Outcome outcome = {device->FinishLoading()};
  const std::string name = "the work";
  filling.Enqueue(fill, name);
  filling.Record(*filled);
  if (waits) copying.Wait(*filled);
  copying.Enqueue(copy, name);
  outcome.status.Update(device->Synchronize());
  ReadResult(*device, outcome);
  outcome.violation = TakeViolation();
  return outcome;
}

TEST(PlantedFaultTest, AMissingEventWait) {
  ExpectResult(FillAndCopy(/*waits=*/true, /*current_device=*/1), 7);
  ExpectCaught(FillAndCopy(/*waits=*/false, /*current_device=*/1),
               "a missing event wait: cudaMemcpyAsync reads memory that cudaMemset writes");
}

TEST(PlantedFaultTest, AWrongCurrentDevice) {
  ExpectResult(FillAndCopy(/*waits=*/true, /*current_device=*/1), 7);
  ExpectCaught(FillAndCopy(/*waits=*/true, /*current_device=*/0), "a wrong current device");
}

// Each of two communicators has a stream of its own.
struct Entry {
  int communicator = 0;
  Collective::Kind kind = kAllReduce;
  int64_t count = kBytes;
};
using Script = std::vector<Entry>;

// Its input holds its rank plus one, and each communicator has its own output.
void RunRank(Backend& backend, int rank, const Script& script, std::barrier<>& both,
             Outcome& outcome) {
  const std::unique_ptr<Device> device = backend.CreateDevice(rank, 3 * kBytes).value();
  const std::vector<Member> members = {{.device = DeviceId(0), .is_gpu = true},
                                       {.device = DeviceId(1), .is_gpu = true}};
  const std::array streams = {&device->AddStream(2), &device->AddStream(2)};
  const std::array communicators = {device->CreateCommunicator({0, members, rank}),
                                    device->CreateCommunicator({1, members, rank})};
  std::vector<std::unique_ptr<Operation>> operations;
  for (const Entry& entry : script) {
    operations.push_back(communicators[entry.communicator]->Prepare(
        {{.kind = entry.kind,
          .input = device->arena(),
          .output = device->arena() + (1 + entry.communicator) * kBytes,
          .count = entry.count,
          .peer = 1 - rank}}));
  }
  EXPECT_OK(device->CopyIn(std::vector(kBytes, static_cast<std::byte>(rank + 1)), device->arena()));
  EXPECT_OK(device->FinishLoading());
  both.arrive_and_wait();
  EXPECT_OK(device->Connect(backend.keys()));
  both.arrive_and_wait();
  const std::string name = "the transfer";
  for (size_t i = 0; i < script.size(); ++i) {
    streams[script[i].communicator]->Enqueue(*operations[i], name);
  }
  outcome.status = device->Synchronize();
  ReadResult(*device, outcome);
  both.arrive_and_wait();
  if (rank == 0) outcome.violation = TakeViolation();
  both.arrive_and_wait();
}

// Gives rank 0's outcome.
Outcome RunRanks(const Script& first, const Script& second) {
  setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", /*replace=*/1);
  // A crossed order would otherwise wait in NCCL's host code, which the stand-in does not judge.
  setenv("NCCL_RUNTIME_CONNECT", "0", /*replace=*/1);
  const std::unique_ptr<Backend> backend = CreateBackend({.gpus = {0, 1}}).value();
  std::barrier<> both(2);
  std::array<Outcome, 2> outcomes;
  std::jthread other([&] { RunRank(*backend, 1, second, both, outcomes[1]); });
  RunRank(*backend, 0, first, both, outcomes[0]);
  return outcomes[0];
}

TEST(PlantedFaultTest, ACrossedOrderOfTwoCommunicators) {
  ExpectResult(RunRanks({{0}, {1}}, {{0}, {1}}), 3);
  ExpectCaught(RunRanks({{0}, {1}}, {{1}, {0}}), "a crossed order deadlocks");
}

TEST(PlantedFaultTest, TwoRanksThatBothSendFirst) {
  const Script sends_first = {{0, kSend}, {0, kReceive}};
  ExpectResult(RunRanks(sends_first, {{0, kReceive}, {0, kSend}}), 2);
  ExpectCaught(RunRanks(sends_first, sends_first), "a crossed order deadlocks");
}

TEST(PlantedFaultTest, RanksThatDisagree) {
  ExpectResult(RunRanks({{0, kReceive}}, {{0, kSend}}), 2);
  ExpectCaught(RunRanks({{0, kReceive}}, {{0, kSend, kBytes / 2}}), "a mismatch");
  ExpectCaught(RunRanks({{0, kAllReduce}}, {{0, kReduce}}), "a mismatch");
}

}  // namespace
}  // namespace pipeshard::cuda
