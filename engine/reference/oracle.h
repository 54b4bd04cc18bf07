// Attention in float64, pair by pair, straight from a request's tensors. It shares no code with
// the engine's mask model.

#ifndef RINGFOLD_ENGINE_REFERENCE_ORACLE_H_
#define RINGFOLD_ENGINE_REFERENCE_ORACLE_H_

#include <string>
#include <vector>

#include "engine/reference/cases.h"

namespace ringfold::reference {

// Of a backward pass: dq, each row's term of dsinks, dk and dv.
struct Outputs {
  Array out, lse, dk, dv;
};

class Oracle {
 public:
  // With "dout", it is of the backward pass. Covers only every `every`th token, and the last.
  explicit Oracle(const Case& c, int64_t every = 1);

  // Says what is wrong with `got`, or nothing. An element of out may be off by float32's error on
  // its terms and by its own rounding. Kernels that round the weights to 16 bits, as tensor cores
  // must, are allowed that rounding too, and libraries one for each time that they round a partial
  // result. What is not finite must be so in the same way.
  std::string Judge(const Outputs& got, bool weights_are_rounded = false,
                    int partial_roundings = 0) const;

  // The backward pass of a forward case: it gains a random dout, and the oracle's out and lse.
  static Case MakeBackward(Case c, uint64_t seed = 1);

 private:
  // Values, and for each the sum of the sizes of its terms, which its error scales with.
  struct Sums {
    std::vector<double> values, masses;

    void Add(int64_t index, double term, double mass) {
      values[index] += term;
      masses[index] += mass;
    }
  };

  std::string Compare(std::string_view name, const Array& got, const Sums& expected,
                      double on_terms) const;

  DType dtype_;
  bool is_sample_;
  bool is_backward_;
  std::vector<double> lse_;  // NaN where it is not covered, as out_ is.
  Sums out_, dq_, dk_, dv_, sink_terms_;
};

}  // namespace ringfold::reference

#endif  // RINGFOLD_ENGINE_REFERENCE_ORACLE_H_
