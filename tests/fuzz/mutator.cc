#include "tests/fuzz/mutator.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <limits>
#include <map>
#include <vector>

namespace pipeshard::fuzz {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using google::protobuf::Reflection;
using MessagesByType = std::map<std::string, std::vector<Message*>>;

constexpr const char* kDigits = "0123456789";

void Collect(Message& message, MessagesByType& found) {
  found[std::string(message.GetTypeName())].push_back(&message);
  const Reflection& access = *message.GetReflection();
  std::vector<const FieldDescriptor*> fields;
  access.ListFields(message, &fields);
  for (const FieldDescriptor* field : fields) {
    if (field->message_type() == nullptr) continue;
    if (!field->is_repeated()) Collect(*access.MutableMessage(&message, field), found);
    for (int i = 0; field->is_repeated() && i < access.FieldSize(message, field); ++i) {
      Collect(*access.MutableRepeatedMessage(&message, field, i), found);
    }
  }
}

}  // namespace

int64_t Mutator::NearOrExtreme(int64_t value) {
  const uint64_t small = Below(5) - 2;
  const uint64_t power = uint64_t{1} << Below(64);
  const auto bits = static_cast<uint64_t>(value);
  const std::array choices = {bits + small, bits * 2, small, Below(16), power, power - 1, -power};
  return static_cast<int64_t>(choices[Below(choices.size())]);
}

// Where it can, it keeps the length, which a header may state.
void Mutator::ChangeDigits(std::string& text, size_t from) {
  const size_t begin = text.find_first_of(kDigits, from);
  if (begin == std::string::npos) return;
  const size_t length = std::min(text.find_first_not_of(kDigits, begin), text.size()) - begin;
  std::string digits = std::to_string(NearOrExtreme(std::strtoll(&text[begin], nullptr, 10)));
  digits.resize(std::max(length, digits.size()), ' ');
  const size_t growth = digits.size() - length;
  const size_t padding = text.find(std::string(growth + 1, ' '), begin);
  if (padding != std::string::npos) text.erase(padding, growth);
  text.replace(begin, length, digits);
}

void Mutator::ChangeBytes(std::string& bytes) {
  if (bytes.empty()) bytes = " ";
  const size_t place = Below(bytes.size());
  const size_t length = 1 + Below(16);
  const std::string piece = bytes.substr(Below(bytes.size()), length);
  switch (Below(9)) {
    case 0:
      bytes[place] = static_cast<char>(bytes[place] ^ (1 << Below(8)));
      break;
    case 1:
      bytes[place] = static_cast<char>(random_());
      break;
    case 2:
      bytes.erase(place, length);
      break;
    case 3:
      bytes.insert(place, piece);
      break;
    case 4:
      bytes.replace(place, piece.size(), piece);
      break;
    case 5:
      bytes.resize(place);
      break;
    default:
      ChangeDigits(bytes, place);
  }
}

void Mutator::ChangeField(Message& root) {
  MessagesByType found;
  Collect(root, found);
  // Every type is as likely, or the many instructions and nodes would take all the changes.
  const std::vector<Message*>& alike =
      std::next(found.begin(), static_cast<ptrdiff_t>(Below(found.size())))->second;
  Message& message = *alike[Below(alike.size())];
  const int fields = message.GetDescriptor()->field_count();
  if (fields == 0) return;
  const FieldDescriptor* field = message.GetDescriptor()->field(static_cast<int>(Below(fields)));
  const Reflection& access = *message.GetReflection();
  if (Below(10) == 0) return access.ClearField(&message, field);
  const Message& donor = *alike[Below(alike.size())];
  if (!field->is_repeated()) return ChangeValue(message, field, -1, donor);
  const int size = access.FieldSize(message, field);
  if (size == 0 || field->message_type() != nullptr || Below(4) == 0) {
    return ChangeList(message, field);
  }
  ChangeValue(message, field, static_cast<int>(Below(size)), donor);
}

