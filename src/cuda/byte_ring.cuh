// The pipeline of ring.cuh for steps that differ in size: each takes only the bytes that it needs, and comes with a
// note that tells the consumers where they are. A producer is a whole warp, whose lane i remembers the bytes of entry
// i.
#pragma once

#include "cuda/ptx/shared.cuh"
#include "cuda/ring.cuh"

namespace nullskip::cuda {

class ByteRing {
 public:
  static constexpr int kEntries = 16;
  static constexpr int kNoteBytes = 32;
  static constexpr int kEntryBytes = kNoteBytes + 16;
  static constexpr int kBytes = kEntries * kEntryBytes;  // of the entries, which lie apart from the data

  NULLSKIP_DEVICE explicit ByteRing(u32 entries) : entries_(entries) {}

  // Called by one whole warp.
  NULLSKIP_DEVICE void initialize(int consumers) const {
    if (lane_index() >= kEntries) return;
    ptx::barrier_init(barriers_of(lane_index()).full(), kWarpThreads);
    ptx::barrier_init(barriers_of(lane_index()).empty(), consumers);
  }

  [[nodiscard]] NULLSKIP_DEVICE u32 note() const { return entry_of(step_); }
  [[nodiscard]] NULLSKIP_DEVICE u32 full() const { return barriers_of(step_).full(); }

  NULLSKIP_DEVICE void wait_until_full() const { ptx::barrier_wait(full(), parity_of(step_)); }
  NULLSKIP_DEVICE void release() const { ptx::barrier_arrive(barriers_of(step_).empty()); }
  NULLSKIP_DEVICE void advance() { ++step_; }

  [[nodiscard]] NULLSKIP_DEVICE u32 step() const { return step_; }

 protected:
  // The steps before the first count as released.
  NULLSKIP_DEVICE void wait_until_released(u32 step) const {
    ptx::barrier_wait(barriers_of(step).empty(), parity_of(step));
  }

 private:
  static NULLSKIP_DEVICE u32 parity_of(u32 step) { return step / kEntries & 1U; }
  [[nodiscard]] NULLSKIP_DEVICE u32 entry_of(u32 step) const { return entries_ + step % kEntries * kEntryBytes; }
  [[nodiscard]] NULLSKIP_DEVICE SlotBarriers barriers_of(u32 step) const { return {entry_of(step) + kNoteBytes}; }

  u32 entries_;
  u32 step_ = 0;
};

class ByteRingProducer : public ByteRing {
 public:
  // The capacity is a multiple of kSlotAlignment.
  NULLSKIP_DEVICE ByteRingProducer(u32 entries, u32 capacity) : ByteRing(entries), capacity_(capacity) {}

  // Finds room for the next step, and returns its offset in the data. It waits for the step that had this entry, and
  // for the latest one that is in the way, since steps are released in order.
  NULLSKIP_DEVICE u32 reserve(u32 bytes) {
    wait_until_released(step() - kEntries);
    const u32 begin = take(bytes);
    wait_until_released(step() - __reduce_min_sync(~0U, my_begin_ < head_ && begin < my_end_ ? age() : kEntries));
    remember(begin);
    return begin;
  }

  // For a step that another producer loads. After kEntries skips in a row, it could mistake a barrier's phase.
  NULLSKIP_DEVICE void skip(u32 bytes) { remember(take(bytes)); }

  // Each lane announces the bytes that it will load, once it has written its part of the note.
  NULLSKIP_DEVICE void open(int bytes) const { ptx::barrier_arrive_expecting(full(), bytes); }

 private:
  NULLSKIP_DEVICE u32 take(u32 bytes) {
    const u32 begin = head_ + bytes > capacity_ ? 0 : head_;
    head_ = begin + round_up(bytes, u32{kSlotAlignment});
    return begin;
  }

  // How many steps ago this lane's entry was used.
  [[nodiscard]] NULLSKIP_DEVICE u32 age() const { return (step() - 1 - lane_index()) % kEntries + 1; }

  NULLSKIP_DEVICE void remember(u32 begin) {
    if (age() != kEntries) return;
    my_begin_ = begin;
    my_end_ = head_;
  }

  u32 capacity_;
  u32 head_ = 0;
  u32 my_begin_ = 0;
  u32 my_end_ = 0;
};

}  // namespace nullskip::cuda
