/* Calls one TVM kernel with no TVM runtime, so that it can run under an emulator.
 * Each argument is an integer, or FILE:TYPE_CODE:BITS:EXTENT[:EXTENT...] for a tensor that is mapped in place. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <tvm/ffi/c_api.h>
#include <unistd.h>

typedef struct { void *sync; int32_t tasks; } Group;
typedef int (*Task)(int, Group *, void *);

extern int (*__TVMBackendParallelLaunch)(Task, void *, int);
extern void *(*__TVMBackendAllocWorkspace)(int, int, uint64_t, int, int) __attribute__((weak));
extern int (*__TVMBackendFreeWorkspace)(int, int, void *) __attribute__((weak));
extern int __tvm_ffi_main(void *, TVMFFIAny *, int32_t, TVMFFIAny *);

void TVMFFIErrorSetRaisedFromCStrParts(const char *kind, const char **parts, int32_t count) {
    for (int i = 0; i < count; i++) fputs(parts[i], stderr);
}

static int launch(Task task, void *closure, int tasks) { return task(0, &(Group){NULL, 1}, closure); }

static void *allocate(int device, int id, uint64_t bytes, int code, int bits) { return aligned_alloc(64, bytes); }

static int release(int device, int id, void *memory) { return free(memory), 0; }

static DLTensor *map_tensor(char *description) {
    int file = open(strtok(description, ":"), O_RDWR);
    DLTensor *tensor = calloc(1, sizeof *tensor);
    tensor->data = mmap(NULL, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    tensor->device.device_type = kDLCPU;
    tensor->dtype.code = atoi(strtok(NULL, ":"));
    tensor->dtype.bits = atoi(strtok(NULL, ":"));
    tensor->dtype.lanes = 1;
    tensor->shape = calloc(8, sizeof(int64_t));
    for (char *extent; (extent = strtok(NULL, ":"));) tensor->shape[tensor->ndim++] = atoi(extent);
    return tensor;
}

int main(int count, char **words) {
    TVMFFIAny arguments[32] = {0}, result = {0};
    for (int i = 1; i < count; i++) {
        int is_tensor = strchr(words[i], ':') != NULL;
        arguments[i - 1].type_index = is_tensor ? kTVMFFIDLTensorPtr : kTVMFFIInt;
        if (is_tensor) arguments[i - 1].v_ptr = map_tensor(words[i]);
        else arguments[i - 1].v_int64 = atoi(words[i]);
    }
    __TVMBackendParallelLaunch = launch;
    if (&__TVMBackendAllocWorkspace) __TVMBackendAllocWorkspace = allocate, __TVMBackendFreeWorkspace = release;
    return __tvm_ffi_main(NULL, arguments, count - 1, &result) != 0;
}
