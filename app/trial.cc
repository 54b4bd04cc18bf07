#include "app/trial.h"

#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "server/group/supervisor.h"

namespace ringfold::cli {
namespace {

constexpr char kFailedVariable[] = "RINGFOLD_FAILED_TRIALS";
// A case has a few plans of a second or two each, and all a host's workers build theirs at once.
constexpr int kMostSeconds = 60;

// Made beforehand, since a signal handler cannot allocate.
struct Strings {
  std::vector<std::string> texts;
  std::vector<char*> pointers;

  void Seal() {
    for (std::string& text : texts) pointers.push_back(text.data());
    pointers.push_back(nullptr);
  }
} arguments, environment;

std::string_view Failed() {
  const char* names = std::getenv(kFailedVariable);
  return names == nullptr ? "" : names;
}

}  // namespace

bool Trial::HasFailed(std::string_view name) {
  return absl::StrContains(Failed(), absl::StrCat("[", name, "]"));
}

Trial::Trial(std::string_view name) {
  arguments = {};
  std::ifstream command_line("/proc/self/cmdline");
  for (std::string word; std::getline(command_line, word, '\0');) arguments.texts.push_back(word);
  arguments.Seal();
  // Of two entries with one name, getenv finds the first.
  environment = {{absl::StrCat(kFailedVariable, "=", Failed(), "[", name, "]")}};
  for (char** entry = environ; *entry != nullptr; ++entry) environment.texts.emplace_back(*entry);
  environment.Seal();

  struct sigaction action = {};
  action.sa_handler = [](int) { StartAfresh(); };
  action.sa_flags = SA_NODEFER;  // A blocked signal would stay so in the next life.
  for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &action, &former_[i]);
  Renew();
}

void Trial::Renew() { alarm(kMostSeconds); }

Trial::~Trial() {
  alarm(0);
  for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &former_[i], nullptr);
}

void Trial::StartAfresh() {
  alarm(0);
  closefrom(kSlabSocket + 1);  // The driver lets go of the GPU when its descriptors close.
  execve("/proc/self/exe", arguments.pointers.data(), environment.pointers.data());
  std::_Exit(EXIT_FAILURE);
}

}  // namespace ringfold::cli
