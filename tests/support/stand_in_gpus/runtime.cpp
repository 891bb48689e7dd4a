// The CUDA runtime: devices, memory, streams that run in order on their own clock, events, graphs.
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <condition_variable>
#include <cstdio>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <sstream>
#include <thread>
#include <unordered_map>
#include <vector>

#include "model.h"

using Lock = std::unique_lock<std::mutex>;
constexpr size_t LAUNCH_QUEUE = 1024;  // a full queue blocks the launching thread
constexpr int64_t KERNEL_NS = 4 * US, CYCLES_PER_NS = 2;

struct Op {
    Work work;
    int64_t at;
    bool busy, collective;
};

struct CUgraph_st {
    std::vector<Op> ops;
    bool broken = false, global = false;
    unsigned long long id;
};

struct CUstream_st {
    int device;
    std::deque<Op> queue;
    uint64_t issued = 0, finished = 0;
    CUgraph_st *capture = nullptr;
    std::condition_variable fed;
    bool started = false;
};

struct Stamp {
    bool done = false;
    int64_t at = 0;
};

struct CUevent_st {
    int device;
    bool timed;
    std::shared_ptr<Stamp> stamp;
    CUgraph_st *capture = nullptr;
    bool destroyed = false;
};

struct Block {
    size_t bytes;
    int device;
};  // device -1: pinned host memory

struct State {
    std::mutex mutex;
    std::condition_variable moved;
    std::vector<CUstream_st *> streams;
    CUstream_st *default_stream[MAX_GPUS] = {};
    Use *use[MAX_GPUS] = {};
    int running[MAX_GPUS] = {};
    std::map<char *, Block> blocks;
    std::unordered_map<const void *, const char *> kernels;
    CUgraph_st *capture = nullptr;
    std::thread::id capturer;
    std::atomic<bool> asserted{false};  // a kernel has failed, and with it every later call
};

static State &state() {
    static auto *s = new State;
    return *s;
}  // never destroyed: streams outlive main

#define S state()

static thread_local int device = 0;
static thread_local cudaError_t last_error = cudaSuccess;
static thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

static cudaError_t fail(cudaError_t error) { return last_error = error; }

int64_t now_ns() { return std::chrono::steady_clock::now().time_since_epoch().count(); }

int gpu_count() { return atoi(getenv("STAND_IN_GPUS")); }

int current_device() { return device; }

bool has_context(int d) { return S.use[d]; }

bool is_alive(const Use &use) { return use.pid && kill(use.pid, 0) == 0; }

void *map_shared(const std::string &name, size_t bytes) {
    int file = open((std::string(getenv("STAND_IN_GPUS_FOLDER")) + "/" + name).c_str(),
                    O_RDWR | O_CREAT, 0600);
    if (file < 0 || ftruncate(file, bytes)) abort();
    void *mapped = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    return mapped;
}

bool has_fault(const char *name) {
    return access((std::string(getenv("STAND_IN_GPUS_FOLDER")) + "/" + name).c_str(), F_OK) == 0;
}

Use *uses_of(int gpu) {
    static Use *all = (Use *)map_shared("uses", sizeof(Use) * MAX_GPUS * MAX_PROCESSES);
    return all + gpu * MAX_PROCESSES;
}

int64_t used_bytes(int gpu) {
    int64_t sum = 0;
    for (Use *use = uses_of(gpu); use < uses_of(gpu + 1); use++)
        sum += is_alive(*use) ? use->bytes.load() : 0;
    return sum;
}

static const std::vector<int> &visible() {
    static auto *gpus = [] {
        auto *list = new std::vector<int>;
        const char *text = getenv("CUDA_VISIBLE_DEVICES");
        std::stringstream entries(text ? text : "");
        for (std::string e; getline(entries, e, ',') && isdigit(e[0]) && stoi(e) < gpu_count();)
            list->push_back(stoi(e));
        for (int i = 0; !text && i < gpu_count(); i++) list->push_back(i);
        return list;
    }();
    return *gpus;
}

int physical_gpu(int d) { return visible()[d]; }

void open_context(int d) {
    Lock lock(S.mutex);
    for (Use *use = uses_of(visible()[d]); !S.use[d]; use++) {
        int old = use->pid;
        if (!is_alive(*use) && use->pid.compare_exchange_strong(old, getpid())) {
            use->bytes = CONTEXT, use->busy_since = 0, use->collectives = 0;
            S.use[d] = use;
            S.streams.push_back(S.default_stream[d] = new CUstream_st{d});
        }
    }
}

