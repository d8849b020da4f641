// The epilogue of persistent kernels, in which results leave through the ring that the operands came in by.
//
// After a tile's last step, the producer opens a few more slots, loading the residual into them if there is one.
// Consumers write their results over it and go straight on to the next tile, whose first steps are already loading.
// Spare warps store each slot and then release it. So no shared memory is set aside for output, and consumers never
// wait for a store.
#pragma once

#include <array>
#include <bit>

#include "cuda/epilogue_rows.cuh"
#include "cuda/output_slot.cuh"
#include "cuda/ring.cuh"

namespace nullskip::cuda {

inline constexpr int kStoringWarps = 3;

struct RingOutput {
  CUtensorMap y_map{};
  CUtensorMap residual_map{};
  Output output;
  bool y_mapped;

  // Whether SlotEpilogue can serve. A 16-bit x must have y's type.
  static bool fits_slots(const Output& output, DType x_dtype) {
    const MatrixView& residual = output.residual;
    const DType dtype = output.y.dtype;
    return size_of(dtype) == 2 && (size_of(x_dtype) == 1 || x_dtype == dtype) &&
           (residual.data == nullptr || (residual.dtype == dtype && is_mappable(residual)));
  }

  explicit RingOutput(const Output& where) : output(where), y_mapped(has_whole_vectors(where.y)) {
    if (y_mapped) y_map = make_tensor_map(where.y, kBoxTokens);
    if (where.residual.data != nullptr && is_mappable(where.residual))
      residual_map = make_tensor_map(where.residual, kBoxTokens);
  }
};

// In both epilogues, Step gives the Tile, its Sums, the type of x as Input, and kScaled if the weight has scales.
template <class Step, class Ring>
class SlotEpilogue {
  using Tile = typename Step::Tile;
  using Values = typename Tile::template SumsOf<float>;
  using Slot = OutputSlot<Tile, Ring::kSlotBytes>;
  static_assert(Tile::kTokens <= Ring::kMostResultSlots * Slot::kTokens);
  static_assert(Tile::kGroupBands <= 2);  // a lane holds one feature's bias

 public:
  static constexpr bool kHasStoringWarps = true;
  static constexpr bool kScalesTokens = sizeof(typename Step::Input) == 1;

  // The sums leave no registers for the tokens' scales, so each warp has a copy in shared memory.
  static constexpr int kSharedBytes = kScalesTokens ? Tile::kWarps * Tile::kTokens * 4 : 0;

  // The producer thread's part.
  static NULLSKIP_DEVICE void open_slots(Ring& ring, const RingOutput& out, const Placement& tile) {
    const bool residual = out.output.residual.data != nullptr;
    for (int first = 0; first < tile.width; first += Slot::kTokens) {
      const Slot slot(ring.data(), tile, first);
      ring.open(residual ? slot.bytes() : 0);
      if (residual) slot.load(out.residual_map, ring.barriers().full());
      ring.advance_past_results(first / Slot::kTokens);
    }
  }

  // The storing warps' part. Bit i of `parities` is the phase of slot i's `written` barrier.
  static NULLSKIP_DEVICE void store_slots(Ring& ring, u32& parities, const RingOutput& out, const Placement& tile,
                                          int warp) {
    for (int first = 0; first < tile.width; first += Slot::kTokens) {
      ptx::barrier_wait(ring.barriers().written(), parities >> ring.slot() & 1U);
      parities ^= 1U << ring.slot();
      const Slot slot(ring.data(), tile, first);
      if (!out.y_mapped) {
        slot.store_by_hand(out.output.y, warp, kStoringWarps);
        ptx::named_sync(2, kStoringWarps * kWarpThreads);
      } else if (ptx::elect_one()) {
        slot.store(out.y_map);
      }
      if (warp == 0) ring.release_for_consumers();
      ring.advance_past_results(first / Slot::kTokens);
    }
  }

  // The consumers' part. It is made before the tile's products, which hide the loads of the scales and the bias.
  NULLSKIP_DEVICE SlotEpilogue(const RingOutput& out, const Placement& tile, int warp, u32 shared)
      : out_(out), tile_(tile), group_(warp / kGroupWarps), token_scales_(shared + warp * Tile::kTokens * 4) {
    if constexpr (kScalesTokens) fetch_token_scales();
    const MatrixView& bias = out.output.bias;
    const int band = group_ * Tile::kGroupBands + lane_index() / 16;
    const int feature =
        tile.feature + band * kBandFeatures + thread_index() % kGroupThreads / kWarpThreads * 16 + lane_index() % 16;
    if (Step::kScaled && feature < out.output.y.cols) row_scale_ = out.output.row_scales[feature];
    if (bias.data == nullptr || feature >= bias.cols) return;
    const std::int64_t at = feature * bias.col_stride;
    if (bias.dtype == DType::float32) {
      bias_bits_ = static_cast<const u32*>(bias.data)[at];
    } else {
      bias_bits_ = static_cast<const std::uint16_t*>(bias.data)[at];
    }
  }

