// The hosts, with the mesh of each of their devices.
#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "pipeshard/base/units.h"
#include "pipeshard/plan/explain/charts.h"
#include "pipeshard/plan/explain/markup.h"
#include "pipeshard/plan/explain/words.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard::explain {
namespace {

constexpr int kMostHosts = 128;
constexpr int kMostDevices = 2048;
constexpr int kMeshColours = 8;
constexpr int kMostLegendEntries = 16;

std::string MeshStyle(int mesh) { return absl::StrCat("mesh", mesh % kMeshColours); }

std::string DeviceHtml(const Facts& facts, int device, const DevicePlace& place) {
  if (!place.mesh.valid()) {
    return absl::StrFormat("<b class=\"idle\" title=\"device %d: idle\">-</b>", device);
  }
  const int mesh = place.mesh.value();
  const MeshPlace own = PlaceIn(MeshOf(facts.plan, place.mesh), place.position);
  std::vector<int> indices(own.shape.size());
  for (int axis = 0; axis < std::ssize(indices); ++axis) indices[axis] = own.IndexAlong(axis);
  return absl::StrFormat("<b class=\"%s\" title=\"device %d: mesh %d, at (%s)\">%d</b>",
                         MeshStyle(mesh), device, mesh, absl::StrJoin(indices, ", "), mesh);
}

std::string MeshLegend(const Facts& facts) {
  if (facts.plan.meshes_size() > kMostLegendEntries) return "";
  std::vector<std::pair<std::string, std::string>> entries;
  entries.reserve(facts.meshes.size());
  for (int mesh = 0; mesh < facts.plan.meshes_size(); ++mesh) {
    entries.emplace_back(MeshStyle(mesh),
                         absl::StrCat("mesh ", mesh, " (", ShapeText(facts.plan.meshes(mesh)),
                                      "): ", Numbered("stage", facts.meshes[mesh].stages)));
  }
  return Legend(entries);
}

}  // namespace

std::string DeviceMap(const Facts& facts) {
  const std::vector<DevicePlace> places = DevicePlaces(facts.plan);
  const int devices = static_cast<int>(places.size());
  std::string hosts;
  int device = 0;
  for (int host = 0; host < kMostHosts && device < std::min(devices, kMostDevices); ++host) {
    absl::StrAppend(&hosts, "<div>", Element("small", absl::StrCat("host ", host)));
    const int end = std::min(device + facts.plan.devices_per_host(host), kMostDevices);
    for (; device < end; ++device) hosts += DeviceHtml(facts, device, places[device]);
    hosts += "</div>\n";
  }
  std::string hint = "Each square is a device, and shows the number of its mesh.";
  if (device < devices) {
    absl::StrAppend(&hint, " These are the first ", device, " of ", Plural(devices, "device"), ".");
  }
  return absl::StrCat("<div class=\"hosts", devices > 64 ? " many" : "", "\">\n", hosts, "</div>\n",
                      MeshLegend(facts), Element("p", hint, "hint"));
}

}  // namespace pipeshard::explain
