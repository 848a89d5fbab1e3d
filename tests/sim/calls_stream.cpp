// Streams, events, capture and graphs.
#include <algorithm>
#include <atomic>
#include <cstdlib>

#include "tests/sim/memory.h"
#include "tests/sim/work.h"

using namespace sim;

struct CUgraph_st {
  std::vector<Step> steps;
  std::vector<std::shared_ptr<KernelNode>> kernels;
  size_t allocated = 0;
};

struct CUgraphExec_st : CUgraph_st {};

namespace {

/// Pending work is never ready at the first look. It runs then, so that polling ends. Work
/// whose moves are still on the link is not ready until the modelled clock has passed their end.
void query(const Tasks& tasks) {
  if (std::ranges::all_of(tasks, &Task::has_ended)) return;
  advance(tasks);
  throw Failure{CUDA_ERROR_NOT_READY};
}

/// The real driver doesn't check an event's handle, so a stale one is a crash.
Event& event_of(CUevent handle) {
  const auto found = events().find(handle);
  if (found == events().end()) std::abort();
  return found->second;
}

CUstream create(unsigned flags) {
  const auto kind =
      flags == CU_STREAM_NON_BLOCKING ? Stream::Kind::non_blocking : Stream::Kind::blocking;
  return reinterpret_cast<CUstream>(&streams().emplace_back(Stream{&current_context(), kind}));
}

/// Events keep no time, so any two events lie one millisecond apart.
float milliseconds_between(CUevent start, CUevent end) {
  event_of(start);
  event_of(end);
  return 1;
}

void begin_capture(CUstream handle, CUstreamCaptureMode mode) {
  Stream& stream = stream_of(handle);
  require(stream.kind != Stream::Kind::legacy, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  require(!stream.capture, CUDA_ERROR_ILLEGAL_STATE);
  static std::uint64_t last_id = 0;
  stream.capture = Capture{.mode = mode, .id = ++last_id};
}

void end_capture(CUstream handle, CUgraph* graph) {
  std::optional<Capture>& running = stream_of(handle).capture;
  *graph = nullptr;
  require(running.has_value(), CUDA_ERROR_ILLEGAL_STATE);
  require(running->mode == CU_STREAM_CAPTURE_MODE_RELAXED ||
              running->thread == std::this_thread::get_id(),
          CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);
  const Capture capture = *std::exchange(running, {});
  require(!capture.invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  *graph = new CUgraph_st{capture.steps, capture.kernels, capture.allocated};
}

CUstreamCaptureStatus status_of(const std::optional<Capture>& capture) {
  if (!capture) return CU_STREAM_CAPTURE_STATUS_NONE;
  return capture->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                              : CU_STREAM_CAPTURE_STATUS_ACTIVE;
}

}  // namespace

SIM_CALL(cuStreamCreate, 2000, (CUstream * handle, unsigned flags), { *handle = create(flags); });
SIM_CALL(cuStreamCreateWithPriority, 5050, (CUstream * handle, unsigned flags, int /*priority*/),
         { *handle = create(flags); });

SIM_CALL(cuCtxGetStreamPriorityRange, 5050, (int* least, int* greatest), {
  if (least != nullptr) *least = 0;
  if (greatest != nullptr) *greatest = -5;
});

SIM_CALL(cuStreamDestroy_v2, 4000, (CUstream handle), {
  Stream& stream = stream_of(handle);
  require(reinterpret_cast<CUstream>(&stream) == handle, CUDA_ERROR_INVALID_HANDLE);
  stream.destroyed = true;
  stream.capture.reset();
  streams().remove_if([](const Stream& each) {
    return each.destroyed && (each.last.empty() || !each.last.back()->step);
  });
});

SIM_CALL(cuStreamGetCtx, 9020, (CUstream handle, CUcontext* context),
         { *context = stream_of(handle).context->handle(); });

SIM_CALL(cuStreamSynchronize, 2000, (CUstream handle), {
  require_no_strict_capture();
  finish(predecessors(stream_of(handle)));
});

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
  static std::uintptr_t last = 0;
  const Event made{&current_context()};
  *event = reinterpret_cast<CUevent>(++last);
  events()[*event] = made;
});

SIM_CALL(cuEventDestroy_v2, 4000, (CUevent event), {
  event_of(event);
  events().erase(event);
});

SIM_CALL(cuEventRecord, 2000, (CUevent event, CUstream handle), {
  require(event_of(event).context == stream_of(handle).context, CUDA_ERROR_INVALID_HANDLE);
  event_of(event).recorded = predecessors(stream_of(handle));
});

SIM_CALL(cuCtxRecordEvent, 12050, (CUcontext handle, CUevent event), {
  Context& context = machine().context(handle);
  require(event_of(event).context == &context, CUDA_ERROR_INVALID_HANDLE);
  require_no_capture(context);
  event_of(event).recorded = all_work(context);
});

SIM_CALL(cuEventQuery, 2000, (CUevent event), {
  require_no_strict_capture();
  query(event_of(event).recorded);
});

SIM_CALL(cuEventSynchronize, 2000, (CUevent event), {
  require_no_strict_capture();
  finish(Tasks(event_of(event).recorded));
});

SIM_CALL(cuEventElapsedTime, 2000, (float* milliseconds, CUevent start, CUevent end),
         { *milliseconds = milliseconds_between(start, end); });
SIM_CALL(cuEventElapsedTime_v2, 12080, (float* milliseconds, CUevent start, CUevent end),
         { *milliseconds = milliseconds_between(start, end); });

SIM_CALL(cuStreamWaitEvent, 3020, (CUstream handle, CUevent event, unsigned /*flags*/), {
  enqueue(
      stream_of(handle), [] { return true; }, event_of(event).recorded);
});

