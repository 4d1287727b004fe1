#pragma once

#include <string>

namespace pipeshard {

// The HOST of HOST:PORT. An IPv6 address keeps its brackets.
std::string HostOf(const std::string& address);

bool IsBracketed(const std::string& host);
// Resolves no name: "localhost" is the only one that counts.
bool IsLoopback(const std::string& host);

}  // namespace pipeshard
