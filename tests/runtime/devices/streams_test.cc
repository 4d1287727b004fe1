#include <unistd.h>

#include <algorithm>
#include <thread>

#include "pipeshard/base/clock.h"
#include "tests/runtime/devices/rank.h"

namespace pipeshard::devices {
namespace {

using absl::StatusCode;

// Long enough that the other ranks would have gone on, if they could.
constexpr std::chrono::milliseconds kDelay(100);
// More entries than a GPU's stream issues ahead.
constexpr int kMany = 300;
constexpr int64_t kBytes = 4000;

class RankStreamTest : public RankTest {
 protected:
  Operation& PrepareSum(Communicator& communicator, int64_t input, int64_t output) {
    return Prepare(communicator, {{Kind::kAllReduce, DType::kFloat32, ReduceOp::kSum, At(input),
                                   At(output), kBytes / 4}});
  }

  Operation& PrepareMessage(Kind kind, int peer) {
    return Prepare(
        *all_, {{.kind = kind, .input = At(0), .output = At(0), .count = kBytes, .peer = peer}});
  }

  // Synchronizes while another thread aborts, some time after the entry has begun.
  absl::Status SynchronizeUntilAborted(const Timing& entry) {
    const std::jthread watchdog([&](const std::stop_token& stop) {
      while (entry.begin == 0 && !stop.stop_requested()) std::this_thread::sleep_for(kDelay / 100);
      std::this_thread::sleep_for(kDelay);
      running_ = device_->running();
      device_->Abort();
    });
    return device_->Synchronize();
  }

  int last() const { return size_ - 1; }

