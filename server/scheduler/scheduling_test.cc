// Admission and the sequencer: what waits, and in which order it goes on.

#include <deque>
#include <future>
#include <random>
#include <vector>

#include "absl/synchronization/notification.h"
#include "gmock/gmock.h"
#include "server/scheduler/admission.h"
#include "server/scheduler/sequencer.h"

namespace ringfold {
namespace {

using Bytes = std::vector<int64_t>;

constexpr auto kForEver = [] { return absl::OkStatus(); };

using Outcome = absl::StatusOr<Admission::Reservation>;

// Returns once the request is in the queue.
std::future<Outcome> Enqueue(Admission& admission, const Bytes& bytes,
                             const absl::Notification* cancel = nullptr, const Bytes& pages = {}) {
  const auto waiting = std::make_shared<absl::Notification>();
  auto result = std::async(std::launch::async, [&admission, bytes, cancel, waiting, pages] {
    return admission.Reserve(
        bytes,
        [&] {
          if (!waiting->HasBeenNotified()) waiting->Notify();
          return cancel != nullptr && cancel->HasBeenNotified() ? absl::CancelledError()
                                                                : absl::OkStatus();
        },
        pages);
  });
  waiting->WaitForNotification();
  return result;
}

TEST(AdmissionTest, SmallRequestsPassALargeOneOnlyInRoomThatItWillNotNeed) {
  Admission admission(2, 100, 2);
  Outcome held = admission.Reserve({10, 60}, kForEver);
  auto large = Enqueue(admission, {10, 90});
  const Outcome passer = admission.Reserve({1, 6}, kForEver);
  EXPECT_TRUE(passer.ok());
  auto second = Enqueue(admission, {1, 6});
  EXPECT_EQ(admission.load().waiting, 2);
  EXPECT_EQ(admission.Reserve({1, 6}, kForEver).status().code(),
            absl::StatusCode::kResourceExhausted);

  held->reset();
  Outcome admitted = large.get();
  EXPECT_EQ(admission.load().reserved, (Bytes{11, 96}));
  admitted->reset();
  EXPECT_TRUE(second.get().ok());
  EXPECT_EQ(admission.load().reserved, (Bytes{1, 6}));
}

TEST(AdmissionTest, GivingUpLetsThoseBehindGoOn) {
  Admission admission(1, 100, 2);
  const Outcome held = admission.Reserve({50}, kForEver);
  absl::Notification cancel;
  auto first = Enqueue(admission, {90}, &cancel), second = Enqueue(admission, {15});
  cancel.Notify();
  EXPECT_EQ(first.get().status().code(), absl::StatusCode::kCancelled);
  const Outcome admitted = second.get();
  EXPECT_EQ(admission.load().reserved, Bytes{65});
}

TEST(AdmissionTest, AnAppendThatWaitsOrIsRefusedHarmsNobody) {
  Admission admission(1, 256, 4);
  Outcome prefill = admission.Reserve({147}, kForEver);
  auto append = Enqueue(admission, {20}, nullptr, {116});
  EXPECT_TRUE(admission.Reserve({5}, kForEver, {2}).ok());
  auto large = Enqueue(admission, {200});
  EXPECT_THAT(admission.Reserve({1}, kForEver, {240}).status().message(),
              testing::HasSubstr("the memory for contexts is full"));
  prefill->reset();
  EXPECT_TRUE(append.get().ok());  // And it fails later, so it keeps nothing.
  EXPECT_TRUE(large.get().ok());
  EXPECT_EQ(admission.load().kept, Bytes{0});
}

TEST(AdmissionTest, ReservationsAndPagesNeverPassTheLimitAndNoRoomIsWasted) {
  struct Held {
    Admission::Reservation reservation;
    int rank;
    int64_t bytes, pages;
  };
  for (int seed = 0; seed < 50; ++seed) {
    std::mt19937 random(seed);
    const auto below = [&](size_t end) { return static_cast<int>(random() % end); };
    Admission admission(2, 100, /*max_waiting=*/0);  // So what would wait is refused.
    std::vector<Held> held;
    Bytes reserved(2), kept(2), pledged(2);
    for (int step = 0; step < 400; ++step) {
      if (const int rank = below(2), action = below(5); action < 2) {
        Bytes bytes(2), pages(2);
        bytes[rank] = below(30);
        pages[rank] = int64_t{below(2)} * below(40);
        const int64_t both = bytes[rank] + pages[rank];
        const Outcome outcome = admission.Reserve(bytes, kForEver, pages);
        ASSERT_EQ(outcome.ok(), kept[rank] + reserved[rank] + both <= 100 &&
                                    kept[rank] + pledged[rank] + pages[rank] <= 90);
        if (!outcome.ok()) continue;
        held.push_back({*outcome, rank, both, pages[rank]});
        reserved[rank] += both;
        pledged[rank] += pages[rank];
      } else if (action == 2) {
        const int freed = below(kept[rank] / 4 + 1);
        admission.GiveBack(rank, freed);
        kept[rank] -= freed;
      } else if (!held.empty()) {
        const auto ended = held.begin() + below(held.size());
        if (action == 3) {
          admission.Keep(ended->reservation);
          kept[ended->rank] += ended->pages;
        }
        reserved[ended->rank] -= ended->bytes;
        pledged[ended->rank] -= ended->pages;
        held.erase(ended);
      }
      ASSERT_EQ(admission.load().reserved, reserved) << "seed " << seed;
      ASSERT_EQ(admission.load().kept, kept) << "seed " << seed;
    }
  }
}

// The share of ten simulated seconds that a long job gets, beside a decoder whose steps take a
// millisecond, with `pause` milliseconds between them.
double ShareOfLong(int pause) {
  constexpr int kTicks = 10'000, kTurn = 20;
  TimeShare share;
  int long_left = 0, long_ticks = 0, next_step = 0;
  for (int tick = 0; tick < kTicks; ++tick) {
    const bool has_step = tick >= next_step;
    if (long_left == 0 && share.MayRunLong(has_step) && (!has_step || tick % 2 == 0))
      long_left = kTurn;
    const bool long_runs = long_left > 0;
    if (long_runs) {
      --long_left;
      ++long_ticks;
    } else if (has_step) {
      next_step = tick + 1 + pause;
    }
    share.Advance(1e-3 * (tick + 1), /*had_long=*/true, has_step, long_runs);
  }
  return static_cast<double>(long_ticks) / kTicks;
}

TEST(TimeShareTest, ADecoderKeepsItsShareThroughBriefPausesOnly) {
  for (const int pause : {0, 1, 4}) EXPECT_NEAR(ShareOfLong(pause), 0.53, 0.05) << pause;
  EXPECT_GT(ShareOfLong(200), 0.9);
}

// Plays the two ranks.
class SequencerTest : public testing::Test {
 protected:
  // Returns once the job is with the sequencer.
  std::future<absl::Status> Start(int64_t job, int slices,
                                  double seconds = Sequencer::kSliceSeconds) {
    const auto started = std::make_shared<absl::Notification>();
    auto result = std::async(std::launch::async, [this, job, slices, seconds, started] {
      const Estimate estimate{.round_seconds = std::vector(slices, seconds)};
      Sequencer::Turns turns;
      return sequencer_.Run(
          job, {0, 2}, estimate,
          [&](double) {
            if (!started->HasBeenNotified()) started->Notify();
            if (!cancel_.HasBeenNotified()) return absl::OkStatus();
            cancel_seen_.Notify();
            return absl::CancelledError();
          },
          summaries_[job], turns);
    });
    started->WaitForNotification();
    return result;
  }

