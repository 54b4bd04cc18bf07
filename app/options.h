#ifndef RINGFOLD_APP_OPTIONS_H_
#define RINGFOLD_APP_OPTIONS_H_

// What the commands of command_line.cc are declared with: checks of values, and the sets of options
// that several commands take. An option keeps a reference to its flag until parsing is over.

#include <cstdint>
#include <limits>
#include <string>
#include <vector>

#include "CLI/CLI.hpp"
#include "app/flags.h"

namespace ringfold::cli {

using CLI::App;
using CLI::Option;

inline constexpr int kMaxWorkers = 4096;

CLI::IsMember Strategies();
// A decimal count, perhaps with K, M, G or T for a power of 1024, as in 128K or 4GiB.
CLI::Validator Count(int64_t least);
CLI::Validator Number(double above = -std::numeric_limits<double>::infinity());
CLI::Validator Whole(uint64_t least = 0, uint64_t most = std::numeric_limits<uint64_t>::max());
CLI::Validator NotEmpty();

Option* AddSeconds(App& app, const std::string& name, auto& seconds, const std::string& help) {
  return app.add_option(name, seconds, help)->type_name("SECONDS")->check(Number(0));
}
Option* AddFile(App& app, const std::string& name, std::string& path, const std::string& help);

// These return their options, so that the caller can make them need or exclude another.
std::vector<Option*> AddDevice(App& app, DeviceFlags& flags);
std::vector<Option*> AddWorkers(App& app, GroupFlags& flags, const std::string& help, int least);
std::vector<Option*> AddGroup(App& app, GroupFlags& flags, int least_workers = 1);
std::vector<Option*> AddCredentials(App& app, CredentialFlags& flags);

void AddJoinSecret(App& app, std::string& path);
void AddTls(App& app, AccessOptions& access);
void AddShards(App& app, ShardFlags& flags);
void AddTarget(App& app, TargetFlags& flags);
void AddLog(App& app, LogOptions& flags);
void AddFormat(App& app, FormatFlags& flags);
void AddAttention(App& app, AttentionFlags& flags);
void AddShape(App& app, ShapeFlags& flags);
void AddOutput(App& app, OutputFlags& flags);

}  // namespace ringfold::cli

#endif  // RINGFOLD_APP_OPTIONS_H_
