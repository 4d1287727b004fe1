// Checkpoints of workers that do not share their folder. The launcher reads and writes the files
// for them, and holds a few pieces at a time. kDataLoss is a failure of the storage, and any other
// error one of the workers.
#pragma once

#include <atomic>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "pipeshard/launcher/checkpoint/contents.h"
#include "pipeshard/launcher/checkpoint/folder.h"

namespace pipeshard {

class PhysicalMeshGroup;

// The hosts that do not share the folder, each with its reason.
absl::StatusOr<std::map<int, std::string>> FindHostsApart(PhysicalMeshGroup& group,
                                                          const CheckpointFolder& folder);

// Writes at `path` what the file's host would have. Returns the checksums of its tiles. With
// `abandoned`, which ends it, it reads the host's snapshot.
absl::StatusOr<std::vector<uint64_t>> RelayToFile(PhysicalMeshGroup& group,
                                                  const proto::Manifest& manifest,
                                                  const CheckpointFile& file,
                                                  const std::string& path,
                                                  const std::atomic<bool>* abandoned);

// Fills those hosts' tiles of `states` from a checkpoint of the same run.
absl::Status RelayToHosts(PhysicalMeshGroup& group, const std::set<int>& hosts,
                          const std::vector<int>& states, const std::string& checkpoint,
                          const proto::Manifest& manifest);

}  // namespace pipeshard