  NULLSKIP_DEVICE void finish(Ring& ring, typename Step::Sums& sums) const {
    if constexpr (kScalesTokens) {
      ptx::wait_for_copies();
      __syncwarp();
      // Here the epilogue is a large part of a tile, so the usual one has a copy that does not jump over the others.
      const Output& output = out_.output;
      if (output.activation == Activation::none && output.residual.data == nullptr)
        return finish_slots<true>(ring, sums);
    }
    finish_slots<false>(ring, sums);
  }

 private:
  template <bool Plain>
  NULLSKIP_DEVICE void finish_slots(Ring& ring, typename Step::Sums& sums) const {
#pragma unroll
    for (int first = 0; first < Tile::kTokens; first += Slot::kTokens) {
      if (first >= tile_.width) break;
      if constexpr (std::is_same_v<typename Step::Sum, float>) {
        finish_slot<Plain>(ring, sums, first);
      } else {
        Values values;
        for_each_sum<1>(first, [&](int band, int i) { values[band][i] = static_cast<float>(sums[band][i]); });
        finish_slot<Plain>(ring, values, first);
      }
      ring.advance_past_results(first / Slot::kTokens);
    }
  }

  static NULLSKIP_DEVICE float widen(u32 bits, DType dtype) {
    const float half = to_float(Half{static_cast<std::uint16_t>(bits)});
    return dtype == DType::float16 ? half : __uint_as_float(dtype == DType::bfloat16 ? bits << 16 : bits);
  }

  // A token past the last takes the last one's scale.
  NULLSKIP_DEVICE void fetch_token_scales() const {
    const MatrixView& scales = out_.output.x_scale;
    __syncwarp();  // other lanes may still be reading the last tile's
#pragma unroll
    for (int i = 0; i < Tile::kTokens; i += kWarpThreads) {
      const u32 to = token_scales_ + (i + lane_index()) * 4;
      const int token = min(tile_.token + i + lane_index(), static_cast<int>(out_.output.y.rows) - 1);
      if (scales.data == nullptr) {
        ptx::store_float(to, 1);
      } else {
        ptx::copy_word(to, static_cast<const float*>(scales.data) + token * scales.row_stride);
      }
    }
  }

  // The term of each of this thread's features, given the lane's own.
  static NULLSKIP_DEVICE std::array<float, 2 * Tile::kGroupBands> spread(float term) {
    std::array<float, 2 * Tile::kGroupBands> terms;
#pragma unroll
    for (int i = 0; i < 2 * Tile::kGroupBands; ++i) terms[i] = __shfl_sync(~0U, term, 8 * i + lane_index() / 4);
    return terms;
  }

  // Calls body(band, i) for every Stride-th sum of the slot that starts at token `first`.
  template <int Stride, class Body>
  static NULLSKIP_DEVICE void for_each_sum(int first, Body body) {
#pragma unroll
    for (int band = 0; band < Tile::kGroupBands; ++band) {
#pragma unroll
      for (int i = 0; i < Slot::kTokens / 2; i += Stride) {
        if (first / 2 + i < Tile::kTokens / 2) body(band, first / 2 + i);
      }
    }
  }

  // Each stage is a pass over the slot's sums, so that there is one branch a stage and none a value.
  template <bool Plain>
  NULLSKIP_DEVICE void finish_slot(const Ring& ring, Values& values, int first) const {
    const Output& output = out_.output;
    if constexpr (kScalesTokens) scale_tokens(values, first);
    if (Step::kScaled || output.bias.data != nullptr) {
      const auto bias = spread(widen(bias_bits_, output.bias.dtype));
      const auto scale = Step::kScaled ? spread(row_scale_) : bias;
      for_each_sum<1>(first, [&](int band, int i) {
        const int term = 2 * band + Tile::feature_offset(i) / 8;
        values[band][i] = fmaf(values[band][i], Step::kScaled ? scale[term] : 1, bias[term]);
      });
    }
    with_activation(Plain ? Activation::none : output.activation, [&](auto function) {
      for_each_sum<1>(first, [&](int band, int i) { values[band][i] = function(values[band][i]); });
    });
    if constexpr (kScalesTokens) {
      with_16_bit_type(output.y.dtype, [&]<class T>(T /*type*/) { write_slot<T, Plain>(ring, values, first); });
    } else {
      write_slot<typename Step::Input, Plain>(ring, values, first);
    }
  }

