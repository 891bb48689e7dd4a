// The little that torch asks of the driver and cuBLAS, and NVML's view of the same devices.
#include <dlfcn.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <mutex>

#include "model.h"

struct Process {
    unsigned pid;
    uint64_t bytes;
    unsigned gpu_instance, compute_instance;
};

struct Pci {
    char legacy[16];
    unsigned domain, bus, device, id, subsystem;
    char bus_id[32];
};

enum { INVALID = 2, UNSUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7 };

static thread_local cudaStream_t blas_stream;

static int gpu_of(void *handle) { return (intptr_t)handle - 1; }

static int unsupported() { return cudaErrorNotSupported; }

// The share of time since the last look in which any kernel ran, a waiting collective included.
static unsigned utilization(int gpu) {
    static struct {
        int64_t at, busy;
        unsigned percent;
    } looks[MAX_GPUS];

    auto &last = looks[gpu];
    int64_t now = now_ns(), busy = 0;
    if (now - last.at < 200000 * US) return last.percent;
    for (Use *use = uses_of(gpu); use < uses_of(gpu + 1); use++) {
        int64_t since = use->busy_since;
        busy += use->busy_ns + (since && is_alive(*use) ? now - since : 0);
    }
    last = {now, busy,
            last.at
                ? (unsigned)std::clamp<int64_t>(100 * (busy - last.busy) / (now - last.at), 0, 100)
                : 0};
    return last.percent;
}

#define SUCCEEDS(name) \
    int name() { return 0; }
#define MULTIPLIES(name) \
    int name() { return launch_for(blas_stream, 4 * US); }
#define CREATES(name)        \
    int name(void **out) {   \
        *out = new char[64]; \
        return 0;            \
    }

extern "C" {
cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **out, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult *found) {
    void *function = dlsym(RTLD_DEFAULT, name);
    *out = function ? function : (void *)unsupported;
    if (found) *found = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}
SUCCEEDS(cuInit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuLogsRegisterCallback)
SUCCEEDS(cuLogsUnregisterCallback)

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    *flags = 0, *active = has_context(device);
    return 0;
}

int cuDevicePrimaryCtxRetain(void **context, int device) {
    open_context(device), *context = (void *)(intptr_t)(device + 1);
    return 0;
}

int cuCtxGetCurrent(void **context) {
    *context = has_context(current_device()) ? (void *)(intptr_t)(current_device() + 1) : nullptr;
    return 0;
}

int cuDeviceGet(int *device, int ordinal) {
    *device = ordinal;
    return 0;
}

int cuDeviceGetAttribute(int *value) {
    *value = 0;
    return 0;
}

CREATES(cublasCreate_v2)
CREATES(cublasLtMatmulDescCreate)
CREATES(cublasLtMatmulPreferenceCreate)
CREATES(cublasLtMatrixLayoutCreate)
SUCCEEDS(cublasDestroy_v2)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasSetPointerMode_v2)
SUCCEEDS(cublasGetPointerMode_v2)
SUCCEEDS(cublasGetMathMode)
SUCCEEDS(cublasSetWorkspace_v2)
SUCCEEDS(cublasSetSmCountTarget)
SUCCEEDS(cublasLtMatmulDescSetAttribute)
SUCCEEDS(cublasLtMatmulPreferenceSetAttribute)
SUCCEEDS(cublasLtMatrixLayoutSetAttribute)

int cublasLtMatmulDescDestroy(char *p) {
    delete[] p;
    return 0;
}

int cublasLtMatmulPreferenceDestroy(char *p) {
    delete[] p;
    return 0;
}

int cublasLtMatrixLayoutDestroy(char *p) {
    delete[] p;
    return 0;
}
MULTIPLIES(cublasSgemm_v2)
MULTIPLIES(cublasSgemv_v2)
MULTIPLIES(cublasSdot_v2)
MULTIPLIES(cublasSgemmEx)
MULTIPLIES(cublasGemmEx)
MULTIPLIES(cublasSgemmStridedBatched)
MULTIPLIES(cublasGemmStridedBatchedEx)

int cublasSetStream_v2(void *, cudaStream_t stream) {
    blas_stream = stream;
    return 0;
}

int cublasLtMatmulAlgoGetHeuristic(void *, void *, void *, void *, void *, void *, void *, int,
                                   void *, int *found) {
    *found = 1;
    return 0;
}

int cublasLtMatmul(void *, void *, void *, void *, void *, void *, void *, void *, void *, void *,
                   void *, void *, void *, void *, size_t, cudaStream_t stream) {
    return launch_for(stream, 4 * US);
}

