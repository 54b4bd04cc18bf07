#include "client/head_groups.h"

#include <algorithm>
#include <array>
#include <functional>
#include <numeric>
#include <set>
#include <thread>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/synchronization/mutex.h"
#include "engine/base/status.h"
#include "engine/base/util.h"

namespace ringfold {
namespace {

// For less, the kernels lose more from fewer heads than the overlap gains.
constexpr int64_t kLeastBytes = 256 * kMiB;
constexpr int kMostGroups = 4;

// Counted from the end, as -1 and so on, or 0 for a tensor that all the heads share.
int HeadAxis(const TensorInfo& tensor, const v1::Format& format) {
  const auto is_one_of = [&](std::initializer_list<std::string_view> names) {
    return absl::c_linear_search(names, tensor.name);
  };
  if (is_one_of({"q", "k", "v", "out", "dout", "dq", "dk", "dv"}))
    return format.layout() == v1::LAYOUT_BHSD ? -3 : -2;
  if (tensor.name == "lse") return format.lse_layout() == v1::LSE_LAYOUT_BSH ? -1 : -2;
  if (is_one_of({"attn_mask", "block_mask"}))
    return tensor.rank() >= 3 && tensor.shape[tensor.rank() - 3] > 1 ? -3 : 0;
  return is_one_of({"sinks", "alibi_slopes", "dsinks"}) ? -1 : 0;
}

// One group's part of a tensor. In the whole, it is one of every `groups` runs of bytes.
struct Part {
  int64_t run_bytes = 0;
  int group = 0, groups = 1;

  // `info` is the part's.
  static Part Of(const TensorInfo& info, int axis, int group, int groups) {
    return {std::reduce(info.shape.end() + axis, info.shape.end(),
                        static_cast<int64_t>(SizeOf(info.dtype)), std::multiplies()),
            group, groups};
  }

  // Calls move(offset in the whole, piece) for each piece of `bytes`, which are from `offset` on.
  template <typename Bytes, typename Move>
  absl::Status ForEach(int64_t offset, Bytes bytes, const Move& move) const {
    while (!bytes.empty()) {
      const int64_t within = offset % run_bytes;
      const int64_t size = std::min(run_bytes - within, std::ssize(bytes));
      RETURN_IF_ERROR(
          move((offset - within) * groups + group * run_bytes + within, bytes.first(size)));
      offset += size;
      bytes = bytes.subspan(size);
    }
    return absl::OkStatus();
  }
};

// What the groups' threads share. The mutex guards all of it, and the whole's sink.
struct Shared {
  absl::Mutex mutex;
  absl::Status failure;
  bool has_begun = false;
  int uploaded = 0, finished = 0;
  std::array<std::array<double, kMostGroups>, 3> progress = {};  // By phase and group.
};

class Group final : public TensorSink {
 public:
  Group(const HeadsCall& whole, int index, int count, Shared& shared)
      : whole_(whole), index_(index), count_(count), shared_(shared), call_(whole.call) {
    for (const TensorSource& input : whole.inputs) {
      TensorSource& own = inputs_.emplace_back(input);
      const int axis = HeadAxis(input.info, whole.options.format());
      if (axis == 0) continue;
      own.info.shape.end()[axis] /= count;
      own.bytes /= count;
      own.read = [&input, part = Part::Of(own.info, axis, index, count)](int64_t offset,
                                                                         std::span<std::byte> to) {
        return part.ForEach(offset, to, input.read);
      };
    }
    call_.on_progress = std::bind_front(&Group::Note, this);
  }

  absl::StatusOr<v1::Summary> Run(
      absl::FunctionRef<absl::StatusOr<v1::Summary>(const HeadsCall&)> send) {
    // Side by side, all the uploads would end late.
    const auto is_due = [this] { return shared_.uploaded >= index_; };
    absl::ReleasableMutexLock waiting(shared_.mutex, absl::Condition(&is_due));
    const absl::Status failure = shared_.failure;
    waiting.Release();
    absl::StatusOr<v1::Summary> summary =
        failure.ok() ? send({inputs_, whole_.options, *this, call_}) : failure;
    const absl::MutexLock lock(shared_.mutex);
    shared_.failure.Update(summary.status());
    shared_.uploaded = std::max(shared_.uploaded, index_ + 1);
    ++shared_.finished;
    return summary;
  }

  absl::Status Begin(const std::vector<TensorInfo>& tensors) override {
    std::vector<TensorInfo> wholes = tensors;
    parts_.clear();
    for (TensorInfo& tensor : wholes) {
      const int axis = HeadAxis(tensor, whole_.options.format());
      if (axis == 0 || tensor.rank() < -axis)
        return absl::InternalError(absl::StrCat(Describe(tensor), ", and has no heads"));
      parts_.push_back(Part::Of(tensor, axis, index_, count_));
      tensor.shape.end()[axis] *= count_;
    }
    const absl::MutexLock lock(shared_.mutex);
    if (!std::exchange(shared_.has_begun, true))
      shared_.failure.Update(whole_.results.Begin(wholes));
    return shared_.failure;
  }

