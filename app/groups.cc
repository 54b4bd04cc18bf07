#include "app/groups.h"

#include <cstdlib>
#include <utility>

#include "app/credentials.h"
#include "app/devices.h"
#include "engine/base/small_file.h"
#include "engine/base/status.h"
#include "engine/base/util.h"
#include "google/protobuf/json/json.h"
#include "kernels/cuda/cudnn_kernel.h"
#include "kernels/cuda/kernel_set.h"
#include "server/common/hardware_messages.h"

namespace ringfold::cli {
namespace {

// A profile that names no kernels has the CPU's or, if its transfers overlap compute, an H100's.
Hardware WithUsualKernels(Hardware hardware) {
  if (hardware.overlaps && hardware.kernels == Hardware().kernels)
    hardware.kernels = cuda::KernelSet(cuda::CudnnKernel(nullptr, {})).families;
  return hardware;
}

absl::StatusOr<Hardware> ReadHardwareFile(const std::string& path) {
  ASSIGN_OR_RETURN(const std::string text, ReadSmallFile("as a file", path));
  v1::Hardware message;
  message.set_name(path);
  v1::Hardware given;
  if (const absl::Status parsed = google::protobuf::json::JsonStringToMessage(text, &given);
      !parsed.ok()) {
    return Invalid(Quote(path),
                   " is not a profile in JSON, saved as UTF-8: ", Quote(parsed.message()));
  }
  message.MergeFrom(given);
  return ReadHardware(message);
}

}  // namespace

absl::StatusOr<Hardware> LoadHardware(const std::string& profile) {
  if (std::optional<Hardware> named = HardwareNamed(profile))
    return WithUsualKernels(*std::move(named));
  absl::StatusOr<Hardware> read = ReadHardwareFile(profile);
  return read.ok() ? absl::StatusOr<Hardware>(WithUsualKernels(*std::move(read)))
                   : Invalid("--hardware takes local, ", kHardwareNames, " or a file; ",
                             read.status().message());
}

absl::StatusOr<LocalWorkers> ToLocalWorkers(const GroupFlags& flags, const LogOptions& log,
                                            int cpu_workers) {
  constexpr int64_t kWorkspacePercent = 80;
  ASSIGN_OR_RETURN(const Placement placement,
                   Place(flags.device, flags.workers.value_or(0), cpu_workers));
  const int64_t limit =
      flags.memory_limit.value_or(placement.memory_bytes / 100 * kWorkspacePercent);
  LocalWorkers workers{
      placement.backend,
      placement.workers,
      {"rank", "--backend=" + placement.backend, absl::StrCat("--memory-limit=", limit),
       "--log-level=" + log.level, "--log-format=" + log.format}};
  workers.arguments.insert(workers.arguments.end(), placement.worker_arguments.begin(),
                           placement.worker_arguments.end());
  return workers;
}

absl::StatusOr<ServerOptions> ToServerOptions(const GroupFlags& flags, const LogOptions& log) {
  LocalWorkers workers{flags.device.backend};
  if (flags.workers == 0 && flags.device != DeviceFlags{workers.backend})
    return Invalid("--threads, --gpus and --kernel are for local workers, and --workers is 0");
  if (flags.workers != 0 || workers.backend == "auto") {
    ASSIGN_OR_RETURN(workers, ToLocalWorkers(flags, log, /*cpu_workers=*/2));
  }
  const int count = flags.workers.value_or(workers.count);
  ServerOptions options{.workers = count,
                        .world = count,
                        .backend = workers.backend,
                        .worker_arguments = workers.arguments};
  options.measure_hardware = flags.hardware == "local";
  // The measurement starts from the nearest profile.
  const std::string nearest = options.backend == "cuda" ? "h100-nvlink" : "cpu";
  ASSIGN_OR_RETURN(options.hardware,
                   LoadHardware(options.measure_hardware ? nearest : flags.hardware));
  int64_t& limit = options.hardware.memory_bytes;
  if (options.measure_hardware) limit = 0;
  if (flags.memory_limit && (limit == 0 || *flags.memory_limit < limit))
    limit = *flags.memory_limit;
  return options;
}

absl::StatusOr<Target> OpenTarget(const TargetFlags& flags, bool needs_rates,
                                  const LogOptions& log) {
  StartLogging(log, "ringfold");
  const char* span = std::getenv("TRACEPARENT");
  const CallOptions call{
      .timeout = flags.timeout ? absl::Seconds(*flags.timeout) : absl::InfiniteDuration(),
      .retries = flags.retries,
      .label = flags.label,
      .traceparent = span == nullptr ? "" : span,
      .path = static_cast<Path>(std::ranges::find(kPathNames, flags.path) - kPathNames.begin())};
  if (flags.server) {
    ASSIGN_OR_RETURN(const ClientOptions credentials, ReadCredentials(flags.credentials));
    return Target{nullptr, Client(*flags.server, credentials), call};
  }

  ASSIGN_OR_RETURN(ServerOptions options, ToServerOptions(flags.group, log));
  options.listen = "127.0.0.1:0";
  options.measure_hardware &= needs_rates;
  options.worker_arguments.emplace_back("--no-reservation");  // The GPU may well be in use.
  ASSIGN_OR_RETURN(std::unique_ptr<Server> server,
                   Server::Start(options, [] { return absl::OkStatus(); }));
  const Client client(server->address());
  return Target{std::move(server), client, call};
}

}  // namespace ringfold::cli
