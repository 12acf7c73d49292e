// Enough of CUDA to run kernels.cu on the host. Each thread is a coroutine, and runs until it must wait for others.
// This checks the kernels' logic. It cannot show a race, or anything else that only a device would.

#include <algorithm>
#include <csetjmp>
#include <cstdlib>
#include <functional>
#include <ucontext.h>

#define __device__
#define __global__
#define __shared__ static
#define __launch_bounds__(threads)
#define __popc __builtin_popcount
#define __ffs __builtin_ffs
using std::max;
using std::min;

namespace host {
enum Wait { FOR_WARP, FOR_BLOCK, ENDED };
struct Thread {
    jmp_buf place;
    Wait wait;
    bool started;
    unsigned exchanges;
    char stack[1 << 15];
};
Thread threads[1024];
jmp_buf scheduler;
long long offered[2][32];  // Two in turn, since one lane may offer again before the next has read.
std::function<void()> kernel;
}  // namespace host

struct {
    unsigned x, y;
} threadIdx, blockIdx, blockDim;

namespace host {
void pause(Wait wait) {
    threads[threadIdx.x].wait = wait;
    if (!_setjmp(threads[threadIdx.x].place)) _longjmp(scheduler, 1);
}

const long long *exchange(long long value) {
    long long *values = offered[threads[threadIdx.x].exchanges++ % 2];
    values[threadIdx.x % 32] = value;
    pause(FOR_WARP);
    return values;
}

void work() {
    for (;;) kernel(), threads[threadIdx.x].exchanges = 0, pause(ENDED);
}

Wait resume(unsigned index) {
    Thread &thread = threads[threadIdx.x = index];
    if (_setjmp(scheduler)) return threads[threadIdx.x].wait;
    if (thread.started) _longjmp(thread.place, 1);
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = thread.stack, context.uc_stack.ss_size = sizeof thread.stack, thread.started = true;
    makecontext(&context, work, 0);
    setcontext(&context);
    abort();
}

// False if the lanes of a warp, or the warps of a block, wait for different things.
bool run_block() {
    for (;;) {
        Wait first = ENDED, wait;
        for (unsigned start = 0; start < blockDim.x; start += 32) {
            do {
                wait = resume(start);
                for (unsigned lane = 1; lane < 32; lane++)
                    if (resume(start + lane) != wait) return false;
            } while (wait == FOR_WARP);
            if (start == 0) first = wait;
            if (wait != first) return false;
        }
        if (first == ENDED) return true;
    }
}

bool launch(unsigned columns, unsigned rows, unsigned size, std::function<void()> body) {
    kernel = body, blockDim.x = size;
    for (blockIdx.y = 0; blockIdx.y < rows; blockIdx.y++)
        for (blockIdx.x = 0; blockIdx.x < columns; blockIdx.x++)
            if (!run_block()) return false;
    return true;
}
}  // namespace host

void __syncwarp() { host::pause(host::FOR_WARP); }
void __syncthreads() { host::pause(host::FOR_BLOCK); }
long long __shfl_xor_sync(unsigned, long long value, int step) { return host::exchange(value)[threadIdx.x % 32 ^ step]; }

unsigned __ballot_sync(unsigned, bool vote) {
    const long long *votes = host::exchange(vote);
    unsigned lanes = 0;
    for (int lane = 0; lane < 32; lane++) lanes |= unsigned(votes[lane]) << lane;
    return lanes;
}

// Defines `launch_NAME`, which takes the kernel's arguments as an array of words.
#define LAUNCHER(name, ...)                                                                          \
    extern "C" bool launch_##name(unsigned columns, unsigned rows, unsigned size, long long *words) { \
        return host::launch(columns, rows, size, [=] { name(*(Arrays *)words[0], __VA_ARGS__); });   \
    }
