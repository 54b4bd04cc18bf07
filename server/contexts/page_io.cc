#include "server/contexts/page_io.h"

#include <algorithm>
#include <utility>

#include "engine/base/status.h"
#include "engine/base/util.h"

namespace ringfold {
namespace {

constexpr int64_t kPieceBytes = kMiB;
// An access weighs its bytes, but no less than this.
constexpr int64_t kLeastWeight = 16 << 10, kMostWeight = 6 * kPieceBytes;

absl::Status NoPlace() { return absl::UnavailableError("the group has formed anew"); }

Epoch::Question Answered(const absl::StatusOr<absl::Cord>& bytes) {
  rpc::Answer answer;
  answer.set_outputs(bytes.value_or(absl::Cord()));
  std::promise<absl::StatusOr<rpc::Answer>> promise;
  promise.set_value(bytes.ok() ? absl::StatusOr<rpc::Answer>(std::move(answer)) : bytes.status());
  return {.answer = promise.get_future()};
}

}  // namespace

PageIo::~PageIo() {
  for (Access& access : under_way_) epoch_.Await(std::move(access.question)).IgnoreError();
}

absl::Status PageIo::Read(const Page& page, Range bytes, const Take& take) {
  const auto places = page->Locate();
  const auto place = std::ranges::find_if(places, [](const Slabs::Place& x) { return !!x.site; });
  if (place == places.end()) return NoPlace();
  for (int64_t begin = bytes.begin; begin < bytes.end; begin += kPieceBytes) {
    const int64_t size = std::min(kPieceBytes, bytes.end - begin);
    rpc::PageAccess access;
    if (place != places.begin()) access.set_vault_file(rpc::VAULT_FILE_COPIES);
    access.set_offset(place->offset);
    access.set_page_bytes(page->bytes());
    access.set_begin(begin);
    access.set_read_bytes(size);
    RETURN_IF_ERROR(
        Send(place->site, std::move(access), page, [take, size](int64_t from, absl::Cord read) {
          return std::ssize(read) == size
                     ? take(from, std::move(read))
                     : absl::DataLossError("the contexts' file 'copies' is truncated");
        }));
  }
  return absl::OkStatus();
}

absl::Status PageIo::Write(const Page& page, int64_t begin, const absl::Cord& bytes) {
  const Slabs::Place home = page->Locate()[Slabs::kHome];
  for (int64_t done = 0; done < std::ssize(bytes); done += kPieceBytes) {
    rpc::PageAccess access;
    access.set_offset(home.offset);
    access.set_page_bytes(page->bytes());
    access.set_begin(begin + done);
    access.set_data(bytes.Subcord(done, kPieceBytes));
    access.set_is_new(page->filled() == 0);
    page->NoteWrite(Range{0, std::ssize(access.data())}.Shifted(access.begin()));
    if (home.site) RETURN_IF_ERROR(Send(home.site, std::move(access), page, nullptr));
  }
  return WriteCopies(page, begin, bytes);
}

absl::Status PageIo::WriteCopies(const Page& page, int64_t begin, const absl::Cord& bytes) {
  const auto places = page->Locate();
  for (const auto& [site, offset] : std::span(places).subspan(Slabs::kPeer)) {
    if (site) RETURN_IF_ERROR(WriteFile(site, rpc::VAULT_FILE_COPIES, offset + begin, bytes, page));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> PageIo::ReadFile(const Site& site, rpc::VaultFile file) {
  std::string bytes;
  for (int64_t asked = 0; std::ssize(bytes) == asked; asked += kPieceBytes) {
    rpc::PageAccess access;
    access.set_vault_file(file);
    access.set_begin(asked);
    access.set_read_bytes(kPieceBytes);
    RETURN_IF_ERROR(Finish());
    RETURN_IF_ERROR(Send(site, std::move(access), nullptr, [&](int64_t, const absl::Cord& read) {
      absl::AppendCordToString(read, &bytes);
      return absl::OkStatus();
    }));
    RETURN_IF_ERROR(Finish());
  }
  return bytes;
}

absl::Status PageIo::WriteFile(const Site& site, rpc::VaultFile file, int64_t begin,
                               const absl::Cord& bytes, const Page& owner) {
  for (int64_t done = 0; done < std::ssize(bytes); done += kPieceBytes) {
    rpc::PageAccess access;
    access.set_vault_file(file);
    access.set_begin(begin + done);
    access.set_data(bytes.Subcord(done, kPieceBytes));
    RETURN_IF_ERROR(Send(site, std::move(access), owner, nullptr));
  }
  return absl::OkStatus();
}

absl::Status PageIo::ClearFile(const Site& site, rpc::VaultFile file) {
  rpc::PageAccess access;
  access.set_vault_file(file);
  access.set_clear(true);
  return Send(site, std::move(access), nullptr, nullptr);
}

absl::Status PageIo::Send(const Site& site, rpc::PageAccess access, const Page& page, Take take) {
  const int64_t begin = access.begin(),
                weight = std::max(kLeastWeight, access.read_bytes() + std::ssize(access.data()));
  rpc::JobOrder order;
  *order.mutable_page() = std::move(access);
  Epoch::Question question = site.folder != nullptr ? Answered(site.folder->Obey(order.page()))
                                                    : epoch_.Ask(site.rank, std::move(order));
  under_way_.push_back({page, std::move(question), begin, weight, std::move(take)});
  weight_ += weight;
  return AwaitAllBut(kMostWeight);
}

absl::Status PageIo::AwaitAllBut(int64_t weight) {
  while (weight_ > weight) {
    Access access = std::move(under_way_.front());
    under_way_.pop_front();
    weight_ -= access.weight;
    ASSIGN_OR_RETURN(const rpc::Answer answer, epoch_.Await(std::move(access.question)));
    RETURN_IF_ERROR(absl::Status(static_cast<absl::StatusCode>(answer.code()), answer.error()));
    if (access.take) RETURN_IF_ERROR(access.take(access.begin, answer.outputs()));
  }
  return absl::OkStatus();
}

}  // namespace ringfold
