#include "pipeshard/launcher/data/npy.h"

#include <algorithm>
#include <cstring>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "pipeshard/base/file_magic.h"
#include "pipeshard/base/status.h"
#include "pipeshard/base/units.h"

namespace pipeshard {
namespace {

constexpr int64_t kLengthOffset = 8;  // After the magic and two bytes of version.
constexpr int64_t kLongestPrefix = 12;
constexpr int64_t kMaxHeaderBytes = 64 << 10;
constexpr size_t kMostQuoted = 40;

// The header is a Python dictionary. This is what follows "'key':", up to the header's end.
absl::string_view AfterKey(absl::string_view header, absl::string_view key) {
  for (const char* quote : {"'", "\""}) {
    const std::string quoted = absl::StrCat(quote, key, quote);
    const size_t place = header.find(quoted);
    if (place == absl::string_view::npos) continue;
    absl::string_view rest =
        absl::StripLeadingAsciiWhitespace(header.substr(place + quoted.size()));
    if (absl::ConsumePrefix(&rest, ":")) return absl::StripLeadingAsciiWhitespace(rest);
  }
  return {};
}

// What lies between the `open` that starts `text` and the next `close`.
std::optional<absl::string_view> Enclosed(absl::string_view text, char open, char close) {
  const size_t end = text.find(close, 1);
  if (text.empty() || text[0] != open || end == absl::string_view::npos) return std::nullopt;
  return text.substr(1, end - 1);
}

absl::Status ParseType(absl::string_view value, StoredArray& array) {
  std::optional<absl::string_view> code = Enclosed(value, '\'', '\'');
  if (!code) code = Enclosed(value, '"', '"');
  if (!code) return InvalidArgument("its header names no plain type of numbers");
  using enum DType;
  constexpr std::pair<const char*, DType> kTypes[] = {
      {"i1", kInt8},  {"i2", kInt16},   {"i4", kInt32},   {"i8", kInt64},
      {"u1", kUInt8}, {"u2", kUInt16},  {"u4", kUInt32},  {"u8", kInt64},
      {"b1", kBool},  {"f2", kFloat16}, {"f4", kFloat32}, {"f8", kFloat64}};
  for (const auto& [name, dtype] : kTypes) {
    for (const char* order : {"<", ">", "|", "="}) {
      if (*code != absl::StrCat(order, name)) continue;
      array.type.dtype = dtype;
      array.is_big_endian = order[0] == '>';
      return absl::OkStatus();
    }
  }
  return InvalidArgument("it has the type '", code->substr(0, kMostQuoted),
                         "', and not one of plain numbers; convert it with astype");
}

absl::StatusOr<Shape> ParseShape(absl::string_view value) {
  const std::optional<absl::string_view> sizes = Enclosed(value, '(', ')');
  if (!sizes) return InvalidArgument("its header has no shape");
  Shape shape;
  for (const absl::string_view size : absl::StrSplit(*sizes, ',', absl::SkipWhitespace())) {
    // Python 2 wrote long integers with an L.
    if (!absl::SimpleAtoi(absl::StripSuffix(size, "L"), &shape.emplace_back())) {
      return InvalidArgument("its header has a malformed shape");
    }
  }
  if (shape.empty()) return InvalidArgument("it has the shape (), so it is a single number");
  RETURN_IF_ERROR(CheckShape(shape));
  return shape;
}

absl::StatusOr<StoredArray> ParseHeader(absl::string_view head, int64_t file_size) {
  if (std::ssize(head) >= kLongestPrefix && absl::StartsWith(head, "PK")) {
    return InvalidArgument("it is an .npz archive; save the array alone, with numpy.save");
  }
  if (std::ssize(head) < kLongestPrefix || !absl::StartsWith(head, kNpyMagic)) {
    return InvalidArgument("it is not a .npy file, or is truncated; write one with numpy.save");
  }
  const int version = static_cast<unsigned char>(head[kNpyMagic.size()]);
  if (version < 1 || version > 3) {
    return InvalidArgument("it has version ", version, " of .npy, and this release reads 1 to 3");
  }
  const int64_t length_bytes = version == 1 ? 2 : 4;
  int64_t length = 0;
  std::memcpy(&length, head.data() + kLengthOffset, length_bytes);
  if (length > kMaxHeaderBytes) {
    return InvalidArgument("its header has ", FormatBytes(length), ", and may have at most ",
                           FormatBytes(kMaxHeaderBytes));
  }
  StoredArray array = {.offset = kLengthOffset + length_bytes + length};
  if (array.offset > file_size) return InvalidArgument("it is truncated inside its header");
  const absl::string_view header = head.substr(kLengthOffset + length_bytes, length);
  RETURN_IF_ERROR(ParseType(AfterKey(header, "descr"), array));
  ASSIGN_OR_RETURN(array.type.shape, ParseShape(AfterKey(header, "shape")));
  array.is_column_major = absl::StartsWith(AfterKey(header, "fortran_order"), "True");
  const int64_t count = NumElements(array.type.shape);
  const int64_t present = (file_size - array.offset) / SizeOf(array.type.dtype);
  if (present < count)
    return InvalidArgument("it is truncated: it has ", present, " of its ", count, " values");
  if (present > count) {
    return InvalidArgument("it has bytes after its ", count,
                           " values; give each array a file of its own");
  }
  return array;
}

}  // namespace

absl::StatusOr<StoredArray> ReadNpyHeader(const InputFile& file) {
  ASSIGN_OR_RETURN(const std::string head,
                   file.Read(0, std::min(file.size(), kLongestPrefix + kMaxHeaderBytes)));
  return At(file.path(), ParseHeader(head, file.size()));
}

}  // namespace pipeshard
