// The part of CUDA's driver API that wootz and its tests call, so that NVIDIA's own bindings run unchanged.
//
// A stream does its work as late as it may: only when the host or another stream waits for it. So a missing wait
// shows as a stale result. There are two devices, of which the second has no memory pools.
#include <dlfcn.h>

#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include "machine.h"

using namespace emulator;
using Work = std::function<void()>;

struct CUctx_st {
    int device;
};
struct CUmod_st {
    const Module* module;
    CUcontext context;
    size_t allowed_shared = 0;
};
struct CUgraph_st {
    std::vector<Work> nodes;
};

struct CUstream_st {
    CUcontext context;
    std::deque<Work> queue;
    size_t done = 0;
    CUgraph capture = nullptr;

    void run_until(size_t count) {
        while (done < count) {
            const Work work = std::move(queue.front());
            queue.pop_front(), done++;
            work();
        }
    }
    size_t queued() const { return done + queue.size(); }
};

struct CUevent_st {
    CUstream stream = nullptr;
    size_t count = 0;
};

namespace {
constexpr int DEVICES = 2;
CUctx_st contexts[DEVICES] = {{0}, {1}};
std::deque<CUstream_st> streams = {{&contexts[0]}, {&contexts[1]}};  // the default ones first
thread_local std::vector<CUcontext> current;
std::recursive_mutex mutex;
std::map<std::string, long> counts;
Fault sticky;

CUstream stream_of(CUstream handle) {
    return handle && handle != CU_STREAM_LEGACY ? handle : &streams[current.back()->device];
}

CUresult submit(CUstream handle, Work work) {
    const CUstream stream = stream_of(handle);
    if (stream->context != current.back()) return CUDA_ERROR_INVALID_HANDLE;
    stream->capture ? stream->capture->nodes.push_back(std::move(work)) : stream->queue.push_back(std::move(work));
    return CUDA_SUCCESS;
}

CUresult finish(CUstream stream) {
    if (stream->capture) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    counts["waits"]++;
    stream->run_until(stream->queued());
    return sticky.status;
}

CUresult prepare(CUfunction function, Dim grid, Dim block, unsigned shared, void** parameters, Work& work) {
    const CUmodule loaded = (CUmodule)function;
    auto launch = std::make_shared<Launch>(Launch{loaded->module, grid, block, shared});
    for (int i = 0; loaded->module->sizes[i]; i++)
        launch->parameters.emplace_back((char*)parameters[i], (char*)parameters[i] + loaded->module->sizes[i]);
    work = [launch] {
        if (!sticky.status) sticky = execute(*launch);
    };
    if (loaded->context != current.back()) return CUDA_ERROR_INVALID_HANDLE;
    return is_within_limits(*launch, loaded->allowed_shared) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

void count_call() {
    const std::lock_guard lock(mutex);
    counts["driver calls"]++;
}

// A copy or a fill, which is checked as it runs.
CUresult submit_access(CUstream stream, CUdeviceptr address, size_t size, Work work) {
    if (!is_allocated((void*)address, size)) return CUDA_ERROR_INVALID_VALUE;
    return submit(stream, [=] {
        if (is_usable((void*)address, size)) work();
        else if (!sticky.status) sticky = {CUDA_ERROR_ILLEGAL_ADDRESS, "a copy outside its memory's lifetime"};
    });
}

CUresult take(CUdeviceptr* address, size_t size) {
    if (!size) return CUDA_ERROR_INVALID_VALUE;
    return (*address = (CUdeviceptr)allocate(size)) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}
}  // namespace

#define OK(...) (__VA_ARGS__, CUDA_SUCCESS)
#define IN_CONTEXT                                          \
    const std::lock_guard lock(mutex);                      \
    counts["driver calls"]++;                               \
    if (current.empty()) return CUDA_ERROR_INVALID_CONTEXT; \
    if (sticky.status) return sticky.status

extern "C" {
CUresult cuInit(unsigned) { return getenv("EMULATE_NO_DEVICE") ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return OK(*version = getenv("EMULATE_OLD_DRIVER") ? 12040 : CUDA_VERSION); }
CUresult cuGetErrorString(CUresult, const char** text) {
    return OK(*text = sticky.status ? sticky.reason.c_str() : "refused");
}

CUresult cuDeviceGetCount(int* count) { return OK(*count = DEVICES); }
CUresult cuDeviceGet(CUdevice* device, int number) {
    return number < DEVICES ? OK(*device = number) : CUDA_ERROR_INVALID_DEVICE;
}
CUresult cuDeviceGetName(char* name, int size, CUdevice) {
    return OK(strncpy(name, "emulator on the CPU, not a GPU", size));
}
CUresult cuDeviceTotalMem(size_t* size, CUdevice) { return OK(*size = CAPACITY); }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
    switch (attribute) {
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return OK(*value = 8);
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return OK(*value = 6);
        case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return OK(*value = 4);
        case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED: return OK(*value = device == 0);
        default: return CUDA_ERROR_NOT_SUPPORTED;
    }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) { return OK(*context = &contexts[device]); }
CUresult cuCtxPushCurrent(CUcontext context) { return OK(count_call(), current.push_back(context)); }
CUresult cuCtxGetCurrent(CUcontext* context) { return OK(*context = current.empty() ? nullptr : current.back()); }
CUresult cuCtxPopCurrent(CUcontext* context) {
    count_call();
    return current.empty() ? CUDA_ERROR_INVALID_CONTEXT : OK(*context = current.back(), current.pop_back());
}
CUresult cuCtxSynchronize() {
    IN_CONTEXT;
    for (auto& stream : streams)
        if (stream.context == current.back())
            if (const CUresult status = finish(&stream)) return status;
    return CUDA_SUCCESS;
}

CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps* wanted) {
    const bool fits =
        wanted->allocType == CU_MEM_ALLOCATION_TYPE_PINNED && wanted->location.type == CU_MEM_LOCATION_TYPE_DEVICE;
    return fits && wanted->location.id == 0 ? OK(*pool = (CUmemoryPool)contexts) : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuMemPoolSetAttribute(CUmemoryPool, CUmemPool_attribute, void*) { return CUDA_SUCCESS; }
CUresult cuMemGetInfo(size_t* free, size_t* total) {
    IN_CONTEXT;
    return OK(*free = CAPACITY - allocated(), *total = CAPACITY);
}
CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
    IN_CONTEXT;
    return take(address, size);
}
CUresult cuMemAllocFromPoolAsync(CUdeviceptr* address, size_t size, CUmemoryPool, CUstream stream) {
    IN_CONTEXT;
    if (const CUresult status = take(address, size)) return status;
    // Until the stream comes here, the memory may be another array's.
    set_usable((char*)*address, false);
    return submit(stream, [start = (char*)*address] { set_usable(start, true); });
}
CUresult cuMemPoolTrimTo(CUmemoryPool, size_t) { return CUDA_SUCCESS; }
CUresult cuMemFree(CUdeviceptr address) {
    IN_CONTEXT;
    cuCtxSynchronize();
    return release((char*)address) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
    IN_CONTEXT;
    return submit(stream, [=] { release((char*)address); });
}

