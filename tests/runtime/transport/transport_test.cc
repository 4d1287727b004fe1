// What every transport must do, and then what is particular to each.
#include <future>
#include <numeric>
#include <thread>

#include "tests/runtime/transport/hosts.h"

namespace pipeshard {
namespace {

using absl::StatusCode;

class TransportTest : public testing::TestWithParam<std::tuple<Kind, bool>> {
 protected:
  static bool IsStrict() { return std::get<bool>(GetParam()); }

  Hosts hosts_{std::get<Kind>(GetParam()), IsStrict()};
};

template <typename T>
absl::Span<std::byte> BytesOf(std::vector<T>& values) {
  return {reinterpret_cast<std::byte*>(values.data()), values.size() * sizeof(T)};
}

TEST_P(TransportTest, DeliversInOrderHoweverEachEndDividesItsBatches) {
  const std::vector<size_t> sizes = {1, 0, 4999, 5000, 5001, 0, 0, 7, 400'000, 3 << 20, 2, 0};
  const auto channel = hosts_.Open();
  for (int seed = 0; seed < 6; ++seed) {
    const Messages sent(sizes, seed);
    const Messages received(sizes, seed + 100);
    const auto move_all = [](Endpoint& endpoint, Batch batch, size_t at_a_time) {
      for (size_t i = 0; i < batch.size(); i += at_a_time) {
        RETURN_IF_ERROR(endpoint.Move(batch.subspan(i, at_a_time)));
      }
      return absl::OkStatus();
    };
    auto sending = std::async(move_all, std::ref(channel->sender), Batch(sent.batch), 1 + seed * 3);
    EXPECT_OK(move_all(channel->receiver, received.batch, 6 - seed));
    EXPECT_OK(sending.get());
    EXPECT_TRUE(received.texts == sent.texts);
  }
}

TEST_P(TransportTest, AFinishedSendHasLetGoOfItsMemory) {
  const auto channel = hosts_.Open();
  constexpr int kMessages = 2000;
  auto sending = std::async([&] {
    for (int value = 0; value < kMessages; ++value) {
      EXPECT_OK(channel->sender.Move({{reinterpret_cast<std::byte*>(&value), sizeof(value)}}));
    }
  });
  for (int expected = 0, value = -1; expected < kMessages; ++expected) {
    EXPECT_OK(channel->receiver.Move({{reinterpret_cast<std::byte*>(&value), sizeof(value)}}));
    EXPECT_EQ(value, expected);
  }
}

TEST_P(TransportTest, AMessageArrivesWhileItsSenderComputes) {
  const Messages sent({400'000, 8, 2 << 20}, 1);
  const Messages received({400'000, 8, 2 << 20}, 2);
  const auto channel = hosts_.Open();
  channel->sender.end->Start(sent.batch);
  EXPECT_OK(channel->receiver.Move(received.batch));
  EXPECT_TRUE(received.texts == sent.texts);
  EXPECT_OK(channel->sender.Finish());
}

TEST_P(TransportTest, AFullChannelStopsItsSenderAndNoOther) {
  const Messages large({kMoreThanAWindow}, 1);
  const Messages large_target({kMoreThanAWindow}, 2);
  const Messages small({100'000}, 3);
  const Messages small_target({100'000}, 4);
  const auto full = hosts_.OpenUnconnected({0, DeviceId(0), DeviceId(1)});
  const auto also_full = hosts_.OpenUnconnected({0, DeviceId(2), DeviceId(1)});
  const auto other = hosts_.Open({1, DeviceId(0), DeviceId(1)});
  full->sender.end->Start(large.batch);
  also_full->sender.end->Start(large.batch);
  for (int i = 0; i < 10; ++i) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    other->sender.end->Start(small.batch);
    EXPECT_OK(other->receiver.Move(small_target.batch));
    EXPECT_OK(other->sender.Finish());
  }
  EXPECT_TRUE(small_target.texts == small.texts);
  EXPECT_FALSE(full->sender.end->Poll().value());
  EXPECT_OK(full->receiver.Move(large_target.batch));
  EXPECT_TRUE(large_target.texts == large.texts);
}

TEST_P(TransportTest, UnequalSizesAreAnErrorAndWriteNothing) {
  const Messages sent({16}, 1);
  const Messages received({12}, 2);
  const auto channel = hosts_.Open();
  channel->sender.end->Start(sent.batch);
  EXPECT_TRUE(Fails(channel->receiver.Move(received.batch), StatusCode::kFailedPrecondition,
                    {"a message of 16 bytes met a receive of 12 bytes"}));
  EXPECT_EQ(received.texts, Messages({12}, 2).texts);
}

TEST_P(TransportTest, ALostSenderFailsItsReceiver) {
  const Messages target({8}, 1);
  const auto channel = hosts_.Open();
  channel->receiver.end->Start(target.batch);
  auto waiting = std::async([&] { return channel->receiver.Finish(); });
  channel->sender.end.reset();
  EXPECT_TRUE(Fails(waiting.get(), StatusCode::kUnavailable, {}));
}

TEST_P(TransportTest, ALostReceiverFailsItsSender) {
  const Messages sent({kMoreThanAWindow}, 1);
  const auto channel = hosts_.Open();
  channel->sender.end->Start(sent.batch);
  auto waiting = std::async([&] { return channel->sender.Finish(); });
  channel->receiver.end.reset();
  EXPECT_TRUE(Fails(waiting.get(), StatusCode::kUnavailable, {}));
}

TEST_P(TransportTest, ADestroyedEndIsLeftAlone) {
  const Messages sent({64}, 1);
  const Messages target({64}, 2);
  const auto channel = hosts_.Open();
  channel->receiver.end->Start(target.batch);
  channel->receiver.end.reset();
  const uint64_t rings = channel->receiver.doorbell.rings();
  while (channel->sender.Move(sent.batch).ok()) {
  }
  EXPECT_EQ(target.texts, Messages({64}, 2).texts);
  EXPECT_EQ(channel->receiver.doorbell.rings(), rings);
}

TEST_P(TransportTest, AReceiveAccumulates) {
  const auto channel = hosts_.Open();
  for (const int count : {1, 1001, 700'001}) {
    std::vector<int64_t> sent(count);
    std::iota(sent.begin(), sent.end(), int64_t{1} << 40);
    std::vector<uint8_t> odd = {1, 2, 3};
    std::vector<uint8_t> odd_copy(3);
    std::vector<int64_t> in_place(count, 5);
    std::vector<int64_t> own(count, -2);
    std::vector<int64_t> apart(count, 9);
    const std::vector sends = {BytesOf(odd), BytesOf(sent), BytesOf(sent)};
    const std::vector receives = {BytesOf(odd_copy), BytesOf(in_place), BytesOf(apart)};
    const std::vector<ReceiveAccumulation> accumulations = {
        {},
        {BytesOf(in_place).data(), DType::kInt64, ReduceOp::kSum},
        {BytesOf(own).data(), DType::kInt64, ReduceOp::kProduct, false}};
    auto sending = std::async([&] { return channel->sender.Move(sends); });
    channel->receiver.end->Start(receives, accumulations);
    EXPECT_OK(channel->receiver.Finish());
    EXPECT_OK(sending.get());
    EXPECT_EQ(odd_copy, odd);
    int wrong = 0;
    for (int i = 0; i < count; ++i) wrong += in_place[i] != sent[i] + 5 || apart[i] != -2 * sent[i];
    EXPECT_EQ(wrong, 0);
  }
}

TEST_P(TransportTest, AMessageArrivesWhileItsReceiverComputes) {
  const Messages sent({20 << 20}, 1);
  const Messages received({20 << 20}, 2);
  const auto channel = hosts_.Open();
  channel->receiver.end->Start(received.batch);
  EXPECT_OK(channel->sender.Move(sent.batch));
  EXPECT_OK(channel->receiver.Finish());
  EXPECT_TRUE(received.texts == sent.texts);
}

TEST_P(TransportTest, ManyThreadsSendBothWaysAtOnce) {
  constexpr int kChannels = 4;
  std::vector<std::unique_ptr<Channel>> channels;
  channels.reserve(kChannels);
  for (int i = 0; i < kChannels; ++i)
    channels.push_back(hosts_.Open({i, DeviceId(0), DeviceId(1)}, i % 2));
  const auto run = [](Endpoint& endpoint, int seed, bool receives) {
    std::mt19937 random(seed);
    for (int round = 0; round < 150; ++round) {
      const std::vector<size_t> sizes = {random() % (size_t{1} << random() % 21), random() % 9};
      const Messages own(sizes, receives ? -1 : seed + round);
      ASSERT_OK(endpoint.Move(own.batch));
      ASSERT_TRUE(own.texts == Messages(sizes, seed + round).texts);
    }
  };
  std::vector<std::jthread> threads;
  for (int i = 0; i < kChannels; ++i) {
    threads.emplace_back(run, std::ref(channels[i]->sender), 1000 * i, false);
    threads.emplace_back(run, std::ref(channels[i]->receiver), 1000 * i, true);
  }
}

TEST_P(TransportTest, OnlyAStrictSendOfOneByteWaitsForItsReceive) {
  const Messages sent({1}, 1);
  const Messages received({1}, 2);
  const auto channel = hosts_.Open();
  auto sending = std::async([&] { return channel->sender.Move(sent.batch); });
  EXPECT_EQ(sending.wait_for(std::chrono::milliseconds(IsStrict() ? 30 : 30'000)),
            IsStrict() ? std::future_status::timeout : std::future_status::ready);
  EXPECT_OK(channel->receiver.Move(received.batch));
  EXPECT_OK(sending.get());
}

TEST_P(TransportTest, AFinishedSendOutlivesItsEnd) {
  const Messages sent({8, 300'000}, 1);
  const Messages received({8, 300'000}, 2);
  const auto channel = hosts_.Open();
  auto sending = std::async([&] {
    EXPECT_OK(channel->sender.Move(Batch(sent.batch).first(1)));
    EXPECT_OK(channel->sender.Move(Batch(sent.batch).last(1)));
    channel->sender.end.reset();
  });
  sending.wait_for(std::chrono::milliseconds(30));
  EXPECT_OK(channel->receiver.Move(received.batch));
  EXPECT_TRUE(received.texts == sent.texts);
}

TEST_P(TransportTest, BothEndsMayStartBeforeTheyAreConnected) {
  const Messages sent({8}, 1);
  const Messages received({8}, 2);
  const auto channel = hosts_.OpenUnconnected({0, DeviceId(0), DeviceId(1)});
  channel->sender.end->Start(sent.batch);
  channel->receiver.end->Start(received.batch);
  ASSERT_OK(hosts_.Connect());
  EXPECT_OK(channel->receiver.Finish());
  EXPECT_OK(channel->sender.Finish());
  EXPECT_EQ(received.texts, sent.texts);
}

INSTANTIATE_TEST_SUITE_P(All, TransportTest,
                         testing::Combine(testing::Values(kLocal, kGrpc, kGrpcInSmallChunks, kUcx,
                                                          kUcxOnTcp),
                                          testing::Bool()),
                         [](const auto& test) {
                           return absl::StrCat(std::get<Kind>(test.param).name,
                                               std::get<bool>(test.param) ? "Strict" : "");
                         });

TEST(GrpcTransportTest, ABatchOfSmallMessagesIsOneChunk) {
  const Messages sent(std::vector<size_t>(500, 24), 1);
  Hosts hosts(kGrpc);
  const auto channel = hosts.Open();
  EXPECT_OK(channel->sender.Move(sent.batch));
  EXPECT_EQ(hosts.networks[0]->progress(), 1);
}

TEST(GrpcTransportTest, AStreamNeedsTheToken) {
  for (const char* token : {"", "secreT", "secret2"}) {
    Hosts hosts(kGrpc, false, token);
    const auto channel = hosts.OpenUnconnected({0, DeviceId(0), DeviceId(1)});
    EXPECT_TRUE(Fails(hosts.Connect(), StatusCode::kUnauthenticated, {"host 1 at 127.0.0.1:"}));
  }
}

TEST(GrpcTransportTest, AStreamThatNobodyExpectsIsRefused) {
  Hosts hosts(kGrpc);
  const auto channel = hosts.OpenUnconnected({0, DeviceId(3), DeviceId(5)});
  channel->receiver.end.reset();
  EXPECT_TRUE(Fails(hosts.Connect(), StatusCode::kFailedPrecondition,
                    {"expects nothing from device 3 for device 5"}));
}

}  // namespace
}  // namespace pipeshard