static CUstream_st *resolve(cudaStream_t stream) {
    open_context(device);
    return (uintptr_t)stream <= 2 ? S.default_stream[device] : stream;
}

static void serve(CUstream_st *stream) {
    Use &use = *S.use[stream->device];
    int64_t clock = 0;
    for (Lock lock(S.mutex);; stream->finished++, S.moved.notify_all()) {
        stream->fed.wait(lock, [&] { return !stream->queue.empty(); });
        Op op = std::move(stream->queue.front());
        stream->queue.pop_front();
        if (op.busy && S.running[stream->device]++ == 0) use.busy_since = now_ns();
        use.collectives += op.collective;
        lock.unlock();
        clock = op.work(std::max(clock, op.at));
        if (clock > now_ns())
            std::this_thread::sleep_for(std::chrono::nanoseconds(clock - now_ns()));
        lock.lock();
        use.collectives -= op.collective;
        if (op.busy && --S.running[stream->device] == 0)
            use.busy_ns += now_ns() - use.busy_since.exchange(0);
    }
}

static void drain(Lock &lock, CUstream_st *stream) {
    S.moved.wait(lock, [&, goal = stream->issued] { return stream->finished >= goal; });
}

static void enqueue(Lock &lock, CUstream_st *stream, Op op) {
    if (stream->capture) return stream->capture->ops.push_back(op);
    S.moved.wait(lock, [&] { return stream->queue.size() < LAUNCH_QUEUE; });
    if (!stream->started) stream->started = true, std::thread(serve, stream).detach();
    op.at = now_ns();
    stream->queue.push_back(std::move(op));
    stream->issued++;
    stream->fed.notify_one();
}

cudaError_t launch(cudaStream_t handle, Work work, bool is_collective) {
    static const bool blocks =
        getenv("CUDA_LAUNCH_BLOCKING") && atoi(getenv("CUDA_LAUNCH_BLOCKING"));
    CUstream_st *stream = resolve(handle);
    Lock lock(S.mutex);
    enqueue(lock, stream, {work, 0, true, is_collective});
    if (blocks) drain(lock, stream);
    return cudaSuccess;
}

cudaError_t launch_for(cudaStream_t stream, int64_t ns) {
    return launch(stream, [=](int64_t at) { return at + ns; });
}

// While a graph is captured, an unsafe call fails and spoils the capture: from any thread in global
// mode.
static bool breaks_capture() {
    Lock lock(S.mutex);
    bool mine = S.capturer == std::this_thread::get_id();
    if (!S.capture || capture_mode == cudaStreamCaptureModeRelaxed) return false;
    if (!mine && !(S.capture->global && capture_mode == cudaStreamCaptureModeGlobal)) return false;
    return S.capture->broken = true;
}

#define FAILS_AFTER_ASSERT \
    if (S.asserted) return fail(cudaErrorAssert)
#define UNSAFE_IN_CAPTURE \
    FAILS_AFTER_ASSERT;   \
    open_context(device); \
    if (breaks_capture()) return fail(cudaErrorStreamCaptureUnsupported)

static const Block *block_of(const void *pointer) {
    Lock lock(S.mutex);
    auto after = S.blocks.upper_bound((char *)pointer);
    if (after == S.blocks.begin()) return nullptr;
    return --after, (char *)pointer < after->first + after->second.bytes ? &after->second : nullptr;
}

