#include "server/contexts/files.h"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "engine/base/util.h"
#include "engine/problem/context_file.h"
#include "server/contexts/page_io.h"

namespace ringfold {
namespace {

// No kernel writes the bytes after a token's scales, so they may be anybody's.
absl::Cord WithoutPadding(const KvFormat& format, int64_t begin, const absl::Cord& bytes) {
  const int64_t stride = format.token_bytes(),
                used = int64_t{format.heads} * (format.head_bytes() + 2);
  if (!format.is_float8 || (used == stride && !format.is_latent)) return bytes;
  std::string flat(bytes);
  for (int64_t token = -(begin % stride); token < std::ssize(flat); token += stride) {
    const auto clear = [&](Range some) {
      some = Intersect({0, std::ssize(flat)}, some.Shifted(token));
      std::fill_n(flat.begin() + some.begin, some.size(), '\0');
    };
    clear({used, stride});
    for (int64_t head = 0; format.is_latent && head < format.heads; ++head)
      clear({used - 2 * head - 1, used - 2 * head});
  }
  return absl::Cord(std::move(flat));
}

v1::ContextSpec SpecOf(const ContextFile& file) {
  v1::ContextSpec spec;
  spec.set_dtype(static_cast<v1::DataType>(file.shape.dtype));
  spec.set_kv_heads(file.shape.kv_heads);
  spec.set_head_dim(file.shape.head_dim);
  spec.set_value_dim(file.shape.value_dim);
  spec.set_latent(file.shape.is_latent);
  if (file.shape.is_float8) spec.set_storage(v1::STORAGE_FLOAT8_E4M3);
  spec.set_page_tokens(file.page_tokens);
  if (file.keep_tokens) spec.set_keep_tokens(*file.keep_tokens);
  return spec;
}

// For each page in turn: all the ranks, the emptiest first. Refuses what cannot fit.
absl::StatusOr<std::vector<int>> RanksFor(const ContextFile& file, const Scheduler& scheduler) {
  const int64_t pages = CeilDiv(file.length - file.evicted, file.page_tokens),
                world = scheduler.epoch->world();
  if (pages > PageTable::kMostPages)
    return Invalid("the context has ", pages, " pages; the limit is ", PageTable::kMostPages);
  std::vector<int> ranks(world);
  std::iota(ranks.begin(), ranks.end(), 0);
  const std::vector<int64_t> kept = scheduler.admission.load().kept;
  std::ranges::stable_sort(ranks, {}, [&](int rank) { return kept[rank]; });
  for (int64_t i = 0; i < world; ++i) {
    const int64_t tokens = CeilDiv(pages - i, world) * file.page_tokens;
    RETURN_IF_ERROR(scheduler.admission.CheckPages(ranks[i], tokens * file.shape.token_bytes()));
  }
  return ranks;
}

}  // namespace

absl::Status SaveContext(const ContextState& snapshot, Epoch& epoch,
                         absl::FunctionRef<absl::Status(absl::Cord)> write) {
  const v1::ContextSpec& spec = snapshot.spec;
  const ContextFile file{ShapeOf(spec), spec.page_tokens(),
                         spec.has_keep_tokens() ? std::optional(spec.keep_tokens()) : std::nullopt,
                         snapshot.table.length(), snapshot.table.evicted()};
  absl::Status status = write(absl::Cord(file.Header()));
  const PageIo::Take take = [&](int64_t begin, const absl::Cord& bytes) {
    return write(WithoutPadding(file.shape.format(), begin, bytes));
  };
  PageIo io(epoch);
  snapshot.table.ForEachPage([&](const PageIo::Page& page, int64_t bytes) {
    if (status.ok()) status = io.Read(page, {0, bytes}, take);
  });
  return status.ok() ? io.Finish() : status;
}

absl::StatusOr<v1::ContextInfo> LoadContext(
    Contexts& contexts, Scheduler& scheduler, const std::string& caller,
    absl::FunctionRef<absl::StatusOr<std::optional<absl::Cord>>()> read, KeepWaiting keep_waiting) {
  absl::Cord held;
  bool has_ended = false;
  const auto fill = [&](int64_t bytes) -> absl::Status {
    while (!has_ended && std::ssize(held) < bytes) {
      ASSIGN_OR_RETURN(std::optional<absl::Cord> more, read());
      has_ended = !more;
      if (more) held.Append(*std::move(more));
    }
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(fill(8));
  ASSIGN_OR_RETURN(const int64_t header_bytes,
                   ContextFile::HeaderBytes(std::string(held.Subcord(0, 8))));
  RETURN_IF_ERROR(fill(header_bytes));
  ASSIGN_OR_RETURN(const ContextFile file,
                   ContextFile::Parse(std::string(held.Subcord(0, header_bytes))));
  held.RemovePrefix(header_bytes);
  v1::ContextSpec spec = SpecOf(file);
  RETURN_IF_ERROR(CompleteSpec(spec, contexts.ttl_seconds()));
  ASSIGN_OR_RETURN(const std::vector<int> ranks, RanksFor(file, scheduler));

  const int64_t token_bytes = file.shape.token_bytes(), page_bytes = file.page_tokens * token_bytes;
  std::vector<PageIo::Page> pages;
  PageIo io(*scheduler.epoch);
  for (int64_t done = 0; done < file.data_bytes();) {
    const int64_t begin = done % page_bytes,
                  bytes = std::min({kMiB, page_bytes - begin, file.data_bytes() - done});
    RETURN_IF_ERROR(fill(bytes));
    if (std::ssize(held) < bytes) return file.CheckData(done + std::ssize(held));
    if (begin == 0) {
      const int rank = ranks[pages.size() % ranks.size()];
      ASSIGN_OR_RETURN(pages.emplace_back(),
                       contexts.NewPage(scheduler, rank, page_bytes, keep_waiting));
    }
    RETURN_IF_ERROR(io.Write(pages.back(), begin, held.Subcord(0, bytes)));
    held.RemovePrefix(bytes);
    done += bytes;
  }
  RETURN_IF_ERROR(fill(1));
  RETURN_IF_ERROR(file.CheckData(file.data_bytes() + std::ssize(held)));
  RETURN_IF_ERROR(io.Finish());
  const PageTable empty(contexts.slabs(), file.page_tokens, token_bytes);
  return contexts.Add(
      {.owner = caller, .spec = spec, .table = empty.Spliced({file.evicted, file.length}, pages)},
      keep_waiting);
}

}  // namespace ringfold