SUCCEEDS(nvmlInit)
SUCCEEDS(nvmlInit_v2)
SUCCEEDS(nvmlInitWithFlags)
SUCCEEDS(nvmlShutdown)
#define LACKS(name) \
    int name() { return UNSUPPORTED; }
LACKS(nvmlDeviceGetTotalEccErrors)
LACKS(nvmlDeviceGetMigMode)
LACKS(nvmlDeviceGetGpuFabricInfoV)
LACKS(nvmlDeviceGetNvLinkRemoteDeviceType)
LACKS(nvmlDeviceGetNvLinkRemotePciInfo_v2)
LACKS(nvmlDeviceGetComputeRunningProcesses)

const char *nvmlErrorString(int) { return "stand-in error"; }

int nvmlSystemGetDriverVersion(char *s, unsigned n) { return snprintf(s, n, "580.00"), 0; }

int nvmlSystemGetCudaDriverVersion(int *v) {
    *v = CUDART_VERSION;
    return 0;
}

int nvmlSystemGetCudaDriverVersion_v2(int *v) {
    *v = CUDART_VERSION;
    return 0;
}

int nvmlDeviceGetCount_v2(unsigned *n) {
    *n = gpu_count();
    return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned i, void **h) {
    *h = (void *)(intptr_t)(i + 1);
    return (int)i < gpu_count() ? 0 : INVALID;
}

int nvmlDeviceGetHandleByUUID(const char *s, void **h) {
    unsigned i;
    return sscanf(s, "GPU-%8x", &i) == 1 ? nvmlDeviceGetHandleByIndex_v2(i, h) : NOT_FOUND;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *s, void **h) {
    unsigned i;
    return sscanf(s, "%*x:%x", &i) == 1 ? nvmlDeviceGetHandleByIndex_v2(i - 1, h) : NOT_FOUND;
}

int nvmlDeviceGetIndex(void *h, unsigned *i) {
    *i = gpu_of(h);
    return 0;
}

int nvmlDeviceGetName(void *, char *s, unsigned n) { return snprintf(s, n, "Stand-in GPU"), 0; }

int nvmlDeviceGetUUID(void *h, char *s, unsigned n) {
    return snprintf(s, n, "GPU-%08x-0000-0000-0000-000000000000", gpu_of(h)), 0;
}

int nvmlDeviceGetPciInfo_v3(void *h, Pci *p) {
    *p = {}, p->bus = gpu_of(h) + 1;
    return snprintf(p->bus_id, 32, "00000000:%02X:00.0", p->bus), 0;
}

int nvmlDeviceGetMemoryInfo(void *h, uint64_t *m) {
    m[0] = CAPACITY, m[2] = used_bytes(gpu_of(h)), m[1] = m[0] - m[2];
    return 0;
}

int nvmlDeviceGetMemoryInfo_v2(void *h, uint64_t *m) {
    m[1] = CAPACITY, m[2] = 0, m[4] = used_bytes(gpu_of(h)), m[3] = m[1] - m[4];
    return 0;
}

int nvmlDeviceGetUtilizationRates(void *h, unsigned *u) {
    u[0] = utilization(gpu_of(h)), u[1] = u[0] / 2;
    return 0;
}

int nvmlDeviceGetPowerUsage(void *h, unsigned *mw) {
    bool waits = std::any_of(uses_of(gpu_of(h)), uses_of(gpu_of(h) + 1),
                             [](Use &use) { return is_alive(use) && use.collectives; });
    *mw = 70000 + utilization(gpu_of(h)) * (waits ? 500 : 2500);
    return 0;
}

int nvmlDeviceGetTemperature(void *, unsigned, unsigned *t) {
    *t = 55;
    return 0;
}

int nvmlDeviceGetEnforcedPowerLimit(void *, unsigned *mw) {
    *mw = 350000;
    return 0;
}

int nvmlDeviceGetClockInfo(void *, unsigned, unsigned *mhz) {
    *mhz = 2000;
    return 0;
}

int nvmlDeviceGetMaxClockInfo(void *, unsigned, unsigned *mhz) {
    *mhz = 2000;
    return 0;
}

int nvmlDeviceGetCurrentClocksEventReasons(void *, uint64_t *r) {
    *r = 0;
    return 0;
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(void *, unsigned *n, Process *) {
    *n = 0;
    return 0;
}

int nvmlDeviceGetComputeRunningProcesses_v3(void *h, unsigned *n, Process *out) {
    unsigned room = std::exchange(*n, 0);
    for (Use *use = uses_of(gpu_of(h)); use < uses_of(gpu_of(h) + 1); use++)
        if (is_alive(*use) && ++*n <= room)
            out[*n - 1] = {(unsigned)use->pid, (uint64_t)use->bytes, ~0u, ~0u};
    return *n > room ? TOO_SMALL : 0;
}
}
