#include "api/semi.h"

namespace nullskip::semi {
namespace {

template <class Write, class Source>
Fault write(const Runner& run, const Source& source, const MutableWeightView& to) {
  const Target target(to, source.dtype());
  const Geometry& geometry = target.geometry();
  if (geometry.scales() > 0) {
    run.clear(static_cast<std::byte*>(to.data) + geometry.strips_end(), geometry.bytes() - geometry.strips_end());
  }
  if (target.scales().quantizes()) run(Magnitudes<Source>{source, target});
  const Fault fault = run(Write(source, target));
  if (target.scales().quantizes()) run(SettleScales{target.scales()});
  return fault;
}

}  // namespace

void pack(const Runner& run, const DenseSource& source, const MutableWeightView& to) {
  const Fault fault = write<Pack>(run, source, to);
  if (fault.found()) report("pack", fault, to.format, to.format.dtype);
  run.wait();
}

void validate(const Runner& run, const char* operation, const WeightView& weight, DType dtype) {
  const Fault fault = run(Validate(weight, dtype));
  if (fault.found()) report(operation, fault, weight.format, dtype);
}

void repack(const Runner& run, const WeightView& from, const MutableWeightView& to) {
  write<Repack>(run, PackedSource(from), to);
}

}  // namespace nullskip::semi
