/* The driver's virtual memory calls over host memory, compiled against the real cuda.h. It checks
   our structs, enums and order of calls. Only a GPU can show that the real driver agrees. */
#define _GNU_SOURCE
#include <cuda.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define UNIT (2 << 20)
#ifndef GPU
#define GPU 3
#endif
#define REQUIRE(condition) if (!(condition)) return CUDA_ERROR_INVALID_VALUE
#define FD_TYPE CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR

int handles, mappings, reservations, last_access;

static int is_ours(CUmemLocation at) { return at.type == CU_MEM_LOCATION_TYPE_DEVICE && at.id == GPU; }

static int is_shareable(const CUmemAllocationProp *p) {
    return p->type == CU_MEM_ALLOCATION_TYPE_PINNED && p->requestedHandleTypes == FD_TYPE &&
           is_ours(p->location) && !p->win32HandleMetaData && !p->allocFlags.usage &&
           !p->allocFlags.compressionType && !p->allocFlags.reserved[3];
}

CUresult cuDriverGetVersion(int *version) {
    *version = CUDA_VERSION;
    return 0;
}

CUresult cuGetErrorName(CUresult error, const char **name) {
    *name = error == CUDA_ERROR_OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : "CUDA_ERROR_INVALID_VALUE";
    return 0;
}

CUresult cuMemGetAllocationGranularity(size_t *unit, const CUmemAllocationProp *p,
                                       CUmemAllocationGranularity_flags option) {
    REQUIRE(is_shareable(p) && option == CU_MEM_ALLOC_GRANULARITY_RECOMMENDED);
    *unit = UNIT;
    return 0;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
                     const CUmemAllocationProp *p, unsigned long long flags) {
    REQUIRE(is_shareable(p) && size % UNIT == 0 && !flags);
    if (size > 1ull << 36) return CUDA_ERROR_OUT_OF_MEMORY;
    *handle = memfd_create("fake", 0);
    handles++;
    return ftruncate(*handle, size);
}

CUresult cuMemExportToShareableHandle(void *fd, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
    REQUIRE(type == FD_TYPE && !flags);
    *(int *)fd = dup(handle);
    return 0;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *fd,
                                        CUmemAllocationHandleType type) {
    REQUIRE(type == FD_TYPE);
    *handle = dup((long)fd);
    handles++;
    return 0;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    handles--;
    return close(handle);
}

CUresult cuMemAddressReserve(CUdeviceptr *at, size_t size, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
    REQUIRE(!alignment && !hint && !flags);
    *at = (CUdeviceptr)mmap(0, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    reservations++;
    return 0;
}

CUresult cuMemMap(CUdeviceptr at, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
    struct stat file;
    REQUIRE(!offset && !flags && !fstat(handle, &file) && (size_t)file.st_size == size);
    mappings++;
    return mmap((void *)at, size, PROT_NONE, MAP_SHARED | MAP_FIXED, handle, 0) != (void *)at;
}

CUresult cuMemSetAccess(CUdeviceptr at, size_t size, const CUmemAccessDesc *access, size_t count) {
    REQUIRE(count == 1 && is_ours(access->location));
    last_access = access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE ? PROT_READ | PROT_WRITE
                  : access->flags == CU_MEM_ACCESS_FLAGS_PROT_READ    ? PROT_READ
                                                                      : PROT_NONE;
    return mprotect((void *)at, size, last_access);
}

CUresult cuMemUnmap(CUdeviceptr at, size_t size) {
    mappings--;
    return mprotect((void *)at, size, PROT_NONE);
}

CUresult cuMemAddressFree(CUdeviceptr at, size_t size) {
    reservations--;
    return munmap((void *)at, size);
}
