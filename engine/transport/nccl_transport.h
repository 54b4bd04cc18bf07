// The transport for GPU memory. It takes only a GpuStream.

#ifndef RINGFOLD_ENGINE_TRANSPORT_NCCL_TRANSPORT_H_
#define RINGFOLD_ENGINE_TRANSPORT_NCCL_TRANSPORT_H_

#include <nccl.h>

#include <cstdint>
#include <memory>
#include <string>

#include "engine/runtime/transport.h"
#include "kernels/cuda/driver/gpu.h"

// clang-format off
#define RINGFOLD_NCCL_FUNCTIONS(F) \
  F(ncclGetVersion) F(ncclGetErrorString) F(ncclGetLastError) F(ncclGetUniqueId) \
  F(ncclCommInitRankConfig) F(ncclCommGetAsyncError) F(ncclCommAbort) \
  F(ncclGroupStart) F(ncclGroupEnd) F(ncclSend) F(ncclRecv)
// clang-format on

namespace ringfold::cuda {

struct NcclApi {
  RINGFOLD_FUNCTION_TABLE(RINGFOLD_NCCL_FUNCTIONS)
};

absl::StatusOr<NcclApi> LoadNccl();
// For example "2.30.7".
std::string NcclVersion(const NcclApi& api);

// Switches off, unless the user has set them, the features that sends and receives never use and
// whose set-up can fail. Call it before any thread is started.
void SetNcclDefaults();

// Keeps NCCL's sockets to one network interface, unless NCCL_SOCKET_IFNAME names some already. Make
// it before there are threads, since only replacing a variable is safe beside their reads.
class NcclInterface {
 public:
  NcclInterface();
  // NCCL reads it once, for the process's first transport.
  void Choose(const std::string& name) const;

 private:
  bool is_ours_;
};

// What NCCL takes of a GPU's memory while a group forms. It is about 1.3 GiB with 8 ranks.
inline constexpr int64_t kNcclBytes = int64_t{3} << 29;

struct NcclOptions {
  // Whether this rank makes the communicator's id, which is its address. One rank must.
  bool is_root = false;
  double connect_seconds = 120;
  // For one exchange, beyond what its bytes could take. A dead peer may raise no error.
  double exchange_seconds = 60;
  // An abort can hang, and does until every CUDA graph that has captured an exchange is destroyed.
  // If this is set, the process then exits. Otherwise only the transport's destructor waits for it.
  bool exits_if_abort_hangs = true;
};

absl::StatusOr<std::unique_ptr<Transport>> CreateNcclTransport(const NcclApi& api, const Gpu& gpu,
                                                               const NcclOptions& options);

}  // namespace ringfold::cuda

#endif  // RINGFOLD_ENGINE_TRANSPORT_NCCL_TRANSPORT_H_
