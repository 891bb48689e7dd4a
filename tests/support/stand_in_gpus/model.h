// What the stand-ins for CUDA, NCCL and NVML share. docs/gpu-testing.md says what is modelled.
#pragma once
#include <cuda_runtime_api.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <string>
#include <utility>

constexpr int MAX_GPUS = 16, MAX_PROCESSES = 64;
constexpr int64_t US = 1000, MIB = 1 << 20, CAPACITY = 24576 * MIB, CONTEXT = 400 * MIB;

// One process's use of one GPU, in a file that all processes map.
struct Use {
    std::atomic<int> pid;
    std::atomic<int64_t> bytes, busy_ns, busy_since, collectives;
};

// Runs on a stream's thread. Takes the device time at which it starts, returns that at which it
// ends.
using Work = std::function<int64_t(int64_t)>;

int64_t now_ns();
void *map_shared(const std::string &name, size_t bytes);
// A test sets a fault by making a file of that name in the shared folder.
bool has_fault(const char *name);
Use *uses_of(int gpu);
int physical_gpu(int device);
bool is_alive(const Use &use);
int64_t used_bytes(int gpu);
int gpu_count();
int current_device();
bool has_context(int device);
void open_context(int device);
cudaError_t launch(cudaStream_t stream, Work work, bool is_collective = false);
cudaError_t launch_for(cudaStream_t stream, int64_t ns);
