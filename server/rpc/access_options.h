#ifndef RINGFOLD_SERVER_RPC_ACCESS_OPTIONS_H_
#define RINGFOLD_SERVER_RPC_ACCESS_OPTIONS_H_

#include <string>

namespace ringfold {

// The paths are empty for none.
struct AccessOptions {
  std::string tls_cert, tls_key;
  std::string tls_client_ca;  // Makes TLS mutual.
  std::string token_file, operator_token_file;
  bool allow_unauthenticated = false;  // Beyond loopback.

  bool authenticates() const { return !tls_client_ca.empty() || !token_file.empty(); }
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_RPC_ACCESS_OPTIONS_H_
