#ifndef RINGFOLD_SERVER_WORKER_STAND_IN_H_
#define RINGFOLD_SERVER_WORKER_STAND_IN_H_

#include <memory>
#include <string>
#include <utility>

#include "engine/runtime/backend.h"

namespace ringfold {

// Takes a backend's place in a job that it has no memory for. The other ranks have begun by then,
// and would wait for ever for this one's messages. So it takes part in the exchanges, all in one
// buffer that it got beforehand, and computes nothing. The job's results are then of no use.
class StandIn final : public Backend {
 public:
  // `buffer` is the backend's, and as large as any that such a job exchanges.
  StandIn(Backend& backend, std::shared_ptr<std::byte> buffer)
      : backend_(backend), buffer_(std::move(buffer)) {}

  // The only kind of schedule that it can run.
  static Schedule Fit(Schedule schedule) {
    for (Buffer& buffer : schedule.buffers) buffer.offset = 0;
    return schedule;
  }

  std::string Describe() const override { return backend_.Describe(); }
  Stream& stream(Lane lane) override { return backend_.stream(lane); }
  absl::StatusOr<std::unique_ptr<Launcher>> Compile(const Problem&, const Schedule&,
                                                    PageMemory) override {
    return std::make_unique<Idle>();
  }
  absl::StatusOr<std::shared_ptr<std::byte>> NewWorkspace(int64_t) override { return buffer_; }
  Slab& slab() override { return backend_.slab(); }
  CacheKernels& cache_kernels() override { return backend_.cache_kernels(); }

  absl::Status Upload(std::span<const Piece>, const std::byte*, std::span<std::byte>) override {
    return absl::OkStatus();
  }
  absl::Status Download(std::span<const Piece>, const std::byte*, std::byte*) override {
    return absl::InternalError("a job that was refused has no results");
  }

 private:
  struct Idle final : Launcher {
    absl::Status Begin(const Bases&, Stream&) override { return absl::OkStatus(); }
    void Launch(const Operation&, Portion, Stream&) override {}
  };

  Backend& backend_;
  const std::shared_ptr<std::byte> buffer_;
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_WORKER_STAND_IN_H_
