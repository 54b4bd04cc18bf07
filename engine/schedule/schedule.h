// One rank's part in a request, as plain data. Strategies write schedules, the verifier proves
// them, the cost model prices them, and one executor runs them.

#ifndef RINGFOLD_ENGINE_SCHEDULE_SCHEDULE_H_
#define RINGFOLD_ENGINE_SCHEDULE_SCHEDULE_H_

#include <cstdint>
#include <optional>
#include <string_view>
#include <variant>
#include <vector>

#include "absl/functional/function_ref.h"
#include "engine/problem/problem.h"

namespace ringfold {

// What a buffer holds for each of its tokens and heads.
enum class Content : uint8_t {
  kQueries,      // In a backward pass, with the rest of a QueryRow.
  kKeyValues,    // The key, then the value, so that they travel as one message.
  kMask,         // A row of the dense mask. Tokens and heads are the mask's own.
  kBiases,       // A RowBias, for the heads of Problem::BiasHeadsOf.
  kAccumulator,  // The output so far, in float32. It means nothing while its lse is -inf.
  kLse,          // One float32.
  kOutput,
  kPartialOut,  // A merge's inputs, as the client sent them.
  kPartialLse,
  kKeyGradients,  // dk, then dv, so far, in float32.
  kKeyOutput,     // The same, rounded.
};

// A dense [tokens, heads, row] array in the workspace. It knows the global positions of what it
// holds, so a step needs only to name its buffers.
struct Buffer {
  Content content = Content::kQueries;
  IndexSet tokens;
  Range heads;
  int64_t row_bytes = 0;
  int64_t offset = 0;  // In the workspace. Buffers that are not in use together share memory.
  // Whether it is this rank's pages of the problem. Its offset is then only nominal, past any
  // workspace: ask Addresses where a row is.
  bool resident = false;
  // The same for a buffer that is the caller's tensors: those of its ports.
  bool bound = false;
  int64_t room = 0;  // The least to set aside for it in the workspace.

  bool in_workspace() const { return !resident && !bound; }
  int64_t token_bytes() const { return heads.size() * row_bytes; }
  int64_t bytes() const { return tokens.size() * token_bytes(); }
  // Where the tokens at `offsets` lie in the workspace.
  Range BytesOf(Range offsets) const {
    return {offset + offsets.begin * token_bytes(), offset + offsets.end * token_bytes()};
  }
  // Where the row of a global token and head lies in the workspace.
  int64_t RowOf(int64_t token, int64_t head) const {
    return offset + tokens.OffsetOf(token) * token_bytes() + (head - heads.begin) * row_bytes;
  }
};

inline constexpr int64_t kBufferAlignment = 256;

using BufferId = int;  // An index into Schedule::buffers.
inline constexpr BufferId kNoBuffer = -1;

// Attention so far for some queries. `out` and `lse` have the same tokens and heads.
struct State {
  BufferId out = kNoBuffer;
  BufferId lse = kNoBuffer;
  BufferId biases = kNoBuffer;  // With a floating mask. The lse is relative to their offsets.
};

// Makes a state empty, and finds its biases, if it has any, in `mask`. In a backward pass, a
// state's `out` gathers dq and starts at zero, and its `lse` holds dot(dout, out), from `queries`.
struct Reset {
  State state;
  BufferId mask = kNoBuffer;
  BufferId queries = kNoBuffer;
};

// Copies, for each pair of buffers, the tokens and heads that the two have in common.
struct Copy {
  struct Move {
    BufferId from = kNoBuffer;
    BufferId to = kNoBuffer;
  };
  std::vector<Move> moves;
};

// Sends and receives, all at once. Messages between two ranks match in order.
struct Exchange {
  struct Message {
    int peer = 0;
    BufferId buffer = kNoBuffer;
    Range offsets;  // Which of the buffer's tokens, with all its heads.
  };
  std::vector<Message> sends;
  std::vector<Message> receives;
};

// Folds every visible pair of two buffers into the queries' state. In a backward pass it also adds
// to `gradients`, which has the tokens and heads of `key_values`.
struct Attend {
  BufferId queries = kNoBuffer;
  BufferId key_values = kNoBuffer;
  BufferId mask = kNoBuffer;
  State state;
  BufferId gradients = kNoBuffer;
};

// Folds in partial results, in order: the request's own, or other states. Each has the state's
// heads, and may hold only some of its tokens, or more.
struct Merge {
  std::vector<State> partials;
  State state;
};

// Adds the sinks, rounds the state's output into `out`, and leaves its lse as the client wants it.
// In a backward pass it rounds dq, and if there are sinks turns each dot(dout, out) into that row's
// term of dsinks, which is -exp(sink - lse) times as much.
struct Finish {
  State state;
  BufferId out = kNoBuffer;
  BufferId queries = kNoBuffer;  // In a backward pass.
};

// Makes each row of `to` the sum, in order, of that row of the terms that hold it. The terms are
// key gradients. With `keeps`, the sum starts from what the row holds, and otherwise from zero.
struct Sum {
  std::vector<BufferId> terms;
  BufferId to = kNoBuffer;  // Key gradients or, without `keeps`, key output.
  bool keeps = false;
};

using Operation = std::variant<Reset, Copy, Exchange, Attend, Merge, Finish, Sum>;

// Each lane runs its steps in order, and the two lanes run side by side.
enum Lane : uint8_t { kComputeLane, kCommunicationLane };
inline constexpr int kLanes = 2;

struct Step {
  Operation operation;
  // All ranks have the same rounds. A rank's round has at most one Exchange and one Attend, and a
  // message is sent and received in the same round, so the group can stop after any round.
  int round = 0;
  int after = -1;  // An earlier step on the other lane that must be complete first, or -1.

