// A stream of any header and chunks goes through the coordinator's own job, up to the compute
// phase. It is either refused as invalid or too large, or its plan passes the verifier.

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/log/check.h"
#include "engine/base/util.h"
#include "engine/schedule/verifier.h"
#include "proto/convert.h"
#include "server/scheduler/job.h"

namespace ringfold {
namespace {

// Turns the fuzzer's bytes into choices. Zeros make a valid request, so that mutation starts deep.
class Choices {
 public:
  explicit Choices(std::string_view bytes) : bytes_(bytes) {}

  int Below(int count) { return bytes_.empty() ? 0 : static_cast<uint8_t>(Take(1)[0]) % count; }
  bool Seldom() { return Below(64) == 63; }
  std::string_view Take(size_t count) {
    return std::exchange(bytes_, bytes_.substr(std::min(count, bytes_.size()))).substr(0, count);
  }
  // Mostly small, and now and then at the edge of a type.
  int64_t Number() {
    constexpr std::array<int64_t, 8> kEdges = {-1,
                                               577,
                                               4097,
                                               int64_t{1} << 31,
                                               int64_t{1} << 32,
                                               int64_t{1} << 62,
                                               std::numeric_limits<int64_t>::max(),
                                               std::numeric_limits<int64_t>::min()};
    const int byte = Below(256);
    return byte < 248 ? (byte + 1) % 13 : kEdges[byte - 248];
  }

