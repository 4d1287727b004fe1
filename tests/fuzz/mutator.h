#pragma once

#include <cstdint>
#include <random>
#include <string>

#include "google/protobuf/message.h"

namespace pipeshard::fuzz {

// Makes one small change at a time. The same seed gives the same changes.
class Mutator {
 public:
  explicit Mutator(uint64_t seed) : random_(seed) {}

  size_t Below(size_t limit) { return random_() % limit; }

  int64_t NearOrExtreme(int64_t value);

  void ChangeBytes(std::string& bytes);
  // Of any message inside it. The result still parses, so it reaches the checks behind the parser.
  void ChangeField(google::protobuf::Message& root);

 private:
  void ChangeDigits(std::string& text, size_t from);
  void ChangeList(google::protobuf::Message& message,
                  const google::protobuf::FieldDescriptor* field);
  // `index` is -1 for a field that is not repeated. `donor` is a message of the same type.
  void ChangeValue(google::protobuf::Message& message,
                   const google::protobuf::FieldDescriptor* field, int index,
                   const google::protobuf::Message& donor);

  std::mt19937_64 random_;
};

}  // namespace pipeshard::fuzz
