// The command line, parsed. Choices have been checked; what they mean is for the commands.

#ifndef RINGFOLD_APP_FLAGS_H_
#define RINGFOLD_APP_FLAGS_H_

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "server/rpc/access_options.h"
#include "server/telemetry/log.h"

namespace ringfold::cli {

inline constexpr char kDefaultAddress[] = "127.0.0.1:7465";

struct DeviceFlags {
  std::string backend = "auto";
  int threads = 0;  // 0 shares the cores among the workers.
  std::string kernel = "auto";
  std::vector<int> gpus;  // By worker.

  bool operator==(const DeviceFlags&) const = default;
};

// A group to start.
struct GroupFlags {
  std::optional<int> workers;
  DeviceFlags device;
  std::string hardware = "local";
  std::optional<int64_t> memory_limit;
};

// What a client shows a server. The paths are empty for none.
struct CredentialFlags {
  bool tls = false;
  std::string tls_ca, tls_cert, tls_key, tls_server_name, token_file;
};

inline constexpr std::array<std::string_view, 4> kPathNames = {"auto", "routed", "direct",
                                                               "shared"};

// The server to call or, without one, a private group.
struct TargetFlags {
  std::optional<std::string> server;
  CredentialFlags credentials;
  GroupFlags group;
  std::string path = "auto";
  std::string label;
  std::optional<int> retries;
  std::optional<double> timeout;
};

struct FormatFlags {
  std::string layout = "bshd", lse_layout = "bhs", lse_base = "e", out_dtype;
};

struct AttentionFlags {
  bool causal = false;
  std::optional<double> scale;
  std::string window = "-1,-1", diagonal = "bottom-right";
  double softcap = 0, dropout = 0;
  std::optional<uint64_t> seed;
  std::vector<int64_t> block_size;
  FormatFlags format;
  int ulysses_degree = 0;
};

// A request from a file, or a made-up one of a given shape.
struct ShapeFlags {
  std::string input;
  std::string mask;  // A file with further tensors.
  int64_t batch = 1, tokens = 16384, heads = 4, head_dim = 128;
  std::optional<int64_t> kv_tokens, kv_heads, value_dim;
  std::vector<int64_t> documents;  // Their lengths, packed, in place of the batch.
  std::string dtype = "bfloat16";
};

struct OutputFlags {
  std::string path;
  std::optional<std::string> trace;
  bool json = false, quiet = false;
};

// Where workers take clients' shards.
struct ShardFlags {
  std::optional<std::string> listen;  // Or "off".
  std::string advertise;
};

struct ServeFlags {
  GroupFlags group;
  std::string listen = kDefaultAddress, metrics_listen = "127.0.0.1:9465";
  AccessOptions access;
  ShardFlags shards;
  std::string shared_memory;
  double context_ttl = 3600;
  std::optional<int> world_size;
  std::optional<std::string> join_listen;
  std::string join_secret_file;
  std::string hand_over_to, hand_over_listen, state_dir;
  bool no_copies = false;
  int max_waiting = 1024;
  double stall_timeout = 60, heartbeat_timeout = 10, progress_timeout = 12, drain_timeout = 25;
  double slow_step = 0.25;
  LogOptions log;
};

struct WorkerFlags {
  std::string join, join_secret_file, data_listen;
  AccessOptions access;
  ShardFlags shards;
  GroupFlags group;
  double drain_timeout = 25;
  LogOptions log;
};

// One of the processes that `serve` and `worker` start.
struct RankFlags {
  std::string join, data_listen;
  AccessOptions access;
  ShardFlags shards;
  bool local = false, loopback_only = false;
  bool no_reservation = false;  // Take a GPU's memory as it is needed, and not all at the start.
  int slot = 0;
  int64_t memory_limit = 0, copy_limit = 0;
  DeviceFlags device;
  LogOptions log;
};

struct SelftestFlags {
  GroupFlags group;
};

struct AttendFlags {
  std::string input, strategy = "auto";
  OutputFlags output;
  AttentionFlags attention;
  TargetFlags target;
};

struct BackwardFlags : AttendFlags {};

struct MergeFlags {
  std::vector<std::string> inputs;
  OutputFlags output;
  FormatFlags format;
  std::vector<int64_t> row_offsets;
  std::optional<int64_t> rows;
  TargetFlags target;
};

struct ServerFlags {
  std::string server = kDefaultAddress;
  CredentialFlags credentials;
  double timeout = 10;
};

struct StatusFlags : ServerFlags {
  bool json = false, follow = false;
  double interval = 1;
};

struct CancelFlags : ServerFlags {
  std::string id;
};

struct ContextsFlags {
  enum Action : uint8_t { kList, kDrop, kSave, kLoad };
  Action action = kList;
  std::vector<std::string> ids;
  std::string path;
  TargetFlags target{.server = kDefaultAddress};
  bool json = false;
};

struct PlanFlags {
  ShapeFlags shape;
  AttentionFlags attention;
  GroupFlags group;
  std::string strategy = "auto";
  std::optional<std::string> trace, svg;
  bool backward = false, verify = false, json = false;
};

struct BenchFlags {
  ShapeFlags shape;
  AttentionFlags attention;
  TargetFlags target;
  std::vector<std::string> strategies = {"ring",      "zigzag", "ulysses", "hybrid",
                                         "allgather", "heads",  "auto"};
  int repeats = 3;
  bool backward = false, context = false;
  bool json = false;
};

}  // namespace ringfold::cli

#endif  // RINGFOLD_APP_FLAGS_H_
