// The contexts command.

#include <algorithm>
#include <iostream>

#include "app/commands.h"
#include "app/display.h"
#include "app/groups.h"
#include "engine/base/status.h"
#include "engine/base/util.h"

namespace ringfold::cli {
namespace {

void Print(const std::vector<Context>& contexts, bool as_json) {
  Json all = Json::array();
  std::vector<std::vector<std::string>> rows = {
      {"id", "tokens", "heads", "stored as", "memory", "idle"}};
  for (const Context& context : contexts) {
    const v1::ContextInfo& info = context.info();
    const v1::ContextSpec& spec = info.spec();
    all.push_back(ToJson(info));
    rows.push_back(
        {info.id(), absl::StrCat(info.length()),
         absl::StrCat(spec.kv_heads(), " of ", spec.head_dim()),
         all.back()["spec"][spec.storage() == v1::STORAGE_UNSPECIFIED ? "dtype" : "storage"],
         FormatBytes(info.bytes()), FormatSeconds(info.idle_seconds())});
  }
  as_json ? PrintJson({{"contexts", all}}) : PrintTable(rows);
}

}  // namespace

absl::Status Run(const ContextsFlags& flags) {
  ASSIGN_OR_RETURN(const Target target, OpenTarget(flags.target, /*needs_rates=*/false));
  if (flags.action == ContextsFlags::kLoad) {
    ASSIGN_OR_RETURN(const Context loaded, target.client.LoadContext(flags.path, target.call));
    if (flags.json) PrintJson(ToJson(loaded.info()));
    if (!flags.json) std::cout << loaded.info().id() << "\n";
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(const std::vector<Context> all, target.client.ListContexts(target.call));
  std::vector<Context> named;
  for (const std::string& id : flags.ids) {
    const auto found = std::ranges::find(all, id, [](const Context& c) { return c.info().id(); });
    if (found == all.end())
      return Invalid("this credential has no context ", Quote(id), " on the server");
    named.push_back(*found);
  }
  for (const Context& context : named)
    RETURN_IF_ERROR(flags.action == ContextsFlags::kDrop ? context.Drop(target.call)
                                                         : context.Save(flags.path, target.call));
  if (flags.action == ContextsFlags::kList || flags.json)
    Print(flags.action == ContextsFlags::kList ? all : named, flags.json);
  return absl::OkStatus();
}

}  // namespace ringfold::cli
