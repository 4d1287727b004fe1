// How a GPU issues its streams' entries, with operations that the tests control.
#include <atomic>
#include <functional>
#include <thread>

#include "pipeshard/runtime/cuda/backend.h"
#include "pipeshard/runtime/cuda/driver/check.h"
#include "pipeshard/runtime/cuda/gpus.h"
#include "pipeshard/runtime/cuda/nccl_batch.h"
#include "pipeshard/runtime/cuda/operation.h"
#include "tests/runtime/support/failure.h"

namespace pipeshard::cuda {
namespace {

using Kind = CudaOperation::Kind;
using Step = CudaOperation::Step;

class Scripted final : public CudaOperation {
 public:
  using Script = std::function<absl::StatusOr<Step>(cudaStream_t)>;

  Scripted(Kind kind, Script script) : kind_(kind), script_(std::move(script)) {}

  Kind kind() const override { return kind_; }
  absl::StatusOr<Step> Advance(cudaStream_t stream) override { return script_(stream); }
  std::string MissingRanks() const override { return ""; }

 private:
  Kind kind_;
  Script script_;
};

void AwaitTrue(void* flag) { static_cast<std::atomic<bool>*>(flag)->wait(false); }

class CudaDeviceTest : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_OK_AND_ASSIGN(backend_, CreateBackend({.gpus = {1}}));
    ASSERT_OK_AND_ASSIGN(device_, backend_->CreateDevice(0, 1024));
    for (Stream*& stream : streams_) stream = &device_->AddStream(2000);
    ASSERT_OK(device_->FinishLoading());
  }

  // It adds its letter to `issued_` once it has been tried that often.
  Scripted Noting(Kind kind, char letter, int tries = 1) {
    return Scripted(kind, [this, letter, tries](cudaStream_t) mutable {
      if (--tries > 0) return Step::kPolling;
      issued_ += letter;
      return Step::kIssued;
    });
  }

  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Device> device_;
  Stream* streams_[3] = {};
  std::string issued_;
  const std::string name_ = "the work";
};

TEST_F(CudaDeviceTest, IssuesInTheOrderOfEnqueueing) {
  Scripted a = Noting(Kind::kKernels, 'a');
  Scripted b = Noting(Kind::kNcclTransfer, 'b');
  Scripted c = Noting(Kind::kNcclTransfer, 'c');
  streams_[2]->Enqueue(c, name_);
  streams_[0]->Enqueue(a, name_);
  streams_[1]->Enqueue(b, name_);
  streams_[2]->Enqueue(c, name_);
  EXPECT_EQ(issued_, "");
  ASSERT_OK(device_->Synchronize());
  EXPECT_EQ(issued_, "cabc");
}

TEST_F(CudaDeviceTest, HoldsBackNcclAndWaitersBehindAHostStep) {
  Scripted slow = Noting(Kind::kTransfer, 's', 20);
  Scripted nccl = Noting(Kind::kNcclTransfer, 'n');
  Scripted free = Noting(Kind::kKernels, 'f');
  Scripted waiter = Noting(Kind::kKernels, 'w');
  const std::unique_ptr<Event> event = device_->CreateEvent();
  streams_[1]->Enqueue(slow, name_);
  streams_[1]->Record(*event);
  streams_[2]->Enqueue(nccl, name_);
  streams_[0]->Enqueue(free, name_);
  streams_[0]->Wait(*event);
  streams_[0]->Enqueue(waiter, name_);
  ASSERT_OK(device_->Synchronize());
  EXPECT_EQ(issued_, "fsnw");
}

TEST_F(CudaDeviceTest, StaysFewEntriesAheadOfAStuckKernelAndNamesIt) {
  std::atomic<bool> released = false;
  Scripted stuck(Kind::kKernels, [&](cudaStream_t stream) -> absl::StatusOr<Step> {
    CUDA_TRY(cudaLaunchHostFunc, stream, AwaitTrue, &released);
    return Step::kIssued;
  });
  Scripted later = Noting(Kind::kKernels, 'l');
  const std::string name = "the stuck task";
  streams_[0]->Enqueue(stuck, name);
  for (int i = 0; i < 1500; ++i) streams_[0]->Enqueue(later, name_);
  std::jthread watchdog([&] {
    while (device_->running() == nullptr) std::this_thread::yield();
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    EXPECT_EQ(device_->running(), &name);
    device_->Abort();
  });
  EXPECT_EQ(device_->Synchronize(), absl::AbortedError("the stuck task is unfinished"));
  EXPECT_EQ(device_->progress(), 0);
  EXPECT_LT(issued_.size(), 100);
  released = true;
  released.notify_all();
  watchdog.join();
  device_.reset();
}

