// The in-memory API, against a real server.

#include "client/client.h"

#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <future>
#include <string>

#include "absl/strings/str_split.h"
#include "client/head_groups.h"
#include "engine/reference/oracle.h"
#include "gmock/gmock.h"

namespace ringfold {
namespace {

// A producer that names its tokens never falls back to the routed path.
DirectOptions OnlyDirect() { return {.queries = IndexSet({0, kMaxTokens})}; }

class ClientTest : public testing::Test {
 protected:
  void SetUp() override { Start("127.0.0.1:0"); }

  void Start(const std::string& address, const std::string& hardware = "cpu") {
    const std::string command =
        "echo $$; exec ./ringfold serve --workers 2 --backend cpu --hardware " + hardware +
        " --metrics-listen 127.0.0.1:0 --shared-memory \"$TEST_TMPDIR\" --listen " + address;
    output_ = popen(command.c_str(), "r");  // NOLINT(bugprone-command-processor)
    pid_ = std::stoi(ReadLine());
    const std::vector<std::string> words = absl::StrSplit(ReadLine(), absl::ByAnyChar(" ="));
    ASSERT_GE(words.size(), 3);
    address_ = words[2];
  }

  void TearDown() override {
    kill(pid_, SIGTERM);
    EXPECT_EQ(pclose(output_), 0);
  }

  std::string ReadLine() {
    std::array<char, 200> line = {};
    return std::fgets(line.data(), line.size(), output_) != nullptr ? line.data() : "";
  }

  static std::vector<TensorSource> Views(const reference::Case& c) {
    std::vector<TensorSource> views;
    views.reserve(c.tensors.size());
    for (const auto& [name, array] : c.tensors) views.push_back(View(array.info, array.data));
    return views;
  }

  static std::string Judge(const reference::Case& c, const Result& result) {
    return reference::Oracle(c).Judge(
        {{result.out.info, result.out.data}, {result.lse.info, result.lse.data}});
  }

