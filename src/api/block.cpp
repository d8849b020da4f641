#include "api/block.h"

#include "core/message.h"
#include "formats/block_index.h"

namespace nullskip::block {
namespace {

Index read_index(const Runner& run, const char* operation, const WeightView& weight) {
  std::vector<std::int32_t> words(Geometry(weight.format).scales_at() / 4);
  run.read(words, weight.data);
  return {operation, weight.format, words};
}

// For a conversion that must not wait for a GPU, and so has to trust an index that lies there.
void check_index_on_cpu(const Runner& run, const char* operation, const WeightView& weight) {
  if (weight.device.kind == DeviceKind::cpu) read_index(run, operation, weight);
}

template <class Source>
void screen(const Runner& run, const char* operation, const Source& source, const WeightView& indexed, DType dtype) {
  const Fault fault = run(Screen(source, indexed, dtype));
  if (fault.found()) report(operation, fault, indexed.format, dtype);
}

// Writing the index has left the scales as zeros.
template <class Source>
void write_values(const Runner& run, const Source& source, const MutableWeightView& to) {
  const RowScales scales(to, Geometry(to.format).scales_at(), source.dtype());
  if (scales.quantizes()) run(Magnitudes(source, to, scales));
  run(Write(source, to, scales));
  if (scales.quantizes()) run(SettleScales{scales});
}

}  // namespace

std::size_t survey_workspace_bytes(std::int64_t out, std::int64_t in, BlockShape block) {
  const Survey first({.rows = out, .cols = in}, block, Measure::non_zeros);
  return first.rows() * first.pieces() * sizeof(double);
}

Tally survey(const Runner& run, const MatrixView& dense, BlockShape block, Measure measure) {
  Tally tally(dense.rows, dense.cols, block);
  std::vector<double> sums;
  for (Survey slab(dense, block, measure); slab.rows() > 0; slab.first += slab.rows()) {
    sums.resize(slab.rows() * slab.pieces());
    slab.sums = run.mirror(sums);
    run(slab);
    run.read(sums, slab.sums);
    tally.add(slab, sums);
  }
  return tally;
}

void pack(const Runner& run, const DenseSource& source, const MutableWeightView& to) {
  const Format& format = to.format;
  const Tally tally = survey(run, source.dense, format.block, Measure::non_zeros);
  if (const std::int64_t blocks = tally.occupied(); blocks != format.blocks) {
    fail(Status::invalid_value, "pack", "the weight has non-zeros in ", blocks, " blocks of ", format.block,
         ", but the output stores ", format.blocks, "; take that number from count_blocks()");
  }
  run.write(to.data, Index(tally).words(format));
  if (source.dtype() != format.dtype || !is_float(format.dtype)) screen(run, "pack", source, to, format.dtype);
  write_values(run, source, to);
  run.wait();
}

void unpack(const Runner& run, const WeightView& weight, const MutableMatrixView& dense) {
  check_index_on_cpu(run, "unpack", weight);
  run(Unpack(weight, dense));
}

void validate(const Runner& run, const char* operation, const WeightView& weight, DType dtype) {
  read_index(run, operation, weight);
  screen(run, operation, PackedSource(weight), weight, dtype);
}

void repack(const Runner& run, const char* operation, const WeightView& from, const MutableWeightView& to) {
  const bool same_layout = from.format.layout == to.format.layout;
  if (same_layout) {
    check_index_on_cpu(run, operation, from);
    run(CopyIndex(from, to));
  } else {
    run.write(to.data, read_index(run, operation, from).words(to.format));
  }
  write_values(run, PackedSource(from), to);
  if (!same_layout) run.wait();
}

}  // namespace nullskip::block