TEST_F(CudaDeviceTest, RunsNothingAfterAnError) {
  Scripted failing(Kind::kKernels, [](cudaStream_t) { return absl::InternalError("no luck"); });
  Scripted later = Noting(Kind::kKernels, 'l');
  streams_[0]->Enqueue(failing, name_);
  for (int run = 0; run < 2; ++run) {
    streams_[0]->Enqueue(later, name_);
    EXPECT_EQ(device_->Synchronize(), absl::InternalError("the work: no luck"));
  }
  EXPECT_EQ(issued_, "");
}

TEST_F(CudaDeviceTest, ReportsABatchThatItCannotRunWhenLoadingEnds) {
  const std::unique_ptr<Communicator> alone = device_->CreateCommunicator({.members = {{}}});
  const std::unique_ptr<Operation> send =
      alone->Prepare({{.kind = Collective::Kind::kSend, .input = device_->arena(), .count = 4}});
  EXPECT_TRUE(IsRefused(device_->FinishLoading(), "what rank 0 sends itself"));
  EXPECT_THAT(backend_->keys(), testing::IsEmpty());
}

TEST_F(CudaDeviceTest, UploadsTwoBatchesAhead) {
  const std::vector<std::byte> first = {std::byte{1}, std::byte{2}, std::byte{3}};
  const std::vector<std::byte> second = {std::byte{4}, std::byte{5}, std::byte{6}};
  EXPECT_EQ(device_->BeginUpload(first).value(), nullptr);
  ASSERT_OK(device_->ReserveUploads(3, /*spared_bytes=*/0));
  EXPECT_EQ(device_->BeginUpload(std::vector<std::byte>(4)).value(), nullptr);
  std::array uploads = {device_->BeginUpload(first).value(), device_->BeginUpload(second).value()};
  EXPECT_EQ(device_->BeginUpload(first).value(), nullptr);

  std::byte* const buffer = device_->arena();
  ASSERT_OK(uploads[0]->CopyNext(1, buffer + 5));
  ASSERT_OK(uploads[0]->CopyNext(2, buffer));
  ASSERT_OK(uploads[1]->CopyNext(3, buffer + 2));
  ASSERT_OK(device_->Synchronize());
  std::array<uint8_t, 6> copied = {};
  ASSERT_OK(device_->CopyOut(buffer, {reinterpret_cast<std::byte*>(copied.data()), copied.size()}));
  EXPECT_EQ(copied, (std::array<uint8_t, 6>{2, 3, 4, 5, 6, 1}));
  uploads[0].reset();
  EXPECT_NE(device_->BeginUpload(first).value(), nullptr);
}

TEST_F(CudaDeviceTest, SaysWhatIsMissing) {
  EXPECT_TRUE(Fails(backend_->CreateDevice(0, int64_t{1} << 50),
                    absl::StatusCode::kResourceExhausted, {"cannot reserve", "GPU 1 has"}));
  EXPECT_TRUE(IsRefused(backend_->CreateDevice(1, 8), "there is no device 1"));
  EXPECT_TRUE(IsRefused(CreateBackend({.gpus = {99}}), "there is no GPU 99"));
  setenv("PIPESHARD_STANDIN_ARCHITECTURE", "75", /*replace=*/1);
  EXPECT_TRUE(IsRefused(ListGpus(), "is sm_75, and the CUDA back end needs sm_80"));
  EXPECT_TRUE(IsRefused(CreateBackend({.gpus = {2}}), "GPU 2"));
  unsetenv("PIPESHARD_STANDIN_ARCHITECTURE");
}

TEST(NcclBatchTest, SendsManySmallRepeatsInOneCall) {
  std::vector<std::byte> memory(40'000);
  const CommunicatorSpec spec = {.members = {{}, {}}};
  for (const int64_t stride : {8, 24}) {
    const Collective send = {.kind = Collective::Kind::kSend,
                             .input = &memory[8192],
                             .count = 8,
                             .peer = 1,
                             .repeats = {1023, stride}};
    EXPECT_EQ(StagingBytes({send}, spec), stride == 8 ? 0 : 8192);
    ASSERT_OK_AND_ASSIGN(const NcclBatch batch, LowerBatch({send}, spec, memory.data()));
    ASSERT_EQ(batch.calls.size(), 1);
    EXPECT_EQ(batch.calls[0].count, 8192);
    EXPECT_EQ(batch.before.size(), stride == 8 ? 0 : 1);
  }
}

}  // namespace
}  // namespace pipeshard::cuda
