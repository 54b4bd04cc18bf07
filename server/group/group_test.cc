// The group's state machine, with the test playing the workers.

#include "server/group/group.h"

#include <atomic>
#include <memory>
#include <thread>
#include <utility>

#include "absl/time/clock.h"
#include "engine/base/util.h"
#include "engine/strategy/hardware.h"
#include "gmock/gmock.h"
#include "server/common/hardware_messages.h"

namespace ringfold {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

template <typename Condition>
void WaitUntil(Condition condition) {
  while (!condition()) absl::SleepFor(absl::Milliseconds(5));
}

// Joins, connects and beats on a thread of its own, until it is dismissed.
class FakeWorker final : public Member, public std::enable_shared_from_this<FakeWorker> {
 public:
  FakeWorker(Group& group, const std::string& host, int64_t memory_bytes) : group_(group) {
    greeting.set_version(kVersion);
    greeting.set_backend("cpu");
    greeting.set_host(host);
    *greeting.mutable_kernels() = ToMessages(Hardware().kernels);
    greeting.set_memory_bytes(memory_bytes);
  }

  absl::Status Join() {
    absl::Status status = group_.Enrol(shared_from_this());
    if (status.ok()) thread_ = std::thread(&FakeWorker::Run, this);
    return status;
  }
  void Stop() {
    Dismiss();
    if (thread_.joinable()) thread_.join();
  }

  const rpc::Hello& hello() const override { return greeting; }
  bool is_local() const override { return false; }
  void Send(rpc::JoinResponse order) override {
    epoch_ = order.epoch();
    if (!order.has_job()) (order.has_form() ? formed_ : assigned_) = true;
  }
  void Dismiss() override { dismissed = true; }

  rpc::Hello greeting;
  std::atomic<bool> connects = true, beats = true, leaving = false, dismissed = false;
  std::atomic<int64_t> slice = -1;

 private:
  void Run() {
    for (; !dismissed; absl::SleepFor(absl::Milliseconds(5))) {
      rpc::JoinRequest event;
      if (assigned_.exchange(false)) {
        event.mutable_opened();
      } else if (connects && formed_.exchange(false)) {
        event.mutable_connected();
      } else {
        event.mutable_heartbeat()->set_leaving(leaving);
        if (slice >= 0) event.mutable_heartbeat()->set_slice(slice);
      }
      event.set_epoch(epoch_);  // Last, since an order sets it before its flag.
      if (beats) group_.Hear(*this, event);
    }
    group_.Leave(*this);
  }

  Group& group_;
  std::atomic<int64_t> epoch_ = 0;
  std::atomic<bool> assigned_ = false, formed_ = false;
  std::thread thread_;
};

struct FakeWorkload final : Workload {
  FakeWorkload(std::shared_ptr<Epoch> epoch, Capabilities offered)
      : epoch(std::move(epoch)), offered(std::move(offered)) {}
  void Describe(v1::GetStatusResponse&) const override {}
  bool HasPages() const override { return false; }

  std::shared_ptr<Epoch> epoch;
  Capabilities offered;
};

class GroupTest : public testing::Test {
 protected:
  void Start() {
    group_ = std::make_unique<Group>(
        options_, metrics_, [](std::shared_ptr<Epoch> epoch, Capabilities offered) {
          return std::make_shared<FakeWorkload>(std::move(epoch), std::move(offered));
        });
  }
  std::shared_ptr<FakeWorkload> Acquire() {
    return std::static_pointer_cast<FakeWorkload>(*group_->Acquire());
  }
  void TearDown() override {
    for (const auto& worker : workers_) worker->Stop();
  }

  FakeWorker& Add(const std::string& host, int64_t memory_bytes = 100) {
    return *workers_.emplace_back(std::make_shared<FakeWorker>(*group_, host, memory_bytes));
  }
  std::shared_ptr<FakeWorkload> Form() {
    Start();
    EXPECT_EQ(Add("b", 70).Join(), absl::OkStatus());
    EXPECT_EQ(Add("a").Join(), absl::OkStatus());
    WaitUntil([&] { return group_->Acquire().ok(); });
    return Acquire();
  }
  static std::string FaultOf(const FakeWorkload& workload) {
    WaitUntil([&] { return !workload.epoch->status().ok(); });
    return std::string(workload.epoch->status().message());
  }
  std::string Reason() { return std::string(group_->Acquire().status().message()); }

