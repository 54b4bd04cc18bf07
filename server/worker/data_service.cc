#include "server/worker/data_service.h"

#include <new>

#include "absl/cleanup/cleanup.h"
#include "engine/base/status.h"
#include "ringfold/internal/v1/worker.grpc.pb.h"

namespace ringfold {
namespace {

using JobStream = grpc::ServerReaderWriter<rpc::RunJobResponse, rpc::RunJobRequest>;

absl::Status StreamEnded() { return absl::CancelledError("the job's stream ended"); }

absl::Status Obey(const rpc::RunJobRequest& order, RankJob& job, JobStream& stream) {
  if (order.has_data()) return job.Write(order.data().tensor(), order.data().bytes());
  rpc::RunJobResponse reply;
  reply.set_epoch(order.epoch());
  const auto send = [&] { return stream.Write(reply) ? absl::OkStatus() : StreamEnded(); };
  for (const int output : order.collect().outputs()) {
    RETURN_IF_ERROR(job.Read(output, [&](const absl::Cord& bytes) {
      reply.mutable_data()->set_tensor(output);
      reply.mutable_data()->set_bytes(bytes);
      return send();
    }));
  }
  if (order.has_collect()) return absl::OkStatus();
  if (order.has_share()) RETURN_IF_ERROR(job.Share(order.share()));
  ASSIGN_OR_RETURN(*reply.mutable_tally(), job.Tally(order.has_seal()));
  return send();
}

class DataService final : public rpc::WorkerService::Service {
 public:
  DataService(Session& session, const GroupSecret& secret) : session_(session), secret_(secret) {}

  grpc::Status RunJob(grpc::ServerContext* context, JobStream* stream) override {
    try {
      return ToGrpc(Serve(*context, *stream));
    } catch (const std::bad_alloc&) {
      return ToGrpc(absl::ResourceExhaustedError("cannot allocate the job's plan or messages"));
    }
  }

 private:
  absl::Status Serve(grpc::ServerContext& context, JobStream& stream) {
    RETURN_IF_ERROR(secret_.Check(context));
    rpc::RunJobRequest first;
    if (!stream.Read(&first)) return StreamEnded();
    ASSIGN_OR_RETURN(const std::shared_ptr<RankJob> job,
                     session_.Open(first.epoch(), first.start()));
    first.mutable_start()->clear_descriptors();
    const absl::Cleanup drop = [&] { session_.Drop(first.start().job()); };

    // The coordinator ends the stream only when no more slices will come.
    for (rpc::RunJobRequest order; stream.Read(&order);) RETURN_IF_ERROR(Obey(order, *job, stream));
    return absl::OkStatus();
  }

  Session& session_;
  const GroupSecret& secret_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeDataService(Session& session, const GroupSecret& secret) {
  return std::make_unique<DataService>(session, secret);
}

}  // namespace ringfold
