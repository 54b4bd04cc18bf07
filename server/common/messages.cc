#include "server/common/messages.h"

#include <cmath>
#include <utility>

#include "engine/base/status.h"
#include "google/protobuf/descriptor.h"
#include "google/protobuf/unknown_field_set.h"
#include "proto/convert.h"

namespace ringfold {
namespace {

static_assert(v1::Strategy_MAX + 1 == Strategy::kNames.size() &&
              v1::STRATEGY_HYBRID == static_cast<int>(Strategy::kHybrid));

Format ReadFormat(const v1::Format& message) {
  Format format{.heads_first = message.layout() == v1::LAYOUT_BHSD,
                .lse_base2 = message.lse_base() == v1::LSE_BASE_TWO};
  if (message.lse_layout() == v1::LSE_LAYOUT_BSH) format.lse_layout = LseLayout::kBsh;
  if (message.lse_layout() == v1::LSE_LAYOUT_PADDED) format.lse_layout = LseLayout::kPadded;
  if (message.out_dtype() != v1::DATA_TYPE_UNSPECIFIED)
    format.out_dtype = static_cast<DType>(message.out_dtype());
  return format;
}

AttendOptions ReadOptions(const v1::AttendOptions& message, std::optional<int64_t> memory_limit) {
  AttendOptions options{.format = ReadFormat(message.format()),
                        .causal = message.causal(),
                        .diagonal_offset = message.diagonal_offset(),
                        .softcap = message.softcap(),
                        .dropout = message.dropout(),
                        .seed = message.seed(),
                        .memory_limit = memory_limit};
  if (message.has_block_size())
    options.block_size = {message.block_size().queries(), message.block_size().keys()};
  if (message.has_scale()) options.scale = message.scale();
  if (message.window().has_left()) options.window_left = message.window().left();
  if (message.window().has_right()) options.window_right = message.window().right();
  if (message.has_diagonal_offset()) options.diagonal = Diagonal::kGiven;
  if (message.alignment() == v1::ALIGNMENT_TOP_LEFT) options.diagonal = Diagonal::kTopLeft;
  if (message.alignment() == v1::ALIGNMENT_VALID_END) options.diagonal = Diagonal::kValidEnd;
  return options;
}

MergeOptions ReadOptions(const v1::MergeOptions& message) {
  MergeOptions options{ReadFormat(message.format()),
                       {message.row_offsets().begin(), message.row_offsets().end()}};
  if (message.has_rows()) options.rows = message.rows();
  return options;
}

absl::Status ReadStep(const rpc::StepSpec& spec, Request& request) {
  const v1::StepHeader& header = spec.header();
  if (header.options().strategy() != v1::STRATEGY_UNSPECIFIED ||
      header.options().ulysses_degree() != 0)
    return Invalid("a step takes no strategy, since its keys are in place; it takes travel");
  StepOptions options{ReadOptions(header.options(), std::nullopt), ShapeOf(spec.shape())};
  for (int i = 0; i < spec.contexts_size(); ++i) {
    const rpc::ContextPages& pages = spec.contexts(i);
    ContextPart& part =
        options.parts.emplace_back(pages.length(), header.contexts(i).appended(),
                                   header.contexts(i).queries(), pages.page_tokens());
    for (const int64_t id : pages.pages())
      part.ranks.push_back(static_cast<int>(id % spec.world()));
    part.skipped_pages = pages.skipped();
  }
  ASSIGN_OR_RETURN(request.checked, CheckStep(request.tensors, options));
  if (header.travel() != v1::TRAVEL_UNSPECIFIED)
    request.strategy = {header.travel() == v1::TRAVEL_KEYS ? Strategy::kPassKeys
                                                           : Strategy::kPassQueries};
  request.reporting = header.options().reporting();
  return absl::OkStatus();
}

absl::Status ReadSideInputs(const google::protobuf::RepeatedPtrField<v1::TensorInfo>& tensors,
                            Request& request) {
  if (request.transfer.has_direct() && request.transfer.has_shared_results())
    return Invalid("the results can be direct or shared, but not both");
  if (request.transfer.has_direct() &&
      (request.transfer.has_slots() || request.transfer.has_device()))
    return Invalid("a direct transfer can have neither slots nor tensors on a device");
  for (const v1::TensorInfo& tensor : tensors) {
    if (tensor.has_device() ? tensor.has_shared() || !request.transfer.has_device()
                            : !tensor.strides().empty())
      return Invalid(
          Quote(tensor.name()),
          " has a device or strides; expected a device, its transfer, and no shared place");
    if (!tensor.direct() && !tensor.has_shared() && !tensor.has_device()) continue;
    if (tensor.direct() && (tensor.has_shared() || !request.transfer.has_direct()))
      return Invalid(Quote(tensor.name()),
                     " is direct; expected a direct transfer, and no shared place");
    if (IsDescriptor(tensor.name()))
      return Invalid(Quote(tensor.name()), " shapes the plan, so it must be sent as chunks");
    request.side_inputs[tensor.name()] = tensor;
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckKnown(const google::protobuf::Message& message) {
  const google::protobuf::Reflection& reflection = *message.GetReflection();
  if (const auto& unknown = reflection.GetUnknownFields(message); !unknown.empty()) {
    return Invalid(message.GetDescriptor()->name(), " has the field number ",
                   unknown.field(0).number(), ", which this server does not know");
  }
  std::vector<const google::protobuf::FieldDescriptor*> fields;
  reflection.ListFields(message, &fields);
  for (const auto* field : fields) {
    if (field->is_repeated()) {
      for (int i = 0; field->message_type() != nullptr && i < reflection.FieldSize(message, field);
           ++i)
        RETURN_IF_ERROR(CheckKnown(reflection.GetRepeatedMessage(message, field, i)));
      continue;
    }
    if (field->message_type() != nullptr)
      RETURN_IF_ERROR(CheckKnown(reflection.GetMessage(message, field)));
    if (field->enum_type() == nullptr) continue;
    const int value = reflection.GetEnumValue(message, field);
    if (field->enum_type()->FindValueByNumber(value) == nullptr) {
      return Invalid(field->name(), " is ", value, "; expected a value of ",
                     field->enum_type()->name());
    }
  }
  return absl::OkStatus();
}

v1::Reporting& ReportingOf(rpc::JobSpec& spec) {
  const auto of = [](auto* header) -> v1::Reporting& {
    return *header->mutable_options()->mutable_reporting();
  };
  if (spec.has_merge()) return of(spec.mutable_merge());
  if (spec.has_step()) return of(spec.mutable_step()->mutable_header());
  return of(spec.has_backward() ? spec.mutable_backward() : spec.mutable_attend());
}

const v1::Transfer& TransferOf(const rpc::JobSpec& spec) {
  return spec.has_step() ? spec.step().header().transfer()
                         : (spec.has_backward() ? spec.backward() : spec.attend()).transfer();
}

int64_t FirstKeyUsed(const v1::AttendOptions& options, const v1::ContextStep& step,
                     int64_t length) {
  return ContextPart{length, step.appended(), step.queries()}.FirstKeyUsed(
      ReadOptions(options, std::nullopt));
}

ContextShape ShapeOf(const v1::ContextSpec& spec) {
  return {static_cast<DType>(spec.dtype()),
          spec.kv_heads(),
          spec.head_dim(),
          spec.value_dim(),
          spec.latent(),
          spec.storage() == v1::STORAGE_FLOAT8_E4M3};
}

absl::StatusOr<Problem> Request::Build(std::string_view descriptors) const {
  std::vector<std::string_view> data;
  for (const TensorInfo& tensor : checked.descriptors) {
    if (std::ssize(descriptors) < tensor.bytes())
      return absl::InternalError("a descriptor is cut short");
    data.push_back(descriptors.substr(0, tensor.bytes()));
    descriptors.remove_prefix(tensor.bytes());
  }
  return checked.build(data);
}

absl::StatusOr<Request> ReadRequest(const rpc::JobSpec& spec, std::optional<int64_t> memory_limit) {
  const v1::AttendHeader& attention = spec.has_backward() ? spec.backward() : spec.attend();
  const auto& tensors =
      spec.has_merge() ? spec.merge().tensors()
                       : (spec.has_step() ? spec.step().header().tensors() : attention.tensors());
  Request request{.transfer = TransferOf(spec)};
  ASSIGN_OR_RETURN(request.tensors, ReadTensorInfos(tensors));
  if (spec.has_merge()) {
    ASSIGN_OR_RETURN(request.checked,
                     CheckMerge(request.tensors, ReadOptions(spec.merge().options())));
    request.reporting = spec.merge().options().reporting();
  } else if (spec.has_step()) {
    RETURN_IF_ERROR(ReadStep(spec.step(), request));
  } else {
    const v1::AttendOptions& options = attention.options();
    const auto check = spec.has_backward() ? CheckBackward : CheckAttend;
    ASSIGN_OR_RETURN(request.checked, check(request.tensors, ReadOptions(options, memory_limit)));
    request.strategy = {static_cast<Strategy::Kind>(options.strategy()), options.ulysses_degree()};
    request.reporting = options.reporting();
  }
  const v1::Format& format =
      (spec.has_step() ? spec.step().header().options() : attention.options()).format();
  request.has_padded_lse = format.lse_layout() == v1::LSE_LAYOUT_PADDED;
  RETURN_IF_ERROR(ReadSideInputs(tensors, request));
  return request;
}

v1::Span ToMessage(const Span& span) {
  v1::Span message;
  message.set_rank(span.rank);
  message.set_communication(span.lane == kCommunicationLane);
  message.set_name(span.name);
  message.set_round(span.round);
  message.set_begin(span.begin);
  message.set_end(span.end);
  return message;
}

}  // namespace ringfold
