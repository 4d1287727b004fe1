#include <set>

#include "pipeshard/launcher/data/dataset.h"
#include "pipeshard/launcher/data/inputs.h"
#include "pipeshard/launcher/data/order.h"
#include "pipeshard/plan/query/queries.h"
#include "tests/support/scratch_folder.h"
#include "tests/support/status_matchers.h"
#include "tests/support/whole_safetensors.h"

namespace pipeshard {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

class DataFileTest : public ::testing::Test {
 protected:
  // Two rows of three tokens.
  DataFileTest() {
    plan_.set_batch(2);
    plan_.set_loss("cross-entropy");
    for (const char* name : {"ids", kLabelsInput}) {
      proto::Input& input = *plan_.add_inputs();
      input.set_name(name);
      input.set_type(proto::INT64);
      input.add_shape(2);
      input.add_shape(3);
      input.mutable_range()->set_limit(120);
    }
    plan_.mutable_inputs(1)->mutable_range()->set_allows_ignored_label(true);
  }

  void UseNextToken() {
    plan_.set_loss("next-token");
    plan_.mutable_inputs(1)->set_default_input("ids");
  }

  absl::StatusOr<Dataset> OpenPath(const std::string& path) {
    ASSIGN_OR_RETURN(std::vector<DataFile> data, OpenDataFiles({path}));
    return Dataset::Create(std::move(data), plan_);
  }
  absl::StatusOr<Dataset> OpenText(const std::string& text) {
    return OpenPath(folder_.Write("book.TXT", text));
  }
  absl::StatusOr<Dataset> OpenTensors(const NamedTensors& tensors) {
    RETURN_IF_ERROR(WriteSafetensors(tensors_path_, tensors));
    return OpenPath(tensors_path_);
  }

