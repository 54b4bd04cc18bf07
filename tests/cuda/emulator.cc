#include "tests/cuda/emulator.h"

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <csetjmp>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "absl/strings/str_cat.h"
#include "hwy/base.h"
#include "tests/cuda/fragments.h"
#include "tests/cuda/instructions.h"

namespace ringfold::cuda {
namespace emulator {
namespace {

constexpr size_t kStackBytes = 64 << 10;
constexpr int kPoison = 0xff;  // NaN in every type.

// Where a thread has stopped. All from kSyncWarp on need the whole warp.
enum class Stop : uint8_t { kReady, kDone, kSyncBlock, kSyncWarp, kShuffle, kLoadMatrices, kMma };

struct PendingCopy {
  void* to = nullptr;
  size_t bytes = 0;
  int group = 0;
  std::array<std::byte, 16> data = {};
};

struct Thread {
  std::jmp_buf context;  // Unlike swapcontext, _longjmp makes no system call.
  std::unique_ptr<char[]> stack;
  Stop stop = Stop::kReady;
  std::vector<PendingCopy> copies;
  int copy_groups = 0, awaited_groups = 0;
  bool vote = false;

  // The operands of the collective that it has stopped at.
  uint64_t value = 0, shuffled = 0;
  int source_lane = 0;
  const uint16_t* row = nullptr;
  bool transposed = false;
  uint32_t* matrices = nullptr;
  Element type = Element::kFloat16;
  float* c = nullptr;
  const uint32_t *a = nullptr, *b = nullptr;
};

struct Machine {
  std::mutex mutex;
  std::array<Thread, kThreads> threads;
  std::jmp_buf scheduler;
  int current = 0;
  uint32_t block = 0, blocks = 0;
  std::vector<std::byte> shared;
  const Kernel* kernel = nullptr;
  const void* params = nullptr;
  const Settings* settings = nullptr;
  absl::Status status;
} machine;

Thread& Current() { return machine.threads[machine.current]; }

std::map<std::string, Kernel>& Kernels() {
  static std::map<std::string, Kernel> kernels;
  return kernels;
}

[[gnu::noinline]] void Switch(std::jmp_buf from, std::jmp_buf to) {
  if (_setjmp(from) == 0) _longjmp(to, 1);
}

void StopAt(Stop stop) {
  Current().stop = stop;
  Switch(Current().context, machine.scheduler);
}

void ThreadMain() {
  while (true) {
    StopAt(Stop::kDone);
    machine.kernel->run(machine.params);
  }
}

// Leaves the thread at the top of ThreadMain, whatever it was doing.
[[gnu::noinline]] void StartThread(int index) {
  Thread& thread = machine.threads[machine.current = index];
  if (!thread.stack) thread.stack = std::make_unique<char[]>(kStackBytes);
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {.ss_sp = thread.stack.get(), .ss_size = kStackBytes};
  makecontext(&start, ThreadMain, 0);
  if (_setjmp(machine.scheduler) == 0) setcontext(&start);
}

void Trap(std::string_view what, uint64_t address) {
  machine.status.Update(absl::InternalError(absl::StrCat(
      what, " at ", address, " in thread ", machine.current, " of block ", machine.block)));
  StopAt(Stop::kDone);
}

bool IsRemoved(const std::source_location& site) {
  const Settings& settings = *machine.settings;
  if (settings.sites == nullptr && settings.removed_site.empty()) return false;
  const std::string name = absl::StrCat(site.file_name(), ":", site.line());
  if (settings.sites != nullptr) settings.sites->insert(name);
  return name == settings.removed_site;
}

void* SharedAt(int offset, size_t bytes) {
  if (offset < 0 || offset % bytes != 0 || offset + bytes > machine.shared.size())
    Trap("a bad shared address", offset);
  return &machine.shared[offset];
}

// A copy lands as late as it may: when its thread, having waited, looks or comes to a barrier.
void ShowAwaitedCopies() {
  std::erase_if(Current().copies, [](const PendingCopy& copy) {
    if (copy.group >= Current().awaited_groups) return false;
    std::memcpy(copy.to, copy.data.data(), copy.bytes);
    return true;
  });
}

void Barrier(Stop stop) {
  ShowAwaitedCopies();
  StopAt(stop);
}

uint16_t Half(const uint32_t* registers, int i) {
  return static_cast<uint16_t>(registers[i / 2] >> (i % 2 * 16));
}

void RunMma(std::span<Thread> warp) {
  float a[16][16], b[8][16];
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const Thread& thread = warp[lane];
    for (int i = 0; i < 8; ++i)
      a[PlaceInA(lane, i).row][PlaceInA(lane, i).column] = Widen(thread.type, Half(thread.a, i));
    for (int i = 0; i < 4; ++i)
      b[PlaceInB(lane, i).row][PlaceInB(lane, i).column] = Widen(thread.type, Half(thread.b, i));
  }
  for (int lane = 0; lane < kWarpSize; ++lane) {
    for (int i = 0; i < 4; ++i) {
      const auto [m, n] = PlaceInC(lane, i);
      float sum = 0;
      for (int k = 0; k < 16; ++k) sum += a[m][k] * b[n][k];
      warp[lane].c[i] += sum;
    }
  }
}

void RunCollective(Stop stop, std::span<Thread> warp) {
  if (stop == Stop::kMma) RunMma(warp);
  for (int lane = 0; lane < kWarpSize; ++lane) {
    Thread& thread = warp[lane];
    if (stop == Stop::kShuffle) thread.shuffled = warp[thread.source_lane].value;
    if (stop != Stop::kLoadMatrices) continue;
    std::array<uint16_t, 8> halves = {};
    for (int i = 0; i < 8; ++i) {
      const Place source = SourceOfLoad(lane, i, thread.transposed);
      halves[i] = warp[source.row].row[source.column];
    }
    std::memcpy(thread.matrices, halves.data(), sizeof(halves));
  }
}

int InOrder(int index, int count) {
  return machine.settings->backwards ? count - 1 - index : index;
}

bool AllAt(std::span<const Thread> threads, Stop stop) {
  if (std::ranges::count(threads, stop, &Thread::stop) == std::ssize(threads)) return true;
  machine.status.Update(absl::InternalError(
      absl::StrCat("threads of block ", machine.block, " part ways at a collective")));
  return false;
}

// Until the warp is at a block's barrier, or done.
void RunWarp(int index) {
  const std::span<Thread> warp = std::span(machine.threads).subspan(index * kWarpSize, kWarpSize);
  while (true) {
    for (int lane = 0; lane < kWarpSize && machine.status.ok(); ++lane) {
      machine.current = index * kWarpSize + InOrder(lane, kWarpSize);
      Switch(machine.scheduler, Current().context);
    }
    if (!machine.status.ok() || !AllAt(warp, warp[0].stop) || warp[0].stop < Stop::kSyncWarp)
      return;
    RunCollective(warp[0].stop, warp);
  }
}

}  // namespace

bool Register(const char* name, void (*run)(const void*), size_t params_bytes) {
  return Kernels().emplace(name, Kernel{run, params_bytes}).second;
}

const Kernel* FindKernel(const std::string& name) {
  return Kernels().contains(name) ? &Kernels().at(name) : nullptr;
}

absl::Status Launch(const Kernel& kernel, const void* params, uint32_t blocks,
                    uint32_t shared_bytes, const Settings& settings) {
  const std::scoped_lock lock(machine.mutex);
  machine.kernel = &kernel;
  machine.params = params;
  machine.blocks = blocks;
  machine.settings = &settings;
  machine.status = absl::OkStatus();
  for (int i = 0; i < kThreads; ++i) StartThread(i);
  for (uint32_t block = 0; block < blocks && machine.status.ok(); ++block) {
    machine.block = block;
    machine.shared.assign(shared_bytes, std::byte{kPoison});
    for (Thread& thread : machine.threads) thread.copies.clear();
    do {
      for (int warp = 0; warp < kWarps && machine.status.ok(); ++warp)
        RunWarp(InOrder(warp, kWarps));
    } while (machine.status.ok() && AllAt(machine.threads, machine.threads[0].stop) &&
             machine.threads[0].stop != Stop::kDone);
  }
  return machine.status;
}

void* Global(Address address, size_t bytes, size_t alignment) {
  if (address % alignment != 0) Trap("a misaligned address", address);
  if (!machine.settings->is_allocated(address, bytes)) Trap("an illegal address", address);
  return reinterpret_cast<void*>(address);
}

void* Shared(int offset, size_t bytes) {
  ShowAwaitedCopies();
  return SharedAt(offset, bytes);
}

void CopyAsync(int offset, Address from, size_t bytes, bool present) {
  PendingCopy copy{SharedAt(offset, bytes), bytes, Current().copy_groups};
  if (present) std::memcpy(copy.data.data(), Global(from, bytes, bytes), bytes);
  std::memset(copy.to, kPoison, bytes);
  Current().copies.push_back(copy);
}

void WaitForCopyGroups(int left, const std::source_location& site) {
  if (!IsRemoved(site)) Current().awaited_groups = Current().copy_groups - left;
}

void LoadMatrices(int offset, bool transposed, uint32_t* m) {
  Current().row = static_cast<const uint16_t*>(SharedAt(offset, 16));
  Current().transposed = transposed;
  Current().matrices = m;
  StopAt(Stop::kLoadMatrices);
}

void Mma(Element type, float* c, const uint32_t* a, const uint32_t* b) {
  Thread& thread = Current();
  thread.type = type;
  thread.c = c;
  thread.a = a;
  thread.b = b;
  StopAt(Stop::kMma);
}

uint16_t Round(Element type, float value) {
  return type == Element::kFloat16 ? hwy::BitCastScalar<uint16_t>(hwy::F16FromF32(value))
                                   : hwy::BitCastScalar<uint16_t>(hwy::BF16FromF32(value));
}

float Widen(Element type, uint16_t bits) {
  if (type == Element::kBFloat16) return hwy::BitCastScalar<float>(uint32_t{bits} << 16);
  static const std::vector<float> halves = [] {
    std::vector<float> all(1 << 16);
    for (size_t i = 0; i < all.size(); ++i)
      all[i] = hwy::F32FromF16(hwy::BitCastScalar<hwy::float16_t>(static_cast<uint16_t>(i)));
    return all;
  }();
  return halves[bits];
}

}  // namespace emulator

using emulator::Current;
using emulator::Stop;

int ThreadIndex() { return emulator::machine.current; }
uint32_t BlockIndex() { return emulator::machine.block; }

uint32_t BlockCount() { return emulator::machine.blocks; }

bool AnyInBlock(bool vote) {
  Current().vote = vote;
  Barrier(Stop::kSyncBlock);
  const bool any = std::ranges::any_of(emulator::machine.threads, &emulator::Thread::vote);
  StopAt(Stop::kSyncBlock);
  return any;
}

void SyncBlock(std::source_location site) {
  if (!emulator::IsRemoved(site)) Barrier(Stop::kSyncBlock);
}

void SyncWarp(std::source_location site) {
  if (!emulator::IsRemoved(site)) Barrier(Stop::kSyncWarp);
}

Address FromLane(Address value, int lane) {
  Current().value = value;
  Current().source_lane = lane;
  StopAt(Stop::kShuffle);
  return Current().shuffled;
}

float ShuffleXor(float value, int lanes) {
  return FloatOf(FromLane(BitsOf(value), (ThreadIndex() % kWarpSize) ^ lanes));
}

void EndCopyGroup() { ++Current().copy_groups; }

}  // namespace ringfold::cuda
