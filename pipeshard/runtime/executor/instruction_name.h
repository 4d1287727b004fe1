#pragma once

#include <string>

#include "pipeshard/base/ids.h"
#include "pipeshard/proto/plan.pb.h"

namespace pipeshard {

// What a failure calls an instruction of a mesh's program:
// "receive from mesh 0, microbatch 3 (stage 1, instruction 14)".
std::string NameInstruction(const proto::Plan& plan, MeshId mesh, const proto::MeshProgram& program,
                            int index);

}  // namespace pipeshard
