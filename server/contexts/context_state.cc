#include "server/contexts/context_state.h"

#include <optional>

namespace ringfold {

absl::Status CompleteSpec(v1::ContextSpec& spec, double longest_ttl) {
  if (spec.value_dim() == 0) spec.set_value_dim(spec.head_dim());
  if (spec.ttl_seconds() == 0) spec.set_ttl_seconds(longest_ttl);
  if (spec.dtype() < 1 || spec.dtype() > kDTypeCount)
    return Invalid("dtype is not given; expected float32, float16 or bfloat16");
  ASSIGN_OR_RETURN(
      const int64_t page_tokens,
      PageTokensOf(ShapeOf(spec), spec.page_tokens(),
                   spec.has_keep_tokens() ? std::optional(spec.keep_tokens()) : std::nullopt));
  spec.set_page_tokens(page_tokens);
  if (!v1::Storage_IsValid(spec.storage()))
    return Invalid("storage is ", spec.storage(), "; expected none, or float8_e4m3");
  if (!(spec.ttl_seconds() > 0 && spec.ttl_seconds() <= longest_ttl))
    return Invalid("ttl_seconds is ", spec.ttl_seconds(),
                   "; expected more than 0, up to the server's ", longest_ttl);
  return absl::OkStatus();
}

}  // namespace ringfold