  NULLSKIP_DEVICE void scale_tokens(Values& values, int first) const {
    const u32 mine = token_scales_ + fresh_lane_index() % 4 * 8;
    for_each_sum<4>(first, [&](int band, int i) {
      if (band > 0) return;
      if (i % 8 == 0) __syncwarp();  // or ptxas loads all scales at once, and spills
      const float2 scales = ptx::load_pair(mine + Tile::token_offset(i) * 4);
#pragma unroll
      for (int j = 0; j < 4 * Tile::kGroupBands; ++j) {
        values[j / 4][i + j % 4] *= j % 2 == 0 ? scales.x : scales.y;
      }
    });
  }

  template <class T, bool Plain>
  NULLSKIP_DEVICE void write_slot(const Ring& ring, Values& sums, int first) const {
    // Eight sums are 16 features x 16 tokens across the warp: four matrices, of which this lane addresses one row.
    const int lane = lane_index();
    const int vector = thread_index() % kGroupThreads / kWarpThreads * 2 + lane / 8 % 2;
    const u32 mine =
        ring.data() + group_ * Tile::kGroupBands * Slot::kBandBytes + Slot::offset(lane / 16 * 8 + lane % 8, vector);
    const auto row = [&](int band, int i) { return mine + band * Slot::kBandBytes + (2 * i - first) * kBoxRowBytes; };

    ring.wait_until_full();
    if (!Plain && out_.output.residual.data != nullptr) {
      for_each_sum<8>(first, [&](int band, int i) {
        u32 pairs[4];
        ptx::load_matrices_transposed(pairs, row(band, i));
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const float2 residual = ptx::widen_pair<T>(pairs[j]);
          sums[band][i + 2 * j] += residual.x;
          sums[band][i + 2 * j + 1] += residual.y;
        }
      });
    }
    for_each_sum<8>(first, [&](int band, int i) {
      u32 pairs[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) pairs[j] = ptx::round_pair<T>(sums[band][i + 2 * j], sums[band][i + 2 * j + 1]);
      ptx::store_matrices_transposed(row(band, i), pairs);
    });
    ptx::fence_async_proxy();
    ptx::barrier_arrive(ring.barriers().written());
  }

  const RingOutput& out_;
  Placement tile_;
  int group_;
  u32 token_scales_;
  u32 bias_bits_ = 0;    // of one of the warp's features, a lane each; converting it early would wait for the load
  float row_scale_ = 0;  // likewise
};

// For the rest, such as a float32 y or an unaligned residual: the general epilogue, with one slot as its buffer.
template <class Step, class Ring>
class RowEpilogue {
  using Tile = typename Step::Tile;
  using Pair = PairOf<typename Step::Sum>;
  using Rows = SumRows<Tile>;
  static constexpr int kBatch = 8;
  static_assert(kBoxTokens * Rows::kRowBytes <= Ring::kSlotBytes && kBoxTokens % (kBatch * Rows::kRowsPerPass) == 0);

 public:
  static constexpr bool kHasStoringWarps = false;
  static constexpr int kSharedBytes = 0;

  static NULLSKIP_DEVICE void open_slots(Ring& ring, const RingOutput& /*out*/, const Placement& /*tile*/) {
    ring.open(0);
    ring.advance();
  }

  NULLSKIP_DEVICE RowEpilogue(const RingOutput& out, const Placement& tile, int warp, u32 /*shared*/)
      : output_(out.output), tile_(tile), group_(warp / kGroupWarps) {}

  NULLSKIP_DEVICE void finish(Ring& ring, const typename Step::Sums& sums) const {
    const Rows rows{ring.data()};
    ring.wait_until_full();
    const PairFinisher finish_pairs(output_, tile_.feature + Rows::my_feature());
    const int end = min(tile_.token + tile_.width, static_cast<int>(output_.y.rows));
#pragma unroll 1
    for (int first = 0; tile_.token + first < end; first += kBoxTokens) {
#pragma unroll
      for (int known = 0; known < Tile::kTokens; known += kBoxTokens) {  // registers take only constant indices
        if (known == first) rows.template write<kBoxTokens>(sums, known, group_);
      }
      ptx::named_sync(1, Tile::kThreads);
#pragma unroll 1
      for (int row = Rows::my_row(); row < kBoxTokens; row += kBatch * Rows::kRowsPerPass) {
        Pair pairs[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i)
          pairs[i] = std::bit_cast<Pair>(ptx::load_pair(rows.my_pair(row + i * Rows::kRowsPerPass)));
        finish_pairs({tile_.token + first + row, Rows::kRowsPerPass, end}, pairs);
      }
      ptx::named_sync(1, Tile::kThreads);
    }
    ptx::fence_async_proxy();
    Ring::release(ring.barriers());
    ring.advance();
  }

 private:
  const Output& output_;
  Placement tile_;
  int group_;
};

}  // namespace nullskip::cuda
