#include "pipeshard/mesh/cluster_file.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "google/protobuf/io/tokenizer.h"
#include "google/protobuf/text_format.h"
#include "pipeshard/base/check.h"
#include "pipeshard/base/file.h"
#include "pipeshard/base/status.h"
#include "pipeshard/base/units.h"
#include "pipeshard/mesh/cluster_figures.h"
#include "pipeshard/mesh/host_addresses.h"
#include "pipeshard/mesh/virtual_mesh.h"
#include "pipeshard/proto/cluster.pb.h"

namespace pipeshard {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using google::protobuf::TextFormat;
using File = proto::ClusterFile;

constexpr int kVersion = 1;
constexpr int64_t kMaxFileBytes = int64_t{32} << 20;  // Enough for every host to differ.
constexpr Figure kSpeed = {"speed", 1, 1e-6, 1e6};

absl::Status CheckSize(int64_t bytes) {
  if (bytes <= kMaxFileBytes) return absl::OkStatus();
  return InvalidArgument("a cluster file has at most ", FormatBytes(kMaxFileBytes), ", not ",
                         FormatBytes(bytes));
}

const FieldDescriptor* FieldOf(const Message& message, const char* name) {
  const FieldDescriptor* field = message.GetDescriptor()->FindFieldByName(name);
  PIPESHARD_CHECK(field != nullptr);
  return field;
}

class FirstError : public google::protobuf::io::ErrorCollector {
 public:
#if GOOGLE_PROTOBUF_VERSION < 4022000
  void AddError(int line, int column, const std::string& message) override {
#else
  void RecordError(int line, int column, absl::string_view message) override {
#endif
    constexpr size_t kMostShown = 200;
    const bool has_unit = absl::StartsWith(message, "Need space between number and identifier");
    status.Update(InvalidArgument(
        "line ", line + 1, ", column ", column + 1, ": ",
        has_unit ? "a number takes no unit, since its field names one, as in `memory_gib: 16`"
                 : message.substr(0, kMostShown)));
  }

  absl::Status status;
};

// A message of the file, with the lines of its fields.
class Section {
 public:
  Section(const Message& message, const TextFormat::ParseInfoTree* lines, int line)
      : message_(message), lines_(lines), line_(line) {}

  Section Nested(const char* name, const Message& nested, int index = -1) const {
    return {nested, lines_->GetTreeForNested(FieldOf(message_, name), index), LineOf(name, index)};
  }

  // Puts the field's line before an error, or the section's if the field is left out.
  template <typename Result>
  Result AtField(const char* name, Result result) const {
    return At(absl::StrCat("line ", LineOf(name) + 1), std::move(result));
  }

  // If the section has the figure, passes `store` its amount.
  template <typename Store>
  absl::Status Read(const Figure& figure, const Store& store) const {
    const FieldDescriptor* field = FieldOf(message_, figure.name);
    if (!message_.GetReflection()->HasField(message_, field)) return absl::OkStatus();
    const double amount = message_.GetReflection()->GetDouble(message_, field);
    RETURN_IF_ERROR(AtField(figure.name, figure.Check(amount)));
    store(amount);
    return absl::OkStatus();
  }

  absl::Status ReadInto(const Figure& figure, double& target) const {
    return Read(figure, [&](double amount) { target = Rounded(amount * figure.unit); });
  }

 private:
  int LineOf(const char* name, int index = -1) const {
    if (lines_ == nullptr) return line_;
    return std::max(line_, lines_->GetLocation(FieldOf(message_, name), index).line);
  }

