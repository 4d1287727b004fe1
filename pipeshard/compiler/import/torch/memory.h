// PyTorch's tensors share memory and change it, and a graph's values do neither. So a tensor is
// kept as views of a storage, and a write replaces the storage's value.
#pragma once

#include <functional>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "pipeshard/compiler/graph.h"

namespace pipeshard::aten {

struct View {
  std::function<Value(Value base)> get;
  // The base once the view has been written. Empty if elements of the view may be the same one.
  std::function<Value(Value base, Value written)> put = {};
};

// How a value stands to the weights that train. Of several, the last counts.
enum class Flow {
  kNone,
  kCut,  // It was computed from them without gradients, and is detached only where that matters.
  kGradients,
};

struct Contents {
  Value value;  // Invalid if not even its shape is known.
  Flow flow = Flow::kNone;
  std::set<int> refusals = {};  // Of the calls that it follows from.
};

class TracedTensor {
 public:
  // With an `owner`, such as "the buffer 'mean'", it cannot be written.
  TracedTensor(Contents contents, DType declared, std::string owner = "");

  TracedTensor Viewed(View view, bool detaches) const;

  DType declared() const { return declared_; }
  // Only the second detaches what is cut.
  Contents Peek() const;
  Contents Read(bool has_gradients) const;
  absl::Status Write(const Contents& written, bool has_gradients) const;

 private:
  struct Storage {
    Contents contents;
    std::string owner;
  };

  std::shared_ptr<Storage> storage_;
  std::vector<View> views_;
  DType declared_;
  bool is_detached_ = false;
};

}  // namespace pipeshard::aten
