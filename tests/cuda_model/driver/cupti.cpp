// libcupti: as much of the activity API as torch.profiler needs to record kernels, copies, runtime calls and module
// loading. With CUDA_MODEL_CUPTI=0 it refuses to start, as where profiling is not permitted.
#include <cupti.h>
#include <pthread.h>
#include <unistd.h>

#include <chrono>
#include <cstring>
#include <map>
#include <set>
#include <utility>
#include <variant>

#include "gpu.h"

using namespace model;

namespace {

// Every record takes the same room in a buffer, which makes the next one easy to find.
using Record = std::variant<CUpti_ActivityAPI, CUpti_ActivityExternalCorrelation, CUpti_ActivityOverhead3,
                            CUpti_ActivityKernel10, CUpti_ActivityMemcpy6, CUpti_ActivityMemset4>;
constexpr size_t kRecordBytes = sizeof(Record);

thread_local std::map<CUpti_ExternalCorrelationKind, std::vector<uint64_t>> external_ids;

uint64_t wall_clock() { return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count(); }

// The client chooses the clock of the records. Two readings of both clocks map the model's onto it.
struct ClientClock {
    CUpti_TimestampCallbackFunc read = wall_clock;

    struct Reading {
        Nanoseconds ours;
        uint64_t theirs;
    } first = reading(), last = first;

    Reading reading() const {
        for (;;) {  // until one is not interrupted
            const Reading taken{now(), read()};
            if (now() - taken.ours < 5'000) return taken;
        }
    }

    uint64_t at(Nanoseconds time) const {
        const double rate = static_cast<double>(last.theirs - first.theirs) / (last.ours - first.ours);
        return first.theirs + static_cast<int64_t>((time - first.ours) * rate);
    }
};

uint8_t memory_kind(Memory memory) {
    return memory == Memory::device   ? CUPTI_ACTIVITY_MEMORY_KIND_DEVICE
           : memory == Memory::pinned ? CUPTI_ACTIVITY_MEMORY_KIND_PINNED
                                      : CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE;
}

CUpti_ActivityKind activity_kind(const Work& work) {
    switch (work.kind) {
        case Work::kernel: return CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL;
        case Work::copy: return CUPTI_ACTIVITY_KIND_MEMCPY;
        case Work::memset: return CUPTI_ACTIVITY_KIND_MEMSET;
        default: return CUPTI_ACTIVITY_KIND_INVALID;
    }
}

template <typename Activity>
Activity activity_of(const Operation& operation) {
    Activity activity{};
    activity.kind = activity_kind(operation.work);
    activity.start = operation.start;
    activity.end = operation.end;
    activity.deviceId = operation.device;
    activity.contextId = operation.device + 1;
    activity.streamId = operation.stream_id;
    activity.correlationId = operation.correlation_id;
    return activity;
}

Record record_of(const Operation& operation) {
    const Work& work = operation.work;
    if (work.kind == Work::kernel) {
        auto kernel = activity_of<CUpti_ActivityKernel10>(operation);
        kernel.name = work.name;
        kernel.gridX = kernel.gridY = kernel.gridZ = kernel.blockY = kernel.blockZ = 1;
        kernel.blockX = kernel.registersPerThread = 32;
        return kernel;
    }
    if (work.kind == Work::memset) {
        auto fill = activity_of<CUpti_ActivityMemset4>(operation);
        fill.bytes = work.bytes;
        fill.memoryKind = memory_kind(work.to);
        return fill;
    }
    auto copy = activity_of<CUpti_ActivityMemcpy6>(operation);
    copy.bytes = work.bytes;
    copy.srcKind = memory_kind(work.from);
    copy.dstKind = memory_kind(work.to);
    copy.copyKind = work.from != Memory::device ? CUPTI_ACTIVITY_MEMCPY_KIND_HTOD
                    : work.to != Memory::device ? CUPTI_ACTIVITY_MEMCPY_KIND_DTOH
                                                : CUPTI_ACTIVITY_MEMCPY_KIND_DTOD;
    return copy;
}

struct Profiler : Observer {
    std::mutex mutex;
    std::set<CUpti_ActivityKind> enabled;
    std::vector<Record> records;  // with times on the model's clock
    std::vector<Handle> operations;
    ClientClock clock;
    CUpti_BuffersCallbackRequestFunc request_buffer = nullptr;
    CUpti_BuffersCallbackCompleteFunc return_buffer = nullptr;
    uint8_t* buffer = nullptr;
    size_t buffer_bytes = 0, filled_bytes = 0;

    // The cost stays after the profile has ended, because CUPTI stays attached.
    void call_ended(uint32_t callback_id, uint32_t correlation_id, Nanoseconds start) override {
        work_for(settings().cupti_call);
        std::lock_guard lock(mutex);
        if (!enabled.count(CUPTI_ACTIVITY_KIND_RUNTIME)) return;
        for (const auto& [kind, ids] : external_ids) {
            if (ids.empty()) continue;
            add(CUpti_ActivityExternalCorrelation{CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION, kind, ids.back(),
                                                  correlation_id});
        }
        add(CUpti_ActivityAPI{CUPTI_ACTIVITY_KIND_RUNTIME, callback_id, uint64_t(start), uint64_t(now()),
                              uint32_t(getpid()), uint32_t(pthread_self()), correlation_id});
    }

    void module_loaded(Nanoseconds start) override {
        std::lock_guard lock(mutex);
        if (!enabled.count(CUPTI_ACTIVITY_KIND_OVERHEAD)) return;
        CUpti_ActivityOverhead3 loading{CUPTI_ACTIVITY_KIND_OVERHEAD,
                                        CUPTI_ACTIVITY_OVERHEAD_RUNTIME_TRIGGERED_MODULE_LOADING,
                                        CUPTI_ACTIVITY_OBJECT_THREAD};
        loading.objectId.pt = {uint32_t(getpid()), uint32_t(pthread_self())};
        loading.start = start;
        loading.end = now();
        add(loading);
    }

