#include "pipeshard/cli/credential_flags.h"

#include <cstdlib>

#include "absl/strings/ascii.h"
#include "pipeshard/cli/flags.h"
#include "pipeshard/launcher/providers/local_workers.h"
#include "pipeshard/rpc/caller.h"

namespace pipeshard::cli {

void AddCredentialFlags(CLI::App& command, Credentials& credentials) {
  // A secret that is mounted into the environment often ends in a newline.
  credentials.token = std::string(
      absl::StripAsciiWhitespace(absl::NullSafeStringView(std::getenv(kTokenVariable))));
  command.option_defaults()->group("Security");
  AddFlag(command, "--token-file", "FILE", credentials.token, ReadTokenFile,
          "Holds the secret that every call carries (default: $PIPESHARD_TOKEN)");
  AddFlag(command, "--tls-ca", "FILE", credentials.authority_file, ParseText,
          "For mutual TLS: the authority that signed the others' certificates");
  AddFlag(command, "--tls-cert", "FILE", credentials.certificate_file, ParseText,
          "For mutual TLS: this side's certificate");
  AddFlag(command, "--tls-key", "FILE", credentials.key_file, ParseText,
          "For mutual TLS: that certificate's key");
}

std::vector<NamedPath> CredentialFiles(const CLI::App& command) {
  std::vector<NamedPath> files;
  for (const std::string name : {"--token-file", "--tls-ca", "--tls-cert", "--tls-key"}) {
    const CLI::Option* flag = command.get_option_no_throw(name);
    if (flag != nullptr && flag->count() > 0) {
      files.push_back({"the file of " + name, flag->results().back()});
    }
  }
  return files;
}

}  // namespace pipeshard::cli
