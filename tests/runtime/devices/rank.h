// The tests of what every back end's devices must do. Each runs in all ranks at once, and the ranks
// are processes that main.cc starts: NCCL lets only those share a GPU.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "pipeshard/runtime/device.h"
#include "tests/runtime/support/failure.h"

namespace pipeshard::devices {

struct RankOptions {
  int rank = 0;
  int size = 1;
  int gpu = -1;        // Negative for the CPU.
  std::string folder;  // Where the ranks leave notes for each other.
};

// Makes the back end of this process, before any test.
absl::Status StartRank(const RankOptions& options);
void StopRank();

inline constexpr int64_t kArenaBytes = int64_t{6} << 20;

// What a rank's memory holds before a run: small whole numbers, as float32.
const std::string& ImageOf(int rank);

// A new device, with one communicator of all ranks.
class RankTest : public testing::Test {
 protected:
  using Kind = Collective::Kind;

  static constexpr int kCapacity = 1000;

  void SetUp() override;
  void TearDown() override;

  // Gives every rank's note, and so waits for them all.
  static std::vector<std::string> Exchange(const std::string& note = "");

  Communicator& AddCommunicator(const std::vector<int>& ranks);
  Operation& Prepare(Communicator& communicator, const std::vector<Collective>& batch);
  // Copies within the device, as a message to itself on a communicator of its own.
  Operation& PrepareCopy(int64_t source, int64_t target, int64_t bytes);
  // The rest of loading, up to Device::Connect. It returns the keys for that.
  CommunicatorKeys Meet();
  void Connect();

  std::byte* At(int64_t offset) const { return device_->arena() + offset; }
  void Write(const std::string& bytes, int64_t offset = 0);
  std::string Read(int64_t offset, int64_t bytes);

  // These two note what a run must change in `expected_`, and the third checks all of the memory.
  void ExpectCopy(int64_t target, int rank, int64_t source, int64_t bytes);
  void ExpectSum(int64_t target, int64_t source, int64_t bytes);
  void CheckMemory();
  // Runs the batch twice, each time from the rank's image, and checks the memory.
  void Check(const std::vector<Collective>& batch);

  int rank_ = 0;
  int size_ = 1;
  int next_ = 0;  // The neighbours in a ring.
  int previous_ = 0;
  bool is_gpu_ = false;
  bool all_stay_ = true;  // Whether every rank reaches TearDown.
  std::unique_ptr<Device> device_;
  Stream* stream_ = nullptr;
  Communicator* all_ = nullptr;
  std::string expected_;
  const std::string name_ = "the batch";

 private:
  std::vector<std::unique_ptr<Operation>> operations_;
  std::vector<std::unique_ptr<Communicator>> communicators_;
};

}  // namespace pipeshard::devices