SIM_CALL(cuThreadExchangeStreamCaptureMode, 10010, (CUstreamCaptureMode * mode),
         { std::swap(*mode, capture_mode()); });

SIM_CALL(cuStreamBeginCapture_v2, 10010, (CUstream handle, CUstreamCaptureMode mode),
         { begin_capture(handle, mode); });
SIM_CALL(cuStreamBeginCapture_v2_ptsz, 10010, (CUstream handle, CUstreamCaptureMode mode),
         { begin_capture(per_thread(handle), mode); });
SIM_CALL(cuStreamBeginCaptureToGraph, 12030,
         (CUstream handle, CUgraph /*graph*/, const CUgraphNode* /*after*/,
          const CUgraphEdgeData* /*edges*/, size_t /*count*/, CUstreamCaptureMode mode),
         { begin_capture(handle, mode); });
SIM_CALL(cuStreamEndCapture, 10000, (CUstream handle, CUgraph* graph),
         { end_capture(handle, graph); });
SIM_CALL(cuStreamEndCapture_ptsz, 10000, (CUstream handle, CUgraph* graph),
         { end_capture(per_thread(handle), graph); });

// No graphics client runs the work that these capture.
SIM_CALL(cuStreamBeginCaptureToCig, 13010, (CUstream handle, CUstreamCigCaptureParams*),
         { begin_capture(handle, CU_STREAM_CAPTURE_MODE_RELAXED); });
SIM_CALL(cuStreamEndCaptureToCig, 13010, (CUstream handle), {
  CUgraph graph = nullptr;
  end_capture(handle, &graph);
  delete graph;
});

SIM_CALL(cuStreamIsCapturing, 10000, (CUstream handle, CUstreamCaptureStatus* status),
         { *status = status_of(stream_of(handle).capture); });

// A graph here is a list of steps, and only its kernels are nodes with a name.
SIM_CALL(cuStreamGetCaptureInfo_v3, 12030,
         (CUstream handle, CUstreamCaptureStatus* status, cuuint64_t* id, CUgraph* graph,
          const CUgraphNode** /*nodes*/, const CUgraphEdgeData** /*edges*/, size_t* count),
         {
           const std::optional<Capture>& capture = stream_of(handle).capture;
           *status = status_of(capture);
           if (capture && id != nullptr) *id = capture->id;
           if (graph != nullptr) *graph = nullptr;
           if (count != nullptr) *count = 0;
         });

SIM_CALL(cuGraphGetNodes, 10000, (CUgraph graph, CUgraphNode* nodes, size_t* count), {
  *count = nodes != nullptr ? std::min(*count, graph->steps.size()) : graph->steps.size();
  for (size_t at = 0; nodes != nullptr && at < *count; ++at) {
    nodes[at] = at < graph->kernels.size() ? reinterpret_cast<CUgraphNode>(graph->kernels[at].get())
                                           : nullptr;
  }
});

// The child isn't copied, and its work doesn't run.
SIM_CALL(cuGraphAddChildGraphNode, 10000,
         (CUgraphNode* /*node*/, CUgraph graph, const CUgraphNode* /*after*/, size_t /*count*/,
          CUgraph child),
         {
           graph->steps.emplace_back([] { return true; });
           graph->kernels.emplace_back(std::make_shared<KernelNode>(nullptr))->child = child;
         });

SIM_CALL(cuGraphAddNode_v2, 12030,
         (CUgraphNode* /*node*/, CUgraph graph, const CUgraphNode* /*after*/,
          const CUgraphEdgeData* /*edges*/, size_t /*count*/, CUgraphNodeParams* node),
         {
           require(node->type == CU_GRAPH_NODE_TYPE_MEM_ALLOC, CUDA_ERROR_NOT_SUPPORTED);
           const size_t bytes = node->alloc.bytesize;
           node->alloc.dptr = allocate(bytes, Allocation::Kind::in_graph, current_context()).base;
           graph->allocated += round_up(bytes, granule);
         });

SIM_CALL(cuGraphCreate, 10000, (CUgraph * graph, unsigned /*flags*/), { *graph = new CUgraph_st; });

SIM_CALL(cuGraphInstantiateWithFlags, 11040,
         (CUgraphExec * instance, CUgraph graph, unsigned long long /*flags*/),
         { *instance = new CUgraphExec_st{*graph}; });

SIM_CALL(cuGraphExecUpdate_v2, 12000,
         (CUgraphExec instance, CUgraph graph, CUgraphExecUpdateResultInfo* result), {
           *instance = {*graph};
           *result = {};
         });

SIM_CALL(cuGraphLaunch, 10000, (CUgraphExec instance, CUstream handle), {
  const CUdevice device = stream_of(handle).context->device;
  if (size_t& kept = machine().device(device).graph_bytes; kept < instance->allocated) {
    charge(device, instance->allocated - kept);
    kept = instance->allocated;
  }
  for (const Step& step : instance->steps) enqueue(stream_of(handle), step);
});

SIM_CALL(cuDeviceGetGraphMemAttribute, 11040,
         (CUdevice device, CUgraphMem_attribute which, void* value), {
           require(which == CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT);
           *static_cast<cuuint64_t*>(value) = machine().device(device).graph_bytes;
         });

SIM_CALL(cuDeviceGraphMemTrim, 11040, (CUdevice device), {
  machine().device(device).refund(std::exchange(machine().device(device).graph_bytes, 0));
});

SIM_CALL(cuGraphDestroy, 10000, (CUgraph graph), { delete graph; });
SIM_CALL(cuGraphExecDestroy, 10000, (CUgraphExec instance), { delete instance; });