CUresult cuMemsetD8Async(CUdeviceptr target, unsigned char value, size_t size, CUstream stream) {
    IN_CONTEXT;
    return submit_access(stream, target, size, [=] { memset((void*)target, value, size); });
}
CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void* source, size_t size, CUstream stream) {
    IN_CONTEXT;
    return submit_access(stream, target, size, [=] { memcpy((void*)target, source, size); });
}
CUresult cuMemcpyDtoDAsync(CUdeviceptr target, CUdeviceptr source, size_t size, CUstream stream) {
    return is_allocated((void*)source, size) ? cuMemcpyHtoDAsync(target, (void*)source, size, stream)
                                             : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuMemcpyDtoHAsync(void* target, CUdeviceptr source, size_t size, CUstream stream) {
    IN_CONTEXT;
    counts["bytes to the host"] += size;
    return submit_access(stream, source, size, [=] { memcpy(target, (void*)source, size); });
}

// The "image" is the path of a library that the host's compiler made.
CUresult cuModuleLoadData(CUmodule* loaded, const void* image) {
    IN_CONTEXT;
    void* library = dlopen((const char*)image, RTLD_NOW);
    if (!library) return fprintf(stderr, "%s\n", dlerror()), CUDA_ERROR_INVALID_IMAGE;
    return OK(*loaded = new CUmod_st{(const Module*)dlsym(library, "module"), current.back()});
}
CUresult cuModuleGetFunction(CUfunction* function, CUmodule loaded, const char*) {
    IN_CONTEXT;
    return OK(*function = (CUfunction)loaded);
}
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    const bool fits = attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && size_t(value) <= most_shared;
    return fits ? OK(((CUmodule)function)->allowed_shared = value) : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuLaunchKernel(
    CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz, unsigned shared,
    CUstream stream, void** parameters, void**
) {
    IN_CONTEXT;
    Work work;
    counts["launches"]++;
    const CUresult status = prepare(function, {gx, gy, gz}, {bx, by, bz}, shared, parameters, work);
    return status ? status : submit(stream, work);
}

CUresult cuStreamCreate(CUstream* stream, unsigned) {
    IN_CONTEXT;
    return OK(*stream = &streams.emplace_back(CUstream_st{current.back()}));
}
CUresult cuStreamSynchronize(CUstream stream) {
    IN_CONTEXT;
    return finish(stream_of(stream));
}
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
    IN_CONTEXT;
    return OK(*status = stream_of(stream)->capture ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE);
}
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
    IN_CONTEXT;
    return OK(stream->capture = new CUgraph_st);
}
CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
    IN_CONTEXT;
    return OK(*graph = stream->capture, stream->capture = nullptr);
}
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
    thread_local CUstreamCaptureMode own = CU_STREAM_CAPTURE_MODE_GLOBAL;
    return OK(count_call(), std::swap(own, *mode));
}

