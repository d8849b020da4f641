// Blocks for many tokens on compute capability 8.0 and later, with mma.
//
// A tile is one row of cells, and so has 16, 32 or 64 features. Its CTA walks the cells that the row stores, and
// gathers their inputs (sm80_steps.cuh); each warp multiplies and finishes a quarter of the tokens. Rows differ in
// length, which the GPU evens out by starting a CTA whenever one ends.
//
// Rows share x only through L2, so low cells are bound by that and not by the tensor cores.
#include "cuda/ampere/epilogue.cuh"
#include "cuda/ampere/pipeline.cuh"
#include "cuda/block/kernels.h"
#include "cuda/block/sm80_steps.cuh"
#include "cuda/launch.cuh"

namespace nullskip::cuda::block {
namespace {

template <int Tokens, int Resident>
using RowTile = ampere::Shape<kBandRows, Tokens, kBandRows, Tokens / 4, Resident>;

struct Arguments {
  ampere::XRows x;
  Cells weight;
  Output output;
  ampere::Types types;
  ampere::TileOrder order;
  int slots;
};

template <class Shape, class Sum>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kResident)
    sm80_prefill_kernel(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(128) std::byte memory[];
  const u32 ring = shared_address(memory);
  const auto place = args.order[static_cast<int>(blockIdx.x)];
  const int token = place.token_tile * Shape::kTokens;
  const CellRow row = args.weight.row(place.feature_tile);
  typename Shape::template Sums<Sum> sums = {};
  args.types.with_operands<Sum>([&]<class W, class X>(W /*weight*/, X /*x*/) {
    using Steps = sm80::Steps<W, X, Shape>;
    static_assert(ampere::kFewestSlots * Steps::kSlotBytes >= ampere::kTileFinishBytes<Shape>);
    const Steps steps(args.x, args.weight, row, token);
    ampere::multiply_steps<Shape>(sums, steps, steps.count(), ring, args.slots);
  });
  const int height = args.weight.height;
  ampere::finish_tile<Shape, Sum>(args.output, sums, ring, place.feature_tile * height, token, height);
}

template <class Shape>
ampere::Plan make_plan(const Problem& problem) {
  const Geometry geometry(problem.weight.format);
  const int height = geometry.cell_height();
  const int cells = sm80::step_cells(static_cast<int>(size_of(problem.x.dtype)));
  const int row_bytes = cells * kStripColumns * static_cast<int>(size_of(geometry.dtype()));
  const double columns =
      static_cast<double>(geometry.blocks() * geometry.block().cols) / static_cast<double>(geometry.rows());
  return {problem,
          {.features = height,
           .tokens = Shape::kTokens,
           .warp_features = height,
           .warp_tokens = Shape::kWarpTokens,
           .most_resident = Shape::kResident,
           .slot_bytes = Shape::kTokens * ampere::kRowBytes + kBandRows * row_bytes,
           .mma_columns = problem.x.dtype == DType::int8 ? 32 : 16,
           .steps = columns / (cells * kStripColumns) + 1,  // the last is partial, and the longest rows end last
           .weight_bytes = static_cast<double>(height * row_bytes),
           .launch_us = 4,
           .hopper_margin = 2.2}};  // their models are fitted, and this one is not
}

template <class Shape>
void launch_readable(const Problem& problem, const Context& context) {
  const ampere::Plan plan = make_plan<Shape>(problem);
  const Arguments args{ampere::XRows(problem.x),
                       Cells(Blocks(problem.weight)),
                       problem.output,
                       ampere::Types(problem),
                       plan.order(),
                       plan.slots()};
  const LaunchShape shape{dim3(plan.tiles()), dim3(Shape::kThreads), plan.shared_bytes()};
  args.types.with_sum([&]<class Sum>(Sum /*type*/) { launch<sm80_prefill_kernel<Shape, Sum>>(shape, context, args); });
}

template <class Shape>
const char* supports(const Problem& problem) {
  if (const char* reason = supports_cells(problem)) return reason;
  return ampere::supports_tiles(problem, Geometry(problem.weight.format).cell_height(), Shape::kTokens);
}

template <class Shape>
constexpr Kernel row(const char* name) noexcept {
  return ampere::row<make_plan<Shape>, launch_readable<Shape>>(name, Pattern::block, supports<Shape>);
}

}  // namespace

constinit const std::array<Kernel, 2> kSm80Prefill{row<RowTile<256, 2>>("block.sm80.prefill.64x256"),
                                                   row<RowTile<64, 3>>("block.sm80.prefill.64x64")};

}  // namespace nullskip::cuda::block