    void submitted(const Handle& operation) override {
        std::lock_guard lock(mutex);
        if (enabled.count(activity_kind(operation->work))) operations.push_back(operation);
    }

    // The client flushes only while a buffer of its own is out, so the first record takes one.
    void add(const Record& record) {
        hold_buffer();
        records.push_back(record);
    }

    void hold_buffer() {
        size_t most_records;
        if (!buffer) request_buffer(&buffer, &buffer_bytes, &most_records);
    }

    void hand_back_buffer() {
        if (buffer)
            return_buffer(nullptr, 0, std::exchange(buffer, nullptr), buffer_bytes, std::exchange(filled_bytes, 0));
    }

    // Work that the GPU has not finished is left for a later flush.
    void flush() {
        std::lock_guard lock(mutex);
        std::erase_if(operations, [this](const Handle& operation) {
            const bool finished = operation->end && operation->end <= now();
            if (finished) records.push_back(record_of(*operation));
            return finished;
        });
        clock.last = clock.reading();
        for (const Record& record : std::exchange(records, {})) {
            if (filled_bytes + kRecordBytes > buffer_bytes) hand_back_buffer();
            hold_buffer();
            std::visit([this](auto activity) { write(activity); }, record);
        }
        hand_back_buffer();
    }

    template <typename Activity>
    void write(Activity activity) {
        if constexpr (requires { activity.start; }) {
            activity.start = clock.at(activity.start);
            activity.end = clock.at(activity.end);
        }
        std::memcpy(buffer + filled_bytes, &activity, sizeof activity);
        filled_bytes += kRecordBytes;
    }
};

Profiler& profiler() {
    static auto* const instance = new Profiler;
    return *instance;
}

CUptiResult permission() { return setting("CUPTI", 1) ? CUPTI_SUCCESS : CUPTI_ERROR_INSUFFICIENT_PRIVILEGES; }

}  // namespace

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle* subscriber, CUpti_CallbackFunc, void*) {
    *subscriber = reinterpret_cast<CUpti_SubscriberHandle>(&profiler());
    return permission();
}

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc request,
                                           CUpti_BuffersCallbackCompleteFunc done) {
    std::lock_guard lock(profiler().mutex);
    profiler().request_buffer = request;
    profiler().return_buffer = done;
    return permission();
}

CUptiResult cuptiActivityRegisterTimestampCallback(CUpti_TimestampCallbackFunc read) {
    std::lock_guard lock(profiler().mutex);
    profiler().clock = {read};
    return permission();
}

CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) {
    if (permission() != CUPTI_SUCCESS) return permission();
    std::lock_guard lock(profiler().mutex);
    profiler().enabled.insert(kind);
    observer() = &profiler();
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind) {
    std::lock_guard lock(profiler().mutex);
    profiler().enabled.erase(kind);
    return permission();
}

CUptiResult cuptiActivityFlushAll(uint32_t) {
    profiler().flush();
    return permission();
}

CUptiResult cuptiActivityGetNextRecord(uint8_t* buffer, size_t filled_bytes, CUpti_Activity** record) {
    uint8_t* const next = *record ? reinterpret_cast<uint8_t*>(*record) + kRecordBytes : buffer;
    if (next >= buffer + filled_bytes) return CUPTI_ERROR_MAX_LIMIT_REACHED;
    *record = reinterpret_cast<CUpti_Activity*>(next);
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext, uint32_t, size_t* dropped) {
    *dropped = 0;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityPushExternalCorrelationId(CUpti_ExternalCorrelationKind kind, uint64_t id) {
    external_ids[kind].push_back(id);
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityPopExternalCorrelationId(CUpti_ExternalCorrelationKind kind, uint64_t* id) {
    std::vector<uint64_t>& ids = external_ids[kind];
    if (ids.empty()) return CUPTI_ERROR_QUEUE_EMPTY;
    if (id) *id = ids.back();
    ids.pop_back();
    return CUPTI_SUCCESS;
}

CUptiResult cuptiGetCallbackName(CUpti_CallbackDomain domain, uint32_t callback_id, const char** name) {
    static const std::map<uint32_t, const char*> runtime_calls = {
#include "runtime_calls.inc"  // which the build makes from CUPTI's header
    };
    const auto found = runtime_calls.find(callback_id);
    if (domain != CUPTI_CB_DOMAIN_RUNTIME_API || found == runtime_calls.end()) return CUPTI_ERROR_INVALID_PARAMETER;
    *name = found->second;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiGetResultString(CUptiResult result, const char** text) {
    *text =
        result == CUPTI_ERROR_INSUFFICIENT_PRIVILEGES ? "CUPTI_ERROR_INSUFFICIENT_PRIVILEGES" : "CUPTI_ERROR_UNKNOWN";
    return CUPTI_SUCCESS;
}

CUptiResult cuptiGetVersion(uint32_t* version) {
    *version = CUPTI_API_VERSION;
    return CUPTI_SUCCESS;
}

NO_EFFECT(cuptiActivityEnableCudaEventDeviceTimestamps)
NO_EFFECT(cuptiActivityEnableDriverApi)
NO_EFFECT(cuptiActivityEnableRuntimeApi)
NO_EFFECT(cuptiActivitySetAttribute)
NO_EFFECT(cuptiEnableCallback)
NO_EFFECT(cuptiEnableDomain)
NO_EFFECT(cuptiFinalize)
NO_EFFECT(cuptiUnsubscribe)
