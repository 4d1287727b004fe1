#include "pipeshard/runtime/transport/grpc_transport.h"

#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/support/proto_buffer_reader.h>

#include <condition_variable>
#include <map>
#include <optional>

#include "pipeshard/base/failure/stall_detector.h"
#include "pipeshard/base/status.h"
#include "pipeshard/proto/worker.pb.h"
#include "pipeshard/runtime/transport/address.h"
#include "pipeshard/runtime/transport/chunk_codec.h"
#include "pipeshard/runtime/transport/grpc_support.h"

namespace pipeshard {

// The state of one end. Its device and the network thread share it, and it lives until gRPC has
// returned all of its operations.
class GrpcTransport::Pipe : public std::enable_shared_from_this<Pipe> {
 public:
  Pipe(GrpcTransport& transport, ChannelId id, Doorbell& doorbell)
      : transport_(transport), id_(id), doorbell_(doorbell) {}
  virtual ~Pipe() = default;

  void Start(const BatchCursor& batch) {
    const std::lock_guard lock(mutex_);
    batch_ = batch;
    busy_ = !Advance();
  }

  // Takes no lock: the network thread leaves the batch alone once it is not busy, and a device
  // should not wait for that thread's copying.
  absl::StatusOr<bool> Poll() const {
    if (busy_) return false;
    if (batch_.empty()) return true;
    return error_;
  }

  void Close() {
    const std::lock_guard lock(mutex_);
    busy_ = false;
    Cancel();
    error_.Update(absl::CancelledError("the channel is closed"));
  }

 protected:
  // Both run under the mutex, and Pump only while there is no error.
  virtual absl::Status Pump() = 0;
  virtual void Cancel() = 0;

  // A tag that runs `update` under the mutex, and then moves the batch on.
  void* Next(std::function<absl::Status(bool ok)> update) {
    return Then([this, self = shared_from_this(), update = std::move(update)](bool ok) {
      const std::lock_guard lock(mutex_);
      error_.Update(update(ok));
      if (Advance() && busy_.exchange(false)) doorbell_.Ring();
    });
  }

  void CountChunk() { transport_.chunks_.fetch_add(1, std::memory_order_relaxed); }

  GrpcTransport& transport_;  // Like the doorbell, it may be gone after Close.
  const ChannelId id_;
  std::mutex mutex_;
  BatchCursor batch_;
  absl::Status error_;

 private:
  // Returns whether the batch has finished or failed.
  bool Advance() {
    if (error_.ok()) error_.Update(Pump());
    return batch_.empty() || !error_.ok();
  }

  Doorbell& doorbell_;
  std::atomic<bool> busy_ = false;
};

class GrpcTransport::Inbox final : public Pipe {
 public:
  using Pipe::Pipe;

  void Attach(std::shared_ptr<IncomingStream> stream) {
    const std::lock_guard lock(mutex_);
    if (!error_.ok()) return stream->context.TryCancel();
    stream_ = std::move(stream);
    Read();
  }

 private:
  void Read() {
    stream_->reader.Read(&stream_->chunk, Next([this](bool ok) {
      if (ok) return reader_.emplace(bytes_.emplace(&stream_->chunk)).ReadHeader();
      stream_->context.TryCancel();  // Tells a sender that has closed that all has arrived.
      return absl::UnavailableError("the connection from its host is lost");
    }));
  }

  absl::Status Pump() override {
    if (!reader_ || batch_.empty()) return absl::OkStatus();
    RETURN_IF_ERROR(reader_->CopyTo(batch_));
    if (!reader_->empty()) return absl::OkStatus();
    CountChunk();
    reader_.reset();
    bytes_.reset();
    stream_->chunk.Clear();
    Read();
    return absl::OkStatus();
  }

  void Cancel() override {
    transport_.server_.Forget(id_);
    if (stream_ != nullptr) stream_->context.TryCancel();
  }

  std::shared_ptr<IncomingStream> stream_;
  // These two are set while a chunk is held.
  std::optional<grpc::ProtoBufferReader> bytes_;
  std::optional<ChunkReader> reader_;
};

class GrpcTransport::Outbox final : public Pipe {
 public:
  Outbox(GrpcTransport& transport, ChannelId id, int host, Doorbell& doorbell)
      : Pipe(transport, id, doorbell), host_(host) {}

  int host() const { return host_; }

  void Dial(const std::shared_ptr<grpc::Channel>& channel) {
    const std::lock_guard lock(mutex_);
    if (!error_.ok()) return;
    GrpcServer& server = transport_.server_;
    StampCall(context_, transport_.caller_);
    context_.set_initial_metadata_corked(true);
    writer_ = grpc::GenericStub(channel).PrepareCall(&context_, kDeliver.path(), &server.queue());
    writer_->StartCall(nullptr);  // Corked, so it completes with the first write.
    proto::Chunk first;
    first.set_communicator(id_.communicator);
    first.set_source_device(id_.source_device.value());
    first.set_target_device(id_.target_device.value());
    Write(grpc::Slice(first.SerializeAsString()));
    writer_->ReadInitialMetadata(Next([this](bool) { return OnAnswer(); }));
  }

  // Whether the receiver has accepted the stream, after a wait of at most `time`.
  absl::StatusOr<bool> WaitUntilAccepted(std::chrono::milliseconds time) {
    std::unique_lock lock(mutex_);
    answered_.wait_for(lock, time, [&] { return accepted_ || !error_.ok(); });
    RETURN_IF_ERROR(error_);
    return accepted_;
  }

  // After Close: lets the receiver take what was sent until `deadline`.
  void Drain(std::chrono::steady_clock::time_point deadline) {
    std::unique_lock lock(mutex_);
    answered_.wait_until(lock, deadline, [&] { return !is_draining_ || has_ended_; });
    context_.TryCancel();
  }

