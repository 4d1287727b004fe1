#include "pipeshard/runtime/transport/ucx_worker.h"

#include <chrono>
#include <cstring>
#include <deque>
#include <map>
#include <random>
#include <thread>

#include "absl/strings/strip.h"
#include "pipeshard/base/status.h"
#include "pipeshard/runtime/transport/ucx_context.h"

namespace pipeshard {
namespace {

constexpr unsigned kMessageId = 0;
// An address is this, the host's key, and UCX's own address.
constexpr absl::string_view kAddressPrefix = "ucx:";
constexpr std::chrono::microseconds kDrainPause(50);
constexpr const char* kLost = "the connection to its host is lost";

uint64_t RandomKey() {
  std::random_device source("/dev/urandom");
  return uint64_t{source()} << 32 | source();
}

// UCX takes its segments when a worker is created, and reports their lack only by these two codes.
absl::Status FromStart(const UcxContext& context, ucs_status_t status) {
  if (context.shares_memory && (status == UCS_ERR_NO_MEMORY || status == UCS_ERR_NO_RESOURCE)) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "cannot start UCX (", ucs_status_string(status), "), probably for too little shared ",
        "memory: each process needs over 4 MiB in two System V segments; raise the limits that ",
        "`ipcs -l` shows, or choose the transport tcp"));
  }
  return FromUcx("cannot start UCX", status);
}

class Worker final : public UcxWorker {
 public:
  Worker(UcxContext context, Listener& listener)
      : context_(std::move(context)), listener_(&listener) {}

  ~Worker() override {
    if (worker_ == nullptr) return;
    listener_ = nullptr;
    for (auto& [host, peer] : peers_) Flush(peer);
    Drain();
    for (auto& [host, peer] : peers_) Disconnect(host, absl::CancelledError("it is closed"));
    Drain();
    ucp_worker_destroy(worker_);
  }

