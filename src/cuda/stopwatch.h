// Times work on the current GPU as a CUDA graph, so that the host's cost of launching it does not count.
// This header needs no CUDA toolkit; absent.cpp implements it without one.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

namespace nullskip::cuda {

using Graph = std::shared_ptr<void>;

bool is_capturing(void* stream);

// Captures what `work` launches on the stream that it is given. That is `stream`, unless this is the legacy default
// one.
Graph capture(void* stream, const std::function<void(void* stream)>& work);

// Replays at least one graph back to back, waits, and gives each one's microseconds.
std::vector<double> replay_us(std::span<const Graph> graphs, void* stream);

}  // namespace nullskip::cuda
