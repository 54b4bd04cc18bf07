#include "server/contexts/records.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "engine/base/util.h"
#include "server/contexts/page_io.h"

namespace ringfold {
namespace {

// Once a round of pages is this quick, the next is sent in the pause.
constexpr double kShortRoundSeconds = 0.05;
constexpr int kMostRounds = 6;

class Sender {
 public:
  Sender(Contexts& contexts, Epoch& epoch, absl::FunctionRef<absl::Status(Record)> write)
      : contexts_(contexts), write_(write), io_(epoch) {}

  // The bytes that have not been sent, or were overwritten since.
  absl::Status SendPages() {
    RETURN_IF_ERROR(SendFreed());
    for (const std::string& id : contexts_.Ids()) {
      // To hold a page would make each step copy it, so it is held only while it is read.
      std::vector<std::pair<std::weak_ptr<Slabs::Page>, Range>> due;
      contexts_.Inspect(id, [&](const ContextState& context) {
        context.table.ForEachPage([&](const PageIo::Page& page, int64_t bytes) {
          Sent& sent = sent_[page->serial()];
          if (const int64_t rewrites = page->rewrites(); rewrites != sent.rewrites)
            sent = {rewrites};
          sent.page = page;
          if (sent.bytes < bytes)
            due.emplace_back(page, Range{std::exchange(sent.bytes, bytes), bytes});
        });
      });
      for (const auto& [weak, bytes] : due) {
        if (const PageIo::Page page = weak.lock()) RETURN_IF_ERROR(Send(page, bytes));
      }
    }
    return io_.Finish();
  }

  absl::Status SendTables() {
    for (state::v1::Context& context : contexts_.Records()) {
      Record record;
      *record.mutable_context() = std::move(context);
      RETURN_IF_ERROR(write_(std::move(record)));
    }
    Record last;
    last.mutable_end();
    return write_(std::move(last));
  }

 private:
  struct Sent {
    int64_t rewrites = 0, bytes = 0;
    std::weak_ptr<Slabs::Page> page;
  };

  // So that the other side needs no more room than this one.
  absl::Status SendFreed() {
    for (auto next = sent_.begin(); next != sent_.end();) {
      const auto sent = next++;
      if (!sent->second.page.expired()) continue;
      Record record;
      record.mutable_freed()->set_page(sent->first);
      sent_.erase(sent);
      RETURN_IF_ERROR(write_(std::move(record)));
    }
    return absl::OkStatus();
  }

  absl::Status Send(const PageIo::Page& page, Range bytes) {
    return io_.Read(page, bytes,
                    [this, serial = page->serial(), size = page->bytes()](int64_t begin,
                                                                          const absl::Cord& data) {
                      Record record;
                      state::v1::Piece& piece = *record.mutable_piece();
                      piece.set_page(serial);
                      piece.set_page_bytes(size);
                      piece.set_begin(begin);
                      piece.set_data(data);
                      return write_(std::move(record));
                    });
  }

  Contexts& contexts_;
  absl::FunctionRef<absl::Status(Record)> write_;
  absl::flat_hash_map<int64_t, Sent> sent_;  // By serial.
  PageIo io_;
};

class Receiver {
 public:
  Receiver(Contexts& contexts, Scheduler& scheduler, KeepWaiting keep_waiting)
      : contexts_(contexts),
        scheduler_(scheduler),
        keep_waiting_(keep_waiting),
        io_(*scheduler.epoch) {}

  void Take(const state::v1::Freed& freed) {
    pages_.erase(freed.page());
    has_freed_ = true;
  }

  absl::Status Take(const state::v1::Piece& piece) {
    PageIo::Page& page = pages_[piece.page()];
    if (piece.page_bytes() < 1 || piece.page_bytes() > int64_t{1} << 48)
      return Invalid("a page has no size");
    if (!page) {
      ASSIGN_OR_RETURN(const int rank, RankWithRoom(piece.page_bytes()));
      ASSIGN_OR_RETURN(page,
                       contexts_.NewPage(scheduler_, rank, piece.page_bytes(), keep_waiting_));
    }
    if (piece.begin() < 0 || piece.begin() > page->filled() ||
        std::ssize(piece.data()) > page->bytes() - piece.begin())
      return Invalid("a piece of a page leaves a gap, or lies outside it");
    return io_.Write(page, piece.begin(), piece.data());
  }