 private:
  absl::Status OnAnswer() {
    accepted_ = context_.GetServerInitialMetadata().count(kAcceptedKey) > 0;
    answered_.notify_all();
    // The receiver never ends a stream that is in order, so this reports a lost peer at once.
    writer_->Finish(&outcome_, Next([this](bool) {
      has_ended_ = true;
      answered_.notify_all();
      if (!accepted_ && !outcome_.ok()) return FromGrpc(outcome_);
      return absl::UnavailableError(
          absl::StrCat("the connection to its host is lost: ", outcome_.error_message()));
    }));
    return absl::OkStatus();
  }

  void Write(const grpc::Slice& chunk) {
    writing_ = true;
    // After a failed write nothing more is written, and Finish gives the reason.
    writer_->Write(grpc::ByteBuffer(&chunk, 1), Next([this](bool ok) {
                     writing_ = !ok;
                     EndIfDrained();
                     return absl::OkStatus();
                   }));
  }

  absl::Status Pump() override {
    if (batch_.empty() || !accepted_ || writing_) return absl::OkStatus();
    const ChunkWriter chunk(batch_, transport_.chunk_bytes_);
    grpc_slice slice = grpc_slice_malloc(chunk.size());
    chunk.CopyTo(GRPC_SLICE_START_PTR(slice));
    Write(grpc::Slice(slice, grpc::Slice::STEAL_REF));
    CountChunk();
    return absl::OkStatus();
  }

  // Cancelling would discard what the receiver has not read yet.
  void Cancel() override {
    is_draining_ = accepted_ && batch_.empty() && error_.ok();
    if (!is_draining_) context_.TryCancel();
    EndIfDrained();
  }

  void EndIfDrained() {
    if (!is_draining_ || writing_ || has_ended_) return;
    writer_->WritesDone(Next([](bool) { return absl::OkStatus(); }));
  }

  const int host_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> writer_;
  grpc::Status outcome_;
  std::condition_variable answered_;
  bool accepted_ = false;
  bool writing_ = false;
  bool is_draining_ = false;
  bool has_ended_ = false;
};

class GrpcTransport::End final : public ChannelEnd {
 public:
  explicit End(std::shared_ptr<Pipe> pipe) : pipe_(std::move(pipe)) {}
  ~End() override { pipe_->Close(); }

  void Start(Batch batch, Accumulations accumulations) override {
    pipe_->Start({batch, accumulations});
  }
  absl::StatusOr<bool> Poll() override { return pipe_->Poll(); }

 private:
  std::shared_ptr<Pipe> pipe_;
};

absl::StatusOr<std::unique_ptr<Network>> GrpcTransport::Create(const NetworkOptions& options,
                                                               size_t chunk_bytes) {
  std::unique_ptr<GrpcServer> own_server;
  std::string address = options.address;
  if (options.server == nullptr) {
    ASSIGN_OR_RETURN(own_server, GrpcServer::Start(address, options.caller.secrets, nullptr));
    address = absl::StrCat(HostOf(address), ":", own_server->port());
  }
  std::unique_ptr<GrpcTransport> transport(new GrpcTransport(
      own_server == nullptr ? *options.server : *own_server, options.caller, chunk_bytes));
  transport->own_server_ = std::move(own_server);
  transport->address_ = std::move(address);
  return transport;
}

GrpcTransport::~GrpcTransport() {
  const auto deadline = std::chrono::steady_clock::now() + kDrainTime;
  for (const std::weak_ptr<Outbox>& dialed : dialed_) {
    if (const std::shared_ptr<Outbox> outbox = dialed.lock()) outbox->Drain(deadline);
  }
}

std::unique_ptr<ChannelEnd> GrpcTransport::OpenSender(ChannelId id, int target_host,
                                                      Doorbell& doorbell) {
  const std::lock_guard lock(mutex_);
  unconnected_.push_back(std::make_shared<Outbox>(*this, id, target_host, doorbell));
  return std::make_unique<End>(unconnected_.back());
}

std::unique_ptr<ChannelEnd> GrpcTransport::OpenReceiver(ChannelId id, int /*source_host*/,
                                                        Doorbell& doorbell) {
  const auto inbox = std::make_shared<Inbox>(*this, id, doorbell);
  server_.Expect(id, caller_.attempt, [inbox](auto stream) { inbox->Attach(std::move(stream)); });
  return std::make_unique<End>(inbox);
}

absl::Status GrpcTransport::Connect(absl::Span<const std::string> addresses, double timeout_seconds,
                                    absl::FunctionRef<bool()> is_cancelled) {
  std::unique_lock lock(mutex_);
  const std::vector<std::shared_ptr<Outbox>> outboxes = std::exchange(unconnected_, {});
  dialed_.insert(dialed_.end(), outboxes.begin(), outboxes.end());
  lock.unlock();
  std::map<int, std::shared_ptr<grpc::Channel>> channels;
  for (const std::shared_ptr<Outbox>& outbox : outboxes) {
    std::shared_ptr<grpc::Channel>& channel = channels[outbox->host()];
    if (channel == nullptr) {
      channel = OpenChannel(addresses.at(outbox->host()), caller_.secrets, ChannelUse::kPeer);
    }
    outbox->Dial(channel);
  }
  for (const std::shared_ptr<Outbox>& outbox : outboxes) {
    const int host = outbox->host();
    RETURN_IF_ERROR(At(absl::StrCat("cannot connect to host ", host, " at ", addresses[host]),
                       AwaitAnswer(timeout_seconds, is_cancelled,
                                   [&] { return outbox->WaitUntilAccepted(kWatchInterval); })));
  }
  return absl::OkStatus();
}

}  // namespace pipeshard
