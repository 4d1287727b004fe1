// Pieces of HTML and SVG. Whatever is called `text` is escaped here; a `style` is a class of the
// page's own.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "absl/strings/string_view.h"
#include "pipeshard/plan/explain/tables.h"

namespace pipeshard::explain {

std::string Escaped(absl::string_view text);
// <tag class="style">text</tag>
std::string Element(absl::string_view tag, absl::string_view text, absl::string_view style = "");
// Nothing for a table without rows.
std::string TableHtml(const Table& table);
// Each entry is a style and its text.
std::string Legend(const std::vector<std::pair<std::string, std::string>>& entries);

struct Box {
  double x = 0;
  double y = 0;
  double width = 0;
  double height = 0;

  double right() const { return x + width; }
  double bottom() const { return y + height; }
};

// `text` says what it shows, for those who cannot see it.
std::string Svg(double width, double height, absl::string_view text, absl::string_view shapes);
// `text` appears under the pointer.
std::string Rectangle(const Box& box, absl::string_view style, absl::string_view text = "");
std::string Label(double x, double y, absl::string_view style, absl::string_view text);
// Columns of equal width that stand on the box's bottom. A share of 1 reaches its top.
std::string Columns(const Box& box, absl::string_view style, const std::vector<double>& shares);
// Lines through the box at round times, at most `most_ticks`, with their labels below it.
std::string TimeAxis(const Box& box, double begin, double end, int most_ticks);

}  // namespace pipeshard::explain
