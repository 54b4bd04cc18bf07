#ifndef RINGFOLD_KERNELS_CUDA_TABLE_H_
#define RINGFOLD_KERNELS_CUDA_TABLE_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>
#include <vector>

#include "engine/base/util.h"
#include "kernels/cuda/device/params.h"

namespace ringfold::cuda {

enum Region : uint8_t { kWorkspaceRegion, kTableRegion, kStretchRegion, kFirstArgumentRegion };

inline Address SymbolOf(int region) {
  return kFirstSymbol + (static_cast<Address>(region) << kRegionShift);
}

// Each calls visit(address...) with all the addresses in a record, or in a kernel's parameters.
void VisitAddresses(Patch& p, auto visit) {
  auto& [q, k, v, mask, biases, dout, out, lse, sums, stats, dk, dv, result] = p.at;
  visit(q, k, v, mask, biases, dout, out, lse, sums, stats, dk, dv, result);
}
void VisitAddresses(Splits& s, auto visit) { visit(s.out, s.lse, s.split_out, s.split_lse); }
void VisitAddresses(Partial& p, auto visit) { visit(p.out, p.lse); }
void VisitAddresses(SurveyRun& r, auto visit) { visit(r.mask, r.biases); }
void VisitAddresses(RowRun& r, auto visit) { visit(r.from, r.from_lse, r.to, r.to_lse); }
void VisitAddresses(TermRun& r, auto visit) { visit(r.first_row); }
void VisitAddresses(Term&, auto) {}
void VisitAddresses(RowCopy& c, auto visit) { visit(c.from, c.to); }
void VisitAddresses(RowConversion& c, auto visit) { visit(c.plain, c.codes, c.scales); }
void VisitAddresses(ConversionParams& p, auto visit) { visit(p.conversions); }
void VisitAddresses(SparseParams& p, auto visit) {
  visit(p.seen, p.whole, p.pattern_ids, p.patterns, p.indices, p.picker_starts, p.pickers);
}
void VisitAddresses(AttendParams& p, auto visit) {
  VisitAddresses(p.sparse, visit);
  visit(p.patches, p.guards, p.slopes, p.key_mask, p.tree_mask);
}
void VisitAddresses(RunParams& p, auto visit) { visit(p.runs, p.guards); }
void VisitAddresses(SurveyParams& p, auto visit) {
  VisitAddresses(p.sparse, visit);
  visit(p.runs, p.key_mask);
}
void VisitAddresses(SplitParams& p, auto visit) { visit(p.records); }
void VisitAddresses(SumParams& p, auto visit) { visit(p.terms, p.runs, p.to); }
void VisitAddresses(CopyParams& p, auto visit) { visit(p.copies); }
void VisitAddresses(MergeParams& p, auto visit) {
  visit(p.out, p.lse, p.partials, p.result, p.sinks, p.biases);
}
void VisitAddresses(GradientRowParams& p, auto visit) {
  visit(p.dout.first, p.out.first, p.lse.first, p.dq, p.dots, p.result, p.sinks);
}

// The records that launches point to. They go to the device once. Each run then begins with a
// kernel that copies them and resolves their symbols, so that it needs nothing from the host but
// that kernel's parameters.
class Table {
 public:
  explicit Table(Region region = kTableRegion) : start_(SymbolOf(region)) {}

  // Returns the records' symbol, which is a multiple of 16, or 0 if there are none.
  template <typename Record>
  Address Add(const std::vector<Record>& records) {
    if (records.empty()) return 0;
    const size_t offset = bytes_.size();
    const std::span added = std::as_bytes(std::span(records));
    bytes_.insert(bytes_.end(), added.begin(), added.end());
    bytes_.resize(RoundUp(std::ssize(bytes_), 16));
    marks_.resize(bytes_.size() / sizeof(Address));
    if constexpr (std::is_class_v<Record>) {
      Record sample;
      const auto mark = [&](const Address& field) {
        size_t at =
            offset + (reinterpret_cast<const char*>(&field) - reinterpret_cast<char*>(&sample));
        for (size_t i = 0; i < records.size(); ++i, at += sizeof(Record))
          marks_[at / sizeof(Address)] = std::byte{1};
      };
      VisitAddresses(sample, [&](const auto&... fields) { (mark(fields), ...); });
    }
    return start_ + offset;
  }

  Address start() const { return start_; }
  std::span<const std::byte> bytes() const { return bytes_; }
  // As TableParams has them.
  std::span<const std::byte> marks() const { return marks_; }

 private:
  Address start_;
  std::vector<std::byte> bytes_, marks_;
};

}  // namespace ringfold::cuda

#endif  // RINGFOLD_KERNELS_CUDA_TABLE_H_