  const Message& message_;
  const TextFormat::ParseInfoTree* lines_;  // Null for a section that is left out.
  int line_;
};

absl::Status ReadDevice(const Section& section, DeviceSpec& device) {
  double speed = 1;
  RETURN_IF_ERROR(section.ReadInto(kSpeed, speed));
  for (const DeviceFigure& figure : DeviceFigures()) {
    RETURN_IF_ERROR(section.Read(figure, [&](double amount) { figure.Set(amount, device); }));
    if (!figure.is_rate || speed == 1) continue;
    figure.Set(figure.Get(device) * speed, device);
    RETURN_IF_ERROR(section.AtField(kSpeed.name, figure.Check(figure.Get(device))));
  }
  return absl::OkStatus();
}

absl::Status ReadLink(const Section& section, Link& link) {
  RETURN_IF_ERROR(section.ReadInto(kLinkBytes, link.bytes_per_second));
  RETURN_IF_ERROR(section.ReadInto(kLinkBits, link.bytes_per_second));
  return section.ReadInto(kLinkLatency, link.latency_seconds);
}

// `first` is the file's first entry.
absl::Status CheckAddresses(const File::Hosts& hosts, const File::Hosts& first) {
  constexpr size_t kMaxAddressBytes = 320;
  if (hosts.address().empty() != first.address().empty()) {
    return InvalidArgument("these hosts have ", first.address().empty() ? "an" : "no",
                           " address, unlike the first; give one to every host, or to none");
  }
  if (hosts.has_count() && !hosts.address().empty() && hosts.count() != hosts.address_size()) {
    return InvalidArgument("count is ", hosts.count(), ", but these hosts have ",
                           Plural(hosts.address_size(), "address", "es"),
                           "; give one for each, and leave count out");
  }
  for (const std::string& address : hosts.address()) {
    if (address.empty() || address.size() > kMaxAddressBytes ||
        !std::ranges::all_of(address, absl::ascii_isgraph)) {
      return InvalidArgument(
          "an address is one host's, in 1 to ", kMaxAddressBytes,
          " ASCII characters without spaces; list several as [\"a:1\", \"b:1\"]");
    }
  }
  return absl::OkStatus();
}

// `room` is how many more devices the cluster may have.
absl::Status AddHosts(const File::Hosts& hosts, const Section& section, int64_t& room,
                      Cluster& cluster) {
  const int count = hosts.has_count() ? hosts.count() : std::max(1, hosts.address_size());
  if (count < 1) {
    return section.AtField("count", InvalidArgument("count must be at least 1, not ", count));
  }
  if (hosts.devices() < 1) {
    return section.AtField("devices",
                           InvalidArgument("hosts need `devices: N`, with N at least 1"));
  }
  room -= int64_t{count} * hosts.devices();
  if (room < 0) {
    return section.AtField("devices", InvalidArgument("a cluster may have at most ",
                                                      VirtualMesh::kMaxDevices, " devices"));
  }
  ASSIGN_OR_RETURN(
      Cluster preset,
      section.AtField("kind", PresetCluster(hosts.has_kind() ? hosts.kind() : "cpu", 1, 1)));
  RETURN_IF_ERROR(ReadDevice(section, preset.device));
  for (Link Cluster::*link : {&Cluster::inside_host, &Cluster::between_hosts}) {
    if (cluster.devices_per_host.empty() || preset.*link < cluster.*link) {
      cluster.*link = preset.*link;
    }
  }
  cluster.devices_per_host.insert(cluster.devices_per_host.end(), count, hosts.devices());
  cluster.device_of_host.insert(cluster.device_of_host.end(), count, preset.device);
  return absl::OkStatus();
}

absl::StatusOr<Cluster> ReadCluster(const File& file, const Section& top) {
  if (file.hosts().empty()) {
    return InvalidArgument("it has no hosts; add a line such as `hosts { count: 2 devices: 4 }`");
  }
  Cluster cluster;
  int64_t room = VirtualMesh::kMaxDevices;
  for (int i = 0; i < file.hosts_size(); ++i) {
    const Section section = top.Nested("hosts", file.hosts(i), i);
    RETURN_IF_ERROR(section.AtField("count", CheckAddresses(file.hosts(i), file.hosts(0))));
    RETURN_IF_ERROR(AddHosts(file.hosts(i), section, room, cluster));
  }
  cluster.device = cluster.device_of_host[0];
  if (std::ranges::count(cluster.device_of_host, cluster.device) ==
      std::ssize(cluster.device_of_host)) {
    cluster.device_of_host.clear();
  }
  RETURN_IF_ERROR(ReadLink(top.Nested("inside_host", file.inside_host()), cluster.inside_host));
  RETURN_IF_ERROR(
      ReadLink(top.Nested("between_hosts", file.between_hosts()), cluster.between_hosts));
  RETURN_IF_ERROR(top.ReadInto(kStepOverhead, cluster.step_overhead_seconds));
  return cluster;
}

void WriteDevice(const DeviceSpec& device, File::Hosts& hosts) {
  hosts.set_kind(device.kind);
  for (const DeviceFigure& figure : DeviceFigures()) {
    File::Hosts::GetReflection()->SetDouble(&hosts, FieldOf(hosts, figure.name),
                                            figure.Get(device));
  }
}

absl::StatusOr<Cluster> Parse(absl::string_view text, File& file) {
  RETURN_IF_ERROR(CheckSize(std::ssize(text)));
  absl::ConsumePrefix(&text, "\xEF\xBB\xBF");
  if (absl::StrContains(text, '\0')) {
    return InvalidArgument("it holds zero bytes, as UTF-16 does; save it as UTF-8 text");
  }
  FirstError error;
  TextFormat::ParseInfoTree lines;
  TextFormat::Parser parser;
  parser.RecordErrorsTo(&error);
  parser.WriteLocationsTo(&lines);
  // To the parser only \n ends a comment.
  const std::string lf_text = absl::StrReplaceAll(text, {{"\r\n", "\n"}, {"\r", "\n"}});
  static_cast<void>(parser.ParseFromString(lf_text, &file));  // `error` has the outcome.
  const Section top(file, &lines, 0);
  // Another version explains fields that are unknown here.
  if (file.has_version() && file.version() != kVersion) {
    return top.AtField("version", InvalidArgument("this release reads version ", kVersion,
                                                  " of cluster files, not ", file.version()));
  }
  RETURN_IF_ERROR(error.status);
  return ReadCluster(file, top);
}

absl::StatusOr<Cluster> Load(const std::string& path, File& parsed) {
  ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(path));
  RETURN_IF_ERROR(At(path, CheckSize(file.size())));
  ASSIGN_OR_RETURN(const std::string text, file.Read(0, file.size()));
  return At(path, Parse(text, parsed));
}

}  // namespace

