#include "engine/problem/context_file.h"

#include <map>

#include "absl/strings/numbers.h"
#include "engine/base/status.h"
#include "engine/base/util.h"
#include "nlohmann/json.hpp"

namespace ringfold {
namespace {

using Json = nlohmann::json;

constexpr int64_t kSizeBytes = 8, kMostHeaderBytes = 1 << 14;
constexpr char kFormat[] = "ringfold.context", kFileVersion[] = "1", kFloat8[] = "float8_e4m3";

absl::Status Foreign(const auto&... why) {
  return Invalid("the file is not a saved context: ", why...);
}

Json TensorOf(const ContextFile& file) {
  const KvFormat format = file.shape.format();
  const int64_t tokens = file.length - file.evicted;
  Json tensor = {{"dtype", "U8"},
                 {"shape", {tokens, format.token_bytes()}},
                 {"data_offsets", {0, file.data_bytes()}}};
  if (format.is_float8) return tensor;
  tensor["dtype"] = file.shape.dtype == DType::kFloat32
                        ? "F32"
                        : (file.shape.dtype == DType::kFloat16 ? "F16" : "BF16");
  tensor["shape"] = {tokens, format.heads, format.head_bytes() / format.element_bytes};
  return tensor;
}

absl::StatusOr<ContextFile> ReadMetadata(std::map<std::string, std::string> fields) {
  if (fields["format"] != kFormat)
    return Foreign("its metadata's format is ", Quote(fields["format"]), "; expected ", kFormat);
  if (fields["version"] != kFileVersion) {
    return Invalid("the saved context is of version ", Quote(fields["version"]),
                   ", and this Ringfold reads ", kFileVersion);
  }
  const auto wrong = [&](const char* name) {
    return Foreign("its ", name, " is ", Quote(fields[name]));
  };
  ContextFile file;
  const std::optional<DType> dtype = DTypeNamed(fields["dtype"]);
  if (!dtype) return wrong("dtype");
  file.shape = {.dtype = *dtype,
                .is_latent = fields["latent"] == "true",
                .is_float8 = fields["storage"] == kFloat8};
  if (!file.shape.is_latent && fields["latent"] != "false") return wrong("latent");
  if (!file.shape.is_float8 && fields["storage"] != fields["dtype"]) return wrong("storage");
  for (const auto& [name, number] : {std::pair{"kv_heads", &file.shape.kv_heads},
                                     {"head_dim", &file.shape.head_dim},
                                     {"value_dim", &file.shape.value_dim},
                                     {"page_tokens", &file.page_tokens},
                                     {"length", &file.length},
                                     {"evicted", &file.evicted}}) {
    if (!absl::SimpleAtoi(fields[name], number) || *number < 0 || *number > kMaxTokens)
      return wrong(name);
  }
  if (fields.contains("keep_tokens") &&
      !absl::SimpleAtoi(fields["keep_tokens"], &file.keep_tokens.emplace()))
    return wrong("keep_tokens");
  if (file.page_tokens == 0) return wrong("page_tokens");
  RETURN_IF_ERROR(PageTokensOf(file.shape, file.page_tokens, file.keep_tokens).status());
  if (file.evicted > (file.keep_tokens ? file.length : 0) || file.evicted % file.page_tokens != 0)
    return wrong("evicted");
  return file;
}

}  // namespace

absl::StatusOr<int64_t> ContextFile::HeaderBytes(std::string_view start) {
  if (std::ssize(start) < kSizeBytes) return kSizeBytes;
  const int64_t size =
      LoadInteger(DType::kUint64, reinterpret_cast<const std::byte*>(start.data()), 0);
  if (size <= kMostHeaderBytes) return kSizeBytes + size;
  return Foreign("it is not safetensors, or its header is far too long");
}

absl::StatusOr<ContextFile> ContextFile::Parse(std::string_view header) {
  ASSIGN_OR_RETURN(const int64_t bytes, HeaderBytes(header));
  if (std::ssize(header) < bytes)
    return Invalid("the file is truncated: it ends within its header, after ", header.size(),
                   " bytes");
  const Json json = Json::parse(header.substr(kSizeBytes, bytes - kSizeBytes), nullptr,
                                /*allow_exceptions=*/false);
  if (!json.is_object()) return Foreign("it is not safetensors");
  std::map<std::string, std::string> fields;
  if (const auto metadata = json.find("__metadata__"); metadata != json.end()) {
    for (const auto& [name, value] : metadata->items()) {
      if (value.is_string()) fields[name] = value;
    }
  }
  ASSIGN_OR_RETURN(ContextFile file, ReadMetadata(std::move(fields)));
  if (json.size() != 2 || !json.contains("kv") || json["kv"] != TensorOf(file))
    return Foreign("by its metadata it should hold only \"kv\": ", TensorOf(file).dump());
  return file;
}

std::string ContextFile::Header() const {
  Json metadata = {{"format", kFormat},
                   {"version", kFileVersion},
                   {"dtype", NameOf(shape.dtype)},
                   {"storage", shape.is_float8 ? kFloat8 : NameOf(shape.dtype)},
                   {"latent", shape.is_latent ? "true" : "false"},
                   {"kv_heads", absl::StrCat(shape.kv_heads)},
                   {"head_dim", absl::StrCat(shape.head_dim)},
                   {"value_dim", absl::StrCat(shape.value_dim)},
                   {"page_tokens", absl::StrCat(page_tokens)},
                   {"length", absl::StrCat(length)},
                   {"evicted", absl::StrCat(evicted)}};
  if (keep_tokens) metadata["keep_tokens"] = absl::StrCat(*keep_tokens);
  std::string text = Json{{"__metadata__", metadata}, {"kv", TensorOf(*this)}}.dump();
  text.resize(RoundUp(std::ssize(text), 8), ' ');
  const uint64_t size = text.size();
  return std::string(reinterpret_cast<const char*>(&size), kSizeBytes) + text;
}

absl::Status ContextFile::CheckData(int64_t bytes) const {
  if (bytes == data_bytes()) return absl::OkStatus();
  if (bytes > data_bytes())
    return Invalid("the file goes on after its ", data_bytes(), " bytes of tokens");
  return Invalid("the file is truncated: it has ", bytes, " bytes of tokens; expected ",
                 data_bytes());
}

}  // namespace ringfold
