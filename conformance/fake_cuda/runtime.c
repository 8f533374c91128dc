// As much of CUDA's runtime and driver as PyTorch needs to believe that it has one GPU. The device's memory is the
// host's, each call is done when it returns, and no kernel can be launched.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <stdlib.h>
#include <string.h>

#define MEMORY ((size_t)40 << 30)
#define SUCCEED(name, ...) cudaError_t name(__VA_ARGS__) { return cudaSuccess; }
#define ANSWER(name, value, ...) cudaError_t name(__VA_ARGS__) { *answer = value; return cudaSuccess; }

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *device, int ordinal) {
  int capability = atoi(getenv("FAKE_CUDA_CAPABILITY"));
  *device = (struct cudaDeviceProp){
      .name = "No GPU", .major = capability / 10, .minor = capability % 10, .totalGlobalMem = MEMORY,
      .multiProcessorCount = 108, .warpSize = 32, .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048,
      .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {0x7fffffff, 65535, 65535}, .sharedMemPerBlock = 48 << 10,
      .memoryBusWidth = 5120};
  return cudaSuccess;
}

// Models of transformers choose how to run their experts by the memory's bandwidth.
cudaError_t cudaDeviceGetAttribute(int *kilohertz, enum cudaDeviceAttr attribute, int ordinal) {
  *kilohertz = 1215000;
  return attribute == cudaDevAttrMemoryClockRate || attribute == cudaDevAttrClockRate ? cudaSuccess : cudaErrorNotSupported;
}

ANSWER(cudaGetDeviceCount, 1, int *answer)
ANSWER(cudaGetDevice, 0, int *answer)
ANSWER(cudaDriverGetVersion, CUDA_VERSION, int *answer)
ANSWER(cudaRuntimeGetVersion, CUDART_VERSION, int *answer)
SUCCEED(cudaSetDevice, int ordinal)
SUCCEED(cudaGetLastError, void)
SUCCEED(cudaDeviceSynchronize, void)

static size_t rounded(size_t bytes) { return (bytes + 511) / 512 * 512; }
ANSWER(cudaMalloc, aligned_alloc(512, rounded(bytes)), void **answer, size_t bytes)
cudaError_t cudaFree(void *memory) { return free(memory), cudaSuccess; }
cudaError_t cudaMemGetInfo(size_t *unused, size_t *total) { return *unused = *total = MEMORY, cudaSuccess; }

// Pinned memory is kept in a list, so that `is_pinned` has an answer. PyTorch reuses it, so it need never be freed.
static struct pinned { char *start, *end; struct pinned *next; } *pinned;
cudaError_t cudaHostAlloc(void **answer, size_t bytes, unsigned flags) {
  struct pinned *block = malloc(sizeof *block);
  char *start = *answer = aligned_alloc(512, rounded(bytes));
  *block = (struct pinned){start, start + bytes, pinned};
  return pinned = block, cudaSuccess;
}
SUCCEED(cudaFreeHost, void *memory)
cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *answer, const void *memory) {
  struct pinned *block = pinned;
  while (block && !(block->start <= (char *)memory && (char *)memory < block->end)) block = block->next;
  *answer = (struct cudaPointerAttributes){.type = block ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered};
  return cudaSuccess;
}

static size_t handles;
ANSWER(cudaStreamCreateWithPriority, (cudaStream_t)(handles += 64), cudaStream_t *answer, unsigned flags, int priority)
ANSWER(cudaStreamIsCapturing, cudaStreamCaptureStatusNone, cudaStream_t stream, enum cudaStreamCaptureStatus *answer)
ANSWER(cudaEventCreateWithFlags, (cudaEvent_t)(handles += 64), cudaEvent_t *answer, unsigned flags)
cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { return *least = 0, *greatest = -1, cudaSuccess; }
// Its further parameters differ among CUDA's versions, and are read only in a capture.
cudaError_t capture_info(cudaStream_t stream, enum cudaStreamCaptureStatus *status) __asm__("cudaStreamGetCaptureInfo");
cudaError_t capture_info(cudaStream_t stream, enum cudaStreamCaptureStatus *status) { return cudaStreamIsCapturing(stream, status); }
SUCCEED(cudaStreamSynchronize, cudaStream_t stream)
SUCCEED(cudaStreamWaitEvent, cudaStream_t stream, cudaEvent_t event, unsigned flags)
SUCCEED(cudaEventRecord, cudaEvent_t event, cudaStream_t stream)
SUCCEED(cudaEventRecordWithFlags, cudaEvent_t event, cudaStream_t stream, unsigned flags)
SUCCEED(cudaEventQuery, cudaEvent_t event)
SUCCEED(cudaEventDestroy, cudaEvent_t event)

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active) {
  *flags = 0, *is_active = 1;
  return CUDA_SUCCESS;
}
