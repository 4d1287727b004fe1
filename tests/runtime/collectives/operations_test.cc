#include <google/protobuf/wrappers.pb.h>

#include <bit>
#include <numeric>
#include <random>

#include "tests/runtime/collectives/world.h"

namespace pipeshard::collectives {
namespace {

using testing::Each;
using testing::ElementsAre;
using Values = std::vector<int32_t>;
using Sizes = std::vector<int64_t>;

// A sum over ranks shows which of them it has, and how often.
Values ValuesOf(int rank, int64_t count, int64_t first = 0) {
  Values values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = static_cast<int32_t>((first + i + 1) << rank);
  return values;
}

Values SumOf(int ranks, int64_t count, int64_t first = 0) {
  Values values = ValuesOf(0, count, first);
  for (int32_t& value : values) value *= (1 << ranks) - 1;
  return values;
}

void Append(Values& whole, const Values& part) {
  whole.insert(whole.end(), part.begin(), part.end());
}

// One call of an operation, with what it must give.
struct Call {
  Values input;
  Values expected;
  std::function<Work(Input, Output)> issue;
  int64_t input_at = 0;  // In place, where each lies in the other.
  int64_t output_at = 0;
  bool can_be_in_place = true;
};

std::vector<Call> CallsWithParts(Communicator& world, const Sizes& sizes, const Sizes& counts,
                                 int root) {
  const int rank = world.rank();
  const int64_t offset = std::reduce(sizes.begin(), sizes.begin() + rank);
  const Values part = ValuesOf(rank, sizes[rank]);
  Values whole;
  for (int each = 0; each < world.size(); ++each) Append(whole, ValuesOf(each, sizes[each]));
  const Values roots = rank == root ? whole : Values();
  return {
      {part, whole, [=, &world](auto in, auto out) { return world.AllGather(in, out, counts); },
       offset},
      {part, roots, [=, &world](auto in, auto out) { return world.Gather(in, out, root, counts); },
       offset},
      {roots, part, [=, &world](auto in, auto out) { return world.Scatter(in, out, root, counts); },
       0, offset},
      {ValuesOf(rank, std::ssize(whole)), SumOf(world.size(), sizes[rank], offset),
       [=, &world](auto in, auto out) {
         return world.ReduceScatter(in, out, ReduceOp::kSum, counts);
       },
       0, offset}};
}

Call AllToAllCall(Communicator& world, int64_t count, bool equal) {
  const auto size_of = [&](int64_t from, int64_t to) {
    return equal ? count : count * ((2 * from + to) % 3);
  };
  Call call = {.can_be_in_place = equal};
  Sizes sent;
  Sizes received;
  for (int peer = 0; peer < world.size(); ++peer) {
    Append(call.input, ValuesOf(world.rank(), size_of(world.rank(), peer), peer));
    Append(call.expected, ValuesOf(peer, size_of(peer, world.rank()), world.rank()));
    if (equal) continue;
    sent.push_back(size_of(world.rank(), peer));
    received.push_back(size_of(peer, world.rank()));
  }
  call.issue = [=, &world](auto in, auto out) { return world.AllToAll(in, out, sent, received); };
  return call;
}

std::vector<Call> AllCalls(Communicator& world, int64_t count, int root) {
  const int rank = world.rank();
  const int size = world.size();
  const Values own = ValuesOf(rank, count);
  std::vector<Call> calls = {
      {own, SumOf(size, count), [&](auto in, auto out) { return world.AllReduce(in, out); }},
      {own, rank == root ? SumOf(size, count) : Values(),
       [=, &world](auto in, auto out) { return world.Reduce(in, out, root); }},
      {rank == root ? own : Values(), ValuesOf(root, count),
       [=, &world](auto in, auto out) { return world.Broadcast(in, out, root); }},
      {.input = own,
       .expected = ValuesOf((rank + size - 1) % size, count),
       .issue =
           [=, &world](auto in, auto out) {
             return world.Coalesce([&] {
               std::ignore = world.Send(in, (rank + 1) % size);
               std::ignore = world.Receive(out, (rank + size - 1) % size);
             });
           },
       .can_be_in_place = false},
      AllToAllCall(world, count, /*equal=*/true),
      AllToAllCall(world, count, /*equal=*/false)};
  Sizes unequal(size);
  for (int each = 0; each < size; ++each) unequal[each] = count * ((each + 1) % 3);
  for (Call& call : CallsWithParts(world, Sizes(size, count), {}, root)) calls.push_back(call);
  for (Call& call : CallsWithParts(world, unequal, unequal, root)) calls.push_back(call);
  return calls;
}

// The memory of a call.
class Trial {
 public:
  Trial(Call call, bool in_place)
      : call_(std::move(call)),
        in_place_(in_place && call_.can_be_in_place),
        memory_(call_.input.size() + call_.expected.size() + call_.input_at + call_.output_at, -1) {
    std::ranges::copy(call_.input, input().begin());
  }