void Mutator::ChangeList(Message& message, const FieldDescriptor* field) {
  const Reflection& access = *message.GetReflection();
  const int size = access.FieldSize(message, field);
  const int index = size == 0 ? 0 : static_cast<int>(Below(size));
  if (size > 0 && Below(3) > 0) {
    access.SwapElements(&message, field, index, size - 1);
    if (Below(2) == 0) access.RemoveLast(&message, field);
  } else if (field->message_type() != nullptr) {
    Message& added = *access.AddMessage(&message, field);
    if (size > 0) added.CopyFrom(access.GetRepeatedMessage(message, field, index));
  } else if (field->cpp_type() == FieldDescriptor::CPPTYPE_INT64) {
    access.AddInt64(&message, field, NearOrExtreme(1));
  } else if (field->cpp_type() == FieldDescriptor::CPPTYPE_INT32) {
    access.AddInt32(&message, field, static_cast<int32_t>(NearOrExtreme(1)));
  } else if (field->cpp_type() == FieldDescriptor::CPPTYPE_STRING) {
    access.AddString(&message, field,
                     size > 0 ? access.GetRepeatedString(message, field, index) : "");
  }
}

void Mutator::ChangeValue(Message& message, const FieldDescriptor* field, int index,
                          const Message& donor) {
  const Reflection& access = *message.GetReflection();
  const auto change = [&]<typename Value>(auto get, auto get_at, auto set, auto set_at, Value) {
    const Value old =
        index < 0 ? (access.*get)(message, field) : (access.*get_at)(message, field, index);
    const auto value = static_cast<Value>(NearOrExtreme(old));
    index < 0 ? (access.*set)(&message, field, value)
              : (access.*set_at)(&message, field, index, value);
  };
  constexpr std::array<double, 6> kReals = {0, -1, 1e-38, 1e38, INFINITY, NAN};
  const double real = kReals[Below(kReals.size())];
  using R = Reflection;
  switch (field->cpp_type()) {
    case FieldDescriptor::CPPTYPE_INT32:
      return change(&R::GetInt32, &R::GetRepeatedInt32, &R::SetInt32, &R::SetRepeatedInt32, 0);
    case FieldDescriptor::CPPTYPE_INT64:
      return change(&R::GetInt64, &R::GetRepeatedInt64, &R::SetInt64, &R::SetRepeatedInt64,
                    int64_t{});
    case FieldDescriptor::CPPTYPE_ENUM:
      return change(&R::GetEnumValue, &R::GetRepeatedEnumValue, &R::SetEnumValue,
                    &R::SetRepeatedEnumValue, 0);
    case FieldDescriptor::CPPTYPE_STRING: {
      std::string text = index < 0 ? access.GetString(donor, field)
                                   : access.GetRepeatedString(message, field, index);
      if (index >= 0 && access.FieldSize(donor, field) > 0)
        text = access.GetRepeatedString(donor, field, 0);
      if (Below(3) == 0) ChangeBytes(text);
      if (index < 0) return access.SetString(&message, field, text);
      return access.SetRepeatedString(&message, field, index, text);
    }
    case FieldDescriptor::CPPTYPE_BOOL:
      if (index < 0) access.SetBool(&message, field, !access.GetBool(message, field));
      return;
    case FieldDescriptor::CPPTYPE_FLOAT:
      if (index < 0) access.SetFloat(&message, field, static_cast<float>(real));
      return;
    case FieldDescriptor::CPPTYPE_DOUBLE:
      if (index < 0) access.SetDouble(&message, field, real);
      return;
    case FieldDescriptor::CPPTYPE_MESSAGE:
      if (&donor != &message) {
        const std::string bytes = access.GetMessage(donor, field).SerializeAsString();
        std::ignore = access.MutableMessage(&message, field)->ParseFromString(bytes);
      }
      return;
    default:
      return access.ClearField(&message, field);
  }
}

}  // namespace pipeshard::fuzz
