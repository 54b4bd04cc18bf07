#include "tests/cuda/fixture.h"

#include <future>

#include "kernels/cuda/driver/cuda_stream.h"
#include "tests/support/engines.h"

namespace ringfold::cuda {

using reference::Case;
using reference::Outputs;
using test::LocalGroup;

Gpu OpenGpu(int index) { return Gpu::Open(fake::Driver(), index).value(); }

std::vector<std::unique_ptr<Transport>> Connect(int world, double exchange_seconds,
                                                const NcclApi& api) {
  std::vector<std::unique_ptr<Transport>> transports;
  std::vector<std::string> addresses;
  for (int rank = 0; rank < world; ++rank) {
    transports.push_back(
        CreateNcclTransport(api, OpenGpu(rank),
                            {.is_root = rank == 0, .exchange_seconds = exchange_seconds})
            .value());
    addresses.push_back(transports.back()->address());
  }
  std::vector<std::future<absl::Status>> joins(world);
  for (int rank = 0; rank < world; ++rank) {
    joins[rank] = std::async(std::launch::async,
                             [&, rank] { return transports[rank]->Connect(1, rank, addresses); });
  }
  for (auto& join : joins) EXPECT_EQ(join.get(), absl::OkStatus());
  return transports;
}

std::unique_ptr<Backend> OpenBackend(int index) {
  return CreateBackend(OpenGpu(index), {}).value();
}

LocalGroup MakeGroup(int world, const BackendOptions& options, double exchange_seconds) {
  return {Connect(world, exchange_seconds),
          [&](int rank) { return CreateBackend(OpenGpu(rank), options).value(); }};
}

Ranks::Ranks(int world, const BackendOptions& options)
    : engines(test::MakeEngines(Connect(world), [&](int rank) {
        return CreateBackend(OpenGpu(rank), options).value();
      })) {
  for (int rank = 0; rank < world; ++rank) {
    handles.emplace_back(CreateStream(OpenGpu(rank), /*high_priority=*/false).value(),
                         fake::Driver().cuStreamDestroy);
    streams.push_back(engines[rank]->Adopt(handles.back().get()).value());
  }
}

std::string Judge(const Case& c, const Outputs& outputs) {
  return reference::Oracle(c).Judge(outputs, /*weights_are_rounded=*/true);
}

std::string Try(LocalGroup& group, const Case& c, Strategy strategy, int64_t portions) {
  const LocalGroup::Job job = group.Load(c, strategy);
  const absl::Status status = LocalGroup::Run(job, LocalGroup::SlicesOf(job, portions));
  return status.ok() ? Judge(c, LocalGroup::Collect(job)) : std::string(status.message());
}

bool HaveTheSameBits(const Outputs& a, const Outputs& b) {
  return a.out.data == b.out.data && a.lse.data == b.lse.data && a.dk.data == b.dk.data &&
         a.dv.data == b.dv.data;
}

}  // namespace ringfold::cuda
