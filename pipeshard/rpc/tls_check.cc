#include "pipeshard/rpc/tls_check.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/x509.h>

#include <string>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "pipeshard/base/status.h"
#include "pipeshard/rpc/openssl.h"

namespace pipeshard {
namespace {

absl::StatusOr<Owned<X509>> FirstCertificate(const std::string& path, const std::string& text) {
  Owned<X509> certificate(PEM_read_bio_X509(ReaderOf(text).get(), nullptr, NoPassphrase, nullptr),
                          X509_free);
  if (certificate != nullptr) return certificate;
  return InvalidArgument(path, " holds no certificate in PEM form");
}

absl::StatusOr<Owned<EVP_PKEY>> FirstKey(const std::string& path, const std::string& text) {
  Owned<EVP_PKEY> key(PEM_read_bio_PrivateKey(ReaderOf(text).get(), nullptr, NoPassphrase, nullptr),
                      EVP_PKEY_free);
  if (key != nullptr) return key;
  if (absl::StrContains(text, "ENCRYPTED")) {
    return InvalidArgument(path, " needs a passphrase; `openssl pkey` writes a copy without one");
  }
  return InvalidArgument(path, " holds no private key in PEM form");
}

absl::Status CheckDates(const std::string& path, const X509& certificate) {
  if (X509_cmp_current_time(X509_get0_notAfter(&certificate)) < 0) {
    return InvalidArgument("the certificate in ", path, " has expired");
  }
  if (X509_cmp_current_time(X509_get0_notBefore(&certificate)) > 0) {
    return InvalidArgument("the certificate in ", path, " is not valid yet; check the clock");
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckTlsFiles(const Credentials& files, const Secrets& secrets) {
  const absl::Cleanup forget_errors = [] { ERR_clear_error(); };
  RETURN_IF_ERROR(FirstCertificate(files.authority_file, secrets.authority).status());
  ASSIGN_OR_RETURN(const auto own, FirstCertificate(files.certificate_file, secrets.certificate));
  ASSIGN_OR_RETURN(const auto key, FirstKey(files.key_file, secrets.key));
  if (X509_check_private_key(own.get(), key.get()) != 1) {
    return InvalidArgument(files.key_file, " is not the key of ", files.certificate_file);
  }
  return CheckDates(files.certificate_file, *own);
}

}  // namespace pipeshard
