#include "pipeshard/plan/explain/markup.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "pipeshard/plan/explain/words.h"

namespace pipeshard::explain {
namespace {

std::string Row(const Table& table, const char* tag, const std::vector<std::string>& cells) {
  std::string html = "<tr>";
  for (size_t i = 0; i < cells.size(); ++i) {
    html += Element(tag, cells[i], table.columns[i].alignment == Table::kRight ? "figure" : "");
  }
  return html + "</tr>\n";
}

// The least of 1, 2 and 5 times a power of ten that reaches `least`.
double RoundStep(double least) {
  const double power = std::pow(10, std::floor(std::log10(least)));
  for (double digit : {1, 2, 5}) {
    if (digit * power >= least) return digit * power;
  }
  return 10 * power;
}

std::string TickText(double seconds, double latest) {
  if (latest >= 1) return absl::StrFormat("%.7g s", seconds);
  if (latest >= 1e-3) return absl::StrFormat("%.7g ms", seconds * 1e3);
  return absl::StrFormat("%.7g us", seconds * 1e6);
}

}  // namespace

std::string Escaped(absl::string_view text) {
  return absl::StrReplaceAll(
      Printable(text),
      {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\"", "&quot;"}, {"'", "&#39;"}});
}

std::string Element(absl::string_view tag, absl::string_view text, absl::string_view style) {
  return absl::StrCat("<", tag, style.empty() ? "" : absl::StrCat(" class=\"", style, "\""), ">",
                      Escaped(text), "</", tag, ">");
}

std::string TableHtml(const Table& table) {
  if (table.rows.empty()) return "";
  std::vector<std::string> names;
  names.reserve(table.columns.size());
  for (const Table::Column& column : table.columns) names.push_back(column.name);
  std::string html =
      Element("h3", table.title) + "<div class=\"scroll\"><table>\n" + Row(table, "th", names);
  for (const std::vector<std::string>& row : table.rows) html += Row(table, "td", row);
  html += "</table></div>\n";
  return table.footnote.empty() ? html : html + Element("p", table.footnote, "hint");
}

std::string Legend(const std::vector<std::pair<std::string, std::string>>& entries) {
  std::string html = "<p class=\"legend\">";
  for (const auto& [style, text] : entries) {
    absl::StrAppend(&html, "<span>", Element("i", "", style), Escaped(text), "</span>");
  }
  return html + "</p>\n";
}

std::string Svg(double width, double height, absl::string_view text, absl::string_view shapes) {
  return absl::StrFormat("<svg viewBox=\"0 0 %g %g\" role=\"img\" aria-label=\"%s\">\n%s</svg>\n",
                         width, height, Escaped(text), shapes);
}

std::string Rectangle(const Box& box, absl::string_view style, absl::string_view text) {
  return absl::StrFormat(
      "<rect class=\"%s\" x=\"%.1f\" y=\"%.4g\" width=\"%.1f\" height=\"%.3g\">%s</rect>\n", style,
      box.x, box.y, box.width, box.height, text.empty() ? "" : Element("title", text));
}

std::string Label(double x, double y, absl::string_view style, absl::string_view text) {
  return absl::StrFormat("<text class=\"%s\" x=\"%.1f\" y=\"%.1f\">%s</text>\n", style, x, y,
                         Escaped(text));
}

std::string Columns(const Box& box, absl::string_view style, const std::vector<double>& shares) {
  const auto top_of = [&](size_t column) {
    return std::round(10 * (box.bottom() - std::clamp(shares[column], 0.0, 1.0) * box.height)) / 10;
  };
  std::string path = absl::StrFormat("M%g %g", box.x, box.bottom());
  for (size_t column = 0; column < shares.size(); ++column) {
    if (column + 1 < shares.size() && top_of(column + 1) == top_of(column)) continue;
    const double right = static_cast<double>(column + 1) / static_cast<double>(shares.size());
    absl::StrAppendFormat(&path, "V%gH%.1f", top_of(column), box.x + right * box.width);
  }
  return absl::StrFormat("<path class=\"%s\" d=\"%sV%gZ\"/>\n", style, path, box.bottom());
}

std::string TimeAxis(const Box& box, double begin, double end, int most_ticks) {
  constexpr double kLabelDrop = 14;
  const double step = RoundStep((end - begin) / most_ticks);
  std::string shapes;
  for (int tick = 0; tick <= most_ticks; ++tick) {
    const double time = (std::ceil(begin / step) + tick) * step;
    if (!(time <= end)) break;
    const double x = box.x + (time - begin) / (end - begin) * box.width;
    shapes += Rectangle({x, box.y, 1, box.height + 3}, "grid");
    shapes += Label(x, box.bottom() + kLabelDrop, "tick", TickText(time, end));
  }
  return shapes;
}

}  // namespace pipeshard::explain
