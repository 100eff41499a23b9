// libnvidia-ml. It sees all the GPUs, never starts the driver, and knows only the calling process's memory.
#include <unistd.h>

#include <cstdio>

#include "gpu.h"

using namespace model;

namespace {

enum Status { kSuccess = 0, kInvalidArgument = 2, kNotSupported = 3, kNotFound = 6, kInsufficientSize = 7 };

using Device = intptr_t;  // the GPU's number plus one, so that no handle is null

struct MemoryInfo {
    unsigned long long total, free, used;
};

struct ProcessInfo {
    unsigned pid;
    unsigned long long used_bytes;
    unsigned gpu_instance, compute_instance;
};

Status give_text(char* buffer, unsigned size, const std::string& text) {
    return std::snprintf(buffer, size, "%s", text.c_str()) < static_cast<int>(size) ? kSuccess : kInsufficientSize;
}

}  // namespace

NO_EFFECT(nvmlInit)
NO_EFFECT(nvmlInit_v2)
NO_EFFECT(nvmlInitWithFlags)
NO_EFFECT(nvmlShutdown)

extern "C" {

const char* nvmlErrorString(Status) { return "an error of the modelled NVML"; }
Status nvmlSystemGetDriverVersion(char* buffer, unsigned size) { return give_text(buffer, size, "580.0"); }
Status nvmlDeviceGetName(Device, char* buffer, unsigned size) { return give_text(buffer, size, "Modelled GPU"); }
Status nvmlDeviceGetUUID(Device device, char* buffer, unsigned size) {
    return give_text(buffer, size, uuid_of(device - 1));
}

Status nvmlSystemGetCudaDriverVersion_v2(int* version) {
    *version = 13000;
    return kSuccess;
}

Status nvmlDeviceGetCount_v2(unsigned* count) {
    *count = Settings().gpus;
    return kSuccess;
}

Status nvmlDeviceGetHandleByIndex_v2(int gpu, Device* device) {
    *device = gpu + 1;
    return gpu < Settings().gpus ? kSuccess : kInvalidArgument;
}

Status nvmlDeviceGetHandleByUUID(const char* uuid, Device* device) {
    for (int gpu = 0; gpu < Settings().gpus; gpu++) {
        if (uuid_of(gpu) == uuid) return nvmlDeviceGetHandleByIndex_v2(gpu, device);
    }
    return kNotFound;
}

Status nvmlDeviceGetMemoryInfo(Device device, MemoryInfo* memory) {
    const size_t total = Settings().memory_bytes, used = used_bytes(device - 1);
    *memory = {total, total - used, used};
    return kSuccess;
}

Status nvmlDeviceGetComputeRunningProcesses_v3(Device device, unsigned* count, ProcessInfo* processes) {
    const size_t used = used_bytes(device - 1);
    const unsigned room = *count;
    *count = used > 0;
    if (*count > room) return kInsufficientSize;
    if (used) processes[0] = {static_cast<unsigned>(getpid()), used, ~0u, ~0u};
    return kSuccess;
}

// torch insists that these exist.
Status nvmlDeviceGetComputeRunningProcesses() { return kNotSupported; }
Status nvmlDeviceGetHandleByPciBusId_v2() { return kNotSupported; }
Status nvmlDeviceGetNvLinkRemoteDeviceType() { return kNotSupported; }
Status nvmlDeviceGetNvLinkRemotePciInfo_v2() { return kNotSupported; }

}  // extern "C"
