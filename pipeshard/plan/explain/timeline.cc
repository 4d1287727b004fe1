// The simulated step as a timeline, with a row for each mesh.
#include <algorithm>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "pipeshard/base/units.h"
#include "pipeshard/plan/explain/charts.h"
#include "pipeshard/plan/explain/folding.h"
#include "pipeshard/plan/explain/markup.h"
#include "pipeshard/plan/explain/words.h"

namespace pipeshard::explain {
namespace {

constexpr double kWidth = 1100;
constexpr double kLeft = 64;
constexpr double kPlotWidth = kWidth - kLeft - 24;
constexpr double kThinLane = 3;
constexpr double kDigitWidth = 6.5;

constexpr int kMostRows = 32;
constexpr int kCloseUpRows = 8;  // Up to this many rows are also tall.
constexpr int kCloseUpPasses = 24;
// Past these, a picture shows shares of time instead of single blocks.
constexpr size_t kMostBlocks = 4000;
constexpr size_t kMostBlocksInRow = 600;
constexpr int kSlices = 250;

// By Activity. A receive is not drawn, since its send is.
constexpr std::array kStyles = {"forward", "backward", "weight", "work", "sum", "send"};
constexpr std::array kNames = {"forward", "backward", "weight gradient", "update and other work",
                               "sum",     "send"};

struct Window {
  double begin = 0;
  double end = 0;