  absl::Status Start() {
    const auto check = [this](ucs_status_t status) { return FromStart(context_, status); };
    const ucp_worker_params_t parameters = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                            .thread_mode = UCS_THREAD_MODE_SERIALIZED};
    RETURN_IF_ERROR(check(ucp_worker_create(context_.handle.get(), &parameters, &worker_)));
    const ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                      UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .id = kMessageId,
        .flags = UCP_AM_FLAG_WHOLE_MSG,
        .cb = &OnMessage,
        .arg = this};
    RETURN_IF_ERROR(check(ucp_worker_set_am_recv_handler(worker_, &handler)));
    RETURN_IF_ERROR(check(ucp_worker_get_efd(worker_, &descriptor_)));
    ucp_address_t* own = nullptr;
    size_t size = 0;
    RETURN_IF_ERROR(check(ucp_worker_get_address(worker_, &own, &size)));
    address_ = absl::StrCat(kAddressPrefix,
                            absl::string_view(reinterpret_cast<const char*>(&key_), sizeof(key_)),
                            absl::string_view(reinterpret_cast<const char*>(own), size));
    ucp_worker_release_address(worker_, own);
    return absl::OkStatus();
  }

  std::string address() const override { return address_; }
  size_t packet_bytes() const override { return context_.packet_bytes; }
  int descriptor() const override { return descriptor_; }

  void Dial(int host, const std::string& address) override {
    const auto [entry, is_new] = peers_.try_emplace(host, Peer{this, host});
    if (!is_new) return;
    Peer& peer = entry->second;
    absl::string_view rest = address;
    if (!absl::ConsumePrefix(&rest, kAddressPrefix) || rest.size() <= sizeof(peer.key)) {
      return Disconnect(host, absl::FailedPreconditionError("it has no address of UCX"));
    }
    std::memcpy(&peer.key, rest.data(), sizeof(peer.key));
    const ucp_ep_params_t parameters = {
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                      UCP_EP_PARAM_FIELD_ERR_HANDLER,
        .address = reinterpret_cast<const ucp_address_t*>(rest.data() + sizeof(peer.key)),
        .err_mode = UCP_ERR_HANDLING_MODE_PEER,
        .err_handler = {&OnEndpointError, &peer}};
    const ucs_status_t status = ucp_ep_create(worker_, &parameters, &peer.endpoint);
    if (status != UCS_OK) return Disconnect(host, FromUcx("UCX finds no way to it", status));
    Lend(host, {}, {});
    Flush(peer);
  }

  absl::StatusOr<bool> IsConnected(int host) const override {
    const auto entry = peers_.find(host);
    if (entry == peers_.end()) return false;
    if (!entry->second.error.ok()) return entry->second.error;
    return entry->second.has_answered;
  }

  void Disconnect(int host, const absl::Status& reason) override {
    Peer& peer = peers_.at(host);
    if (!peer.error.ok()) return;
    peer.error = reason;
    lost_.push_back(&peer);
  }

  void Send(int host, const PacketHeader& header, std::vector<std::byte>& payload) override {
    Request& request = NewRequest(peers_.at(host), Purpose::kSend);
    request.payload.clear();
    request.payload.swap(payload);
    Post(request, header, request.payload);
  }

  bool Lend(int host, const PacketHeader& header, absl::Span<const std::byte> payload) override {
    return Post(NewRequest(peers_.at(host), payload.empty() ? Purpose::kSend : Purpose::kLoan),
                header, payload);
  }

  bool Progress() override {
    if (ucp_worker_progress(worker_) == 0 && lost_.empty() && returned_.empty()) return false;
    for (Peer* peer : std::exchange(lost_, {})) Close(*peer);
    while (!returned_.empty()) {
      const auto [channel, was_sent] = returned_.back();
      returned_.pop_back();
      if (listener_ != nullptr) listener_->OnLoanReturned(channel, was_sent);
    }
    if (listener_ != nullptr) listener_->AfterPackets();
    return true;
  }

  bool Arm() override { return ucp_worker_arm(worker_) == UCS_OK; }

 private:
  struct Peer {
    Worker* worker = nullptr;
    int host = 0;
    uint64_t key = 0;
    ucp_ep_h endpoint = nullptr;
    bool has_answered = false;
    absl::Status error;
  };

  enum class Purpose : uint8_t { kSend, kLoan, kFlush, kClose };

  // What must live until UCX has finished an operation.
  struct Request {
    Peer* peer = nullptr;
    Purpose purpose = Purpose::kSend;
    PacketHeader header;
    std::vector<std::byte> payload;
  };

  static ucs_status_t OnMessage(void* self, const void* header_bytes, size_t header_size,
                                void* payload, size_t size, const ucp_am_recv_param_t* about) {
    const Worker& worker = *static_cast<Worker*>(self);
    PacketHeader header;
    if (header_size != sizeof(header) || (about->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) != 0) {
      return UCS_OK;
    }
    std::memcpy(&header, header_bytes, sizeof(header));
    if (header.key == worker.key_ && worker.listener_ != nullptr) {
      worker.listener_->OnPacket(header, {static_cast<const std::byte*>(payload), size});
    }
    return UCS_OK;
  }

  static void OnEndpointError(void* argument, ucp_ep_h /*endpoint*/, ucs_status_t status) {
    const Peer& peer = *static_cast<Peer*>(argument);
    peer.worker->Disconnect(peer.host, FromUcx(kLost, status));
  }

  static void OnCompletion(void* handle, ucs_status_t status, void* argument) {
    Request& request = *static_cast<Request*>(argument);
    Worker& worker = *request.peer->worker;
    if (request.purpose == Purpose::kLoan)
      worker.returned_.emplace_back(request.header.channel, status == UCS_OK);
    worker.Finish(request, status);
    ucp_request_free(handle);
  }

  static ucp_request_param_t Parameters(Request& request, uint32_t flags) {
    return {.op_attr_mask =
                UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FIELD_FLAGS,
            .flags = flags,
            .cb = {.send = &OnCompletion},
            .user_data = &request};
  }

  Request& NewRequest(Peer& peer, Purpose purpose) {
    if (unused_.empty()) unused_.push_back(&requests_.emplace_back());
    Request& request = *unused_.back();
    unused_.pop_back();
    request.peer = &peer;
    request.purpose = purpose;
    return request;
  }

  // Returns whether the operation goes on.
  bool Track(Request& request, ucs_status_ptr_t started) {
    if (UCS_PTR_IS_PTR(started)) return true;
    Finish(request, UCS_PTR_STATUS(started));
    return false;
  }

  void Finish(Request& request, ucs_status_t status) {
    if (status != UCS_OK) Disconnect(request.peer->host, FromUcx(kLost, status));
    if (request.purpose == Purpose::kFlush) request.peer->has_answered = true;
    unused_.push_back(&request);
  }

  // Always eager: a rendezvous would let a peer write to memory after its receive has been dropped.
  bool Post(Request& request, const PacketHeader& header, absl::Span<const std::byte> payload) {
    request.header = header;
    request.header.key = request.peer->key;
    const ucp_request_param_t parameters = Parameters(request, UCP_AM_SEND_FLAG_EAGER);
    return Track(request,
                 ucp_am_send_nbx(request.peer->endpoint, kMessageId, &request.header,
                                 sizeof(header), payload.data(), payload.size(), &parameters));
  }

  void Flush(Peer& peer) {
    if (!peer.error.ok()) return;
    Request& request = NewRequest(peer, Purpose::kFlush);
    const ucp_request_param_t parameters = Parameters(request, 0);
    Track(request, ucp_ep_flush_nbx(peer.endpoint, &parameters));
  }

  // By force, which needs no answer and cancels what is being sent.
  void Close(Peer& peer) {
    if (peer.endpoint != nullptr) {
      Request& request = NewRequest(peer, Purpose::kClose);
      const ucp_request_param_t parameters = Parameters(request, UCP_EP_CLOSE_FLAG_FORCE);
      Track(request, ucp_ep_close_nbx(std::exchange(peer.endpoint, nullptr), &parameters));
    }
    if (listener_ != nullptr) listener_->OnHostLost(peer.host);
  }

  void Drain() {
    const auto deadline = std::chrono::steady_clock::now() + kDrainTime;
    while ((unused_.size() < requests_.size() || !lost_.empty()) &&
           std::chrono::steady_clock::now() < deadline) {
      if (!Progress()) std::this_thread::sleep_for(kDrainPause);
    }
  }

  const UcxContext context_;
  Listener* listener_;  // Null during destruction.
  const uint64_t key_ = RandomKey();
  ucp_worker_h worker_ = nullptr;
  int descriptor_ = -1;
  std::string address_;
  std::map<int, Peer> peers_;
  std::deque<Request> requests_;
  std::vector<Request*> unused_;
  // What UCX's callbacks leave for Progress to report.
  std::vector<Peer*> lost_;
  std::vector<std::pair<ChannelId, bool>> returned_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<UcxWorker>> UcxWorker::Create(const NetworkOptions& options,
                                                             Listener& listener) {
  ASSIGN_OR_RETURN(UcxContext context, UcxContext::Create(options));
  auto worker = std::make_unique<Worker>(std::move(context), listener);
  RETURN_IF_ERROR(worker->Start());
  return worker;
}

}  // namespace pipeshard