  FILE* output_ = nullptr;
  pid_t pid_ = 0;
  std::string address_;
};

TEST_F(ClientTest, AttendsAndMergesTensorsOfSeveralChunks) {
  reference::Case c = reference::MakeCase({.queries = 3, .keys = 5000, .heads = 2, .head_dim = 64},
                                          {.causal = true});
  c.Add({"sinks", DType::kFloat32, {2}},
        [](int64_t head) { return head; });  // Listed after q, but sent first.
  v1::AttendOptions options;
  options.set_causal(true);
  options.set_strategy(v1::STRATEGY_ULYSSES);
  const Client client(address_);
  const absl::StatusOr<Result> result = client.Attend(Views(c), options);
  ASSERT_EQ(result.status(), absl::OkStatus());
  EXPECT_EQ(Judge(c, *result), "");
  EXPECT_EQ(result->summary.strategy(), v1::STRATEGY_ULYSSES);

  std::vector<TensorSource> partial = {View(result->out.info, result->out.data),
                                       View(result->lse.info, result->lse.data)};
  for (TensorSource& tensor : partial) tensor.info.name += ".0";
  const absl::StatusOr<Result> merged = client.Merge(partial, {});
  ASSERT_EQ(merged.status(), absl::OkStatus());
  EXPECT_TRUE(merged->out.data == result->out.data);
}

TEST_F(ClientTest, AllThreePathsGiveTheSameBitsForwardAndBackward) {
  const Client client(address_);
  const auto memory = SharedMemory::Create(client.GetStatus()->shared_memory(), 16 << 20).value();
  const auto results = SharedMemory::Create(client.GetStatus()->shared_memory(), 16 << 20).value();
  for (int seed = 0; seed < 36; ++seed) {
    reference::Case c = reference::RandomCase(seed);
    c.options = {.block_size = c.options.block_size};
    if (seed % 2 == 1) c = reference::Oracle::MakeBackward(c);
    v1::AttendOptions options;
    if (const auto& size = c.options.block_size) {
      options.mutable_block_size()->set_queries(size->queries);
      options.mutable_block_size()->set_keys(size->keys);
    }
    options.set_strategy(static_cast<v1::Strategy>(1 + seed / 2 % 6));
    const auto run = [&](const std::vector<TensorSource>& inputs, const CallOptions& call) {
      MemorySink sink;
      EXPECT_EQ((seed % 2 == 1 ? client.Backward(inputs, options, sink, call)
                               : client.Attend(inputs, options, sink, call))
                    .status(),
                absl::OkStatus());
      std::vector<std::vector<std::byte>> all;
      all.reserve(sink.tensors.size());
      for (Tensor& tensor : sink.tensors) all.push_back(std::move(tensor.data));
      return all;
    };
    std::vector<TensorSource> shared;
    for (int64_t offset = 0; const auto& [name, array] : c.tensors) {
      std::ranges::copy(array.data, memory->data().begin() + offset);
      shared.push_back(
          memory->View(array.info, std::exchange(offset, offset + array.info.bytes())));
    }
    const auto routed = run(Views(c), {});
    EXPECT_TRUE(run(Views(c), {.direct = OnlyDirect()}) == routed) << seed;
    EXPECT_TRUE(run(shared, {.shared_results = results.get()}) == routed) << seed;
  }
}

TEST_F(ClientTest, GroupsOfHeadsGiveTheWholeRequestsResults) {
  const Client client(address_);
  for (int seed = 0; seed < 12; ++seed) {
    reference::Case c = reference::MakeCase(
        {.batch = 2, .queries = 9, .keys = 31, .heads = 8, .kv_heads = 4, .head_dim = 5});
    c.Add({"sinks", DType::kFloat32, {8}}, [](int64_t head) { return head; });
    c.Add({"attn_mask", DType::kFloat32, {seed % 3 == 0 ? 1 : 8, 9, 31}},
          [](int64_t i) { return i % 7; });
    const bool is_backward = seed % 2 == 1;
    if (is_backward) c = reference::Oracle::MakeBackward(c);
    v1::AttendOptions options;
    options.set_strategy(v1::STRATEGY_RING);
    if (seed == 4) options.mutable_format()->set_lse_layout(v1::LSE_LAYOUT_BSH);
    const auto send = [&](const HeadsCall& x) {
      return is_backward ? client.Backward(x.inputs, x.options, x.results, x.call)
                         : client.Attend(x.inputs, x.options, x.results, x.call);
    };
    double downloaded = 0;
    const CallOptions call{.on_progress = [&, caller = gettid()](CallPhase phase, double fraction) {
      EXPECT_EQ(gettid(), caller);
      if (phase == CallPhase::kDownload) downloaded = fraction;
    }};
    MemorySink whole, grouped;
    const v1::Summary expected = send({Views(c), options, whole, {}}).value();
    const auto summary =
        RunByHeadGroups({Views(c), options, grouped, call}, seed < 6 ? 4 : 2, send);
    ASSERT_EQ(summary.status(), absl::OkStatus());
    EXPECT_EQ(summary->flops(), expected.flops());
    EXPECT_EQ(downloaded, 1);
    ASSERT_EQ(grouped.tensors.size(), whole.tensors.size());
    for (size_t i = 0; i < whole.tensors.size(); ++i) {
      EXPECT_EQ(Describe(grouped.tensors[i].info), Describe(whole.tensors[i].info));
      EXPECT_TRUE(grouped.tensors[i].data == whole.tensors[i].data) << seed << " " << i;
    }
  }
}

TEST_F(ClientTest, ALargeCallGoesInGroupsToAServerThatOverlapsThem) {
  const std::vector<std::byte> zeros(128 << 20);
  const auto tensor = [&](const char* name, std::vector<int64_t> shape) {
    const TensorInfo info{name, DType::kFloat32, std::move(shape)};
    return View(info, std::span(zeros).first(info.bytes()));
  };
  std::vector<TensorSource> inputs = {tensor("q", {1, 1, 8, 128}),
                                      tensor("k", {1, 1 << 16, 4, 128}),
                                      tensor("v", {1, 1 << 16, 4, 128})};
  v1::AttendOptions options;
  options.set_strategy(v1::STRATEGY_RING);
  const auto workspace = [&] {
    return Client(address_).Attend(inputs, options).value().summary.ranks(0).workspace_bytes();
  };
  const int64_t whole = workspace();
  TearDown();
  Start("127.0.0.1:0", "h100-nvlink");
  EXPECT_LT(workspace(), whole / 3);
  options.set_softcap(-1);
  EXPECT_TRUE(absl::IsInvalidArgument(Client(address_).Attend(inputs, options).status()));
  options.clear_softcap();
  inputs.push_back(tensor("attn_mask", {4, 1, 1 << 16}));
  EXPECT_TRUE(absl::IsInvalidArgument(Client(address_).Attend(inputs, options).status()));
}

TEST_F(ClientTest, SmallRequestsShareAStreamThatSurvivesErrorsAndARestart) {
  const Client client(address_);
  const auto attend = [&](uint64_t seed) {
    const reference::Case c = reference::MakeCase(
        {.queries = 9 + 30 * (static_cast<int64_t>(seed) % 2), .heads = 2}, {}, seed);
    const absl::StatusOr<Result> result = client.Attend(Views(c), {}, {.retries = 0});
    return result.ok() ? Judge(c, *result) : result.status().ToString();
  };
  for (const uint64_t seed : {1, 2, 3, 4}) EXPECT_EQ(attend(seed), "");
  EXPECT_EQ(client.Attend({}, {}).status().code(), absl::StatusCode::kInvalidArgument);
  EXPECT_EQ(attend(5), "");

  TearDown();
  Start(address_);
  ASSERT_EQ(client.GetStatus().status(), absl::OkStatus());  // It has connected again.
  EXPECT_EQ(attend(6), "");
}

TEST_F(ClientTest, ProducersShareARequestAndMistakesAreNamed) {
  const reference::Case c = reference::MakeCase({.batch = 2, .queries = 40, .heads = 2});
  const Client client(address_);
  const auto produce = [&](Range first, Range second) {
    std::vector<std::future<absl::StatusOr<Result>>> calls;
    for (const Range tokens : {first, second}) {
      const DirectOptions direct{"share", 2, static_cast<int>(calls.size()), IndexSet(tokens),
                                 IndexSet(tokens)};
      calls.push_back(std::async(std::launch::async, [&, direct] {
        return client.Attend(Views(c), {}, {.direct = direct});
      }));
    }
    return std::array{calls[0].get(), calls[1].get()};
  };
  auto halves = produce({0, 13}, {13, 40});
  // Each has zeros for the other's tokens.
  for (const auto part : {&Result::out, &Result::lse}) {
    std::vector<std::byte>& whole = (halves[0].value().*part).data;
    for (size_t i = 0; i < whole.size(); ++i) whole[i] |= (halves[1].value().*part).data[i];
  }
  EXPECT_EQ(Judge(c, *halves[0]), "");
  for (const auto& result : produce({0, 13}, {15, 40}))
    EXPECT_THAT(result.status().message(), testing::HasSubstr("lacks tokens [13, 15)"));
  for (const auto& result : produce({0, 15}, {13, 40}))
    EXPECT_THAT(result.status().message(), testing::HasSubstr("shards overlap"));
}

TEST_F(ClientTest, AContextAndItsForkGoTheirOwnWays) {
  constexpr int64_t kLength = 50, kPrefix = 21;
  const reference::Case c =
      reference::MakeCase({.batch = 0, .queries = 1, .keys = kLength, .heads = 4, .kv_heads = 2});
  const auto keys = [&](Range tokens) {
    std::vector<TensorSource> inputs;
    for (const char* name : {"k", "v"}) {
      const reference::Array& all = c.tensors.at(name);
      const int64_t size = all.info.bytes() / kLength;
      inputs.push_back(
          View({name, all.info.dtype, {tokens.size(), 2, 16}},
               std::span(all.data).subspan(tokens.begin * size, tokens.size() * size)));
    }
    return inputs;
  };
  const TensorSource query = View(c.tensors.at("q").info, c.tensors.at("q").data);
  v1::ContextSpec spec;
  spec.set_dtype(v1::DATA_TYPE_FLOAT32);
  spec.set_kv_heads(2);
  spec.set_head_dim(16);
  spec.set_page_tokens(8);
  const Client client(address_);
  Context parent = client.CreateContext(spec).value();
  ASSERT_EQ(parent.Append(keys({0, kLength}), {.direct = OnlyDirect()}), absl::OkStatus());
  Context fork = parent.Fork(kPrefix).value(), stale = fork, older = fork;

  ASSERT_EQ(fork.Append(keys({0, 9})), absl::OkStatus());
  EXPECT_EQ(stale.Append(keys({0, 9})).code(), absl::StatusCode::kAborted);
  EXPECT_EQ(Judge(c, parent.Attend({query}).value()), "");
  ASSERT_EQ(fork.Truncate(kPrefix), absl::OkStatus());
  EXPECT_EQ(older.Append(keys({0, 9})).code(), absl::StatusCode::kAborted);
  ASSERT_EQ(parent.Drop(), absl::OkStatus());
  std::vector<TensorSource> rest = keys({kPrefix, kLength});
  rest.push_back(query);
  EXPECT_EQ(Judge(c, fork.Extend(rest).value()), "");

  EXPECT_EQ(parent.Attend({query}).status().code(), absl::StatusCode::kNotFound);
  const std::vector<Context> left = client.ListContexts().value();
  ASSERT_EQ(left.size(), 1);
  EXPECT_EQ(left[0].length(), kLength);
}

TEST_F(ClientTest, ACrashIsToldWithoutRetries) {
  v1::ContextSpec spec;
  spec.set_dtype(v1::DATA_TYPE_FLOAT32);
  spec.set_kv_heads(1);
  spec.set_head_dim(8);
  const Context context = Client(address_).CreateContext(spec).value();
  kill(pid_, SIGKILL);
  pclose(output_);
  const absl::Status status = context.Fork(0, {.retries = 1 << 20}).status();
  EXPECT_EQ(status.code(), absl::StatusCode::kDataLoss);
  EXPECT_THAT(status.message(), testing::HasSubstr("gone with its server"));
  EXPECT_EQ(context.Drop(), absl::OkStatus());
  Start("127.0.0.1:0");
}

TEST_F(ClientTest, FaultsOnTheClientsSideAreReportedAsTheyAre) {
  const reference::Case c = reference::MakeCase({.queries = 8});
  const Client client(address_);
  std::vector<TensorSource> inputs = Views(c);
  inputs[1].read = [](int64_t, std::span<std::byte>) {
    return absl::DataLossError("the disk is gone");
  };
  EXPECT_EQ(client.Attend(inputs, {}).status(), absl::DataLossError("the disk is gone"));
  inputs[1] = View(inputs[1].info, {});
  EXPECT_THAT(client.Attend(inputs, {}).status().message(),
              testing::HasSubstr("512 bytes, but it has 0"));
  EXPECT_EQ(client.Attend(Views(c), {}).status(), absl::OkStatus());
}

}  // namespace
}  // namespace ringfold
