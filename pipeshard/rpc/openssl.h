// What this folder's users of OpenSSL share.
#pragma once

#include <openssl/bio.h>

#include <memory>
#include <string>

namespace pipeshard {

template <typename Object>
using Owned = std::unique_ptr<Object, void (*)(Object*)>;

// Without it, OpenSSL would ask at the terminal.
inline int NoPassphrase(char* /*buffer*/, int /*size*/, int /*is_writing*/, void* /*data*/) {
  return -1;
}

inline Owned<BIO> ReaderOf(const std::string& text) {
  return {BIO_new_mem_buf(text.data(), static_cast<int>(text.size())), BIO_free_all};
}

}  // namespace pipeshard
