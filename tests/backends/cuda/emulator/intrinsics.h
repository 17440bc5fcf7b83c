// `intrinsics.cuh` for a CPU, so that the very source that nvcc compiles can be run without a GPU.
//
// Each thread of a block is a fiber. It runs until it needs the others: at a shuffle or an `mma` it hands over to the
// next lane of its warp, and at a barrier to the next thread of the block. So a warp runs far ahead of the later ones,
// which shows most missing barriers. Lanes that do not meet at the same kind of instruction abort the process.

#include <setjmp.h>
#include <ucontext.h>

#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <utility>

#define __global__
#define __launch_bounds__(...)
#define __shared__ static
#define alignas(bytes)
#define CUDART_INF_F INFINITY
#define CUDART_NAN_F NAN

namespace {

constexpr int WARP = 32, MOST_THREADS = 1024, MOST_ARGUMENTS = 128, STACK_BYTES = 1 << 16;
enum Meeting { SHUFFLE, MMA, BARRIER, END };

struct Fiber {
    jmp_buf resume;
    Meeting meeting;
    int turn;  // Lanes exchange values through two buffers in turns, since the first lane is one exchange ahead.
} fibers[MOST_THREADS];

jmp_buf host;
char stacks[MOST_THREADS][STACK_BYTES];
int current, threads, started, block[3], grid[3];
void *kernel;
int64_t arguments[MOST_ARGUMENTS];

void require(bool condition, const char *fault) {
    if (!condition) fprintf(stderr, "On a GPU this would be %s\n", fault), abort();
}

void meet(Meeting meeting) {
    int own = current, group = meeting < BARRIER ? WARP : threads;
    fibers[own].meeting = meeting;
    require(own % group == 0 || fibers[own - 1].meeting == meeting, "a deadlock");
    current = own - own % group + (own + 1) % group;
    if (!_setjmp(fibers[own].resume)) _longjmp(meeting == END && !current ? host : fibers[current].resume, 1);
}

template <size_t... numbers> void call_kernel(std::index_sequence<numbers...>) {
    ((void (*)(decltype((void)numbers, int64_t())...))kernel)(arguments[numbers]...);
}

void run_fiber() {
    if (!_setjmp(fibers[started].resume)) _longjmp(host, 1);
    for (;; meet(END)) fibers[current].turn = 0, call_kernel(std::make_index_sequence<MOST_ARGUMENTS>());
}

template <class Value> const Value *exchange(Meeting meeting, const Value &own) {
    static Value buffers[2][WARP];
    Value *lanes = buffers[fibers[current].turn ^= 1];
    lanes[current % WARP] = own;
    meet(meeting);
    return lanes;
}

float half_at(int pair, int number) {
    _Float16 halves[2];
    memcpy(halves, &pair, sizeof pair);
    return halves[number];
}

template <class Number> Number min(Number a, Number b) { return a < b || b != b ? a : b; }
template <class Number> Number max(Number a, Number b) { return a > b || b != b ? a : b; }
float rsqrtf(float x) { return 1 / sqrtf(x); }
int __popc(unsigned bits) { return __builtin_popcount(bits); }

int thread_index() { return current; }
int block_index(int axis) { return block[axis]; }
int block_count(int axis) { return grid[axis]; }
void barrier() { meet(BARRIER); }
int shuffle_xor(int value, int lanes) { return exchange(SHUFFLE, value)[current % WARP ^ lanes]; }
int increment(int *counter) { return (*counter)++; }
void start_next_kernel() {}
void wait_for_inputs() {}
void issue_loads() { meet(SHUFFLE); }
void prefetch(int64_t address, int, int, int) { require(address % 16 == 0, "a misaligned prefetch"); }
void *pointer(int64_t address) { return (void *)address; }
int masked_or(int value, int mask, int rest) { return (value & mask) | rest; }
float low_half(int pair) { return half_at(pair, 0); }
float power_of_two(float exponent) { return exp2f(exponent); }
float sine(float angle, int quarter_turns) { return sin(angle + M_PI / 2 * quarter_turns); }

int warp_any(int condition) {
    const int *lanes = exchange(SHUFFLE, condition);
    for (int lane = 0; lane < WARP; lane++) condition |= lanes[lane];
    return condition;
}

int arrives_last(int *counter, int blocks) {
    if (current == 0) *counter = (*counter + 1) % blocks;
    barrier();
    return *counter == 0;
}

void load_words(int *words, int64_t address, int count) {
    require(address % (4 * count) == 0, "a misaligned load");
    memcpy(words, pointer(address), 4 * count);
}

void stream_words(int *words, int64_t address, int count) { load_words(words, address, count); }

int permute_bytes(int low, int high, int selector) {
    uint64_t bytes = (uint64_t)(unsigned)high << 32 | (unsigned)low;
    unsigned result = 0;
    for (int byte = 0; byte < 4; byte++) result |= (bytes >> 8 * (selector >> 4 * byte & 7) & 255) << 8 * byte;
    return result;
}

int pack_halves(float low, float high) {
    _Float16 halves[] = {(_Float16)low, (_Float16)high};
    int pair;
    memcpy(&pair, halves, sizeof pair);
    return pair;
}

int subtract_halves(int a, int b) { return pack_halves(half_at(a, 0) - half_at(b, 0), half_at(a, 1) - half_at(b, 1)); }

int fma_halves(int a, int b, int c) {
    return pack_halves(half_at(a, 0) * half_at(b, 0) + half_at(c, 0), half_at(a, 1) * half_at(b, 1) + half_at(c, 1));
}

__attribute__((noinline, optimize("O2"))) void mma(float *c, int a0, int a1, int a2, int a3, int b0, int b1) {
    struct Fragments { float a[2][4], b[4]; } own;
    for (int term = 0; term < 4; term++) {
        own.a[0][term] = half_at(term < 2 ? a0 : a2, term % 2);
        own.a[1][term] = half_at(term < 2 ? a1 : a3, term % 2);
        own.b[term] = half_at(term < 2 ? b0 : b1, term % 2);
    }
    const Fragments *lanes = exchange(MMA, own);
    int g = current % WARP / 4, t = current % 4;
    for (int sum = 0; sum < 4; sum++) {
        const Fragments *row = lanes + 4 * g, *column = lanes + 4 * (2 * t + sum % 2);
        float terms[4] = {};
        for (int lane = 0; lane < 4; lane++)
            for (int term = 0; term < 4; term++) terms[term] += row[lane].a[sum / 2][term] * column[lane].b[term];
        c[sum] += terms[0] + terms[1] + terms[2] + terms[3];
    }
}

}  // namespace

extern "C" void launch(void *function, const int *blocks, int count, const void *values, size_t bytes) {
    require(count % WARP == 0 && count <= MOST_THREADS && bytes <= sizeof arguments, "an invalid launch");
    require(blocks[0] > 0 && blocks[1] > 0 && blocks[2] > 0 && max(blocks[1], blocks[2]) < 65536, "an invalid grid");
    for (; started < count; started++) {
        ucontext_t context;
        getcontext(&context);
        context.uc_stack = {.ss_sp = stacks[started], .ss_size = STACK_BYTES};
        makecontext(&context, run_fiber, 0);
        if (!_setjmp(host)) setcontext(&context);
    }
    kernel = function, threads = count;
    memcpy(grid, blocks, sizeof grid), memcpy(arguments, values, bytes);
    for (block[2] = 0; block[2] < grid[2]; block[2]++)
        for (block[1] = 0; block[1] < grid[1]; block[1]++)
            for (block[0] = 0; block[0] < grid[0]; block[0]++)
                if (!_setjmp(host)) _longjmp(fibers[0].resume, 1);
}
