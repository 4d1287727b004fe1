#include "pipeshard/compiler/lowering/plan_tables.h"

#include "absl/strings/str_cat.h"
#include "pipeshard/base/file.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {

int PlanTables::AddGroup(const char* table, const std::vector<MeshId>& meshes) {
  proto::Group group;
  for (const MeshId mesh : meshes) group.add_meshes(mesh.value());
  return Intern(table, std::move(group), *plan_.mutable_groups());
}

int PlanTables::AddConstant(const Array& array) {
  proto::State state;
  state.set_kind(proto::State::CONSTANT);
  state.set_type(ToProto(array.type.dtype));
  state.mutable_shape()->Assign(array.type.shape.begin(), array.type.shape.end());
  state.set_stored_type(std::string(CodeOf(array.type.dtype)));
  state.set_literal(std::string(AsText(array.ToTensor().bytes())));
  const int index = Intern("constant", std::move(state), *plan_.mutable_state());
  plan_.mutable_state(index)->set_name(absl::StrCat("@constant.", index));
  return index;
}

}  // namespace pipeshard
