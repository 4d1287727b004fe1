#include "pipeshard/rpc/authority.h"

#include <openssl/ec.h>
#include <openssl/err.h>
#include <openssl/evp.h>
#include <openssl/pem.h>
#include <openssl/rand.h>
#include <openssl/x509v3.h>

#include <utility>

#include "pipeshard/base/status.h"
#include "pipeshard/rpc/openssl.h"

namespace pipeshard {
namespace {

constexpr size_t kSeedBytes = 32;
constexpr const char* kAuthorityName = "pipeshard authority";

absl::Status Failure(absl::string_view what) {
  const char* reason = ERR_reason_error_string(ERR_get_error());
  ERR_clear_error();
  return absl::InternalError(
      absl::StrCat("OpenSSL could not ", what, ": ", absl::NullSafeStringView(reason)));
}

const unsigned char* AsUnsigned(const char* text) {
  return reinterpret_cast<const unsigned char*>(text);
}
unsigned char* AsUnsigned(std::string& text) {
  return reinterpret_cast<unsigned char*>(text.data());
}

template <typename Write>
absl::StatusOr<std::string> PemOf(const Write& write) {
  const Owned<BIO> memory(BIO_new(BIO_s_mem()), BIO_free_all);
  if (memory == nullptr || write(memory.get()) != 1) return Failure("write PEM");
  std::string text(BIO_ctrl_pending(memory.get()), '\0');
  BIO_read(memory.get(), text.data(), static_cast<int>(text.size()));
  return text;
}

Owned<EVP_PKEY> SigningKey(const std::string& seed) {
  return {
      EVP_PKEY_new_raw_private_key(EVP_PKEY_ED25519, nullptr, AsUnsigned(seed.data()), seed.size()),
      EVP_PKEY_free};
}

bool SetName(X509_NAME* name, const char* text) {
  return X509_NAME_add_entry_by_txt(name, "CN", MBSTRING_ASC, AsUnsigned(text), -1, -1, 0) == 1;
}

bool AddExtension(X509* certificate, int kind, const std::string& value) {
  const Owned<X509_EXTENSION> extension(X509V3_EXT_conf_nid(nullptr, nullptr, kind, value.c_str()),
                                        X509_EXTENSION_free);
  return extension != nullptr && X509_add_ext(certificate, extension.get(), -1) == 1;
}

bool SetRole(X509* certificate, bool is_authority) {
  if (!SetName(X509_get_subject_name(certificate),
               is_authority ? kAuthorityName : kAutomaticTlsName))
    return false;
  if (is_authority) return AddExtension(certificate, NID_basic_constraints, "critical,CA:TRUE");
  return AddExtension(certificate, NID_basic_constraints, "critical,CA:FALSE") &&
         AddExtension(certificate, NID_subject_alt_name, absl::StrCat("DNS:", kAutomaticTlsName));
}

absl::StatusOr<std::string> Sign(EVP_PKEY* subject, EVP_PKEY* signer) {
  const Owned<X509> owner(X509_new(), X509_free);
  X509* certificate = owner.get();
  uint64_t serial = 0;
  const bool is_signed =
      certificate != nullptr && subject != nullptr && signer != nullptr &&
      RAND_bytes(reinterpret_cast<unsigned char*>(&serial), sizeof(serial)) == 1 &&
      X509_set_version(certificate, X509_VERSION_3) == 1 &&
      ASN1_INTEGER_set_uint64(X509_get_serialNumber(certificate), serial | 1) == 1 &&
      ASN1_TIME_set_string_X509(X509_getm_notBefore(certificate), "19700101000000Z") == 1 &&
      ASN1_TIME_set_string_X509(X509_getm_notAfter(certificate), "99991231235959Z") == 1 &&
      SetName(X509_get_issuer_name(certificate), kAuthorityName) &&
      SetRole(certificate, /*is_authority=*/subject == signer) &&
      X509_set_pubkey(certificate, subject) == 1 && X509_sign(certificate, signer, nullptr) > 0;
  if (!is_signed) return Failure("sign a certificate");
  return PemOf([&](BIO* out) { return PEM_write_bio_X509(out, certificate); });
}

}  // namespace

absl::StatusOr<KeyPair> KeyPair::Generate() {
  const Owned<EVP_PKEY> key(EVP_PKEY_Q_keygen(nullptr, nullptr, "EC", "P-256"), EVP_PKEY_free);
  if (key == nullptr) return Failure("make a key");
  KeyPair pair;
  ASSIGN_OR_RETURN(pair.private_key, PemOf([&](BIO* out) {
                     return PEM_write_bio_PrivateKey(out, key.get(), nullptr, nullptr, 0, nullptr,
                                                     nullptr);
                   }));
  ASSIGN_OR_RETURN(pair.public_key,
                   PemOf([&](BIO* out) { return PEM_write_bio_PUBKEY(out, key.get()); }));
  return pair;
}

absl::StatusOr<Authority> Authority::Random() {
  std::string seed(kSeedBytes, '\0');
  if (RAND_priv_bytes(AsUnsigned(seed), kSeedBytes) != 1) return Failure("draw a key");
  return FromSeed(std::move(seed));
}

absl::StatusOr<Authority> Authority::FromToken(const std::string& token) {
  // scrypt's N, r and p: 32 MiB, three times over.
  constexpr uint64_t kCost = 1 << 15;
  constexpr uint64_t kBlockSize = 8;
  constexpr uint64_t kPasses = 3;
  constexpr uint64_t kMostBytes = 64 << 20;
  constexpr absl::string_view kSalt = "pipeshard authority 1";
  std::string seed(kSeedBytes, '\0');
  if (EVP_PBE_scrypt(token.data(), token.size(), AsUnsigned(kSalt.data()), kSalt.size(), kCost,
                     kBlockSize, kPasses, kMostBytes, AsUnsigned(seed), seed.size()) != 1) {
    return Failure("derive a key from the token");
  }
  return FromSeed(std::move(seed));
}

absl::StatusOr<Authority> Authority::FromSeed(std::string seed) {
  const Owned<EVP_PKEY> key = SigningKey(seed);
  Authority authority;
  ASSIGN_OR_RETURN(authority.certificate_, Sign(key.get(), key.get()));
  authority.seed_ = std::move(seed);
  return authority;
}

absl::StatusOr<std::string> Authority::Certify(const std::string& public_key) const {
  const Owned<EVP_PKEY> key(
      PEM_read_bio_PUBKEY(ReaderOf(public_key).get(), nullptr, NoPassphrase, nullptr),
      EVP_PKEY_free);
  return Sign(key.get(), SigningKey(seed_).get());
}

absl::Status Authority::Enroll(Secrets& secrets) const {
  ASSIGN_OR_RETURN(KeyPair pair, KeyPair::Generate());
  ASSIGN_OR_RETURN(secrets.certificate, Certify(pair.public_key));
  secrets.key = std::move(pair.private_key);
  secrets.authority = certificate_;
  secrets.is_automatic = true;
  return absl::OkStatus();
}

absl::StatusOr<Secrets> WithTokenTls(Secrets secrets) {
  if (secrets.uses_tls() || secrets.token.empty()) return secrets;
  ASSIGN_OR_RETURN(const Authority authority, Authority::FromToken(secrets.token));
  RETURN_IF_ERROR(authority.Enroll(secrets));
  return secrets;
}

}  // namespace pipeshard