absl::StatusOr<Cluster> ParseCluster(absl::string_view text) {
  File file;
  return Parse(text, file);
}

absl::StatusOr<Cluster> LoadCluster(const std::string& path) {
  File file;
  return Load(path, file);
}

absl::StatusOr<std::vector<std::string>> LoadHostAddresses(const std::string& path) {
  File file;
  RETURN_IF_ERROR(Load(path, file).status());
  std::vector<std::string> addresses;
  for (const File::Hosts& hosts : file.hosts()) {
    addresses.insert(addresses.end(), hosts.address().begin(), hosts.address().end());
  }
  return addresses;
}

std::string PrintCluster(const Cluster& cluster) { return PrintClusterAt(cluster, {}); }

std::string PrintClusterAt(const Cluster& cluster, const std::vector<std::string>& addresses) {
  File file;
  file.set_version(kVersion);
  File::Hosts* hosts = nullptr;
  for (int host = 0; host < std::ssize(cluster.devices_per_host); ++host) {
    if (hosts == nullptr || cluster.devices_per_host[host] != hosts->devices() ||
        cluster.DeviceOf(host) != cluster.DeviceOf(host - 1)) {
      hosts = file.add_hosts();
      hosts->set_devices(cluster.devices_per_host[host]);
      WriteDevice(cluster.DeviceOf(host), *hosts);
    }
    if (addresses.empty()) {
      hosts->set_count(hosts->count() + 1);
    } else {
      hosts->add_address(addresses[host]);
    }
  }
  const auto in_unit = [](const Figure& figure, double value) {
    return Rounded(value / figure.unit);
  };
  File::Link& inside = *file.mutable_inside_host();
  inside.set_gigabytes_per_second(in_unit(kLinkBytes, cluster.inside_host.bytes_per_second));
  inside.set_latency_microseconds(in_unit(kLinkLatency, cluster.inside_host.latency_seconds));
  File::Link& between = *file.mutable_between_hosts();
  between.set_gigabits_per_second(in_unit(kLinkBits, cluster.between_hosts.bytes_per_second));
  between.set_latency_microseconds(in_unit(kLinkLatency, cluster.between_hosts.latency_seconds));
  file.set_step_overhead_microseconds(in_unit(kStepOverhead, cluster.step_overhead_seconds));
  std::string text;
  PIPESHARD_CHECK(TextFormat::PrintToString(file, &text));
  return text;
}

}  // namespace pipeshard
