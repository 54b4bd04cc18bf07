// What a kernel takes and how fast it is, as data. A backend and the cost model choose from the
// same list in the same way, so a request is priced by the kernels that will run it.

#ifndef RINGFOLD_ENGINE_PROBLEM_KERNEL_TRAITS_H_
#define RINGFOLD_ENGINE_PROBLEM_KERNEL_TRAITS_H_

#include <array>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/problem/visibility.h"

namespace ringfold {

// What a problem can have that some kernel does not take, or takes more slowly.
enum class Feature : uint8_t {
  kFloat32,
  kFloat16,
  kForward,
  kBackward,
  // Exactly one of these six, by the larger of the two head sizes.
  kHeadsBelow64,
  kHeadsTo128,
  kHeads192And128,
  kHeadsTo256,
  kHeadsTo512,
  kHeadsTo576,
  kUnalignedRows,  // A head size that is no multiple of 8.
  kWindow,         // A bound on the left.
  kSoftcap,
  kLargeSoftcap,  // Above 64, where float32 cannot hold a score as a difference from the cap.
  kAlibi,
  kMaskTensor,
  kDropout,
  kPages,
  kNonPositiveScale,
  kGivenFloat32Out,  // Backward, with an out that is wider than q.
  kFloat8Pages,
  kSparse,  // A block_mask or key_indices.
};
inline constexpr auto kFeatureNames = std::to_array<std::string_view>({"float32",
                                                                       "float16",
                                                                       "forward",
                                                                       "backward",
                                                                       "heads_below_64",
                                                                       "heads_to_128",
                                                                       "heads_192_and_128",
                                                                       "heads_to_256",
                                                                       "heads_to_512",
                                                                       "heads_to_576",
                                                                       "unaligned_rows",
                                                                       "window",
                                                                       "softcap",
                                                                       "large_softcap",
                                                                       "alibi",
                                                                       "mask_tensor",
                                                                       "dropout",
                                                                       "pages",
                                                                       "non_positive_scale",
                                                                       "given_float32_out",
                                                                       "float8_pages",
                                                                       "sparse"});

class Features {
 public:
  constexpr Features() = default;
  constexpr Features(std::initializer_list<Feature> features) {
    for (const Feature feature : features) bits_ |= 1U << static_cast<int>(feature);
  }
  static Features Of(const Problem& problem);

  constexpr Features operator|(Features other) const {
    other.bits_ |= bits_;
    return other;
  }
  constexpr Features Without(Features other) const {
    other.bits_ = bits_ & ~other.bits_;
    return other;
  }
  bool HasAll(Features other) const { return (bits_ & other.bits_) == other.bits_; }
  bool HasAny(Features other) const { return (bits_ & other.bits_) != 0; }
  bool operator==(const Features&) const = default;

 private:
  uint32_t bits_ = 0;
};

// A *family* of one kernel's work. By default it takes everything.
struct KernelTraits {
  std::string kernel;  // As users see it, for example "cudnn".
  std::string family;

  Features needs, refuses;
  double least_flops = 0;  // Of the whole problem.
  // Of a block. One with no more queries than keys needs only the first.
  int64_t least_queries = 0, least_keys = 0;

  double speed = 1;           // As a fraction of the hardware's rate.
  bool in_float32 = false;    // Whether that is its rate for float32, whatever the inputs' type.
  int64_t tile = 0;           // In place of the hardware's, unless 0.
  int64_t busy_rows = 0;      // With fewer queries times heads, part of the device is idle.
  bool plans_slowly = false;  // Whether a shape's first request can wait a second for its plan.

  bool Takes(Features features) const {
    return features.HasAll(needs) && !features.HasAny(refuses);
  }
  bool TakesEverything() const {
    return needs == refuses && needs == Features() && least_flops == 0 && least_queries == 0 &&
           least_keys == 0;
  }
  bool operator==(const KernelTraits&) const = default;
};

// The kernels that there are, for reports that list them all.
inline constexpr auto kKernelNames =
    std::to_array<std::string_view>({"cudnn", "tensor_cores", "general", "cpu"});

// Gives each block of a problem to the first family that takes it. The last must take everything.
class KernelChoice {
 public:
  // `families` must outlive it.
  KernelChoice(const Problem& problem, std::span<const KernelTraits> families);

  // These give indices into `families`. The first is for blocks that are large enough for any.
  int first() const { return candidates_.front(); }
  int For(const Block& block, bool keys_are_paged) const;

 private:
  std::span<const KernelTraits> families_;
  std::vector<int> candidates_;
};

}  // namespace ringfold

#endif  // RINGFOLD_ENGINE_PROBLEM_KERNEL_TRAITS_H_