  absl::Status Take(const state::v1::Context& from) {
    const auto find_base = [&](const std::string& id) {
      const auto found = indices_.find(id);
      return found == indices_.end() ? nullptr : &received_[found->second].table;
    };
    const auto find_page = [&](int64_t name, int64_t) { return pages_[name]; };
    ASSIGN_OR_RETURN(ContextState context, FromRecord(from, contexts_.ttl_seconds(),
                                                      contexts_.slabs(), {find_base, find_page}));
    bool is_whole = true;
    context.table.ForEachPage(
        [&](const PageIo::Page& page, int64_t bytes) { is_whole &= page->filled() >= bytes; },
        /*skipped=*/std::max<int64_t>(from.shared_pages() - 1, 0));
    if (!is_whole) return Invalid("some of a context's tokens did not come");
    indices_[context.id] = received_.size();
    received_.push_back(std::move(context));
    return absl::OkStatus();
  }

  absl::Status End() {
    RETURN_IF_ERROR(io_.Finish());
    pages_.clear();  // Or a step would take each for shared, and copy it.
    return contexts_.Receive(std::move(received_));
  }

 private:
  // A context's pages come one after another, so taking the ranks in turn evens it out.
  absl::StatusOr<int> RankWithRoom(int64_t bytes) {
    if (std::exchange(has_freed_, false)) {
      RETURN_IF_ERROR(io_.Finish());
      contexts_.slabs().Flush();
    }
    absl::Status status;
    for (int left = scheduler_.epoch->world(); left > 0; --left) {
      rank_ = (rank_ + 1) % scheduler_.epoch->world();
      status = scheduler_.admission.CheckPages(rank_, bytes);
      if (status.ok()) return rank_;
    }
    return status;
  }

  Contexts& contexts_;
  Scheduler& scheduler_;
  int rank_ = 0;
  bool has_freed_ = false;
  KeepWaiting keep_waiting_;
  absl::flat_hash_map<int64_t, PageIo::Page> pages_;  // By the records' names.
  std::vector<ContextState> received_;
  absl::flat_hash_map<std::string, size_t> indices_;  // In received_, by id.
  PageIo io_;
};

}  // namespace

absl::Status SendContexts(Contexts& contexts, Epoch& epoch,
                          absl::FunctionRef<absl::Status(Record)> write,
                          absl::FunctionRef<absl::Status(absl::Status& departure)> commit) {
  Sender sender(contexts, epoch, write);
  for (int round = 0; round < kMostRounds; ++round) {
    const double start = Now();
    RETURN_IF_ERROR(sender.SendPages());
    if (Now() - start < kShortRoundSeconds) break;
  }
  contexts.Freeze(true);
  const absl::Cleanup thaw = [&] { contexts.Freeze(false); };
  RETURN_IF_ERROR(sender.SendPages());
  RETURN_IF_ERROR(sender.SendTables());
  absl::Status departure;
  RETURN_IF_ERROR(commit(departure));
  contexts.Depart(std::move(departure));
  return absl::OkStatus();
}

absl::Status ReceiveContexts(Contexts& contexts, Scheduler& scheduler,
                             absl::FunctionRef<absl::StatusOr<Record>()> read,
                             KeepWaiting keep_waiting) {
  Receiver receiver(contexts, scheduler, keep_waiting);
  while (true) {
    ASSIGN_OR_RETURN(const Record record, read());
    RETURN_IF_ERROR(CheckKnown(record));
    if (record.has_end()) return receiver.End();
    if (record.has_freed()) {
      receiver.Take(record.freed());
      continue;
    }
    RETURN_IF_ERROR(record.has_piece() ? receiver.Take(record.piece())
                                       : receiver.Take(record.context()));
  }
}

}  // namespace ringfold
