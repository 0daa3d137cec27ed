// Stands in for libcuda, and prints what it is asked to do. It is compiled against the real cuda.h.
#include <cuda.h>
#include <stdio.h>
#include <string.h>

static CUresult load(CUmodule* module, const void* image) {
    printf("load %.3s\n", (const char*)image + 1);
    *module = (CUmodule)1;
    return CUDA_SUCCESS;
}

static CUresult find(CUfunction* function, CUmodule module, const char* name) {
    printf("find %s\n", name);
    *function = (CUfunction)2;
    return CUDA_SUCCESS;
}

static CUresult allow(CUfunction function, CUfunction_attribute attribute, int bytes) {
    int right = attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
    return right && bytes <= 232448 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

static CUresult launch(const CUlaunchConfig* c, CUfunction function, void** p, void** extra) {
    printf("launch %u,%u,%u by %u,%u,%u with %u on %zu\n", c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX,
           c->blockDimY, c->blockDimZ, c->sharedMemBytes, (size_t)c->hStream);
    for (CUlaunchAttribute* a = c->attrs; a < c->attrs + c->numAttrs; a++) {
        if (a->id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) printf("cluster %u\n", a->value.clusterDim.x);
        else if (a->id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE) printf("cooperative %d\n", a->value.cooperative);
        else printf("dependent %d\n", a->value.programmaticStreamSerializationAllowed);
    }
    printf("%s; %g %d %lld %g\n", (char*)p[0], **(float**)p[1], *(int*)p[2], *(long long*)p[3], *(float*)p[4]);
    return CUDA_SUCCESS;
}

static CUresult encode(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                       const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                       const cuuint32_t* steps, int interleave, CUtensorMapSwizzle swizzle) {
    sprintf((char*)map, "bf16=%d %lux%lu stride %lu box %ux%u 128B=%d", type == CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
            sizes[0], sizes[1], strides[0], box[0], box[1], swizzle == CU_TENSOR_MAP_SWIZZLE_128B);
    return CUDA_SUCCESS;
}

static CUresult version(int* number) {
    *number = CUDA_VERSION;
    return CUDA_SUCCESS;
}

CUresult cuGetProcAddress_v2(const char* name, void** found, int at, cuuint64_t flags,
                             CUdriverProcAddressQueryResult* status) {
#define OFFER(symbol, function) if (!strcmp(name, symbol)) *found = function
    *found = NULL;
    OFFER("cuModuleLoadData", load);
    OFFER("cuModuleGetFunction", find);
    OFFER("cuFuncSetAttribute", allow);
    OFFER("cuLaunchKernelEx", launch);
    OFFER("cuTensorMapEncodeTiled", encode);
    OFFER("cuDriverGetVersion", version);
    return CUDA_SUCCESS;
}
