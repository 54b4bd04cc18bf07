#include "server/contexts/page_io.h"

#include <algorithm>
#include <utility>

#include "engine/base/status.h"
#include "engine/base/util.h"

namespace ringfold {
namespace {

constexpr int64_t kPieceBytes = kMiB;
constexpr size_t kMostUnderWay = 6;

}  // namespace

PageIo::~PageIo() {
  for (Access& access : under_way_) epoch_.Await(std::move(access.question)).IgnoreError();
}

absl::Status PageIo::Read(const Page& page, Range bytes, const Take& take) {
  for (int64_t begin = bytes.begin; begin < bytes.end; begin += kPieceBytes) {
    rpc::PageAccess access;
    access.set_begin(begin);
    access.set_read_bytes(std::min(kPieceBytes, bytes.end - begin));
    RETURN_IF_ERROR(Send(page, std::move(access), take));
  }
  return absl::OkStatus();
}

absl::Status PageIo::Write(const Page& page, int64_t begin, const absl::Cord& bytes) {
  for (int64_t done = 0; done < std::ssize(bytes); done += kPieceBytes) {
    rpc::PageAccess access;
    access.set_begin(begin + done);
    access.set_data(bytes.Subcord(done, kPieceBytes));
    access.set_is_new(page->filled() == 0);
    page->NoteWrite(Range{0, std::ssize(access.data())}.Shifted(access.begin()));
    RETURN_IF_ERROR(Send(page, std::move(access), nullptr));
  }
  return absl::OkStatus();
}

absl::Status PageIo::Send(const Page& page, rpc::PageAccess access, Take take) {
  const int rank = page->rank();
  if (rank < 0) return absl::UnavailableError("the group has formed anew");
  const int64_t begin = access.begin();
  access.set_offset(page->offset());
  access.set_page_bytes(page->bytes());
  rpc::JobOrder order;
  *order.mutable_page() = std::move(access);
  under_way_.push_back({page, epoch_.Ask(rank, std::move(order)), begin, std::move(take)});
  return AwaitAllBut(kMostUnderWay);
}

absl::Status PageIo::AwaitAllBut(size_t count) {
  while (under_way_.size() > count) {
    Access access = std::move(under_way_.front());
    under_way_.pop_front();
    ASSIGN_OR_RETURN(const rpc::Answer answer, epoch_.Await(std::move(access.question)));
    RETURN_IF_ERROR(absl::Status(static_cast<absl::StatusCode>(answer.code()), answer.error()));
    if (access.take) RETURN_IF_ERROR(access.take(access.begin, answer.outputs()));
  }
  return absl::OkStatus();
}

}  // namespace ringfold
