// Adds entries to a plan's tables, each distinct one once.
#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "pipeshard/base/ids.h"
#include "pipeshard/compiler/ir/array.h"
#include "pipeshard/proto/plan.pb.h"

namespace pipeshard {

class PlanTables {
 public:
  explicit PlanTables(proto::Plan& plan) : plan_(plan) {}
  proto::Plan& plan() { return plan_; }

  int Add(proto::Task task) { return Intern("task", std::move(task), *plan_.mutable_tasks()); }
  int Add(proto::TaskSet set) { return Intern("set", std::move(set), *plan_.mutable_task_sets()); }
  int Add(proto::Route route) { return Intern("route", std::move(route), *plan_.mutable_routes()); }
  int Add(proto::Tiling tiling) {
    return Intern("tiling", std::move(tiling), *plan_.mutable_tilings());
  }
  // Groups for transfers and for sums stay apart, since they use different streams.
  int AddTransferGroup(MeshId source, MeshId target) {
    return AddGroup("transfer", {source, target});
  }
  int AddSumGroup(const std::vector<MeshId>& meshes) { return AddGroup("sum", meshes); }
  // A state entry that holds the array.
  int AddConstant(const Array& array);

 private:
  int AddGroup(const char* table, const std::vector<MeshId>& meshes);

  template <typename Message>
  int Intern(const char* table, Message message,
             google::protobuf::RepeatedPtrField<Message>& list) {
    const auto [entry, is_new] = index_.emplace(table + message.SerializeAsString(), list.size());
    if (is_new) list.Add(std::move(message));
    return entry->second;
  }

  proto::Plan& plan_;
  std::unordered_map<std::string, int> index_;
};

}  // namespace pipeshard
