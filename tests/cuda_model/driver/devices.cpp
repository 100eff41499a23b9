// The driver's start, contexts and memory.
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <cstring>
#include <map>
#include <set>
#include <sstream>
#include <thread>

#include "gpu.h"

namespace model {
namespace {

constexpr size_t kLazyContextBytes = 300 << 20, kEagerContextBytes = 700 << 20;

// CUDA_VISIBLE_DEVICES holds numbers or UUIDs, and ends at the first entry that names no GPU.
std::vector<int> visible_gpus(int installed) {
    std::vector<int> gpus;
    const char* listed = std::getenv("CUDA_VISIBLE_DEVICES");
    if (!listed) {
        for (int gpu = 0; gpu < installed; gpu++) gpus.push_back(gpu);
        return gpus;
    }
    std::istringstream entries(listed);
    for (std::string entry; std::getline(entries, entry, ',');) {
        int gpu = 0;
        while (gpu < installed && entry != std::to_string(gpu) && entry != uuid_of(gpu)) gpu++;
        if (gpu == installed) break;
        gpus.push_back(gpu);
    }
    return gpus;
}

struct Driver {
    Settings settings;
    pid_t process = getpid();
    std::vector<int> gpus = visible_gpus(settings.gpus);
    bool eager = std::getenv("CUDA_MODULE_LOADING") && !std::strcmp(std::getenv("CUDA_MODULE_LOADING"), "EAGER");
    std::recursive_mutex mutex;
    std::set<int> contexts;
    std::map<const char*, Block> blocks;
};

std::atomic<bool> started;

// Never destroyed, because torch calls CUDA from its own destructors.
Driver& driver() {
    static Driver* const instance = [] {
        auto* made = new Driver;
        sleep_for(made->settings.init);
        started = true;
        return made;
    }();
    return *instance;
}

Nanoseconds allocation_time(const Block& block) {
    return settings().allocation + (block.kind == Memory::pinned ? block.bytes / settings().pinning_gb_per_s : 0);
}

}  // namespace

Nanoseconds now() { return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count(); }

void work_for(Nanoseconds span) {
    for (const Nanoseconds end = now() + span; now() < end;) {
    }
}

void sleep_for(Nanoseconds span) { std::this_thread::sleep_for(std::chrono::nanoseconds(span)); }

bool start_driver() { return driver().process == getpid(); }
const Settings& settings() { return driver().settings; }
int device_count() { return driver().gpus.size(); }
int gpu_of(int device) { return driver().gpus.at(device); }
bool loads_eagerly() { return driver().eager; }

std::string uuid_of(int gpu) {
    char text[48];
    std::snprintf(text, sizeof text, "GPU-00000000-0000-0000-0000-%012x", gpu + 1);
    return text;
}

int& current_device() {
    static thread_local int device = 0;
    return device;
}

bool has_context(int device) {
    std::lock_guard lock(driver().mutex);
    return driver().contexts.count(device);
}

void ensure_context(int device) {
    std::lock_guard lock(driver().mutex);
    if (driver().contexts.insert(device).second) {
        sleep_for(settings().context + (loads_eagerly() ? settings().eager_load : 0));
    }
}

void* allocate(Memory kind, size_t bytes) {
    ensure_context();
    if (kind == Memory::device && used_bytes(gpu_of(current_device())) + bytes > settings().memory_bytes)
        return nullptr;
    bytes = std::max<size_t>(bytes, 1);
    void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (address == MAP_FAILED) return nullptr;
    add_block(address, {kind, bytes, current_device()});
    return address;
}

void release(void* address) {
    ensure_context();
    if (address) munmap(address, remove_block(address).bytes);
}

void add_block(const void* address, Block block) {
    work_for(allocation_time(block));
    std::lock_guard lock(driver().mutex);
    driver().blocks[static_cast<const char*>(address)] = block;
}

// As on a real GPU, giving memory back first waits for all the work that was submitted.
Block remove_block(const void* address) {
    synchronize_device();
    const Block block = block_at(address);
    work_for(allocation_time(block));
    std::lock_guard lock(driver().mutex);
    driver().blocks.erase(static_cast<const char*>(address));
    return block;
}

Block block_at(const void* address) {
    std::lock_guard lock(driver().mutex);
    const auto* byte = static_cast<const char*>(address);
    const auto after = driver().blocks.upper_bound(byte);
    if (after == driver().blocks.begin()) return {};
    const auto& [first, block] = *std::prev(after);
    return byte < first + block.bytes ? block : Block{};
}

size_t used_bytes(int gpu) {
    if (!started || !start_driver()) return 0;
    std::lock_guard lock(driver().mutex);
    size_t bytes = 0;
    for (int device : driver().contexts) {
        if (gpu_of(device) == gpu) bytes += loads_eagerly() ? kEagerContextBytes : kLazyContextBytes;
    }
    for (const auto& [address, block] : driver().blocks) {
        if (block.kind == Memory::device && gpu_of(block.device) == gpu) bytes += block.bytes;
    }
    return bytes;
}

}  // namespace model
