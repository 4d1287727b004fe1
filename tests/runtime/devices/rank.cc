#include "tests/runtime/devices/rank.h"

#include <algorithm>
#include <cstring>
#include <fstream>
#include <map>
#include <numeric>
#include <sstream>
#include <thread>

#include "absl/strings/escaping.h"
#include "pipeshard/base/file.h"
#include "pipeshard/runtime/loader/cuda_module.h"
#include "pipeshard/runtime/transport/network.h"

namespace pipeshard::devices {
namespace {

constexpr double kConnectSeconds = 60;
constexpr int kMostRanks = 8;

struct Process {
  RankOptions options;
  std::unique_ptr<Network> network;
  std::unique_ptr<Backend> backend;
  int exchanges = 0;
  int communicators = 0;
  int own_communicators = 0;
};

std::unique_ptr<Process> process;

float FloatAt(const std::string& memory, int64_t offset) {
  float value = 0;
  std::memcpy(&value, &memory[offset], sizeof(value));
  return value;
}

}  // namespace

absl::Status StartRank(const RankOptions& options) {
  process = std::make_unique<Process>(Process{options});
  if (options.gpu >= 0) {
    ASSIGN_OR_RETURN(const CudaModule* module, LoadCudaModule());
    ASSIGN_OR_RETURN(process->backend,
                     module->CreateBackend({{options.gpu}, {.cores_are_shared = true}}));
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(process->network, CreateNetwork({.host = options.rank}));
  process->backend =
      CreateCpuBackend({.network = process->network.get(), .cores_are_shared = true});
  return absl::OkStatus();
}

void StopRank() { process.reset(); }

const std::string& ImageOf(int rank) {
  static std::map<int, std::string> images;
  std::string& image = images[rank];
  if (image.empty()) {
    image.resize(kArenaBytes);
    auto* const values = reinterpret_cast<float*>(image.data());
    uint32_t state = rank + 1;
    for (size_t i = 0; i < kArenaBytes / sizeof(float); ++i) {
      state = state * 1664525 + 1013904223;
      values[i] = static_cast<float>(state >> 12);
    }
  }
  return image;
}

void RankTest::SetUp() {
  rank_ = process->options.rank;
  size_ = process->options.size;
  ASSERT_LE(size_, kMostRanks);
  next_ = (rank_ + 1) % size_;
  previous_ = (rank_ + size_ - 1) % size_;
  is_gpu_ = process->options.gpu >= 0;
  expected_ = ImageOf(rank_);
  ASSERT_OK_AND_ASSIGN(device_, process->backend->CreateDevice(0, kArenaBytes));
  stream_ = &device_->AddStream(kCapacity);
  std::vector<int> ranks(size_);
  std::iota(ranks.begin(), ranks.end(), 0);
  all_ = &AddCommunicator(ranks);
}

void RankTest::TearDown() {
  if (all_stay_ && !HasFailure()) Exchange();
  communicators_.clear();
}

std::vector<std::string> RankTest::Exchange(const std::string& note) {
  const RankOptions& options = process->options;
  const std::string stem = absl::StrCat(options.folder, "/", process->exchanges++, ".");
  const std::string own = absl::StrCat(stem, options.rank);
  std::ofstream(own + ".new", std::ios::binary) << note;
  EXPECT_EQ(std::rename((own + ".new").c_str(), own.c_str()), 0);
  std::vector<std::string> notes;
  while (std::ssize(notes) < options.size) {
    if (std::ifstream file(absl::StrCat(stem, notes.size()), std::ios::binary); file) {
      notes.emplace_back(std::istreambuf_iterator<char>(file), std::istreambuf_iterator<char>());
    } else {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }
  return notes;
}

// A communicator of several ranks has the same id in each, since each adds as many.
Communicator& RankTest::AddCommunicator(const std::vector<int>& ranks) {
  const int number =
      ranks.size() > 1 ? 2 * process->communicators++ : 2 * process->own_communicators++ + 1;
  CommunicatorSpec spec = {.id = number * kMostRanks + *std::ranges::min_element(ranks)};
  for (const int rank : ranks) {
    if (rank == rank_) spec.rank = static_cast<int>(spec.members.size());
    spec.members.push_back({.device = DeviceId(rank), .host = rank, .is_gpu = is_gpu_});
  }
  return *communicators_.emplace_back(device_->CreateCommunicator(spec));
}

Operation& RankTest::Prepare(Communicator& communicator, const std::vector<Collective>& batch) {
  return *operations_.emplace_back(communicator.Prepare(batch));
}

Operation& RankTest::PrepareCopy(int64_t source, int64_t target, int64_t bytes) {
  return Prepare(AddCommunicator({rank_}),
                 {{.kind = Kind::kSend, .input = At(source), .count = bytes},
                  {.kind = Kind::kReceive, .output = At(target), .count = bytes}});
}

CommunicatorKeys RankTest::Meet() {
  EXPECT_OK(device_->FinishLoading());
  if (process->network != nullptr) {
    EXPECT_OK(process->network->Connect(Exchange(process->network->address()), kConnectSeconds,
                                        [] { return false; }));
  }
  std::string own;
  for (const auto& [id, key] : process->backend->keys()) {
    absl::StrAppend(&own, id, " ", absl::BytesToHexString(key), "\n");
  }
  CommunicatorKeys keys;
  for (const std::string& note : Exchange(own)) {
    std::istringstream lines(note);
    std::string key;
    for (int id = 0; lines >> id >> key;) {
      EXPECT_TRUE(keys.emplace(id, absl::HexStringToBytes(key)).second) << "two keys for " << id;
    }
  }
  return keys;
}

void RankTest::Connect() { EXPECT_OK(device_->Connect(Meet())); }

void RankTest::Write(const std::string& bytes, int64_t offset) {
  EXPECT_OK(device_->CopyIn(AsBytes(bytes), At(offset)));
}

std::string RankTest::Read(int64_t offset, int64_t bytes) {
  std::string read(bytes, '?');
  EXPECT_OK(device_->CopyOut(At(offset), AsWritableBytes(read)));
  return read;
}

void RankTest::ExpectCopy(int64_t target, int rank, int64_t source, int64_t bytes) {
  std::memcpy(&expected_[target], &ImageOf(rank)[source], bytes);
}

void RankTest::ExpectSum(int64_t target, int64_t source, int64_t bytes) {
  for (int64_t offset = 0; offset < bytes; offset += sizeof(float)) {
    float sum = 0;
    for (int rank = 0; rank < size_; ++rank) sum += FloatAt(ImageOf(rank), source + offset);
    std::memcpy(&expected_[target + offset], &sum, sizeof(sum));
  }
}

void RankTest::CheckMemory() {
  const std::string memory = Read(0, kArenaBytes);
  if (memory == expected_) return;
  ADD_FAILURE() << "rank " << rank_ << " has the wrong byte at "
                << std::ranges::mismatch(memory, expected_).in1 - memory.begin();
}

void RankTest::Check(const std::vector<Collective>& batch) {
  Operation& operation = Prepare(*all_, batch);
  Connect();
  for (int run = 0; run < 2; ++run) {
    Write(ImageOf(rank_));
    stream_->Enqueue(operation, name_);
    ASSERT_OK(device_->Synchronize());
    CheckMemory();
  }
  expected_ = ImageOf(rank_);
}

}  // namespace pipeshard::devices
