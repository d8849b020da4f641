// Where the kernels of one problem race: on random operands, with a cold weight, and only once they have been checked.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "api/rig.h"
#include "api/spot_check.h"

namespace nullskip {

class KernelTrack final : public Track {
 public:
  // `problem` is as SpotCheck wants it, but only its weight's memory is used. `field` has all who may enter.
  KernelTrack(const Problem& problem, std::span<const Trial> field, Rig& rig);

  std::optional<std::size_t> enter(const Choice& choice) override;
  Clock& clock() override { return rig_; }

 private:
  Rig& rig_;
  Problem problem_;
  SpotCheck check_;
  Rotation rotation_;
  std::vector<const void*> copies_;
};

}  // namespace nullskip