  GroupOptions options_{.world = 2, .local_workers = 0, .backend = "cpu", .silence_seconds = 600};
  Metrics metrics_{2};
  std::unique_ptr<Group> group_;
  std::vector<std::shared_ptr<FakeWorker>> workers_;
};

TEST_F(GroupTest, SaysWhatIsMissingAndWhomItRefused) {
  options_.spans_hosts = true;
  Start();
  ASSERT_EQ(Add("a").Join(), absl::OkStatus());
  EXPECT_THAT(Reason(),
              HasSubstr("1 of 2 workers have joined (a: 1); 0 local and 1 remote are missing"));
  FakeWorker& odd = Add("b");
  odd.greeting.set_loopback_only(true);
  EXPECT_THAT(odd.Join().message(), HasSubstr("joined over loopback"));
  odd.greeting.set_backend("cuda");
  EXPECT_THAT(odd.Join().message(), HasSubstr("'cuda'; expected cpu"));
  odd.greeting.set_version("0.0.1");
  EXPECT_EQ(odd.Join().code(), absl::StatusCode::kFailedPrecondition);
  EXPECT_THAT(Reason(), HasSubstr("it refused a worker on 'b' of version '0.0.1'"));
}

TEST_F(GroupTest, KeepsPlacesForItsOwnWorkers) {
  options_.local_workers = 1;
  Start();
  ASSERT_EQ(Add("a").Join(), absl::OkStatus());
  EXPECT_EQ(Add("b").Join(), absl::UnavailableError("the group is full"));
}

TEST_F(GroupTest, OrdersRanksByHostAndTakesTheLeastMemory) {
  const auto workload = Form();
  EXPECT_EQ(workload->epoch->member(0).hello().host(), "a");
  EXPECT_EQ(workload->offered.memory_bytes, 70);
}

TEST_F(GroupTest, FormsAnewAfterADeath) {
  const auto workload = Form();
  workers_[0]->Stop();
  EXPECT_THAT(FaultOf(*workload), HasSubstr("rank 1 (b, pid 0) died"));
  for (const char* host : {"a", "b"}) {
    FakeWorker& worker = Add(host);
    WaitUntil([&] { return worker.Join().ok(); });
  }
  WaitUntil([&] { return group_->Acquire().ok(); });
  EXPECT_EQ(Acquire()->epoch->id(), 2);
  EXPECT_EQ(metrics_.restarts.Value(), 1);
}

TEST_F(GroupTest, BlamesASilentWorker) {
  options_.silence_seconds = 2;
  const auto workload = Form();
  workers_[1]->beats = false;
  EXPECT_THAT(FaultOf(*workload), HasSubstr("rank 0 (a, pid 0) sent no heartbeat"));
}

TEST_F(GroupTest, BlamesASliceThatHangs) {
  options_.progress_seconds = 1;
  const auto workload = Form();
  workers_[0]->slice = 3;
  EXPECT_EQ(FaultOf(*workload), "rank 1 (b, pid 0) made no progress for 1 s");
}

TEST_F(GroupTest, BlamesAWorkerThatDoesNotAnswer) {
  options_.progress_seconds = 0.7;
  const auto workload = Form();
  Epoch& epoch = *workload->epoch;
  Epoch::Question other = epoch.Ask(0, {});
  EXPECT_THAT(epoch.Await(epoch.Ask(1, {})).status().message(),
              HasSubstr("rank 1 (b, pid 0) took and gave no data"));
  EXPECT_EQ(epoch.Await(std::move(other)).status(), epoch.status());
}

TEST_F(GroupTest, GivesUpOnRanksThatCannotConnect) {
  options_.connect_seconds = 2;
  Start();
  ASSERT_EQ(Add("a").Join(), absl::OkStatus());
  FakeWorker& fenced = Add("b");
  fenced.connects = false;
  ASSERT_EQ(fenced.Join(), absl::OkStatus());
  WaitUntil([&] { return metrics_.restarts.Value() == 1; });
  EXPECT_THAT(Reason(), HasSubstr("rank 1 (b, pid 0) did not connect"));
}

TEST_F(GroupTest, ALeavingWorkerWaitsForTheCallsUnderWay) {
  auto workload = Form();
  workers_[0]->leaving = true;
  WaitUntil([&] { return !group_->Acquire().ok(); });
  EXPECT_THAT(Reason(), HasSubstr("rank 1 (b, pid 0) is leaving"));
  absl::SleepFor(absl::Seconds(1));  // For the watchdog to look.
  EXPECT_EQ(workload->epoch->status(), absl::OkStatus());
  workload.reset();
  WaitUntil([&] { return Reason().find("left") != std::string::npos; });
  EXPECT_EQ(metrics_.restarts.Value(), 0);
}

TEST(ProgressWatchTest, OnlyAGroupInWhichNothingAdvancesIsStuck) {
  ProgressWatch watch(3, 0);
  EXPECT_THAT(watch.StuckSince(1000), IsEmpty());  // It is idle.
  for (int second = 1; second <= 1000; ++second) {
    watch.Hear(0, 0, 8, second);
    watch.Hear(1, second, 7, second);  // One slice takes very long, but its tiles go by.
    watch.Hear(2, 0, 7, second);
    ASSERT_THAT(watch.StuckSince(second - 1), IsEmpty());
  }
  watch.Hear(1, 1000, 7, 1020);
  EXPECT_THAT(watch.StuckSince(1010), ElementsAre(1, 2));
}

}  // namespace
}  // namespace ringfold