  // From 0 to 1.
  double Place(double time) const { return (std::clamp(time, begin, end) - begin) / (end - begin); }
};

std::vector<Block> BlocksIn(const MeshFacts& mesh, const Window& window) {
  std::vector<Block> blocks;
  std::ranges::copy_if(mesh.blocks, std::back_inserter(blocks), [&](const Block& block) {
    return block.activity != kReceive && block.end > window.begin && block.begin < window.end;
  });
  return blocks;
}

// Sends and sums run beside the work, in thin lanes below `row`.
Box LaneOf(const Box& row, Activity activity) {
  if (activity <= kOtherWork) return row;
  const double top = row.bottom() + 1 + (activity == kSum ? kThinLane + 1 : 0);
  return {row.x, top, row.width, kThinLane};
}

std::string Tooltip(const Block& block) {
  std::string text = kNames[block.activity];
  if (block.activity < kPassKinds) absl::StrAppend(&text, ", stage ", block.stage);
  if (block.microbatch >= 0) absl::StrAppend(&text, ", microbatch ", block.microbatch);
  return absl::StrCat(text, ": ", FormatSeconds(block.end - block.begin));
}

std::string SingleBlocks(const MeshFacts& mesh, const std::vector<Block>& blocks, const Box& row,
                         const Window& window) {
  std::string shapes;
  for (const Block& block : blocks) {
    Box box = LaneOf(row, block.activity);
    box.x += window.Place(block.begin) * row.width;
    box.width *= window.Place(block.end) - window.Place(block.begin);
    box.width = std::max(0.6, box.width - std::min(1.0, box.width / 6));  // Leaves a gap.
    const bool is_pass = block.activity < kPassKinds;
    const bool is_later = is_pass && mesh.stages.size() > 1 && block.stage != mesh.stages.front();
    shapes += Rectangle(box, absl::StrCat(kStyles[block.activity], is_later ? " later" : ""),
                        Tooltip(block));
    const std::string number = absl::StrCat(block.microbatch);
    if (!is_pass || box.width < kDigitWidth * static_cast<double>(number.size())) continue;
    shapes += Label(box.x + box.width / 2, box.y + box.height / 2 + 3.5,
                    is_later ? "number light" : "number", number);
  }
  return shapes;
}

std::string SharesOfTime(const std::vector<Block>& blocks, const Box& row, const Window& window) {
  std::vector<std::vector<double>> shares(kStyles.size(), std::vector<double>(kSlices));
  for (const Block& block : blocks) {
    const double begin = window.Place(block.begin) * kSlices;
    const double end = window.Place(block.end) * kSlices;
    // The kinds of work stack up, so each also raises those above it.
    for (int layer = block.activity; layer <= std::max(block.activity, kOtherWork); ++layer) {
      for (int slice = static_cast<int>(begin); slice < end; ++slice) {
        shares[layer][slice] += std::min(end, slice + 1.0) - std::max(begin, slice + 0.0);
      }
    }
  }
  std::string shapes;
  for (int layer = kSend; layer >= 0; --layer) {
    shapes += Columns(LaneOf(row, static_cast<Activity>(layer)), kStyles[layer], shares[layer]);
  }
  return shapes;
}

std::string Picture(const Facts& facts, const std::vector<int>& meshes, const Window& window) {
  std::vector<std::vector<Block>> rows;
  size_t in_all = 0;
  size_t longest = 0;
  for (int mesh : meshes) {
    in_all += rows.emplace_back(BlocksIn(facts.meshes[mesh], window)).size();
    longest = std::max(longest, rows.back().size());
  }
  const bool is_crowded = in_all > kMostBlocks || longest > kMostBlocksInRow;
  const double height = meshes.size() > kCloseUpRows ? 14 : 24;
  const double pitch = height + 2 * kThinLane + 6;
  const Box plot = {kLeft, 0, kPlotWidth, pitch * static_cast<double>(meshes.size())};
  std::string shapes = TimeAxis(plot, window.begin, window.end, /*most_ticks=*/12);
  for (size_t i = 0; i < meshes.size(); ++i) {
    const Box row = {kLeft, pitch * static_cast<double>(i), kPlotWidth, height};
    shapes += Label(kLeft - 8, row.y + height / 2 + 4, "name", absl::StrCat("mesh ", meshes[i]));
    shapes += Rectangle(row, "track");
    shapes += is_crowded ? SharesOfTime(rows[i], row, window)
                         : SingleBlocks(facts.meshes[meshes[i]], rows[i], row, window);
  }
  std::string html = absl::StrCat(
      "<div class=\"scroll timeline\">",
      Svg(kWidth, plot.bottom() + 20, "What each mesh does over time", shapes), "</div>\n");
  if (!is_crowded) return html;
  return html +
         Element("p", "There are too many passes to draw, so heights are shares of time.", "hint");
}

// Stretches of the step in which the first mesh makes few enough passes to number them.
std::string CloseUps(const Facts& facts) {
  std::vector<Block> passes = facts.meshes[0].blocks;
  std::erase_if(passes, [](const Block& block) { return block.activity >= kPassKinds; });
  if (passes.size() <= 3 * kCloseUpPasses) return "";
  double busy = 0;
  for (const Block& pass : passes) busy += pass.end - pass.begin;
  const double length = busy * kCloseUpPasses / static_cast<double>(passes.size());
  if (!(length > 0)) return "";
  std::vector<int> meshes(std::min(facts.plan.meshes_size(), kCloseUpRows));
  std::iota(meshes.begin(), meshes.end(), 0);
  const double first = passes.front().begin;
  const double last = passes.back().end - length;
  std::string html;
  for (const auto& [name, begin] :
       {std::pair("first", first), {"middle", (first + last) / 2}, {"last", last}}) {
    absl::StrAppend(
        &html,
        Element("h3", absl::StrCat("The ", name, " passes, on ", Numbered("mesh", meshes, "es"))),
        Picture(facts, meshes, {begin, begin + length}));
  }
  return html;
}

std::string ActivityLegend(const Facts& facts) {
  std::vector<std::pair<std::string, std::string>> entries;
  for (int activity = 0; activity < std::ssize(kStyles); ++activity) {
    const auto occurs = [&](const MeshFacts& mesh) {
      return std::ranges::count(mesh.blocks, activity, &Block::activity) > 0;
    };
    if (std::ranges::any_of(facts.meshes, occurs)) {
      entries.emplace_back(kStyles[activity], kNames[activity]);
    }
  }
  entries.emplace_back("track", "idle");
  return Legend(entries);
}

}  // namespace

std::string Timeline(const Facts& facts) {
  if (!(facts.simulation.step_seconds > 0)) return "";
  const std::vector<int> meshes = Sample(facts.plan.meshes_size(), kMostRows);
  std::string hint = "Numbers are microbatches. A pass includes its own collectives.";
  if (facts.stages.size() > facts.meshes.size()) hint += " A mesh's later stages are darker.";
  if (meshes.size() < facts.meshes.size()) {
    absl::StrAppend(&hint, " These are ", meshes.size(), " of ", facts.meshes.size(), " meshes.");
  }
  return ActivityLegend(facts) + Picture(facts, meshes, {0, facts.simulation.step_seconds}) +
         Element("p", hint, "hint") + CloseUps(facts);
}

}  // namespace pipeshard::explain
