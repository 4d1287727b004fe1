#pragma once

#include <string>

namespace pipeshard {

// How a launcher and its workers know each other. With both a token and TLS, a call needs both.
struct Credentials {
  // A shared secret. Without the files below, the keys for TLS to daemons are derived from it.
  std::string token = {};

  // PEM files for mutual TLS: all three, or none.
  std::string authority_file = {};
  std::string certificate_file = {};
  std::string key_file = {};
};

}  // namespace pipeshard