  const ScratchFolder folder_;
  const std::string tensors_path_ = folder_.Path("data.safetensors");
  const Tensor counting_ = Tensor::Integers({3, 3}, {0, 1, 2, 3, 4, 5, 6, 7, 8});
  proto::Plan plan_;
};

std::string Text(const NamedTensors& batch, const std::string& name) {
  return std::string(AsText(batch.at(name).As(DType::kUInt8).bytes()));
}

TEST_F(DataFileTest, RowsWrapAroundAndAreConverted) {
  ASSERT_OK_AND_ASSIGN(const Dataset data,
                       OpenTensors({{"ids", counting_.As(DType::kInt32)}, {"labels", counting_}}));
  ASSERT_OK_AND_ASSIGN(const NamedTensors batch, data.ReadBatch(1));
  InputValues values(2);
  ASSERT_OK(AddBatch(plan_, batch, values));
  EXPECT_THAT(values[0].elements<int64_t>(), ElementsAre(6, 7, 8, 0, 1, 2));
}

TEST_F(DataFileTest, NamesEveryWrongTensorAndWhatTheFileHas) {
  const auto data = OpenTensors({{"ids", Tensor::Integers({1, 2}, {0, 0})}, {"y", counting_}});
  EXPECT_TRUE(IsRefused(data, "'ids' has the wrong shape (the model needs int64[rows,3])"));
  EXPECT_TRUE(IsRefused(data, "'labels' is missing"));
  EXPECT_TRUE(IsRefused(data, "found 'ids' int64[1,2], 'y' int64[3,3]"));
}

TEST_F(DataFileTest, RefusesFractionsScalarsAndUnequalOrNoRows) {
  const auto with_labels = [&](const Tensor& labels) {
    return OpenTensors({{"ids", counting_}, {"labels", labels}});
  };
  Tensor floats = counting_.As(DType::kFloat32);
  EXPECT_OK(with_labels(floats)->CheckFirstRows(2));
  floats.elements<float>()[4] = 0.5;
  EXPECT_TRUE(IsRefused(with_labels(floats)->CheckFirstRows(2), "holds floats, and row 1 has 0.5"));
  EXPECT_TRUE(IsRefused(with_labels(Tensor::Integers({}, {1})), "'labels' has the wrong shape"));
  EXPECT_TRUE(IsRefused(with_labels(Tensor::Integers({1, 3}, {1, 2, 3})), "1 row and 'ids' has 3"));
  EXPECT_TRUE(IsRefused(with_labels(Tensor::Integers({0, 3}, {})), "'labels' has no rows"));
}

TEST_F(DataFileTest, ChecksOnlyTheRowsThatAreUsed) {
  const Tensor labels = Tensor::Integers({3, 3}, {0, -100, 119, 0, 0, 0, 0, 120, 0});
  ASSERT_OK_AND_ASSIGN(const Dataset data, OpenTensors({{"ids", counting_}, {"labels", labels}}));
  EXPECT_OK(data.CheckFirstRows(1));
  EXPECT_TRUE(IsRefused(data.CheckFirstRows(2), "tensor 'labels', row 2: 120 is out of range"));
}

TEST_F(DataFileTest, OnlyLabelsMayBeIgnored) {
  const Tensor ids = Tensor::Integers({1, 3}, {0, -100, 1});
  ASSERT_OK_AND_ASSIGN(const Dataset data, OpenTensors({{"ids", ids}, {"labels", ids}}));
  EXPECT_TRUE(IsRefused(data.CheckFirstRows(1), "tensor 'ids', row 0: -100"));
}

TEST_F(DataFileTest, NextTokenLabelsDefaultToTheInput) {
  UseNextToken();
  ASSERT_OK_AND_ASSIGN(const Dataset data, OpenTensors({{"ids", counting_}}));
  ASSERT_OK_AND_ASSIGN(const NamedTensors batch, data.ReadBatch(0));
  EXPECT_THAT(batch.at("labels").elements<int64_t>(), ElementsAre(0, 1, 2, 3, 4, 5));
}

TEST_F(DataFileTest, TruncationAfterOpeningNamesTheFile) {
  ASSERT_OK_AND_ASSIGN(const Dataset data,
                       OpenTensors({{"ids", counting_}, {"labels", counting_}}));
  std::filesystem::resize_file(tensors_path_, 16);
  const absl::Status status = data.ReadBatch(0).status();
  EXPECT_TRUE(absl::IsDataLoss(status));
  EXPECT_THAT(status.ToString(), HasSubstr("data.safetensors was truncated"));
}

TEST_F(DataFileTest, TextLabelsAreShiftedForCrossEntropy) {
  for (const std::string mark : {"", "\xEF\xBB\xBF"}) {
    ASSERT_OK_AND_ASSIGN(const Dataset data, OpenText(mark + "abcdefghijkl"));
    ASSERT_OK_AND_ASSIGN(const NamedTensors batch, data.ReadBatch(1));
    EXPECT_EQ(Text(batch, "ids"), "ghiabc");
    EXPECT_EQ(Text(batch, "labels"), "hijbcd");
  }
}

TEST_F(DataFileTest, TextLabelsAreNotShiftedForNextToken) {
  UseNextToken();
  ASSERT_OK_AND_ASSIGN(const Dataset data, OpenText("abcdefghijkl"));
  ASSERT_OK_AND_ASSIGN(const NamedTensors batch, data.ReadBatch(1));
  EXPECT_EQ(Text(batch, "ids"), "ghijkl");
  EXPECT_EQ(Text(batch, "labels"), "ghijkl");
}

TEST_F(DataFileTest, RefusesTextThatTheModelCannotTake) {
  EXPECT_TRUE(IsRefused(OpenText("abc"), "it has 3 bytes, and one row takes 4"));
  EXPECT_TRUE(IsRefused(OpenText(""), "too short"));
  EXPECT_TRUE(IsRefused(OpenText("\xFF\xFEtext"), "save it as UTF-8"));
  ASSERT_OK_AND_ASSIGN(const Dataset data, OpenText("abcz"));
  EXPECT_TRUE(IsRefused(data.CheckFirstRows(1), "122 is out of range"));
  plan_.mutable_inputs(1)->set_type(proto::FLOAT32);
  EXPECT_TRUE(IsRefused(OpenText("abcd"), "one input of tokens"));
}

TEST_F(DataFileTest, TruncationPastAPageIsAnErrorAndNoSignal) {
  ASSERT_OK_AND_ASSIGN(const Dataset data, OpenText(std::string(100'000, 'a')));
  std::filesystem::resize_file(folder_.Path("book.TXT"), 0);
  for (int step : {0, 10'000}) {
    EXPECT_THAT(data.ReadBatch(step).status().ToString(), HasSubstr("book.TXT was truncated"));
  }
}

TEST(ShuffledRowTest, PermutesAnyNumberOfRows) {
  for (int64_t rows : {1, 2, 3, 63, 64, 65, 1000, 4097}) {
    std::set<int64_t> seen;
    for (int64_t place = 0; place < rows; ++place) seen.insert(ShuffledRow(place, rows, 7, 2));
    EXPECT_EQ(std::ssize(seen), rows);
    EXPECT_EQ(*seen.begin(), 0);
    EXPECT_EQ(*seen.rbegin(), rows - 1);
  }
}

TEST(ShuffledRowTest, EveryPairOfRowsComesFirstAboutEquallyOften) {
  std::map<std::pair<int64_t, int64_t>, int> counts;
  for (int pass = 0; pass < 20'000; ++pass) {
    ++counts[{ShuffledRow(0, 5, 0, pass), ShuffledRow(1, 5, 0, pass)}];
  }
  EXPECT_EQ(counts.size(), 20U);
  for (const auto& [pair, count] : counts) EXPECT_NEAR(count, 1000, 150);  // 5 deviations.
}

TEST_F(DataFileTest, LabelsThatRepeatAnInputAreFoundPastIgnoredOnes) {
  const auto find = [&](const std::vector<int64_t>& labels) {
    const NamedTensors rows = {{"ids", Tensor::Integers({1, 3}, {4, 5, 6})},
                               {"labels", Tensor::Integers({1, 3}, labels)}};
    return OpenTensors(rows)->FindInputEqualToLabels().value();
  };
  EXPECT_EQ(find({4, 5, -100}), "ids");
  EXPECT_EQ(find({5, 6, -100}), std::nullopt);
  EXPECT_EQ(find({-100, -100, -100}), std::nullopt);
}

}  // namespace
}  // namespace pipeshard
