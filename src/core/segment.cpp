#include "core/segment.h"

#include <algorithm>
#include <cstring>

#include "core/small_floats.h"
#include "core/text.h"

namespace sprat {
namespace {

Code widened(Code code) { return code == Code::Int2 || code == Code::Int3 ? Code::Int4 : code; }

bool can_share_launch(const Weight& a, const Weight& b) {
  return widened(a.scheme().code) == widened(b.scheme().code) &&
         a.scheme().scale_type == b.scheme().scale_type && a.scheme().input == b.scheme().input &&
         std::ranges::equal(a.input_scales(), b.input_scales()) &&
         a.column_groups() == b.column_groups();
}

/// Adds the same offset to codes and to zero points, which keeps their differences.
void widen(Code code, std::span<uint8_t> values) {
  const auto offset = static_cast<uint8_t>(midpoint(widened(code)) - midpoint(code));
  if (offset == 0) return;
  for (uint8_t& value : values) value += offset;
}

void check_e4m3(const Weight& part, int64_t row, std::span<const uint8_t> codes) {
  uint8_t largest = 0;
  for (const uint8_t code : codes) largest = std::max<uint8_t>(largest, code & 0x7F);
  if (!is_e4m3_nan(largest)) return;
  const auto bad = std::ranges::find_if(codes, [](uint8_t code) { return is_e4m3_nan(code); });
  fail("{}: the weight at row {}, column {} is NaN", part.name(), row, bad - codes.begin());
}

/// Copies one run's codes out of a row, in which column -1 is the padding.
void gather_run(const uint8_t* __restrict row, std::span<const int32_t> sources,
                uint8_t* __restrict out) {
  // A run's columns ascend and its padding comes last, so its ends show whether it has gaps.
  if (sources.back() - sources.front() + 1 == std::ssize(sources)) {
    std::memcpy(out, row + sources.front(), sources.size());
    return;
  }
#pragma GCC unroll 8
  for (const int32_t source : sources) *out++ = row[source];
}

/// Moves a row of codes from natural to packed order. Padding takes its run's zero point.
void arrange_row(const ColumnPlan& plan, const uint8_t* zeros, uint8_t* codes,
                 std::vector<uint8_t>& scratch) {
  if (plan.is_natural()) {
    for (int64_t k = plan.columns; k < plan.packed_columns; ++k) {
      codes[k] = zeros[k / plan.run_length];
    }
    return;
  }
  scratch.resize(plan.columns + 1);
  std::copy_n(codes, plan.columns, scratch.begin() + 1);
  for (int64_t run = 0; run < plan.runs(); ++run) {
    scratch[0] = zeros[run];
    const int64_t first = run * plan.run_length;
    gather_run(&scratch[1], std::span(plan.source_columns).subspan(first, plan.run_length),
               codes + first);
  }
}

/// Spreads one row's values from its groups to its runs.
template <class T>
void spread_to_runs(std::span<const int32_t> run_groups, const T* __restrict of_group,
                    int64_t first_group, T* __restrict out) {
  for (const int32_t group : run_groups) *out++ = of_group[group - first_group];
}

/// Reads the factors of `rows` of one part into the band, from the band's row `first`.
void read_part_factors(const Weight& part, Range rows, const ColumnPlan& plan, bool has_run_scales,
                       int64_t first, Band& band) {
  const Range groups = part.groups();
  std::vector<float> scales(rows.size() * groups.size());
  std::vector<uint8_t> zeros(scales.size());
  part.read_scales(rows, groups, scales.data());
  part.read_zeros(rows, groups, zeros.data());
  widen(part.scheme().code, zeros);
  for (int64_t row = 0; row < rows.size(); ++row) {
    const int64_t at = first + row;
    band.row_scales[at] = part.row_scale(rows.begin + row) * (has_run_scales ? 1 : scales[row]);
    if (part.scheme().zero_points) {
      spread_to_runs(plan.run_groups, &zeros[row * groups.size()], groups.begin,
                     &band.zeros[at * plan.runs()]);
    }
    if (has_run_scales) {
      spread_to_runs(plan.run_groups, &scales[row * groups.size()], groups.begin,
                     &band.scales[at * plan.runs()]);
    }
  }
}

/// The same for the codes, once the band has its zero points.
void read_part_codes(const Weight& part, Range rows, const ColumnPlan& plan, int64_t first,
                     Band& band) {
  const Code code = part.scheme().code;
  const int64_t used_bytes = plan.columns * unpacked_bytes(code);
  const int64_t row_bytes = plan.packed_columns * unpacked_bytes(code);
  std::vector<uint8_t> scratch;
  part.read_codes(rows, {0, plan.columns}, &band.codes[first * row_bytes], row_bytes);
  for (int64_t row = 0; row < rows.size(); ++row) {
    const int64_t at = first + row;
    const std::span<uint8_t> codes(&band.codes[at * row_bytes], used_bytes);
    if (is_plain(code)) {  // One group, so the order is natural.
      std::memset(codes.data() + used_bytes, 0, row_bytes - used_bytes);
      continue;
    }
    if (code == Code::E4M3) check_e4m3(part, rows.begin + row, codes);
    widen(code, codes);
    arrange_row(plan, &band.zeros[at * plan.runs()], codes.data(), scratch);
  }
}

}  // namespace

std::vector<Segment> Segment::split(std::span<const Weight> parts) {
  std::vector<Segment> segments;
  for (const Weight& part : parts) {
    if (segments.empty() || !can_share_launch(segments.back().parts_.front(), part)) {
      segments.emplace_back();
    }
    segments.back().parts_.push_back(part);
    segments.back().rows_ += part.rows();
  }
  return segments;
}

Code Segment::code() const { return widened(parts_.front().scheme().code); }

bool Segment::has_run_scales() const { return parts_.front().groups().size() > 1; }

bool Segment::rows_share_scales(int64_t count) const {
  return !has_run_scales() || std::ranges::all_of(parts_, [&](const Weight& part) {
    return part.rows_share_scales(count) && (&part == &parts_.back() || part.rows() % count == 0);
  });
}

bool Segment::has_zeros() const {
  return std::ranges::any_of(parts_, [](const Weight& part) { return part.scheme().zero_points; });
}

ColumnPlan Segment::plan_columns(RunLimits limits) const {
  return sprat::plan_columns(parts_.front().column_groups(), limits);
}

std::vector<Segment> Segment::parts() const {
  std::vector<Segment> segments;
  segments.reserve(parts_.size());
  for (const Weight& part : parts_) segments.push_back(split({&part, 1}).front());
  return segments;
}

/// Calls `visit(part, its rows, the first one's place in `rows`)`.
template <class Visitor>
void Segment::for_each_overlap(Range rows, Visitor visit) const {
  int64_t part_begin = 0;
  for (const Weight& part : parts_) {
    const Range overlap{std::max<int64_t>(rows.begin - part_begin, 0),
                        std::min(rows.end - part_begin, part.rows())};
    if (overlap.size() > 0) visit(part, overlap, part_begin + overlap.begin - rows.begin);
    part_begin += part.rows();
  }
}

void Segment::read_factors(Range rows, const ColumnPlan& plan, Band& band) const {
  band.scales.assign(rows.size() * plan.runs(), 1);
  band.zeros.assign(rows.size() * plan.runs(), static_cast<uint8_t>(midpoint(code())));
  band.row_scales.assign(rows.size(), 0);
  const bool run_scales = has_run_scales();
  for_each_overlap(rows, [&](const Weight& part, Range overlap, int64_t first) {
    read_part_factors(part, overlap, plan, run_scales, first, band);
  });
}

void Segment::read(Range rows, const ColumnPlan& plan, Band& band) const {
  read_factors(rows, plan, band);
  const int64_t row_bytes = plan.packed_columns * unpacked_bytes(code());
  band.codes.resize(rows.size() * row_bytes);
  const int64_t real_rows = std::clamp<int64_t>(rows_ - rows.begin, 0, rows.size());
  std::fill(band.codes.begin() + real_rows * row_bytes, band.codes.end(),
            static_cast<uint8_t>(midpoint(code())));
  for_each_overlap(rows, [&](const Weight& part, Range overlap, int64_t first) {
    read_part_codes(part, overlap, plan, first, band);
  });
}

}  // namespace sprat