static cudaError_t allocate(void **out, size_t bytes, int on) {
    *out = mmap(nullptr, bytes + 1, PROT_READ | PROT_WRITE,
                MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    Lock lock(S.mutex);
    S.blocks[(char *)*out] = {bytes, on};
    if (on >= 0) S.use[on]->bytes += bytes;
    return cudaSuccess;
}

// Kernels compute nothing. The spin takes its time; an assertion and a small fill are carried out.
static cudaError_t run_kernel(const void *function, void **args, cudaStream_t stream) {
    const char *name = S.kernels.count(function) ? S.kernels[function] : "";
    if (strstr(name, "spin_kernel")) return launch_for(stream, *(int64_t *)args[0] / CYCLES_PER_NS);
    FAILS_AFTER_ASSERT;
    if (strstr(name, "_assert_async_cuda_kernel"))  // of a bool
        return launch(stream, [holds = *(bool **)args[0]](int64_t at) {
            return S.asserted = S.asserted || !*holds, at;
        });
    const char *fill =
        strstr(name, "vectorized_elementwise_kernel") ? strstr(name, "FillFunctorI") : nullptr;
    const char *types = "ldifbha", *type = fill ? strchr(types, fill[12]) : nullptr;
    if (!type || *(int *)args[0] > MIB) return launch_for(stream, KERNEL_NS);
    std::string value((char *)args[1], "8844111"[type - types] - '0');
    return launch(stream, [value, count = *(int *)args[0], out = *(char **)args[2]](int64_t at) {
        for (int i = 0; i < count; i++) value.copy(out + i * value.size(), value.size());
        return at + KERNEL_NS;
    });
}

struct Configuration {
    dim3 grid, block;
    size_t shared;
    cudaStream_t stream;
};

static thread_local Configuration configuration;

extern "C" {
void **__cudaRegisterFatBinary(void *) {
    static void *handle;
    return &handle;
}

void __cudaRegisterFatBinaryEnd() {}

void __cudaUnregisterFatBinary() {}

void __cudaRegisterVar() {}

void __cudaRegisterFunction(void **, const void *function, char *name) {
    S.kernels[function] = name;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
    configuration = {grid, block, shared, stream};
    return 0;
}

int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, cudaStream_t *stream) {
    *grid = configuration.grid, *block = configuration.block, *shared = configuration.shared,
    *stream = configuration.stream;
    return 0;
}

int __cudaGetKernel(const void **out, const void *function) {
    *out = function;
    return 0;
}

cudaError_t __cudaLaunchKernel(const void *f, dim3, dim3, void **args, size_t, cudaStream_t s) {
    return run_kernel(f, args, s);
}

cudaError_t cudaLaunchKernel(const void *f, dim3, dim3, void **args, size_t, cudaStream_t s) {
    return run_kernel(f, args, s);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *c, const void *f, void **args) {
    return run_kernel(f, args, c->stream);
}

cudaError_t cudaLaunchHostFunc(cudaStream_t s, cudaHostFn_t f, void *data) {
    return launch(s, [=](int64_t at) { return f(data), at; });
}

cudaError_t cudaFuncSetAttribute(const void *, cudaFuncAttribute, int) { return cudaSuccess; }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *a, const void *) {
    *a = {}, a->maxThreadsPerBlock = 1024, a->ptxVersion = a->binaryVersion = 90;
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *n, const void *, int,
                                                                   size_t, unsigned) {
    *n = 2;
    return cudaSuccess;
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaDriverGetVersion(int *v) {
    *v = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int *v) {
    *v = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *n) {
    return (*n = visible().size()) ? cudaSuccess : fail(cudaErrorNoDevice);
}

cudaError_t cudaGetDevice(int *d) {
    *d = device;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int d) {
    if (d < 0 || d >= (int)visible().size()) return fail(cudaErrorInvalidDevice);
    return open_context(device = d), cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int *can, int a, int b) {
    *can = a != b;
    return cudaSuccess;
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned) {
    return open_context(peer), cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0, *greatest = -5;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char *s, int n, int d) {
    return snprintf(s, n, "0000:%02X:00.0", visible()[d] + 1), cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr name, int) {
    const std::map<int, int> known = {{cudaDevAttrComputeCapabilityMajor, 9},
                                      {cudaDevAttrMultiProcessorCount, 132},
                                      {cudaDevAttrMaxSharedMemoryPerBlock, 49152},
                                      {cudaDevAttrMaxGridDimX, INT32_MAX},
                                      {cudaDevAttrClockRate, 2000000}};
    *value = known.count(name) ? known.at(name) : 0;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *p, int d) {
    *p = {};
    strcpy(p->name, "Stand-in GPU");
    p->uuid.bytes[3] = visible()[d], p->pciBusID = visible()[d] + 1;
    p->major = 9, p->totalGlobalMem = CAPACITY, p->multiProcessorCount = 132, p->warpSize = 32,
    p->l2CacheSize = 50 * MIB;
    p->maxThreadsPerBlock = p->maxThreadsDim[0] = p->maxThreadsDim[1] = 1024,
    p->maxThreadsDim[2] = 64;
    p->maxGridSize[0] = INT32_MAX, p->maxGridSize[1] = p->maxGridSize[2] = 65535;
    p->maxThreadsPerMultiProcessor = 2048, p->maxBlocksPerMultiProcessor = 32,
    p->regsPerBlock = p->regsPerMultiprocessor = 65536;
    p->sharedMemPerBlock = 49152,
    p->sharedMemPerBlockOptin = p->sharedMemPerMultiprocessor = 232448, p->unifiedAddressing = 1;
    return cudaSuccess;
}

// By thread, what the agent could cost: calls on events, queries and copies, and waits for the
// device.
static thread_local int64_t stand_in_calls, stand_in_waits;

int64_t stand_in_count(int waits) { return waits ? stand_in_waits : stand_in_calls; }

cudaError_t cudaDeviceSynchronize() {
    stand_in_waits++;
    UNSAFE_IN_CAPTURE;
    Lock lock(S.mutex);
    for (size_t i = 0; i < S.streams.size(); i++)
        if (S.streams[i]->device == device) drain(lock, S.streams[i]);
    FAILS_AFTER_ASSERT;
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
    open_context(device);
    *total = CAPACITY, *free = CAPACITY - used_bytes(visible()[device]);
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **out, size_t bytes) {
    UNSAFE_IN_CAPTURE;
    if (used_bytes(visible()[device]) + bytes > CAPACITY) return fail(cudaErrorMemoryAllocation);
    return allocate(out, bytes, device);
}

cudaError_t cudaHostAlloc(void **out, size_t bytes, unsigned) {
    UNSAFE_IN_CAPTURE;
    return allocate(out, bytes, -1);
}

cudaError_t cudaFree(void *pointer) {
    if (cudaError_t error = cudaDeviceSynchronize(); error || !pointer) return error;
    Lock lock(S.mutex);
    Block block = S.blocks.extract((char *)pointer).mapped();
    if (block.device >= 0) S.use[block.device]->bytes -= block.bytes;
    return munmap(pointer, block.bytes + 1), cudaSuccess;
}

cudaError_t cudaFreeHost(void *pointer) { return cudaFree(pointer); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *a, const void *pointer) {
    const Block *block = block_of(pointer);
    *a = {}, a->device = block ? std::max(block->device, 0) : -2;
    a->type = !block              ? cudaMemoryTypeUnregistered
              : block->device < 0 ? cudaMemoryTypeHost
                                  : cudaMemoryTypeDevice;
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
    stand_in_calls++;
    auto staged =
        block_of(from) ? nullptr : std::make_shared<std::string>((const char *)from, bytes);
    launch(stream, [=](int64_t at) {
        return memmove(to, staged ? staged->data() : from, bytes), at + KERNEL_NS;
    });
    return block_of(to) ? cudaSuccess
                        : cudaStreamSynchronize(stream);  // a copy to pageable memory waits
}

cudaError_t cudaMemcpyPeerAsync(void *to, int, const void *from, int, size_t bytes,
                                cudaStream_t s) {
    return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, s);
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, cudaMemcpyKind kind) {
    return cudaMemcpyAsync(to, from, bytes, kind, 0), cudaStreamSynchronize(0);
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t bytes, cudaStream_t stream) {
    return launch(stream, [=](int64_t at) {
        return memset(to, value, std::min<size_t>(bytes, MIB)), at + KERNEL_NS;
    });
}

