// Distinct types for the numbers that name things, so that one cannot be passed for another.
#pragma once

#include <compare>
#include <cstddef>
#include <ostream>
#include <utility>
#include <vector>

namespace pipeshard {

// A place in some table. A default one names nothing. Messages store `value()`.
template <typename Tag>
class Id {
 public:
  constexpr Id() = default;
  constexpr explicit Id(int value) : value_(value) {}

  constexpr int value() const { return value_; }
  constexpr bool valid() const { return value_ >= 0; }

  constexpr Id& operator++() {
    ++value_;
    return *this;
  }
  constexpr Id& operator--() {
    --value_;
    return *this;
  }
  friend constexpr auto operator<=>(Id, Id) = default;
  friend std::ostream& operator<<(std::ostream& out, Id id) { return out << id.value_; }
  template <typename Hash>
  friend Hash AbslHashValue(Hash hash, Id id) {
    return Hash::combine(std::move(hash), id.value_);
  }

 private:
  int value_ = -1;
};

// A device of a job, counted through its hosts in order. It is neither the device's position in its
// mesh nor its rank in a communicator.
using DeviceId = Id<struct DeviceTag>;
// A mesh of a plan.
using MeshId = Id<struct MeshTag>;
// An operand of a task, which an instruction binds to a buffer.
using SlotId = Id<struct SlotTag>;

// The first `count` ids, for a loop.
template <typename IdType>
class IdRange {
 public:
  struct Iterator {
    IdType id;
    IdType operator*() const { return id; }
    void operator++() { ++id; }
    bool operator==(const Iterator&) const = default;
  };

  explicit IdRange(size_t count) : end_(static_cast<int>(count)) {}
  Iterator begin() const { return {IdType(0)}; }
  Iterator end() const { return {end_}; }

 private:
  IdType end_;
};

// A vector, or a deque, that only one kind of id indexes.
template <typename IdType, typename T, typename List = std::vector<T>>
class IdVector : public List {
 public:
  using List::List;

  decltype(auto) operator[](IdType id) { return List::operator[](id.value()); }
  decltype(auto) operator[](IdType id) const { return List::operator[](id.value()); }
  IdRange<IdType> ids() const { return IdRange<IdType>(this->size()); }
};

template <typename T>
using ByMesh = IdVector<MeshId, T>;

}  // namespace pipeshard
