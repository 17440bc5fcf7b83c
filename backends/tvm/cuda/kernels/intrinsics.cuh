// The instructions that the kernels need and TIR does not have. `dsl.py` says what each does.
// Addresses are integers, and a pair of float16 is an int.

#include <cstdint>

#define INTRINSIC static __device__ __forceinline__

// Without a least number of blocks, the assembler gives up loading ahead, and even spills, to fit more of them.
#undef __launch_bounds__
#define __launch_bounds__(threads) __annotate__(launch_bounds(threads, 1))

// Threads

INTRINSIC int thread_index() { return threadIdx.x; }
INTRINSIC int block_index(int axis) { return axis == 0 ? blockIdx.x : axis == 1 ? blockIdx.y : blockIdx.z; }
INTRINSIC int block_count(int axis) { return axis == 0 ? gridDim.x : axis == 1 ? gridDim.y : gridDim.z; }
INTRINSIC void barrier() { __syncthreads(); }
INTRINSIC int shuffle_xor(int value, int lanes) { return __shfl_xor_sync(~0u, value, lanes); }
INTRINSIC int warp_any(int condition) { return __any_sync(~0u, condition); }
INTRINSIC int increment(int *counter) { return atomicAdd(counter, 1); }

INTRINSIC int arrives_last(int *counter, int blocks) {
    int before = -1;
    __syncthreads();
    if (threadIdx.x == 0)
        asm volatile("atom.acq_rel.gpu.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(blocks - 1) : "memory");
    return __syncthreads_or(before == blocks - 1);
}

// Programmatic dependent launch. Before sm_90, a kernel starts only when the one before it has ended.

INTRINSIC void start_next_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

INTRINSIC void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Memory

INTRINSIC void *pointer(int64_t address) { return __cvta_global_to_generic(address); }

INTRINSIC void load_words(int *words, int64_t address, int count) {
    if (count == 4) *(int4 *)words = *(const int4 *)pointer(address);
    if (count == 2) *(int2 *)words = *(const int2 *)pointer(address);
    if (count == 1) *words = *(const int *)pointer(address);
}

INTRINSIC void stream_words(int *words, int64_t address, int count) {
    if (count == 4)
        asm volatile("ld.global.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "l"(address));
    if (count == 2)
        asm volatile("ld.global.L1::no_allocate.v2.b32 {%0, %1}, [%2];"
                     : "=r"(words[0]), "=r"(words[1]) : "l"(address));
    if (count == 1) asm volatile("ld.global.L1::no_allocate.b32 %0, [%1];" : "=r"(words[0]) : "l"(address));
}

INTRINSIC void issue_loads() { __syncwarp(); }

INTRINSIC void prefetch(int64_t address, int bytes, int member, int members) {
#if __CUDA_ARCH__ >= 900
    bytes = min(bytes, 1 << 19);  // The instruction's count has 16 bits.
    if (member == 0 && bytes >= 16)
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"(address), "r"(bytes & ~15));
#else
    for (int offset = 128 * member; offset < bytes; offset += 128 * members)
        asm volatile("prefetch.global.L2 [%0];" :: "l"(address + offset));
#endif
}

// Arithmetic

INTRINSIC int permute_bytes(int low, int high, int selector) { return __byte_perm(low, high, selector); }

INTRINSIC int masked_or(int value, int mask, int rest) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(value) : "r"(mask), "r"(rest));
    return value;
}

INTRINSIC int pack_halves(float low, float high) {
    int pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

INTRINSIC float low_half(int pair) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((short)pair));
    return value;
}

INTRINSIC int subtract_halves(int a, int b) {
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

INTRINSIC int fma_halves(int a, int b, int c) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

INTRINSIC void mma(float *c, int a0, int a1, int a2, int a3, int b0, int b1) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

INTRINSIC float power_of_two(float exponent) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
    return exponent;
}

// The angle is reduced in float64. `sinf` would be as exact, but needs a table in local memory.
INTRINSIC float sine(float angle, int quarter_turns) {
    double half_turns = angle * 0.31830988618379067 + 0.5 * quarter_turns;
    return sinpif(half_turns - 2 * rint(half_turns / 2));
}