cudaError_t cudaMemset(void *to, int value, size_t bytes) {
    return cudaMemsetAsync(to, value, bytes, 0);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *out, unsigned, int) {
    open_context(device);
    Lock lock(S.mutex);
    return S.streams.push_back(*out = new CUstream_st{device}), cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *out, unsigned flags) {
    return cudaStreamCreateWithPriority(out, flags, 0);
}

cudaError_t cudaStreamCreate(cudaStream_t *out) { return cudaStreamCreateWithPriority(out, 0, 0); }

cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }

cudaError_t cudaStreamGetPriority(cudaStream_t, int *priority) {
    *priority = 0;
    return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
    stand_in_calls++;
    while (has_fault("stream-queries-block")) usleep(100000);
    UNSAFE_IN_CAPTURE;
    CUstream_st *stream = resolve(handle);
    Lock lock(S.mutex);
    return stream->finished == stream->issued ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
    stand_in_waits++;
    UNSAFE_IN_CAPTURE;
    CUstream_st *stream = resolve(handle);
    Lock lock(S.mutex);
    drain(lock, stream);
    FAILS_AFTER_ASSERT;
    return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
    CUstream_st *stream = resolve(handle);
    Lock lock(S.mutex);
    if (event->capture && event->capture == S.capture) stream->capture = S.capture;
    if (stream->capture || !event->stamp) return cudaSuccess;
    enqueue(lock, stream, {[stamp = event->stamp](int64_t at) {
                Lock lock(S.mutex);
                S.moved.wait(lock, [&] { return stamp->done; });
                return std::max(at, stamp->at);
            }});
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *out, unsigned flags) {
    return open_context(device), *out = new CUevent_st{device, !(flags & cudaEventDisableTiming)},
                                 cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t *out) { return cudaEventCreateWithFlags(out, 0); }

