#include "app/mask_picture.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "absl/strings/str_format.h"
#include "engine/problem/visibility.h"

namespace ringfold::cli {
namespace {

constexpr int64_t kMostCells = 256;  // On each side.
constexpr double kSide = 512, kMargin = 40, kBarsLeft = 640, kLongestBar = 200, kShades = 8;

// Neighbours are far apart on the colour wheel.
std::string ColourOf(int64_t rank) {
  return absl::StrFormat("hsl(%d,65%%,45%%)", (210 + 137 * rank) % 360);
}

// The first, if several divide the heads.
int64_t RankOf(int64_t query, std::span<const Schedule> schedules) {
  const auto found = std::ranges::find_if(schedules, [&](const Schedule& schedule) {
    return std::ranges::any_of(schedule.buffers, [&](const Buffer& buffer) {
      return buffer.content == Content::kAccumulator &&
             !buffer.tokens.RunsIn({query, query + 1}).empty();
    });
  });
  return found - schedules.begin();
}

void DrawCells(const Problem& problem, std::span<const Schedule> schedules, std::string& svg) {
  const Range queries{0, problem.query_count()}, keys{0, problem.inputs[kKeyInput].tokens().size()};
  const int64_t rows = std::min(kMostCells, queries.size()),
                columns = std::min(kMostCells, keys.size());
  if (rows * columns == 0) return;
  absl::StrAppendFormat(
      &svg,
      R"svg(<g transform="translate(%g %g) scale(%g %g)" shape-rendering="crispEdges">)svg"
      "\n",
      kMargin, kMargin, kSide / static_cast<double>(columns), kSide / static_cast<double>(rows));
  for (int64_t row = 0; row < rows; ++row) {
    const Range own = queries.Part(row, rows);
    const auto shade_of = [&](int64_t column) {
      const Range some = keys.Part(column, columns);
      const double pairs =
          EstimatePairs(problem, IndexSet(own), IndexSet(some), {0, problem.heads});
      return std::ceil(kShades * pairs / static_cast<double>(own.size() * some.size())) / kShades;
    };
    absl::StrAppendFormat(&svg, R"(<g fill="%s">)",
                          ColourOf(RankOf(own.begin + own.size() / 2, schedules)));
    double shade = 0;
    for (int64_t column = 0, first = 0; column <= columns; ++column) {
      const double next = column < columns ? shade_of(column) : 0;
      if (next == shade) continue;
      if (shade > 0) {
        absl::StrAppendFormat(&svg, R"(<rect x="%d" y="%d" width="%d" height="1" opacity="%.2f"/>)",
                              first, row, column - first, 0.2 + 0.8 * shade);
      }
      first = column;
      shade = next;
    }
    svg += "</g>\n";
  }
  svg += "</g>\n";
}

void DrawBars(std::span<const double> pairs, std::string& svg) {
  const double total = std::max(1.0, std::reduce(pairs.begin(), pairs.end())),
               most = std::max(1.0, std::ranges::max(pairs));
  const double pitch = std::min(32.0, kSide / static_cast<double>(pairs.size()));
  for (int64_t rank = 0; rank < std::ssize(pairs); ++rank) {
    const double top = kMargin + pitch * static_cast<double>(rank),
                 length = kLongestBar * pairs[rank] / most;
    const std::string label = absl::StrFormat("rank %d: %.3g%%", rank, 100 * pairs[rank] / total);
    absl::StrAppendFormat(
        &svg,
        R"(<rect x="%g" y="%g" width="%.1f" height="%g" fill="%s"><title>%s</title></rect>)"
        R"(<text x="%g" y="%g" font-size="%g" text-anchor="end">%s</text>)"
        "\n",
        kBarsLeft, top, length, 0.8 * pitch, ColourOf(rank), label, kBarsLeft - 4,
        top + 0.6 * pitch, std::min(10.0, 0.9 * pitch), label);
  }
}

}  // namespace

std::string DrawMask(const Problem& problem, std::span<const Schedule> schedules,
                     const Estimate& estimate, const std::string& strategy) {
  std::string svg = absl::StrFormat(
      R"(<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 %g %g" font-family="sans-serif" font-size="13">)"
      "\n"
      R"(<rect width="100%%" height="100%%" fill="white"/>)"
      "\n"
      R"(<text x="%g" y="%g">%d queries down, %d keys across. With %s, the busiest rank has %.3f of the mean.</text>)"
      "\n"
      R"(<rect x="%g" y="%g" width="%g" height="%g" fill="none" stroke="grey"/>)"
      "\n",
      kBarsLeft + kLongestBar + kMargin, kSide + 2 * kMargin, kMargin, kMargin - 12,
      problem.query_count(), problem.inputs[kKeyInput].tokens().size(), strategy, estimate.balance,
      kMargin, kMargin, kSide, kSide);
  DrawCells(problem, schedules, svg);
  DrawBars(estimate.rank_pairs, svg);
  return svg + "</svg>\n";
}

}  // namespace ringfold::cli
