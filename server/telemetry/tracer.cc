#include "server/telemetry/tracer.h"

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <utility>

#include "absl/functional/overload.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "engine/base/status.h"
#include "engine/base/util.h"
#include "opentelemetry/exporters/otlp/otlp_grpc_exporter_factory.h"
#include "opentelemetry/sdk/common/global_log_handler.h"
#include "opentelemetry/sdk/trace/batch_span_processor_factory.h"
#include "opentelemetry/sdk/trace/batch_span_processor_options.h"
#include "opentelemetry/sdk/trace/samplers/parent_factory.h"
#include "opentelemetry/sdk/trace/samplers/trace_id_ratio_factory.h"
#include "opentelemetry/sdk/trace/tracer_provider_factory.h"
#include "opentelemetry/trace/propagation/http_trace_context.h"

namespace ringfold {
namespace {

namespace otel = opentelemetry;
namespace sdk = otel::sdk::trace;
namespace sdk_log = otel::sdk::common::internal_log;
using Text = otel::nostd::string_view;

Text ToText(std::string_view text) { return {text.data(), text.size()}; }

// OpenTelemetry treats an empty variable as unset, and ignores the case of a choice.
std::string Setting(const char* name, std::string otherwise = "") {
  const char* value = std::getenv(name);
  return value == nullptr || *value == 0 ? std::move(otherwise) : absl::AsciiStrToLower(value);
}

// The library reads the other variables, but not these two.
absl::StatusOr<std::unique_ptr<sdk::Sampler>> ReadSampler() {
  const std::string name = Setting("OTEL_TRACES_SAMPLER", "parentbased_always_on"),
                    argument = Setting("OTEL_TRACES_SAMPLER_ARG", "1");
  std::string_view kind = name;
  const bool follows_parent = absl::ConsumePrefix(&kind, "parentbased_");
  double share = kind == "always_on" ? 1 : 0;
  if (kind == "traceidratio") {
    if (!absl::SimpleAtod(argument, &share) || !(share >= 0 && share <= 1))
      return Invalid("OTEL_TRACES_SAMPLER_ARG is ", Quote(argument), "; expected 0 to 1");
  } else if (kind != "always_on" && kind != "always_off") {
    return Invalid(
        "OTEL_TRACES_SAMPLER is ", Quote(name),
        "; expected always_on, always_off or traceidratio, or parentbased_ and one of those");
  }
  std::unique_ptr<sdk::Sampler> own = sdk::TraceIdRatioBasedSamplerFactory::Create(share);
  if (follows_parent) return sdk::ParentBasedSamplerFactory::Create(std::move(own));
  return own;
}

class Carrier final : public otel::context::propagation::TextMapCarrier {
 public:
  explicit Carrier(const TraceContext& context) : context_(context) {}

  Text Get(Text key) const noexcept override {
    return key == "traceparent" ? context_.traceparent : context_.tracestate;
  }
  void Set(Text /*key*/, Text /*value*/) noexcept override {}

 private:
  const TraceContext& context_;
};

// A full queue complains of every span.
class SparingLog final : public sdk_log::LogHandler {
 public:
  void Handle(sdk_log::LogLevel /*level*/, const char* /*file*/, int /*line*/, const char* message,
              const otel::sdk::common::AttributeMap& /*attributes*/) noexcept override {
    constexpr double kQuietSeconds = 60;
    if (Now() < quiet_until_) return;
    quiet_until_ = Now() + kQuietSeconds;
    Log(LogLevel::kWarning, "traces are being lost", {{"reason", message}});
  }

 private:
  std::atomic<double> quiet_until_ = 0;
};

class OtlpTracer final : public Tracer {
 public:
  explicit OtlpTracer(std::unique_ptr<sdk::TracerProvider> provider)
      : provider_(std::move(provider)), tracer_(provider_->GetTracer("ringfold", kVersion)) {}

  void Add(const TraceContext& caller, std::span<const TraceSpan> spans,
           absl::StatusCode code) override {
    const double now = Now();
    const auto system_now = std::chrono::system_clock::now();
    const auto steady_now = std::chrono::steady_clock::now();
    const auto since = [now](double time) {
      return std::chrono::nanoseconds(static_cast<int64_t>((time - now) * 1e9));
    };
    otel::context::Context outside;
    std::vector<otel::trace::SpanContext> contexts;
    for (const TraceSpan& given : spans) {
      const bool is_root = contexts.empty();
      otel::trace::StartSpanOptions start;
      start.start_system_time = system_now + since(given.begin);
      start.start_steady_time = steady_now + since(given.begin);
      if (is_root) {
        start.kind = otel::trace::SpanKind::kServer;
        start.parent =
            otel::trace::propagation::HttpTraceContext().Extract(Carrier(caller), outside);
      } else {
        start.parent = contexts[given.parent];
      }
      const auto span = tracer_->StartSpan(given.name, start);
      if (!span->IsRecording()) return;
      for (const LogField& field : given.attributes) {
        const auto set = [&](auto value) { span->SetAttribute(ToText(field.name), value); };
        std::visit(absl::Overload{[&](std::string_view text) { set(ToText(text)); }, set},
                   field.value);
      }
      // Not the message, which may quote a tensor's element.
      if (is_root && code != absl::StatusCode::kOk)
        span->SetStatus(otel::trace::StatusCode::kError, absl::StatusCodeToString(code));
      contexts.push_back(span->GetContext());
      span->End({.end_steady_time = steady_now + since(given.end)});
    }
  }

 private:
  const std::unique_ptr<sdk::TracerProvider> provider_;
  const otel::nostd::shared_ptr<otel::trace::Tracer> tracer_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Tracer>> Tracer::FromEnvironment() {
  const bool has_endpoint =
      !Setting("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", Setting("OTEL_EXPORTER_OTLP_ENDPOINT"))
           .empty();
  const std::string exporter = Setting("OTEL_TRACES_EXPORTER", has_endpoint ? "otlp" : "none");
  if (exporter == "none" || Setting("OTEL_SDK_DISABLED") == "true") return nullptr;
  if (exporter != "otlp")
    return Invalid("OTEL_TRACES_EXPORTER is ", Quote(exporter), "; expected otlp or none");
  const std::string protocol =
      Setting("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", Setting("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc"));
  if (protocol != "grpc") {
    return Invalid("OTEL_EXPORTER_OTLP_PROTOCOL is ", Quote(protocol),
                   "; expected grpc, with the collector's port for that, which is usually 4317");
  }
  ASSIGN_OR_RETURN(std::unique_ptr<sdk::Sampler> sampler, ReadSampler());
  sdk_log::GlobalLogHandler::SetLogHandler(
      otel::nostd::shared_ptr<sdk_log::LogHandler>(std::make_shared<SparingLog>()));
  // What it is given would override the variables.
  otel::sdk::resource::ResourceAttributes own = {{"service.version", kVersion}};
  if (Setting("OTEL_SERVICE_NAME").empty() &&
      !absl::StrContains(Setting("OTEL_RESOURCE_ATTRIBUTES"), "service.name="))
    own.SetAttribute("service.name", "ringfold");
  return std::make_unique<OtlpTracer>(sdk::TracerProviderFactory::Create(
      sdk::BatchSpanProcessorFactory::Create(
          otel::exporter::otlp::OtlpGrpcExporterFactory::Create(), {}),
      otel::sdk::resource::Resource::Create(own), std::move(sampler)));
}

}  // namespace ringfold