 private:
  std::string_view bytes_;
};

using Kind = Problem::Kind;

void AddTensors(Choices& c, Kind kind, google::protobuf::RepeatedPtrField<v1::TensorInfo>& all) {
  const bool packed = c.Below(2) == 1;
  const int64_t batch = c.Number(), queries = c.Number(), kv_heads = c.Number(), dim = c.Number();
  const int64_t keys = c.Below(2) == 0 ? queries : c.Number();
  const auto heads = static_cast<int64_t>(static_cast<uint64_t>(kv_heads) * (1 + c.Below(3)));
  const int type = 1 + c.Below(3);
  const auto add = [&](const char* name, int dtype, std::vector<int64_t> shape, bool has_batch) {
    if (has_batch && !packed) shape.insert(shape.begin(), batch);
    if (c.Seldom()) shape.resize(c.Below(6), 1);
    for (int64_t& extent : shape) extent = c.Seldom() ? c.Number() : extent;
    v1::TensorInfo& tensor = *all.Add();
    tensor.set_name(c.Seldom() ? c.Take(8) : name);
    tensor.set_dtype(static_cast<v1::DataType>(c.Seldom() ? c.Below(16) : dtype));
    tensor.mutable_shape()->Assign(shape.begin(), shape.end());
  };
  const auto maybe = [&](const char* name, int dtype, std::vector<int64_t> shape, bool has_batch) {
    if (c.Below(4) == 3) add(name, dtype, std::move(shape), has_batch);
  };
  const int64_t boundaries = std::min<int64_t>(batch, 99) + 1;
  maybe("cu_seqlens_q", v1::DATA_TYPE_INT64, {boundaries}, false);
  if (kind == Kind::kMerge) {
    for (const auto& [out, lse, rows] :
         {std::tuple{"out.0", "lse.0", queries}, {"out.1", "lse.1", keys}}) {
      add(out, type, {rows, heads, dim}, true);
      add(lse, v1::DATA_TYPE_FLOAT32, {heads, rows}, true);
    }
    return;
  }
  maybe("cu_seqlens_k", v1::DATA_TYPE_UINT64, {boundaries}, false);
  maybe("position_ids", v1::DATA_TYPE_INT64, {queries}, true);
  maybe("kv_valid_length", v1::DATA_TYPE_INT32, {batch}, false);
  maybe("key_mask", v1::DATA_TYPE_BOOL, {keys}, true);
  maybe("alibi_slopes", v1::DATA_TYPE_FLOAT32, {heads}, false);
  maybe("sinks", v1::DATA_TYPE_FLOAT64, {heads}, false);
  maybe("attn_mask", v1::DATA_TYPE_BOOL, {heads, queries, keys}, true);
  maybe("key_indices", v1::DATA_TYPE_INT8, {queries, c.Below(4)}, true);
  if (c.Below(4) == 3) {
    const bool has_patterns = c.Below(2) == 1;
    add("block_mask", has_patterns ? v1::DATA_TYPE_UINT8 : v1::DATA_TYPE_BOOL,
        {queries / 2 + queries % 2, keys / 2 + keys % 2}, false);
    if (has_patterns) add("block_patterns", v1::DATA_TYPE_BOOL, {c.Below(4), 2, 2}, false);
  }
  add("q", type, {queries, heads, dim}, true);
  add("k", type, {keys, kv_heads, dim}, true);
  const int64_t value_dim = c.Number();
  add("v", type, {keys, kv_heads, value_dim}, true);
  if (kind != Kind::kBackward) return;
  add("out", type, {queries, heads, value_dim}, true);
  add("lse", v1::DATA_TYPE_FLOAT32, {heads, queries}, true);
  add("dout", type, {queries, heads, value_dim}, true);
}

// The shape and the pages are the coordinator's own, so they are always valid.
void FillStep(Choices& c, int world, rpc::StepSpec& step) {
  v1::ContextSpec& shape = *step.mutable_shape();
  shape.set_dtype(static_cast<v1::DataType>(1 + c.Below(3)));
  shape.set_kv_heads(1 + c.Below(3));
  shape.set_head_dim(1 + c.Below(9));
  shape.set_value_dim(1 + c.Below(9));
  step.set_world(world);
  v1::StepHeader& header = *step.mutable_header();
  header.set_travel(static_cast<v1::Travel>(c.Below(4)));
  int64_t appended = 0, page_id = c.Below(8);
  uint64_t queries = 0;
  for (int left = 1 + c.Below(3); left > 0; --left) {
    v1::ContextStep& part = *header.add_contexts();
    part.set_appended(c.Below(12));
    part.set_queries(c.Number());
    appended += part.appended();
    queries += part.queries();
    rpc::ContextPages& pages = *step.add_contexts();
    pages.set_length(c.Below(40));
    pages.set_page_tokens(1 + c.Below(9));
    pages.set_first_new(CeilDiv(pages.length(), pages.page_tokens()));
    while (pages.pages_size() * pages.page_tokens() < pages.length() + part.appended())
      pages.add_pages(page_id += 1 + c.Below(3));
  }
  const auto add = [&](const char* name, std::vector<int64_t> extents) {
    if (c.Seldom()) return;
    for (int64_t& extent : extents) extent = c.Seldom() ? c.Number() : extent;
    v1::TensorInfo& tensor = *header.add_tensors();
    tensor.set_name(name);
    tensor.set_dtype(shape.dtype());
    tensor.mutable_shape()->Assign(extents.begin(), extents.end());
  };
  add("q", {static_cast<int64_t>(queries), shape.kv_heads() * (1 + c.Below(3)), shape.head_dim()});
  add("k", {appended, shape.kv_heads(), shape.head_dim()});
  add("v", {appended, shape.kv_heads(), shape.value_dim()});
}

// Returns the header's tensors, or null if the options do not parse.
const google::protobuf::RepeatedPtrField<v1::TensorInfo>* FillSpec(Choices& c, int world,
                                                                   rpc::JobSpec& spec) {
  constexpr std::array kKinds = {Kind::kAttend, Kind::kBackward, Kind::kStep, Kind::kMerge};
  const Kind kind = kKinds[c.Below(kKinds.size())];
  const std::string_view options = c.Take(c.Below(48));
  const auto finish = [&](auto& header) {
    if (kind != Kind::kStep) AddTensors(c, kind, *header.mutable_tensors());
    auto& own = *header.mutable_options();
    const bool is_parsed = own.ParseFromString(options);
    if constexpr (requires { own.mutable_block_size(); }) {
      const auto is_blocks = [](const v1::TensorInfo& t) { return t.name() == "block_mask"; };
      if (!own.has_block_size() && std::ranges::any_of(header.tensors(), is_blocks)) {
        own.mutable_block_size()->set_queries(2);
        own.mutable_block_size()->set_keys(2);
      }
    }
    return is_parsed ? &header.tensors() : nullptr;
  };
  if (kind == Kind::kMerge) return finish(*spec.mutable_merge());
  if (kind == Kind::kAttend) return finish(*spec.mutable_attend());
  if (kind == Kind::kBackward) return finish(*spec.mutable_backward());
  FillStep(c, world, *spec.mutable_step());
  return finish(*spec.mutable_step()->mutable_header());
}

// Sends the header's tensors in its order, with faults, and goes away once they are in.
class FuzzedCall final : public Call {
 public:
  FuzzedCall(Choices& choices, std::vector<TensorInfo> tensors)
      : c_(choices), tensors_(std::move(tensors)) {}

