#include "pipeshard/compiler/import/onnx/file/aten_call.h"

#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "pipeshard/base/status.h"
#include "pipeshard/compiler/import/onnx/file/reader.h"

namespace pipeshard::onnx {
namespace {

// As in "%e : [num_users=1] = call_function[target=torch.ops.aten.embedding.default](args = (%w,
// %ids, 0), kwargs = {sparse: True})".
constexpr char kCallKey[] = "pkg.torch.onnx.fx_node";

// As in ": Net/mlp: Mlp/mlp.up: Linear/linear_5: aten.linear.default", outermost first.
std::vector<absl::string_view> ScopesOf(const NodeProto& node) {
  return absl::StrSplit(Lookup(node.metadata_props(), "namespace"), '/', absl::SkipEmpty());
}

// The items of the list that `opening` begins. Inner lists stay whole.
std::vector<absl::string_view> ItemsAfter(absl::string_view text, absl::string_view opening) {
  const size_t place = text.find(opening);
  if (place == absl::string_view::npos) return {};
  std::vector<absl::string_view> items;
  size_t begin = place + opening.size();
  int depth = 1;
  for (size_t i = begin; i < text.size() && depth > 0; ++i) {
    if (text[i] == '(' || text[i] == '[' || text[i] == '{') ++depth;
    if (text[i] == ')' || text[i] == ']' || text[i] == '}') --depth;
    if (depth == 0 || (depth == 1 && text[i] == ',')) {
      items.push_back(absl::StripAsciiWhitespace(text.substr(begin, i - begin)));
      begin = i + 1;
    }
  }
  return items;
}

}  // namespace

AtenCall::AtenCall(const NodeProto& node) : text_(Lookup(node.metadata_props(), kCallKey)) {
  const std::vector<absl::string_view> scopes = ScopesOf(node);
  if (scopes.empty()) return;
  const std::pair<absl::string_view, absl::string_view> scope = absl::StrSplit(scopes.back(), ": ");
  const std::vector<absl::string_view> target = absl::StrSplit(scope.second, '.');
  if (target.size() != 3 || (target[0] != "aten" && target[0] != "prims")) return;
  name_ = target[1];
  overload_ = target[2];
}

absl::string_view AtenCall::result() const {
  return absl::StripPrefix(text_.substr(0, text_.find(' ')), "%");
}

std::vector<absl::string_view> AtenCall::Operands() const {
  std::vector<absl::string_view> names;
  for (size_t mark = text_.find('%', 1); mark != absl::string_view::npos;
       mark = text_.find('%', mark + 1)) {
    const absl::string_view rest = text_.substr(mark + 1);
    names.push_back(rest.substr(0, rest.find_first_of(",)]}")));
  }
  return names;
}

std::optional<absl::string_view> AtenCall::Argument(int index, absl::string_view keyword) const {
  const std::vector<absl::string_view> placed = ItemsAfter(text_, "(args = (");
  absl::string_view argument = index < std::ssize(placed) ? placed[index] : "";
  for (absl::string_view item : ItemsAfter(text_, ", kwargs = {")) {
    if (absl::ConsumePrefix(&item, keyword) && absl::ConsumePrefix(&item, ": ")) argument = item;
  }
  return argument.empty() || argument == "None" ? std::nullopt : std::optional(argument);
}

absl::StatusOr<double> AtenCall::Number(int index, absl::string_view keyword, double absent) const {
  const std::optional<absl::string_view> text = Argument(index, keyword);
  if (!text) return absent;
  if (*text == "True" || *text == "False") return *text == "True" ? 1 : 0;
  if (double number = 0; absl::SimpleAtod(*text, &number)) return number;
  return InvalidArgument("the ", keyword, " of aten.", name_, " is computed, and the export has ",
                         "lost it; give it as a Python number");
}

std::string NameOf(const NodeProto& node) {
  std::vector<absl::string_view> scopes = ScopesOf(node);
  for (absl::string_view& scope : scopes) scope = scope.substr(0, scope.find(':'));
  std::erase(scopes, "");
  if (scopes.size() > 1) return absl::StrCat(scopes[scopes.size() - 2], "/", scopes.back());
  if (!scopes.empty()) return std::string(scopes.back());
  return node.name().empty() && !node.output().empty() ? node.output(0) : node.name();
}

}  // namespace pipeshard::onnx