// The event stays, so that a later use is caught every time and not by luck.
cudaError_t cudaEventDestroy(cudaEvent_t event) { return event->destroyed = true, cudaSuccess; }

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t handle, unsigned) {
    stand_in_calls++;
    FAILS_AFTER_ASSERT;
    CUstream_st *stream = resolve(handle);
    if (event->device != stream->device) return fail(cudaErrorInvalidResourceHandle);
    Lock lock(S.mutex);
    if ((event->capture = stream->capture)) return cudaSuccess;
    enqueue(lock, stream, {[stamp = event->stamp = std::make_shared<Stamp>()](int64_t at) {
                Lock lock(S.mutex);
                return stamp->done = true, stamp->at = at;
            }});
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    return cudaEventRecordWithFlags(event, stream, 0);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    stand_in_calls++;
    if (event->destroyed) fputs("stand-in GPUs: a destroyed event was queried\n", stderr), abort();
    UNSAFE_IN_CAPTURE;
    Lock lock(S.mutex);
    if (event->capture) return fail(cudaErrorCapturedEvent);
    return !event->stamp || event->stamp->done ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    stand_in_waits++;
    UNSAFE_IN_CAPTURE;
    Lock lock(S.mutex);
    return S.moved.wait(lock, [stamp = event->stamp] { return !stamp || stamp->done; }),
           cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t a, cudaEvent_t b) {
    stand_in_calls++;
    Lock lock(S.mutex);
    if (!a->timed || !b->timed || !a->stamp || !b->stamp || a->device != b->device)
        return fail(cudaErrorInvalidResourceHandle);
    if (!a->stamp->done || !b->stamp->done) return cudaErrorNotReady;
    return *ms = (b->stamp->at - a->stamp->at) / 1e6, cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *mode) {
    return std::swap(*mode, capture_mode), cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
    CUstream_st *stream = resolve(handle);
    Lock lock(S.mutex);
    S.capture = stream->capture = new CUgraph_st{
        {}, false, mode == cudaStreamCaptureModeGlobal, (unsigned long long)now_ns()};
    S.capturer =
        mode == cudaStreamCaptureModeRelaxed ? std::thread::id() : std::this_thread::get_id();
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t *graph) {
    Lock lock(S.mutex);
    for (auto *stream : S.streams) stream->capture = nullptr;
    *graph = std::exchange(S.capture, nullptr);
    return (*graph)->broken ? fail(cudaErrorStreamCaptureInvalidated) : cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph,
                                     const cudaGraphNode_t **, const cudaGraphEdgeData **,
                                     size_t *count) {
    CUgraph_st *capture = resolve(handle)->capture;
    *status = !capture          ? cudaStreamCaptureStatusNone
              : capture->broken ? cudaStreamCaptureStatusInvalidated
                                : cudaStreamCaptureStatusActive;
    if (id && capture) *id = capture->id;
    if (graph) *graph = capture;
    if (count) *count = 0;
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus *status) {
    return cudaStreamGetCaptureInfo(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *, size_t *count) {
    *count = graph->ops.size();
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *out, cudaGraph_t graph,
                                          unsigned long long) {
    *out = (cudaGraphExec_t)graph;
    return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t) { return cudaSuccess; }

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { return cudaSuccess; }

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
    return launch(stream, [=](int64_t at) {
        for (Op &op : ((CUgraph_st *)graph)->ops) at = op.work(at);
        return at;
    });
}
}
