// The verifier. A plan that passes touches only its own buffers, fits its devices, reads nothing
// before it is written, and cannot deadlock, even when sends are unbuffered and untagged. It
// takes time near linear in the size of the plan, in which a mesh's devices share their
// instructions.
#pragma once

#include "absl/status/status.h"
#include "pipeshard/proto/plan.pb.h"

namespace pipeshard {

absl::Status Verify(const proto::Plan& plan);

// Its parts. Each needs the ones before it to have passed.

// The tables are well formed, and each device's memory fits.
absl::Status VerifyTables(const proto::Plan& plan);
// No kernel, and no sharing between the tables, asks for work out of proportion to its size.
absl::Status VerifyLimits(const proto::Plan& plan);
// Instructions, feeds, fetches and yields refer to what exists, and stay inside their buffers. The
// yields cover every output.
absl::Status VerifyReferences(const proto::Plan& plan);
// Each communication has its partners, and all meshes issue theirs in one order.
absl::Status VerifyOrder(const proto::Plan& plan);
// The devices of a mesh agree on the collectives in their tasks, and each has its own tiles.
absl::Status VerifyCollectives(const proto::Plan& plan);
// Each read sees a finished write for its own microbatch, and no two streams race for a buffer.
// An output lasts until its program ends, and neither evaluation nor inference writes state.
absl::Status VerifyDataflow(const proto::Plan& plan);

}  // namespace pipeshard