  absl::Status Check() const override { return ended_ ? absl::CancelledError() : absl::OkStatus(); }
  absl::Status Expect(const v1::ResultHeader&) override { return absl::OkStatus(); }
  void Report(double) override {}
  absl::Status Write(v1::Chunk, KeepWaiting) override { return absl::OkStatus(); }

  absl::StatusOr<std::optional<v1::Chunk>> Read(KeepWaiting) override {
    constexpr int64_t kMostBytes = 1 << 16;
    ended_ = next_ == tensors_.size() || tensors_[next_].bytes() > kMostBytes;
    if (ended_) return std::nullopt;
    const TensorInfo& tensor = tensors_[next_];
    if (offset_ == 0) Fill(tensor);
    v1::Chunk chunk;
    chunk.set_tensor(c_.Seldom() ? tensors_[c_.Below(tensors_.size())].name : tensor.name);
    chunk.set_offset(c_.Seldom() ? c_.Number() : offset_);
    chunk.set_data(data_.substr(offset_, c_.Below(4) == 3 ? c_.Below(256) : kMostBytes));
    offset_ += chunk.data().size();
    if (offset_ == data_.size() && !c_.Seldom()) {
      descriptors[tensor.name] = data_;
      ++next_;
      offset_ = 0;
    }
    return chunk;
  }

  std::map<std::string, std::string> descriptors;

 private:
  void Fill(const TensorInfo& tensor) {
    data_.assign(tensor.bytes() + (c_.Seldom() ? 1 : 0), '\0');
    if (!IsDescriptor(tensor.name)) return;
    const int64_t size = SizeOf(tensor.dtype);
    int64_t value = 0;
    for (int64_t i = 0; i < tensor.elements(); ++i) {
      std::memcpy(&data_[i * size], &value, size);
      value = c_.Below(4) == 3 ? c_.Number() : value % 1000 + 1;
    }
  }

  Choices& c_;
  const std::vector<TensorInfo> tensors_;
  size_t next_ = 0, offset_ = 0;
  std::string data_;
  bool ended_ = false;
};

// Takes whatever it is sent.
struct Sink final : Member {
  const rpc::Hello& hello() const override { return rpc::Hello::default_instance(); }
  bool is_local() const override { return true; }
  void Send(rpc::JoinResponse order) override {
    rpc::Answer answer;
    answer.set_question(order.job().question());
    epoch->OnAnswer(answer);
  }
  void Dismiss() override {}

  Epoch* epoch = nullptr;
};

void Fuzz(Choices& c) {
  const int world = 1 + c.Below(6);
  rpc::JobSpec spec;
  const auto* tensors = FillSpec(c, world, spec);
  if (tensors == nullptr) return;

  const auto sink = std::make_shared<Sink>();
  Epoch epoch(1, std::vector<std::shared_ptr<Member>>(world, sink), /*patience_seconds=*/60);
  sink->epoch = &epoch;
  Hardware hardware = *HardwareNamed("cpu");
  hardware.memory_bytes = kMiB;
  Admission planning(1, kPlanningBytes, 0), admission(world, hardware.memory_bytes, 0);
  FuzzedCall call(c, ReadTensorInfos(*tensors).value_or(std::vector<TensorInfo>()));
  JobRecord record;
  const std::shared_ptr<Sequencer> sequencer = Sequencer::For(epoch);
  const absl::Status status =
      RunJob({epoch, *sequencer, planning, admission, hardware}, spec, call, record);
  CHECK(admission.load().running == 0);
  if (absl::IsInvalidArgument(status) || absl::IsResourceExhausted(status)) return;
  CHECK(absl::IsCancelled(status)) << status;
  if (record.summary.ranks().empty()) return;  // It went away before its plan was made.

  const Request request = ReadRequest(spec).value();
  std::string descriptors;
  for (const TensorInfo& tensor : request.checked.descriptors)
    descriptors += call.descriptors[tensor.name];
  const absl::StatusOr<Problem> problem = request.Build(descriptors);
  if (!problem.ok()) return;  // Its chunks went to other tensors than they were made for.
  const absl::StatusOr<GroupPlan> plan = ChoosePlan(*problem, request.strategy, world, hardware);
  if (plan.ok()) CHECK_OK(Verify(*problem, plan->schedules));
}

}  // namespace
}  // namespace ringfold

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  ringfold::Choices choices({reinterpret_cast<const char*>(data), size});
  ringfold::Fuzz(choices);
  return 0;
}