  Lane lane() const {
    return std::holds_alternative<Exchange>(operation) ? kCommunicationLane : kComputeLane;
  }
  std::string_view name() const;
};

// How one of the caller's tensors holds its rows, for all the heads. Strides are in bytes.
struct RowView {
  int argument = 0;  // Which of a run's tensors it is.
  IndexSet tokens;
  int64_t batch_tokens = 1;  // How many of those each batch element has.
  int64_t batch_stride = 0, token_stride = 0, head_stride = 0, row_bytes = 0;
  int64_t alignment = 1;  // Of its address and of its strides, up to 16.
};
inline constexpr int kArguments = 11;

// Ties one of the problem's wire tensors to the buffer that holds this rank's part of it.
struct Port {
  int tensor = 0;
  BufferId buffer = kNoBuffer;
  int64_t column = 0;           // Where the tensor's row starts within the buffer's row, in bytes.
  std::optional<RowView> view;  // If the buffer is bound.
};

struct Schedule {
  std::vector<Buffer> buffers;
  std::vector<Port> inputs;   // Filled before the first step, unless they are bound.
  std::vector<Port> outputs;  // Read after the last.
  std::vector<Step> steps;
  int rounds = 0;
  int64_t workspace_bytes = 0;
};

// One of the equal shares of work into which an Attend can be cut.
struct Portion {
  int64_t index = 0;
  int64_t count = 1;

  bool first() const { return index == 0; }
  bool last() const { return index + 1 == count; }
};

// A stretch of a schedule that is the same on every rank: whole rounds, or a portion of one round.
// The steps before a round's Attend go with its first portion, and those after it with the last.
struct Slice {
  Range rounds;
  Portion portion;
};

// One use of memory by a step.
struct Access {
  BufferId buffer = kNoBuffer;
  Range offsets;  // Which of the buffer's tokens.
  bool writes = false;
};

void ForEachAccess(const Schedule& schedule, const Operation& operation,
                   absl::FunctionRef<void(const Access&)> visit);

// The workspace bytes that a step touches.
struct Footprint {
  IndexSet reads, writes;

  static Footprint Of(const Schedule& schedule, const Operation& operation);
  bool ConflictsWith(const Footprint& other) const;
};

// The query heads that an Attend works on.
Range HeadsOf(const Problem& problem, const Schedule& schedule, const Attend& attend);

// The type of a partial result of a Merge, and whether its lse is to base 2.
struct PartialFormat {
  DType dtype = DType::kFloat32;
  bool lse_base2 = false;
};
PartialFormat FormatOf(const Problem& problem, size_t partial);

int64_t BytesOf(const Schedule& schedule, const Exchange::Message& message);

// About what the schedule itself takes in memory.
int64_t BookkeepingBytes(const Schedule& schedule);

// If a schedule's only Attend is followed by its Finish, that Finish. Otherwise null.
const Finish* FinishOfSoleAttend(const Schedule& schedule);
// Gives the result of such a Finish memory of its own, at the workspace's end. The Attend's kernel
// can then write the result itself, which saves two passes over the state.
void SetResultApart(Schedule& schedule);
bool HasResultApart(const Schedule& schedule);

// Fits a schedule to ranks that begin at `first_rank` of a larger group.
void ShiftPeers(Schedule& schedule, int first_rank);

}  // namespace ringfold

#endif  // RINGFOLD_ENGINE_SCHEDULE_SCHEDULE_H_