  absl::Status Write(int tensor, int64_t offset, std::span<const std::byte> bytes) override {
    const absl::MutexLock lock(shared_.mutex);
    RETURN_IF_ERROR(shared_.failure);
    return parts_[tensor].ForEach(offset, bytes,
                                  std::bind_front(&TensorSink::Write, &whole_.results, tensor));
  }

  bool takes_any_order() const override { return true; }

 private:
  void Note(CallPhase phase, double fraction) {
    const absl::MutexLock lock(shared_.mutex);
    if (phase != CallPhase::kUpload || fraction == 1)
      shared_.uploaded = std::max(shared_.uploaded, index_ + 1);
    double& known = shared_.progress.at(static_cast<size_t>(phase)).at(index_);
    known = std::max(known, fraction);
  }

  const HeadsCall& whole_;
  const int index_, count_;
  Shared& shared_;
  CallOptions call_;
  std::vector<TensorSource> inputs_;
  std::vector<Part> parts_;  // Of the results.
};

// Adds the work and the times, which are the doubles.
void AddDoubles(const google::protobuf::Message& part, google::protobuf::Message& to) {
  const google::protobuf::Reflection& fields = *to.GetReflection();
  for (int i = 0; i < to.GetDescriptor()->field_count(); ++i) {
    const google::protobuf::FieldDescriptor* field = to.GetDescriptor()->field(i);
    if (field->type() == google::protobuf::FieldDescriptor::TYPE_DOUBLE)
      fields.SetDouble(&to, field, fields.GetDouble(to, field) + fields.GetDouble(part, field));
  }
}

void Add(const v1::Summary& part, v1::Summary& to) {
  AddDoubles(part, to);
  AddDoubles(part.phases(), *to.mutable_phases());
  for (int rank = 0; rank < std::min(to.ranks_size(), part.ranks_size()); ++rank) {
    v1::RankUsage& usage = *to.mutable_ranks(rank);
    AddDoubles(part.ranks(rank), usage);
    usage.set_sent_bytes(usage.sent_bytes() + part.ranks(rank).sent_bytes());
  }
}

}  // namespace

int CountHeadGroups(const HeadsCall& whole) {
  const v1::AttendOptions& options = whole.options;
  // Dropout depends on a head's number, and these strategies divide the heads among the workers.
  constexpr std::array kByHead = {v1::STRATEGY_ULYSSES, v1::STRATEGY_HYBRID, v1::STRATEGY_HEADS};
  if (options.dropout() != 0 || options.reporting().timeline() ||
      absl::c_linear_search(kByHead, options.strategy()) || whole.call.direct ||
      whole.call.shared_results != nullptr || !whole.results.is_in_memory())
    return 1;
  int64_t groups = kMostGroups, bytes = 0;
  std::set<int64_t> heads;
  for (const TensorSource& input : whole.inputs) {
    const TensorInfo& info = input.info;
    const int axis = HeadAxis(info, options.format());
    if (!input.is_in_memory || input.shared || !CheckSize(info).ok() ||
        input.bytes != info.bytes() || info.rank() < -axis)
      return 1;
    if (axis != 0) groups = std::gcd(groups, info.shape.end()[axis]);
    if (axis != 0 && info.name != "k" && info.name != "v") heads.insert(info.shape.end()[axis]);
    bytes += input.bytes;
    if (info.name == "q") bytes += info.elements() * SizeOf(DType::kFloat32);  // For the results.
  }
  // A mask with too few heads must be refused, and a group's part of it might broadcast.
  return bytes >= kLeastBytes && heads.size() == 1 ? static_cast<int>(groups) : 1;
}

absl::StatusOr<v1::Summary> RunByHeadGroups(
    const HeadsCall& whole, int groups,
    absl::FunctionRef<absl::StatusOr<v1::Summary>(const HeadsCall&)> send) {
  Shared shared;
  std::vector<absl::StatusOr<v1::Summary>> summaries(groups);
  std::vector<std::jthread> threads;
  threads.reserve(groups);
  for (int i = 0; i < groups; ++i)
    threads.emplace_back([&, i] { summaries[i] = Group(whole, i, groups, shared).Run(send); });

  // Progress is told on the calling thread.
  decltype(shared.progress) told = {};
  for (bool is_over = false; !is_over;) {
    const auto has_event = [&] { return shared.finished == groups || shared.progress != told; };
    absl::ReleasableMutexLock lock(shared.mutex, absl::Condition(&has_event));
    const auto before = std::exchange(told, shared.progress);
    is_over = shared.finished == groups;
    lock.Release();
    for (size_t phase = 0; whole.call.on_progress && phase < told.size(); ++phase) {
      if (told.at(phase) != before.at(phase))
        whole.call.on_progress(static_cast<CallPhase>(phase),
                               absl::c_accumulate(told.at(phase), 0.0) / groups);
    }
  }
  threads.clear();
  RETURN_IF_ERROR(shared.failure);
  for (int i = 1; i < groups; ++i) Add(*summaries[i], *summaries[0]);
  return summaries[0];
}

}  // namespace ringfold
