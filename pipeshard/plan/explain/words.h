// The phrases that the text and the page share.
#pragma once

#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "pipeshard/mesh/cluster.h"
#include "pipeshard/proto/plan.pb.h"

namespace pipeshard::explain {

// Valid UTF-8 that only shows itself: the bytes of control characters, of those that reorder text
// and of malformed sequences become "\xNN".
std::string Printable(absl::string_view text);

// A model's name for something, without its middle if it is long. It is not yet printable.
std::string Shortened(absl::string_view name);

// The module that an op of that name belongs to, likewise.
std::string ModuleName(absl::string_view name);

// "3", "0-7" or "0-3, 8, 10, ... 126", for ascending numbers.
std::string NumberList(const std::vector<int>& numbers);
// "stage 3" or "stages 0-7".
std::string Numbered(absl::string_view noun, const std::vector<int>& numbers,
                     absl::string_view suffix = "s");

std::vector<int> DevicesOf(const proto::Mesh& mesh);
std::string ShapeText(const proto::Mesh& mesh);  // "2x4".
std::string Percent(double part, double whole);  // "12%".
// "1.472 s": with enough digits to tell close plans apart.
std::string StepTime(double seconds);

// "a100-80gb and v100-16gb devices".
std::string DeviceKinds(const Cluster& cluster);
// "2 stages on 4 devices of 2 hosts, batch 8 as 4 microbatches, 1f1b".
std::string LayoutPhrase(const proto::Plan& plan);
// "3 of 4 weight tensors train (1.2M values), mse, adamw, fp32".
std::string WorkPhrase(const proto::Plan& plan);

// "h.*.bias" for "h.12.bias".
std::string WithoutNumbers(const std::string& name);

}  // namespace pipeshard::explain
