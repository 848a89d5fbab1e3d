// Streams, events, capture and graphs.
#include <algorithm>
#include <atomic>

#include "tests/sim/memory.h"
#include "tests/sim/work.h"

using namespace sim;

struct CUevent_st {
  Tasks recorded;
};

struct CUgraph_st {
  std::vector<Step> steps;
};

struct CUgraphExec_st : CUgraph_st {};

namespace {

/// Pending work is never ready at the first look. It runs then, so that polling ends.
void query(const Tasks& tasks) {
  if (std::ranges::none_of(tasks, [](const auto& task) { return !!task->step; })) return;
  advance(tasks);
  throw Failure{CUDA_ERROR_NOT_READY};
}

}  // namespace

SIM_CALL(cuStreamCreate, 2000, (CUstream * handle, unsigned flags), {
  const auto kind =
      flags == CU_STREAM_NON_BLOCKING ? Stream::Kind::non_blocking : Stream::Kind::blocking;
  *handle = reinterpret_cast<CUstream>(&streams().emplace_back(Stream{&current_context(), kind}));
});

SIM_CALL(cuStreamDestroy_v2, 4000, (CUstream handle), {
  Stream& stream = stream_of(handle);
  require(reinterpret_cast<CUstream>(&stream) == handle, CUDA_ERROR_INVALID_HANDLE);
  stream.destroyed = true;
  stream.capture.reset();
});

SIM_CALL(cuStreamSynchronize, 2000, (CUstream handle),
         { finish(predecessors(stream_of(handle))); });
SIM_CALL(cuStreamQuery, 2000, (CUstream handle), { query(predecessors(stream_of(handle))); });

SIM_CALL(cuLaunchHostFunc, 10000, (CUstream handle, CUhostFn function, void* argument), {
  enqueue(stream_of(handle), [=] {
    function(argument);
    return true;
  });
});

// The work that ends only when the host sets a flag.
SIM_CALL(cuStreamWaitValue32_v2, 11070,
         (CUstream handle, CUdeviceptr flag, cuuint32_t value, unsigned flags), {
           require(flags == CU_STREAM_WAIT_VALUE_GEQ, CUDA_ERROR_NOT_SUPPORTED);
           require_addressable(flag, sizeof value);
           enqueue(stream_of(handle),
                   [=] { return std::atomic_ref(*reinterpret_cast<cuuint32_t*>(flag)) >= value; });
         });

SIM_CALL(cuEventCreate, 2000, (CUevent * event, unsigned /*flags*/), {
  current_context();
  *event = new CUevent_st;
});

SIM_CALL(cuEventDestroy_v2, 4000, (CUevent event), { delete event; });
SIM_CALL(cuEventRecord, 2000, (CUevent event, CUstream handle),
         { event->recorded = predecessors(stream_of(handle)); });
SIM_CALL(cuEventQuery, 2000, (CUevent event), { query(event->recorded); });
SIM_CALL(cuEventSynchronize, 2000, (CUevent event), { finish(Tasks(event->recorded)); });

SIM_CALL(cuStreamWaitEvent, 3020, (CUstream handle, CUevent event, unsigned /*flags*/), {
  enqueue(
      stream_of(handle), [] { return true; }, event->recorded);
});

SIM_CALL(cuThreadExchangeStreamCaptureMode, 10010, (CUstreamCaptureMode * mode),
         { std::swap(*mode, capture_mode()); });

SIM_CALL(cuStreamBeginCapture_v2, 10010, (CUstream handle, CUstreamCaptureMode mode), {
  Stream& stream = stream_of(handle);
  require(stream.kind != Stream::Kind::legacy, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  require(!stream.capture, CUDA_ERROR_ILLEGAL_STATE);
  stream.capture = Capture{mode};
});

SIM_CALL(cuStreamEndCapture, 10000, (CUstream handle, CUgraph* graph), {
  const auto capture = std::exchange(stream_of(handle).capture, {});
  *graph = nullptr;
  require(capture.has_value(), CUDA_ERROR_ILLEGAL_STATE);
  require(!capture->invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  *graph = new CUgraph_st{capture->steps};
});

SIM_CALL(cuGraphInstantiateWithFlags, 11040,
         (CUgraphExec * instance, CUgraph graph, unsigned long long /*flags*/),
         { *instance = new CUgraphExec_st{*graph}; });

SIM_CALL(cuGraphLaunch, 10000, (CUgraphExec instance, CUstream handle), {
  for (const Step& step : instance->steps) enqueue(stream_of(handle), step);
});

SIM_CALL(cuGraphDestroy, 10000, (CUgraph graph), { delete graph; });
SIM_CALL(cuGraphExecDestroy, 10000, (CUgraphExec instance), { delete instance; });
