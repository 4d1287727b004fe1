// Puts the input in place of a real checkpoint's manifest, and extracts the weights. An input that
// is the message inside a manifest is given a valid checksum first.
#include "pipeshard/base/check.h"
#include "pipeshard/launcher/job.h"
#include "pipeshard/plan/state/checkpoint_manifest.h"
#include "tests/fuzz/seeds.h"
#include "tests/fuzz/support.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  namespace fuzz = pipeshard::fuzz;
  const std::string& checkpoint = fuzz::ScratchCheckpoint();
  pipeshard::proto::Manifest message;
  if (message.ParseFromArray(data, static_cast<int>(size))) {
    PIPESHARD_CHECK(pipeshard::WriteManifest(checkpoint, message).ok());
  } else {
    fuzz::WriteFile(checkpoint + "/" + pipeshard::kManifestFile, fuzz::TextOf(data, size));
  }
  return fuzz::Judge(pipeshard::ExtractWeights(checkpoint, fuzz::ScratchPath("weights")).status());
}
