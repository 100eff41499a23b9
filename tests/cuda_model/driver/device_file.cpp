// Preloaded, so that /dev/nvidiactl seems to exist: that is how a process learns of a GPU without starting the driver.
#include <fcntl.h>
#include <sys/stat.h>

#include <cstring>

extern "C" int stat64(const char* path, struct stat64* status) {
    return fstatat64(AT_FDCWD, std::strcmp(path, "/dev/nvidiactl") ? path : "/dev/null", status, 0);
}