CUresult cuEventCreate(CUevent* event, unsigned) {
    IN_CONTEXT;
    return OK(*event = new CUevent_st);
}
CUresult cuEventQuery(CUevent event) { return event->stream->done < event->count ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS; }
CUresult cuEventDestroy(CUevent event) { return OK(delete event); }
CUresult cuEventRecord(CUevent event, CUstream stream) {
    IN_CONTEXT;
    return OK(*event = {stream_of(stream), stream_of(stream)->queued()});
}
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
    IN_CONTEXT;
    return submit(stream, [awaited = *event] { awaited.stream->run_until(awaited.count); });
}

CUresult cuGraphCreate(CUgraph* graph, unsigned) { return OK(*graph = new CUgraph_st); }
CUresult cuGraphDestroy(CUgraph graph) { return OK(delete graph); }
CUresult cuGraphAddKernelNode(
    CUgraphNode* node, CUgraph graph, const CUgraphNode* before, size_t count, const CUDA_KERNEL_NODE_PARAMS* p
) {
    IN_CONTEXT;
    Work work;
    const Dim grid{p->gridDimX, p->gridDimY, p->gridDimZ}, block{p->blockDimX, p->blockDimY, p->blockDimZ};
    if (const CUresult status = prepare(p->func, grid, block, p->sharedMemBytes, p->kernelParams, work)) return status;
    // Only chains are modelled. A node that does not name the last one runs before all the others.
    const bool follows = count == 1 && size_t(before[0]) == graph->nodes.size();
    graph->nodes.insert(follows ? graph->nodes.end() : graph->nodes.begin(), work);
    return OK(*node = CUgraphNode(graph->nodes.size()));
}
CUresult cuGraphInstantiate(CUgraphExec* ready, CUgraph graph, unsigned long long) {
    IN_CONTEXT;
    return OK(*ready = (CUgraphExec) new CUgraph_st(*graph));
}
CUresult cuGraphExecDestroy(CUgraphExec ready) { return OK(delete (CUgraph)ready); }
CUresult cuGraphLaunch(CUgraphExec ready, CUstream stream) {
    IN_CONTEXT;
    if (stream_of(stream)->capture) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    counts["graph launches"]++, counts["kernels in graphs"] += ((CUgraph)ready)->nodes.size();
    return submit(stream, [nodes = ((CUgraph)ready)->nodes] {
        for (const Work& work : nodes) work();
    });
}

// The header renames each function to its current version, and the bindings ask by the plain name.
#define ENTRY(name) {#name, (void*)name}
CUresult cuGetProcAddress(const char* name, void** function, int version, cuuint64_t, CUdriverProcAddressQueryResult*) {
    static const std::map<std::string, void*> entries = {
        ENTRY(cuInit),
        ENTRY(cuDriverGetVersion),
        ENTRY(cuGetErrorString),
        ENTRY(cuDeviceGetCount),
        ENTRY(cuDeviceGet),
        ENTRY(cuDeviceGetName),
        ENTRY(cuDeviceTotalMem),
        ENTRY(cuDeviceGetAttribute),
        ENTRY(cuDevicePrimaryCtxRetain),
        ENTRY(cuCtxPushCurrent),
        ENTRY(cuCtxGetCurrent),
        ENTRY(cuCtxPopCurrent),
        ENTRY(cuCtxSynchronize),
        ENTRY(cuMemPoolCreate),
        ENTRY(cuMemPoolSetAttribute),
        ENTRY(cuMemGetInfo),
        ENTRY(cuMemAlloc),
        ENTRY(cuMemAllocFromPoolAsync),
        ENTRY(cuMemFree),
        ENTRY(cuMemFreeAsync),
        ENTRY(cuMemsetD8Async),
        ENTRY(cuMemcpyHtoDAsync),
        ENTRY(cuMemcpyDtoHAsync),
        ENTRY(cuModuleLoadData),
        ENTRY(cuModuleGetFunction),
        ENTRY(cuLaunchKernel),
        ENTRY(cuStreamCreate),
        ENTRY(cuStreamSynchronize),
        ENTRY(cuStreamIsCapturing),
        ENTRY(cuStreamBeginCapture),
        ENTRY(cuStreamEndCapture),
        ENTRY(cuThreadExchangeStreamCaptureMode),
        ENTRY(cuEventCreate),
        ENTRY(cuEventDestroy),
        ENTRY(cuEventRecord),
        ENTRY(cuStreamWaitEvent),
        ENTRY(cuGraphCreate),
        ENTRY(cuGraphDestroy),
        ENTRY(cuGraphAddKernelNode),
        ENTRY(cuGraphInstantiateWithFlags),
        ENTRY(cuMemcpyDtoDAsync),
        ENTRY(cuFuncSetAttribute),
        ENTRY(cuMemPoolTrimTo),
        ENTRY(cuEventQuery),
        ENTRY(cuGraphExecDestroy),
        ENTRY(cuGraphLaunch),
    };
    const auto found = entries.find(name);
    return OK(*function = found == entries.end() ? nullptr : found->second);
}

// For the tests, and for cublas.cpp.
long emulator_count(const char* name) { return counts[name]; }
void emulator_recover() { sticky = {}; }
}

CUresult submit_library_call(CUstream stream, Work work) {
    IN_CONTEXT;
    return counts["cuBLAS calls"]++, submit(stream, work);
}
