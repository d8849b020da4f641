#include "cuda/stopwatch.h"

#include "cuda/backend.h"
#include "cuda/device.h"

namespace nullskip::cuda {
namespace {

template <auto Destroy>
struct Destroyer {
  void operator()(auto* handle) const { Destroy(handle); }
};

using OwnedStream = std::unique_ptr<CUstream_st, Destroyer<cudaStreamDestroy>>;
using OwnedEvent = std::unique_ptr<CUevent_st, Destroyer<cudaEventDestroy>>;
using OwnedGraph = std::unique_ptr<CUgraph_st, Destroyer<cudaGraphDestroy>>;

OwnedGraph record(cudaStream_t stream, const std::function<void(void*)>& work) {
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "beginning a capture");
  cudaGraph_t graph = nullptr;
  try {
    work(stream);
  } catch (...) {
    if (cudaStreamEndCapture(stream, &graph) == cudaSuccess) cudaGraphDestroy(graph);
    cudaGetLastError();
    throw;
  }
  check(cudaStreamEndCapture(stream, &graph), "ending a capture");
  return OwnedGraph(graph);
}

OwnedEvent new_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreate(&event), "creating an event");
  return OwnedEvent(event);
}

}  // namespace

bool is_capturing(void* stream) {
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  const cudaError_t status = cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &capture);
  if (status == cudaErrorStreamCaptureImplicit) {  // the legacy default stream, while one that it waits for captures
    cudaGetLastError();
    return true;
  }
  check(status, "asking about a capture");
  return capture != cudaStreamCaptureStatusNone;
}

Graph capture(void* stream, const std::function<void(void*)>& work) {
  auto* capturing = static_cast<cudaStream_t>(stream);
  OwnedStream own;
  if (capturing == nullptr || capturing == cudaStreamLegacy) {
    check(cudaStreamCreateWithFlags(&capturing, cudaStreamNonBlocking), "creating a stream");
    own.reset(capturing);
  }
  cudaGraphExec_t executable = nullptr;
  check(cudaGraphInstantiate(&executable, record(capturing, work).get(), 0), "instantiating a graph");
  Graph graph(executable, Destroyer<cudaGraphExecDestroy>{});
  check(cudaGraphUpload(executable, static_cast<cudaStream_t>(stream)), "uploading a graph");
  return graph;
}

std::vector<double> replay_us(std::span<const Graph> graphs, void* stream) {
  std::vector<OwnedEvent> ends;
  while (ends.size() <= graphs.size()) ends.push_back(new_event());
  const auto replay = [stream = static_cast<cudaStream_t>(stream)](const Graph& graph, const OwnedEvent& end) {
    check(cudaGraphLaunch(static_cast<cudaGraphExec_t>(graph.get()), stream), "replaying a graph");
    check(cudaEventRecord(end.get(), stream), "recording an event");
  };
  replay(graphs.back(), ends[0]);  // not timed: it keeps the card busy while the host launches the first
  for (std::size_t i = 0; i < graphs.size(); ++i) replay(graphs[i], ends[i + 1]);
  wait(stream);

  std::vector<double> times;
  for (std::size_t i = 0; i < graphs.size(); ++i) {
    float ms = 0;
    check(cudaEventElapsedTime(&ms, ends[i].get(), ends[i + 1].get()), "reading an event");
    times.push_back(1e3 * ms);
  }
  return times;
}

}  // namespace nullskip::cuda