  const std::string* running_ = nullptr;
};

TEST_F(RankStreamTest, CopiesFromAnyThreadIntoClearedMemory) {
  Connect();
  EXPECT_TRUE(Read(0, kArenaBytes) == std::string(kArenaBytes, '\0'));
  std::jthread([&] {
    Write(expected_);
    Write(ImageOf(size_).substr(5, kArenaBytes - 9), 3);
    for (int i = 0; i < kMany; ++i) Write(ImageOf(rank_).substr(i, 3), i * 7);
    Write("", 1);
  }).join();
  ExpectCopy(3, size_, 5, kArenaBytes - 9);
  for (int i = 0; i < kMany; ++i) ExpectCopy(i * 7, rank_, i, 3);
  CheckMemory();
  EXPECT_EQ(Read(11, 0), "");
}

TEST_F(RankStreamTest, HoldsABarrierUntilAllHaveCome) {
  Operation& barrier = Prepare(*all_, {{.kind = Kind::kBarrier}});
  Connect();
  if (rank_ == last()) std::this_thread::sleep_for(kDelay);
  const int64_t entered = ClockNanoseconds();
  stream_->Enqueue(barrier, name_);
  ASSERT_OK(device_->Synchronize());
  const int64_t left = ClockNanoseconds();
  for (const std::string& other : Exchange(absl::StrCat(entered)))
    EXPECT_GE(left, std::stoll(other));
}

// Each copy takes what the one before it wrote on the other stream, and one event serves each way.
TEST_F(RankStreamTest, OrdersStreamsByEvents) {
  Stream* const streams[] = {stream_, &device_->AddStream(kCapacity)};
  const std::unique_ptr<Event> events[] = {device_->CreateEvent(), device_->CreateEvent()};
  std::vector<Operation*> operations = {&PrepareSum(*all_, 0, kBytes)};
  for (int i = 1; i < kMany; ++i) {
    operations.push_back(&PrepareCopy(i * kBytes, (i + 1) * kBytes, kBytes));
  }
  for (int i = 1; i <= kMany; ++i) ExpectSum(i * kBytes, 0, kBytes);
  Connect();
  for (int run = 0; run < 2; ++run) {
    Write(ImageOf(rank_));
    if (rank_ == last()) std::this_thread::sleep_for(kDelay);
    for (int i = 0; i < kMany; ++i) {
      streams[i % 2]->Wait(*events[1 - i % 2]);
      streams[i % 2]->Enqueue(*operations[i], name_);
      streams[i % 2]->Record(*events[i % 2]);
    }
    const int64_t progress = device_->progress();
    ASSERT_OK(device_->Synchronize());
    EXPECT_GE(device_->progress(), progress + kMany);
    CheckMemory();
  }
}

TEST_F(RankStreamTest, RunsCommunicatorsOnStreamsOfTheirOwn) {
  Stream& second = device_->AddStream(kCapacity);
  std::vector<int> reversed;
  for (int rank = last(); rank >= 0; --rank) reversed.push_back(rank);
  Operation& sum = PrepareSum(*all_, 0, kBytes);
  Operation& broadcast = Prepare(
      AddCommunicator(reversed),
      {{.kind = Kind::kBroadcast, .input = At(0), .output = At(2 * kBytes), .count = kBytes}});
  ExpectSum(kBytes, 0, kBytes);
  ExpectCopy(2 * kBytes, last(), 0, kBytes);
  Connect();
  Write(ImageOf(rank_));
  for (int i = 0; i < 40; ++i) {
    stream_->Enqueue(sum, name_);
    second.Enqueue(broadcast, name_);
  }
  ASSERT_OK(device_->Synchronize());
  CheckMemory();
}

TEST_F(RankStreamTest, TimesEntriesOnTheHostsClock) {
  Stream& second = device_->AddStream(kCapacity);
  const std::unique_ptr<Event> summed = device_->CreateEvent();
  Operation& sum = PrepareSum(*all_, 0, kBytes);
  Operation& copy = PrepareCopy(kBytes, 2 * kBytes, kBytes);
  Connect();
  Timing summing;
  Timing waiting;
  Timing copying;
  second.Enqueue(sum, name_);
  second.TimeLast(summing);
  second.Record(*summed);
  stream_->Wait(*summed);
  stream_->TimeLast(waiting);
  stream_->Enqueue(copy, name_);
  stream_->TimeLast(copying);
  const int64_t start = ClockNanoseconds();
  ASSERT_OK(device_->Synchronize());
  const int64_t end = ClockNanoseconds();
  EXPECT_TRUE(std::ranges::is_sorted(std::vector<int64_t>{
      start, summing.begin, summing.end, waiting.end, copying.begin, copying.end, end}));
  EXPECT_TRUE(std::ranges::is_sorted(std::vector<int64_t>{start, waiting.begin, waiting.end}));
  EXPECT_LT(summing.begin, copying.end);
}

proto::Kernel LookUp(const std::string& name, int64_t index_offset) {
  proto::Kernel kernel;
  kernel.set_name(name);
  kernel.mutable_gather();
  const auto fill = [](proto::View& view, int64_t offset, proto::ElementType type,
                       const std::vector<int64_t>& shape, const std::vector<int64_t>& strides) {
    view.set_offset(offset);
    view.set_type(type);
    view.mutable_shape()->Add(shape.begin(), shape.end());
    view.mutable_strides()->Add(strides.begin(), strides.end());
  };
  fill(*kernel.add_inputs(), 64, proto::FLOAT32, {1, 4, 1}, {4, 1, 1});
  fill(*kernel.add_inputs(), index_offset, proto::INT64, {1, 1}, {1, 1});
  fill(*kernel.add_outputs(), 128, proto::FLOAT32, {1, 1, 1}, {1, 1, 1});
  return kernel;
}

TEST_F(RankStreamTest, NamesTheTaskAndTheKernelOfAFault) {
  // They must outlive the back end.
  static const proto::Kernel good = LookUp("good", 0);
  static const proto::Kernel bad = LookUp("bad", 8);
  static const proto::Kernel* const kernels[] = {&good, &good, &good, &good, &good, &bad, &good};
  const std::string names[] = {"the first task", "the second task"};
  const auto first = device_->PrepareTask(kernels, {.slots = {At(0)}, .scratch = At(kBytes * 2)});
  const auto second =
      device_->PrepareTask(kernels, {.slots = {At(256)}, .scratch = At(kBytes * 2)});
  Connect();
  Write("\x09", 256 + 8);
  stream_->Enqueue(*first, names[0]);
  stream_->Enqueue(*second, names[1]);
  const absl::Status fault = device_->Synchronize();
  EXPECT_TRUE(Fails(fault, StatusCode::kInvalidArgument, {"the second task: 'bad': index 9"}));
  EXPECT_EQ(device_->Synchronize(), fault);
}

TEST_F(RankStreamTest, AbortsWhileARankIsMissing) {
  if (size_ == 1) GTEST_SKIP() << "it needs a peer";
  Stream& second = device_->AddStream(kCapacity);
  const std::unique_ptr<Event> received = device_->CreateEvent();
  Operation& copy = PrepareCopy(kBytes, 2 * kBytes, kBytes);
  Operation& later = PrepareCopy(0, 3 * kBytes, kBytes);
  Operation* message = nullptr;
  if (rank_ == 0) message = &PrepareMessage(Kind::kReceive, last());
  if (rank_ == last()) message = &PrepareMessage(Kind::kSend, 0);
  Connect();
  if (rank_ != 0) return;

  const std::string name = "the message";
  Timing before;
  Timing hung;
  Timing behind;
  second.Enqueue(copy, name_);
  second.TimeLast(before);
  second.Enqueue(*message, name);
  second.TimeLast(hung);
  second.Record(*received);
  stream_->Wait(*received);
  for (int i = 0; i < kMany; ++i) stream_->Enqueue(later, name_);
  stream_->TimeLast(behind);
  const absl::Status error = SynchronizeUntilAborted(hung);
  EXPECT_EQ(error, absl::AbortedError(absl::StrCat("the message waits for rank ", last(),
                                                   " (device ", last(), " on host ", last(), ")")));
  EXPECT_EQ(running_, nullptr);
  EXPECT_GT(before.end, 0);
  EXPECT_GE(hung.begin, before.end);
  EXPECT_EQ(hung.end, 0);
  EXPECT_EQ(behind.begin, 0);
  EXPECT_EQ(device_->Synchronize(), error);
}

// A launch that found the GPU's queue full would block, and no abort would reach it.
TEST_F(RankStreamTest, AbortsWithLongTasksBehindAMissingRank) {
  if (size_ == 1) GTEST_SKIP() << "it needs a peer";
  static const proto::Kernel kernel = LookUp("look", 0);
  static const std::vector<const proto::Kernel*> kernels(1000, &kernel);
  const auto task = device_->PrepareTask(kernels, {.slots = {At(2 * kBytes + 64)}});
  Operation& sum = PrepareSum(*all_, 0, kBytes);
  Connect();
  Write(std::string(8, '\0'), 2 * kBytes + 64);
  stream_->Enqueue(sum, name_);
  ASSERT_OK(device_->Synchronize());
  if (rank_ != 0) return;

  Timing hung;
  stream_->Enqueue(sum, name_);
  stream_->TimeLast(hung);
  for (int i = 0; i < kMany; ++i) stream_->Enqueue(*task, name_);
  EXPECT_TRUE(Fails(SynchronizeUntilAborted(hung), StatusCode::kAborted, {"the batch waits for"}));
}

// NCCL connects a collective when it first runs, in a thread of its own.
TEST_F(RankStreamTest, AbortsWhileARankMissesTheFirstCollective) {
  if (size_ == 1) GTEST_SKIP() << "it needs a peer";
  Operation& sum = PrepareSum(*all_, 0, kBytes);
  Connect();
  if (rank_ != 0) return;

  Timing before;
  const std::unique_ptr<Event> begun = device_->CreateEvent();
  stream_->Record(*begun);
  stream_->TimeLast(before);
  stream_->Enqueue(sum, name_);
  EXPECT_TRUE(
      Fails(SynchronizeUntilAborted(before), StatusCode::kAborted, {"the batch waits for"}));
}

TEST_F(RankStreamTest, AbortsWhileARankDoesNotConnect) {
  const CommunicatorKeys keys = Meet();
  if (rank_ != 0) return;
  const std::jthread watchdog([&] {
    std::this_thread::sleep_for(kDelay);
    device_->Abort();
  });
  // Only GPUs wait for each other here.
  if (is_gpu_ && size_ > 1) {
    EXPECT_TRUE(Fails(device_->Connect(keys), StatusCode::kAborted, {"rank 1 (device 1"}));
  } else {
    EXPECT_OK(device_->Connect(keys));
  }
}

// It must be the last test of the last file.
TEST_F(RankStreamTest, OutlivesARankThatDies) {
  if (size_ == 1) GTEST_SKIP() << "it needs a peer";
  Operation& sum = PrepareSum(*all_, 0, kBytes);
  Connect();
  Exchange();
  all_stay_ = false;
  if (rank_ == last()) _exit(testing::UnitTest::GetInstance()->Failed() ? 1 : 0);
  Timing summing;
  stream_->Enqueue(sum, name_);
  stream_->TimeLast(summing);
  EXPECT_THAT(std::string(SynchronizeUntilAborted(summing).message()),
              testing::StartsWith("the batch"));
}

}  // namespace
}  // namespace pipeshard::devices