  // Reports the oldest slice done, and returns its job, or -1 if none is in flight.
  int64_t Complete() {
    absl::ReleasableMutexLock lock(mutex_);
    if (sent_.empty()) return -1;
    const rpc::RunSlice slice = sent_.front();
    sent_.pop_front();
    lock.Release();
    rpc::SliceDone done;
    done.set_sequence(slice.sequence());
    done.mutable_usage()->set_sent_bytes(1);
    for (const int rank : {1, 0}) sequencer_.OnSliceDone(rank, done);
    return slice.job();
  }

  absl::Mutex mutex_;
  std::deque<rpc::RunSlice> sent_;
  std::array<v1::Summary, 2> summaries_;
  absl::Notification cancel_, cancel_seen_;
  Sequencer sequencer_{2, [this](int rank, rpc::RunSlice slice) {
                         const absl::MutexLock lock(mutex_);
                         if (rank == 0) sent_.push_back(std::move(slice));
                       }};
};

TEST_F(SequencerTest, AShortJobFitsBetweenTheSlicesOfALongOne) {
  auto long_job = Start(0, 8), short_job = Start(1, 2);
  std::vector<int64_t> order;
  for (int64_t job = Complete(); job >= 0; job = Complete()) order.push_back(job);
  EXPECT_THAT(order, testing::ElementsAre(0, 0, 0, 1, 0, 1, 0, 0, 0, 0));
  EXPECT_EQ(long_job.get(), absl::OkStatus());
  EXPECT_EQ(short_job.get(), absl::OkStatus());
  EXPECT_EQ(summaries_[0].ranks(1).sent_bytes(), 8);
}

TEST_F(SequencerTest, AStepMakesTheSlicesOfALongJobFine) {
  auto long_job = Start(0, 8), step = Start(1, 1, 1e-3);
  while (long_job.wait_for(std::chrono::seconds(0)) != std::future_status::ready) Complete();
  EXPECT_EQ(step.get(), absl::OkStatus());
  EXPECT_GT(summaries_[0].ranks(1).sent_bytes(), 8);
}

TEST_F(SequencerTest, CancellingWaitsForTheSlicesInFlightAndStopsEarly) {
  constexpr int kSlices = 1'000'000;
  auto job = Start(0, kSlices);
  cancel_.Notify();
  cancel_seen_.WaitForNotification();
  EXPECT_EQ(job.wait_for(std::chrono::seconds(0)), std::future_status::timeout);
  while (Complete() >= 0) {
  }
  EXPECT_EQ(job.get().code(), absl::StatusCode::kCancelled);
  EXPECT_LT(summaries_[0].ranks(0).sent_bytes(), kSlices);
}

TEST_F(SequencerTest, AbortFailsJobsWithoutWaitingForRanks) {
  auto job = Start(0, 5);
  sequencer_.Abort(absl::UnavailableError("rank 1 died"));
  EXPECT_EQ(job.get(), absl::UnavailableError("rank 1 died"));
}

}  // namespace
}  // namespace ringfold