  Work Issue() { return call_.issue(input(), output()); }

  void Check(const std::string& context) {
    EXPECT_TRUE(std::ranges::equal(output(), call_.expected)) << context;
    EXPECT_TRUE(in_place_ || std::ranges::equal(input(), call_.input)) << context;
  }

 private:
  absl::Span<int32_t> input() {
    return {memory_.data() + (in_place_ ? call_.input_at : 0), call_.input.size()};
  }
  absl::Span<int32_t> output() {
    return {memory_.data() + (in_place_ ? call_.output_at : std::ssize(call_.input)),
            call_.expected.size()};
  }

  Call call_;
  bool in_place_;
  Values memory_;
};

void CheckAllOperations(Communicator& world, int64_t count, int root, bool coalesced) {
  std::vector<Trial> trials;
  for (const Call& call : AllCalls(world, count, root)) {
    for (const bool in_place : {false, true}) trials.emplace_back(call, in_place);
  }
  const auto issue = [&] {
    for (Trial& trial : trials) std::ignore = trial.Issue();
  };
  if (coalesced) {
    ASSERT_OK(world.Coalesce(issue).Synchronize());
  } else {
    issue();
    ASSERT_OK(world.Barrier());
  }
  for (size_t i = 0; i < trials.size(); ++i) {
    trials[i].Check(absl::StrCat("trial ", i, ", count ", count, ", rank ", world.rank(), " of ",
                                 world.size(), ", root ", root, coalesced ? ", coalesced" : ""));
  }
}

constexpr CommunicatorOptions kTinyChunks = {.chunk_bytes = 40, .small_bytes = 4};

TEST(InProcessOperations, WorkOnAnyRanksIslandsAndCounts) {
  const std::vector<std::vector<int>> layouts = {{0},
                                                 {0, 0},
                                                 {0, 1},
                                                 {0, 0, 0},
                                                 {0, 1, 2, 3},
                                                 {0, 1, 0, 1, 1},
                                                 {1, 0, 0, 2, 0, 2},
                                                 {0, 0, 0, 0, 0, 0, 0},
                                                 {0, 0, 0, 1, 1, 1, 2, 2, 2, 2}};
  for (const std::vector<int>& hosts : layouts) {
    for (const CommunicatorOptions& sizes : {CommunicatorOptions(), kTinyChunks}) {
      RunWorld({.hosts = hosts, .sizes = sizes}, [](Communicator& world) {
        int root = 0;
        for (const int count : {0, 1, 7, 97}) {
          for (const bool coalesced : {false, true}) {
            CheckAllOperations(world, count, root++ % world.size(), coalesced);
          }
        }
      });
    }
  }
}

class OperationsTest : public testing::TestWithParam<Medium> {};
INSTANTIATE_TEST_SUITE_P(Media, OperationsTest, testing::ValuesIn(AllMedia()),
                         testing::PrintToStringParamName());

TEST_P(OperationsTest, WorkAcrossThreeUnequalIslands) {
  RunWorld({GetParam(), {1, 0, 0, 2, 0, 2}, kTinyChunks}, [](Communicator& world) {
    for (const int count : {0, 1, 31}) {
      CheckAllOperations(world, count, count % world.size(), /*coalesced=*/false);
      CheckAllOperations(world, count, 0, /*coalesced=*/true);
    }
  });
}

TEST_P(OperationsTest, MoveMoreThanTheTransportBuffers) {
  RunWorld({GetParam(), {0, 1}}, [](Communicator& world) {
    constexpr int64_t kCount = 2'500'001;
    Values values = ValuesOf(world.rank(), kCount);
    ASSERT_OK(world.AllReduce(values, values).Synchronize());
    if (world.rank() == 1) std::ranges::fill(values, 0);
    ASSERT_OK((world.rank() == 0 ? world.Send(values, 1) : world.Receive(values, 0)).Synchronize());
    EXPECT_TRUE(values == SumOf(2, kCount));
  });
}

TEST_P(OperationsTest, CarryObjectsOfDifferentLengths) {
  RunWorld({GetParam(), {0, 1, 1}}, [](Communicator& world) {
    const std::string own(world.rank() * size_t{3}, static_cast<char>('a' + world.rank()));
    ASSERT_OK_AND_ASSIGN(const auto all, world.AllGatherBytes(own));
    EXPECT_THAT(all, ElementsAre("", "bbb", "cccccc"));
    std::string text = own;
    ASSERT_OK(world.BroadcastBytes(text, 1));
    EXPECT_EQ(text, "bbb");

    google::protobuf::StringValue message;
    message.set_value(own);
    ASSERT_OK_AND_ASSIGN(const auto messages, world.AllGatherMessages(message));
    for (int rank = 0; rank < 3; ++rank) EXPECT_EQ(messages[rank].value(), all[rank]);
    ASSERT_OK(world.BroadcastMessage(message, 2));
    EXPECT_EQ(message.value(), "cccccc");
  });
}

TEST_P(OperationsTest, GiveTheSameBitsOnEveryRankAndRun) {
  RunWorld({GetParam(), {0, 0, 1, 2, 1}, {.chunk_bytes = 64, .small_bytes = 16}},
           [](Communicator& world) {
             std::mt19937 random(world.rank());
             std::vector<float> input(83);
             for (float& value : input) value = std::normal_distribution<float>()(random);
             input[7] = input[82] = std::bit_cast<float>(0x7fc00001 + world.rank());
             std::vector<std::string> results;
             for (int run = 0; run < 3; ++run) {
               std::string bits(input.size() * sizeof(float), '\0');
               ASSERT_OK(world.AllReduce(input, {DType::kFloat32, bits.data(), 83}).Synchronize());
               ASSERT_OK_AND_ASSIGN(const auto all, world.AllGatherBytes(bits));
               results.insert(results.end(), all.begin(), all.end());
             }
             EXPECT_THAT(results, Each(results[0]));
           });
}

// A whole number from 1 to 255 in each type.
std::string Encode(DType dtype, int number) {
  const auto bytes_of = [](auto value) {
    return std::string(reinterpret_cast<const char*>(&value), sizeof(value));
  };
  const auto bits = std::bit_cast<uint32_t>(static_cast<float>(number));
  if (dtype == DType::kFloat32) return bytes_of(bits);
  if (dtype == DType::kFloat64) return bytes_of(static_cast<double>(number));
  if (dtype == DType::kBFloat16) return bytes_of(static_cast<uint16_t>(bits >> 16));
  if (dtype == DType::kFloat16) return bytes_of(static_cast<uint16_t>((bits >> 13) - (112 << 10)));
  return bytes_of(int64_t{number}).substr(0, SizeOf(dtype));
}

void CheckReductions(Communicator& world, DType dtype, ReduceOp op, int result) {
  const auto filled = [&](int number, int count) {
    std::string bytes;
    for (int i = 0; i < count; ++i) bytes += Encode(dtype, number);
    return bytes;
  };
  SCOPED_TRACE(absl::StrCat(NameOf(dtype), ", op ", static_cast<int>(op)));
  const std::string bytes = filled(2 * (world.rank() + 1), 33);
  const Input input = {dtype, bytes.data(), 33};
  std::string all = filled(1, 33);
  std::string roots = all;
  std::string part = filled(1, 11);
  std::ignore = world.AllReduce(input, {dtype, all.data(), 33}, op);
  std::ignore = world.Reduce(input, {dtype, roots.data(), 33}, 1, op);
  ASSERT_OK(world.ReduceScatter(input, {dtype, part.data(), 11}, op).Synchronize());
  EXPECT_EQ(all, filled(result, 33));
  EXPECT_EQ(roots, filled(world.rank() == 1 ? result : 1, 33));
  EXPECT_EQ(part, filled(result, 11));
}

TEST(InProcessOperations, ReduceEachTypeWithEachOp) {
  using enum DType;
  for (const std::vector<int>& hosts : {std::vector{0, 0, 0}, std::vector{0, 1, 0}}) {
    for (const CommunicatorOptions& sizes : {CommunicatorOptions(), kTinyChunks}) {
      RunWorld({.hosts = hosts, .sizes = sizes}, [](Communicator& world) {
        for (const DType dtype :
             {kFloat32, kFloat64, kBFloat16, kFloat16, kInt32, kInt64, kUInt8}) {
          CheckReductions(world, dtype, ReduceOp::kSum, 12);
          CheckReductions(world, dtype, ReduceOp::kProduct, 48);
          CheckReductions(world, dtype, ReduceOp::kMin, 2);
          CheckReductions(world, dtype, ReduceOp::kMax, 6);
          CheckReductions(world, dtype, ReduceOp::kAverage, 4);
        }
      });
    }
  }
}

}  // namespace
}  // namespace pipeshard::collectives
