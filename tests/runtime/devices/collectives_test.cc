#include <algorithm>
#include <bit>
#include <cstring>
#include <functional>
#include <numeric>

#include "tests/runtime/devices/rank.h"

namespace pipeshard::devices {
namespace {

// Not aligned to more than an element.
constexpr int64_t kInput = 4;
constexpr int64_t kOutput = kArenaBytes / 2 + 12;
constexpr int64_t kWidth = sizeof(float);

// The ranks' parts of a whole.
struct Parts {
  int64_t count = 0;
  std::vector<int64_t> counts;

  int64_t bytes(int rank) const { return kWidth * (counts.empty() ? count : counts[rank]); }
  int64_t offset(int rank) const { return rank == 0 ? 0 : offset(rank - 1) + bytes(rank - 1); }
};

class RankCollectiveTest : public RankTest {
 protected:
  Collective Of(Kind kind, int64_t input, int64_t output, const Parts& parts, int peer = 0) const {
    return {.kind = kind,
            .dtype = DType::kFloat32,
            .input = At(input),
            .output = At(output),
            .count = parts.count,
            .counts = parts.counts,
            .peer = peer};
  }

  // Calls `check` out of place and in place, for parts that are empty, equal, long and unequal.
  void ForEachParts(const std::function<void(const Parts&, bool)>& check) {
    Parts unequal;
    for (int rank = 0; rank < size_; ++rank)
      unequal.counts.push_back(rank == 1 ? 0 : 900 * rank + 3);
    for (const Parts& parts : {Parts{0}, Parts{5}, Parts{70'001}, unequal}) {
      for (const bool in_place : {false, true}) {
        SCOPED_TRACE(absl::StrCat("count ", parts.count, ", ", parts.counts.size(), " counts",
                                  in_place ? ", in place" : ""));
        if (!HasFailure()) check(parts, in_place);
      }
    }
  }

  // The same for the kinds without parts.
  void ForEachCount(const std::function<void(const Parts&, int64_t output)>& check) {
    ForEachParts([&](const Parts& parts, bool in_place) {
      if (parts.counts.empty()) check(parts, in_place ? kInput : kOutput);
    });
  }

  int root() const { return size_ - 1; }
};

TEST_F(RankCollectiveTest, Broadcasts) {
  ForEachCount([&](const Parts& parts, int64_t output) {
    ExpectCopy(output, root(), kInput, parts.bytes(0));
    Collective broadcast = Of(Kind::kBroadcast, kInput, output, parts, root());
    if (rank_ != root()) broadcast.input = nullptr;
    Check({broadcast});
  });
}

TEST_F(RankCollectiveTest, Reduces) {
  ForEachCount([&](const Parts& parts, int64_t output) {
    if (rank_ == root()) ExpectSum(output, kInput, parts.bytes(0));
    Check({Of(Kind::kReduce, kInput, output, parts, root())});
    ExpectSum(output, kInput, parts.bytes(0));
    Check({Of(Kind::kAllReduce, kInput, output, parts)});
  });
}

TEST_F(RankCollectiveTest, Gathers) {
  ForEachParts([&](const Parts& parts, bool in_place) {
    const auto input = [&](int rank) { return in_place ? kOutput + parts.offset(rank) : kInput; };
    for (const Kind kind : {Kind::kAllGather, Kind::kGather}) {
      for (int rank = 0; rank < size_ && (kind == Kind::kAllGather || rank_ == root()); ++rank) {
        ExpectCopy(kOutput + parts.offset(rank), rank, input(rank), parts.bytes(rank));
      }
      Check({Of(kind, input(rank_), kOutput, parts, kind == Kind::kGather ? root() : 0)});
    }
  });
}

TEST_F(RankCollectiveTest, Scatters) {
  ForEachParts([&](const Parts& parts, bool in_place) {
    const int64_t own = kInput + parts.offset(rank_);
    const int64_t output = in_place ? own : kOutput;
    ExpectSum(output, own, parts.bytes(rank_));
    Check({Of(Kind::kReduceScatter, kInput, output, parts)});
    ExpectCopy(output, root(), own, parts.bytes(rank_));
    Check({Of(Kind::kScatter, kInput, output, parts, root())});
  });
}

TEST_F(RankCollectiveTest, ExchangesAllToAll) {
  ForEachCount([&](const Parts& parts, int64_t output) {
    for (int rank = 0; rank < size_; ++rank) {
      ExpectCopy(output + parts.offset(rank), rank, kInput + parts.offset(rank_), parts.bytes(0));
    }
    Check({Of(Kind::kAllToAll, kInput, output, parts)});
  });

  const auto sent_by = [&](int source) {
    Parts parts;
    for (int target = 0; target < size_; ++target) {
      parts.counts.push_back((source * 2 + target + 1) % 4 * 111);
    }
    return parts;
  };
  Parts received;
  for (int rank = 0; rank < size_; ++rank) {
    received.counts.push_back(sent_by(rank).counts[rank_]);
    ExpectCopy(kOutput + received.offset(rank), rank, kInput + sent_by(rank).offset(rank_),
               received.bytes(rank));
  }
  Collective unequal = Of(Kind::kAllToAll, kInput, kOutput, sent_by(rank_));
  unequal.output_counts = received.counts;
  Check({unequal});
}

TEST_F(RankCollectiveTest, SendsRepeatsWithStridesOfTheirOwn) {
  struct Case {
    int64_t bytes, repeats, source_stride, target_stride;
  };
  for (const Case& given :
       {Case{0, 2, 8, 8}, Case{7, 0, 0, 0}, Case{6, 2000, 10, 22}, Case{6, 30, 6, 14},
        Case{6, 30, 14, 6}, Case{6, 3, 0, 8}, Case{300'001, 2, 400'000, 300'007}}) {
    SCOPED_TRACE(absl::StrCat(given.bytes, " bytes, stride ", given.source_stride));
    std::vector<Collective> batch;
    // With one rank, both go to itself.
    for (const bool to_itself : {false, true}) {
      const int64_t target = kOutput + (to_itself ? kArenaBytes / 4 : 0);
      const int source = to_itself ? rank_ : previous_;
      batch.push_back({.kind = Kind::kSend,
                       .input = At(kInput + 1),
                       .count = given.bytes,
                       .peer = to_itself ? rank_ : next_,
                       .repeats = {given.repeats, given.source_stride}});
      batch.push_back({.kind = Kind::kReceive,
                       .output = At(target),
                       .count = given.bytes,
                       .peer = source,
                       .repeats = {given.repeats, given.target_stride}});
      for (int64_t i = 0; i <= given.repeats; ++i) {
        ExpectCopy(target + i * given.target_stride, source, kInput + 1 + i * given.source_stride,
                   given.bytes);
      }
    }
    Check(batch);
  }
}

TEST_F(RankCollectiveTest, RunsABatchOfManyKinds) {
  const Parts parts = {100};
  Collective gather = Of(Kind::kAllGather, 3000, kOutput + 3000, {7});
  gather.dtype = DType::kInt16;
  ExpectCopy(kOutput, previous_, 0, 400);
  ExpectCopy(kOutput + 1000, previous_, 1000, 12);
  ExpectSum(2000, 2000, 400);
  for (int rank = 0; rank < size_; ++rank) {
    ExpectCopy(kOutput + 3000 + rank * 14, rank, 3000, 14);
    ExpectCopy(8000 + rank * 400, rank, 8000 + rank_ * 400, 400);
  }
  std::vector<Collective> batch = {Of(Kind::kSend, 0, 0, parts, next_),
                                   Of(Kind::kAllReduce, 2000, 2000, parts),
                                   {.kind = Kind::kBarrier},
                                   Of(Kind::kAllToAll, 8000, 8000, parts),
                                   Of(Kind::kReceive, 0, kOutput, parts, previous_),
                                   gather,
                                   Of(Kind::kReceive, 0, kOutput + 1000, {3}, previous_),
                                   Of(Kind::kSend, 1000, 0, {3}, next_)};
  Check(batch);
  Check({});
}

TEST_F(RankCollectiveTest, MatchesMessagesThatAreBatchedDifferently) {
  if (size_ == 1) GTEST_SKIP() << "it needs a peer";
  const Collective first =
      Of(rank_ == 0 ? Kind::kSend : Kind::kReceive, 0, kOutput, {9}, 1 - rank_);
  const Collective second = Of(first.kind, 400, kOutput + 400, {5000}, first.peer);
  std::vector<Operation*> operations;
  if (rank_ == 0) operations = {&Prepare(*all_, {first, second})};
  if (rank_ == 1) {
    operations = {&Prepare(*all_, {first}), &Prepare(*all_, {second})};
    ExpectCopy(kOutput, 0, 0, 36);
    ExpectCopy(kOutput + 400, 0, 400, 20000);
  }
  Connect();
  Write(ImageOf(rank_));
  for (Operation* operation : operations) stream_->Enqueue(*operation, name_);
  ASSERT_OK(device_->Synchronize());
  CheckMemory();
}

template <typename T>
std::string BytesOf(T value) {
  return std::string(reinterpret_cast<const char*>(&value), sizeof(value));
}

// For a positive number with few digits.
std::string Encode(DType dtype, float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if (dtype == DType::kFloat32) return BytesOf(value);
  if (dtype == DType::kFloat64) return BytesOf<double>(value);
  if (dtype == DType::kBFloat16) return BytesOf<uint16_t>(bits >> 16);
  if (dtype == DType::kFloat16) return BytesOf<uint16_t>((bits >> 13) - ((127 - 15) << 10));
  return BytesOf(static_cast<int64_t>(value)).substr(0, SizeOf(dtype));
}

float Reduce(ReduceOp op, const std::vector<int>& values) {
  if (op == ReduceOp::kMin) return static_cast<float>(std::ranges::min(values));
  if (op == ReduceOp::kMax) return static_cast<float>(std::ranges::max(values));
  if (op == ReduceOp::kProduct) {
    return static_cast<float>(std::reduce(values.begin(), values.end(), 1, std::multiplies()));
  }
  const auto sum = static_cast<float>(std::reduce(values.begin(), values.end()));
  return op == ReduceOp::kSum ? sum : sum / static_cast<float>(values.size());
}

// How many steps of their type two positive numbers are apart.
int64_t Distance(const std::string& first, const std::string& second) {
  int64_t bits[2] = {};
  std::memcpy(&bits[0], first.data(), first.size());
  std::memcpy(&bits[1], second.data(), second.size());
  return std::abs(bits[0] - bits[1]);
}

TEST_F(RankCollectiveTest, ReducesEveryTypeWithEveryOp) {
  constexpr int kCount = 6;
  constexpr int64_t kSpacing = 64;
  // The ranks' mean is whole, and their product small.
  const auto value = [](int rank, int i) { return 1 + i % 3 + (rank + i) % 3; };
  std::vector<Collective> batch;
  for (const DType dtype : {DType::kFloat32, DType::kFloat64, DType::kBFloat16, DType::kFloat16,
                            DType::kInt32, DType::kInt64, DType::kUInt8}) {
    for (const ReduceOp op :
         {ReduceOp::kSum, ReduceOp::kProduct, ReduceOp::kMin, ReduceOp::kMax, ReduceOp::kAverage}) {
      const int64_t offset = std::ssize(batch) * kSpacing;
      batch.push_back({Kind::kAllReduce, dtype, op, At(offset), At(offset), kCount});
      for (int i = 0; i < kCount; ++i) {
        Write(Encode(dtype, static_cast<float>(value(rank_, i))), offset + i * SizeOf(dtype));
      }
    }
  }
  Operation& operation = Prepare(*all_, batch);
  Connect();
  stream_->Enqueue(operation, name_);
  ASSERT_OK(device_->Synchronize());

  const std::string memory = Read(0, std::ssize(batch) * kSpacing);
  EXPECT_THAT(Exchange(memory), testing::Each(memory));
  for (const Collective& given : batch) {
    const int64_t width = SizeOf(given.dtype);
    // A back end may divide before it adds.
    const int steps = given.op == ReduceOp::kAverage && IsFloat(given.dtype) ? 2 : 0;
    for (int i = 0; i < kCount; ++i) {
      std::vector<int> values(size_);
      for (int rank = 0; rank < size_; ++rank) values[rank] = value(rank, i);
      EXPECT_LE(Distance(memory.substr(given.output - At(0) + i * width, width),
                         Encode(given.dtype, Reduce(given.op, values))),
                steps)
          << NameOf(given.dtype) << ", op " << static_cast<int>(given.op) << ", element " << i;
    }
  }
}

}  // namespace
}  // namespace pipeshard::devices
